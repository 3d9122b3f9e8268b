import os
import re
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import anyrec
from tests.helpers import FIXTURES, PATHS, ROOT, cli, data_file, decoded, encoded, flip_bit, picture_file, pixels, write


def pairs(found):
    return [(pair["kind"], pair["a"]["key"], pair["b"]["key"], pair["labels_differ"]) for pair in found]


@pytest.fixture
def train(tmp_path):
    samples = {f"{at}": (picture_file(at), at % 3) for at in range(30)}
    samples |= {
        "<b>same</b>": (encoded(pixels(3), "BMP"), 0),
        "mislabelled": (picture_file(4), 2),
        "smaller": (picture_file(5, "JPEG", (18, 24), quality=80), 2),
        "blank": (encoded(np.full((9, 9, 3), (1, 2, 3), np.uint8)), 0),
        "broken": (picture_file(99), 0),
    }
    path = write(tmp_path / "train.lmdb", ({"image": i, "label": n} for i, n in samples.values()), list(samples))
    flip_bit(data_file(path), data_file(path).read_bytes().index(picture_file(99)) + 99)
    return path


def test_duplicates_and_leaks_are_found_across_formats_and_can_be_excluded(train, tmp_path):
    held_out = [pixels(7), decoded(picture_file(8, "JPEG")), pixels(50)]
    test = write(tmp_path / "test.mat", [{"image": image, "label": 1} for image in held_out])
    result = cli("audit", train, test, "--json", "--html", page := tmp_path / "report.html", status=1)
    assert pairs(result.json["duplicates"]) == [
        ("exact", "3", "<b>same</b>", False),
        ("exact", "4", "mislabelled", True),
        ("near", "5", "smaller", False),
    ]
    assert pairs(result.json["leaks"]) == [("exact", "7", 0, False), ("near", "8", 1, True)]
    assert [finding["key"] for finding in result.json["undecodable"]] == ["broken"]
    assert result.json["fields"]["image"]["blank"] == ["blank"]
    assert page.read_text().count('<img src="data:') == 10
    assert "&lt;b&gt;same" in page.read_text()
    assert not re.search(r'(src|href)="(?!data:)', page.read_text())
    assert "'4' and 'mislabelled', and the labels differ" in cli("audit", train, status=1).out

    (listed := tmp_path / "findings.json").write_text(result.out)
    cli("convert", train, tmp_path / "clean.rec", "--exclude", listed)
    assert cli("audit", tmp_path / "clean.rec", test, "--json").json["count"] == 29


def test_samples_without_pictures_must_agree_in_all_their_content(tmp_path):
    samples = [{"text": f"sentence {at % 5}", "attention": np.ones(8), "id": at} for at in range(6)]
    report = cli("audit", path := write(tmp_path / "a.h5", samples), "--json", status=1)
    assert pairs(report.json["duplicates"]) == [("exact", 0, 5, False)]
    (listed := tmp_path / "findings.json").write_text(report.out)
    assert "6 samples" in cli("convert", path, path, tmp_path / "b.h5", "--exclude", listed, status=2).err
    listed.write_text('{"exclude": [1, "2"]}')
    assert cli("convert", path, tmp_path / "b.h5", "--exclude", listed, "--json").json["samples"] == 4


@pytest.mark.parametrize(
    "row",
    [
        lambda at: {"age": at, "city": ["Paris", "Rome"][at % 2], "label": at % 2},
        lambda at: {"city": "Paris", "label": at / 7},
        lambda at: {"id": at, "flags": np.array([at % 2, 1]), "code": b"x"},
        lambda at: {"user_id": at, "title": "A title that is long enough to be distinctive"},
        lambda at: {"labelled_at": at, "vector": np.ones(20)},
    ],
)
def test_rows_that_differ_are_no_duplicates(tmp_path, row):
    report = anyrec.audit(write(tmp_path / "a.rec", map(row, [*range(20), 4])))
    assert [entry["position"] for entry in report.exclude] == [20]


def test_a_clean_copy_audits_clean(tmp_path):
    base = pixels(3, (64, 64)).astype(float)
    copies = [np.uint8(0.98 * base + 0.02 * pixels(10 + at // 9, (64, 64))) for at in range(36)]
    for at, copy in enumerate(copies):
        copy[0, at] = 0
    path = write(tmp_path / "a.rec", [{"image": image} for image in (*copies, pixels(50))])
    anyrec.convert(path, tmp_path / "clean.rec", exclude=anyrec.audit(path))
    clean = anyrec.audit(tmp_path / "clean.rec")
    assert (clean.ok, clean.count) == (True, 2)


@pytest.mark.parametrize("suffix", [".rec", ".h5", ""], ids=["rec", "h5", "folder"])
def test_the_findings_of_another_dataset_are_refused(tmp_path, suffix):
    def dataset(name, seeds):
        files = {f"{at}.bmp": encoded(pixels(seed), "BMP") for at, seed in enumerate(seeds)}
        if suffix:
            return write(tmp_path / f"{name}{suffix}", [{"image": file} for file in files.values()], list(files))
        (tmp_path / name).mkdir()
        for key, file in files.items():
            (tmp_path / name / key).write_bytes(file)
        return tmp_path / name

    twice = dataset("twice", [0, 0, 1, 1])
    report = anyrec.audit(twice)
    with pytest.raises(anyrec.UsageError, match="another dataset"):
        anyrec.convert(dataset("other", range(4)), tmp_path / "clean.rec", exclude=report)
    assert anyrec.convert(twice, tmp_path / "clean.rec", exclude=report).samples == 2


def test_a_column_of_labels_has_classes(tmp_path):
    samples = [{"image": picture_file(at), "label": np.array([at % 2], float)} for at in range(3)]
    assert anyrec.audit(write(tmp_path / "a.h5", samples, classes=["a", "b"])).classes == {"a": 2, "b": 1}


def test_statistics_are_numpys(tmp_path):
    images = [pixels(at, (20 + at % 2, 30)) for at in range(9)]
    arrays = np.random.default_rng(0).normal([[[1]], [[50]]], 3, (9, 2, 5, 6))
    arrays[2, 0, 0, :2], arrays[4, 1, 0, 0] = np.nan, -np.inf
    samples = [{"image": encoded(images[at]), "x": arrays[at], "label": at // 6} for at in range(9)]
    report = cli("audit", write(tmp_path / "a.h5", samples, classes=["a", "b", "c"]), "--json").json
    image, x = report["fields"]["image"], report["fields"]["x"]
    assert report["classes"] == {"a": 6, "b": 3, "c": 0}
    assert (image["sizes"], image["modes"]) == ({"30 × 20": 5, "30 × 21": 4}, {"RGB": 9})
    assert (x["nan"], x["infinite"], x["not_finite"]) == (2, 1, [2, 4])
    levels = np.concatenate(images).reshape(-1, 3) / 255
    finite = np.ma.masked_invalid(arrays).transpose(0, 2, 3, 1).reshape(-1, 2)
    for found, values in (image, levels), (x, finite):
        np.testing.assert_allclose([found["mean"], found["std"]], [values.mean(0), values.std(0)], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path).removeprefix(f"{FIXTURES}/"))
def test_every_sample_of_every_dataset_leaks_into_itself(path):
    report = cli("audit", path, path, "--json", status=1).json
    assert len(report["exclude"]) == len(anyrec.open(path))
    assert not report["undecodable"]


@pytest.mark.slow
def test_planted_copies_of_fashion_mnist_are_found(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import audit

    if not audit.DATA.exists():
        pytest.skip("needs dataset-fashion-mnist")
    audit.write(tmp_path / "a.rec", "train", audit.COPIES, 100, limit=5000)
    found, others = audit.planted(cli("audit", tmp_path / "a.rec", "--json", status=1).json, 100)
    assert min(map(found.get, audit.COPIES)) >= 0.95
    assert others < 10


def smooth(seed, size=(64, 64)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))


@pytest.mark.parametrize(
    "sample",
    [
        lambda at: {"image": np.float32(smooth(at) / 255), "label": np.zeros((64, 64), np.uint8)},
        lambda at: {"scan": np.uint16(smooth(at)), "gt": np.eye(64, dtype=np.uint8) * 255},
        lambda at: {"image": encoded(np.float32(smooth(at)) * 10 + 5, "TIFF")},
        lambda at: {"image": encoded(np.uint16(smooth(at)))},
        lambda at: {"image": encoded(np.uint16(smooth(at)) + 30_000)},
        lambda at: {"image": encoded(np.dstack([np.zeros((64, 64, 3), np.uint8), smooth(at)]))},
        lambda at: {"board": np.random.default_rng(at).integers(0, 3, (19, 19), np.uint8)},
        lambda at: {"id": at, "source": "https://example.org/collection/2020", "label": at / 7},
    ],
    ids=range(8),
)
def test_only_the_copy_is_excluded(tmp_path, sample):
    report = anyrec.audit(write(tmp_path / "a.rec", map(sample, [*range(40), 4])))
    assert [entry["position"] for entry in report.exclude] == [40]


def test_a_slow_pan_keeps_frames_from_all_over(tmp_path):
    wide = smooth(0, (400, 128))
    path = write(tmp_path / "a.rec", [{"image": wide[:, at : at + 128]} for at in range(200)])
    report = anyrec.audit(path)
    kept = set(range(200)) - {entry["position"] for entry in report.exclude}
    assert 10 < len(kept) < 150
    assert np.diff([*sorted(kept), 200]).max() < 30


@pytest.mark.parametrize(
    "row",
    [
        lambda at, split: {
            "id": f"{split}{at}",
            "messages": [{"role": "user", "content": f"Tell a story about {at:09}"}],
        },
        lambda at, split: {"text": f"A fairly long review of film {at}", "split": split},
        lambda at, split: dict(sorted({"lr": pixels(at), "hr": pixels(9 + at)}.items(), reverse=split == "test")),
    ],
    ids=range(3),
)
def test_leaks_are_found_whatever_else_the_splits_differ_in(tmp_path, row):
    paths = [write(tmp_path / f"{split}.rec", [row(at, split) for at in range(4)]) for split in ("train", "test")]
    assert len(anyrec.audit(*paths).leaks) == 4


def test_findings_do_not_fit_another_split_or_an_edited_file(tmp_path):
    rows = np.random.default_rng(0).normal(size=(2, 4000, 64))
    rows[0, 301] = rows[0, 300]
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["train/x"], file["test/x"] = rows
    os.utime(path, (1, 1))
    report = anyrec.audit(path, fields=["train"])
    copied = shutil.copy2(path, tmp_path / "b.h5")
    assert anyrec.convert(copied, tmp_path / "a.rec", fields=["train"], exclude=report).samples == 3999
    with pytest.raises(anyrec.UsageError, match="split"):
        anyrec.convert(path, tmp_path / "b.rec", fields=["test"], exclude=report)
    with h5py.File(path, "r+") as file:
        file["train/x"][301] = 1
    with pytest.raises(anyrec.UsageError, match="version"):
        anyrec.convert(path, tmp_path / "b.rec", fields=["train"], exclude=report)
