"""JSON Lines, against `json`."""

import gzip
import json

import pytest

import anyrec
from anyrec.formats import jsonl
from tests.helpers import picture_file

ROWS = [{"text": f"猫\u2028\x85\n{at}", "label": at, "more": {"ids": [at] * (at % 3)}} for at in range(300)]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
PLAIN = b"\n".join(LINES) + b"\n"
SAVED = {
    "plain.jsonl": PLAIN,
    "windows.jsonl": b"\xef\xbb\xbf" + b"\r\n".join(LINES),
    "blank.ndjson": b"\xef\xbb\xbf\n" + b"\n \t\r\n\n  ".join(LINES) + b"\n\n ",
    "packed.jsonl.gz": gzip.compress(PLAIN),
    "lines.json": PLAIN,
}


def opened(path, content, **options):
    path.write_bytes(content)
    return anyrec.open(path, **options)


@pytest.mark.parametrize("step", [1, 100, jsonl.STEP])
@pytest.mark.parametrize("name", SAVED)
def test_lines_as_people_save_them(tmp_path, monkeypatch, name, step):
    monkeypatch.setattr(jsonl, "STEP", step)
    assert list(opened(tmp_path / name, SAVED[name])) == ROWS


def test_one_line_has_a_key_or_a_type_of_its_own(tmp_path):
    lines = [*LINES[:101], b'{"text": "", "label": 0.5, "rare": "x"}', *LINES[101:]]
    ds = opened(tmp_path / "a.jsonl", b"\n".join(lines))
    assert [name for name, field in ds.schema.items() if field.optional] == ["more", "rare"]
    assert ds.schema["label"].dtype == "float64"
    assert ds[100] == ROWS[100]
    assert anyrec.open(tmp_path / "a.jsonl", fields=["rare"])[101] == {"rare": "x"}


@pytest.mark.parametrize("bad", [LINES[0][:-3], b"\0" * 9, b'"\xff"', b"{} {}", b"[" * 200 + b"]" * 200, b"[" * 10**5])
def test_a_bad_line_is_named(tmp_path, bad):
    ds = opened(tmp_path / "a.jsonl", b"\n" + PLAIN + bad)
    assert ds[299] == ROWS[299]
    with pytest.raises(anyrec.DataError, match=r"a\.jsonl, line 302"):
        ds[300]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"a": {}}, indent=1).encode(), "line 1"),
        (PLAIN.decode().encode("utf-16"), "UTF-16"),
        (PLAIN + b"1" * (2 << 20), "line 301 is past the limit"),
        (b"\n".join(b'{"%d": 1}' % at for at in range(3000)), "keys differ"),
    ],
    ids=["indented", "UTF-16", "long", "keys"],
)
def test_refusals(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(jsonl, "MAX_LINE", 1 << 20)
    monkeypatch.setattr(jsonl, "STEP", 1 << 10)
    with pytest.raises(anyrec.DataError, match=message):
        opened(tmp_path / "a.jsonl", content)


def test_a_folder_of_splits_and_shards(tmp_path):
    (tmp_path / "README.md").write_text("A dataset")
    for name, lines in {"train-0": LINES[:100], "train-1": LINES[100:250], "test": LINES[250:]}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(b"\n".join(lines))
    assert list(anyrec.open(tmp_path, split="train")) == ROWS[:250]
    assert list(anyrec.open(tmp_path, split="test")) == ROWS[250:]


def test_lines_beside_pictures_stay_their_table(tmp_path):
    (tmp_path / "0.png").write_bytes(picture_file(0))
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "0.png", "text": "a"}\n')
    assert set(anyrec.open(tmp_path)[0]) == {"image", "text"}
