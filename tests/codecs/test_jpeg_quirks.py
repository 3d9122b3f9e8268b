"""A JPEG whose pixels are all there decodes, and no harmless quirk hides damage."""

import re

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec import ops
from tests.helpers import FIXTURES, assert_same, cli, decoded, encoded, labelled, pixels, write_lmdb, write_rec

END = b"\xff\xd9"
IMAGE = pixels(0, (48, 64)) // 4 * 3 + np.random.default_rng(0).integers(0, 40, (48, 64, 3), np.uint8)
JUNK = np.random.default_rng(1).integers(0, 255, 90, np.uint8).tobytes()
KINDS = {
    "baseline": encoded(IMAGE, "JPEG", quality=90),
    "optimised": encoded(IMAGE, "JPEG", quality=90, optimize=True, subsampling=0),
    "progressive": encoded(IMAGE, "JPEG", quality=90, progressive=True),
    "grey": encoded(IMAGE[:, :, 0], "JPEG", quality=90),
    "cmyk": encoded(Image.fromarray(IMAGE).convert("CMYK"), "JPEG", quality=90),
    **{path.stem: path.read_bytes() for path in sorted(FIXTURES.glob("jpeg/*.jpg"))},
}


def inserted(file, at, data):
    return file[:at] + data + file[at:]


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def last_scan(file):
    """Where its data starts."""
    at = file.rindex(b"\xff\xda") + 2
    return at + int.from_bytes(file[at : at + 2])


def zeroed_scan_parameters(file):
    if b"\xff\xc2" in file:
        return file
    return file[: last_scan(file) - 3] + bytes(3) + file[last_scan(file) :]


def unknown_adobe_transform(file):
    if b"JFIF" not in file:
        return file
    return file[:2] + segment(0xEE, b"Adobe\0\x64\0\0\0\0\x07") + file[20:]


QUIRKS = {
    "none": lambda file: file,
    "zeroed scan parameters": zeroed_scan_parameters,
    "JFIF version 0": lambda file: file.replace(b"JFIF\0\1\1", b"JFIF\0\0\0"),
    "JFIF version 2": lambda file: file.replace(b"JFIF\0\1\1", b"JFIF\0\2\1"),
    "unknown Adobe transform": unknown_adobe_transform,
    "bad colour profile": lambda file: inserted(file, 2, segment(0xE2, b"ICC_PROFILE\0\5\2abc")),
    "bad EXIF block": lambda file: inserted(file, 2, segment(0xE1, b"Exif\0\0nonsense")),
    "stray bytes at the start": lambda file: inserted(file, 2, b"\0\0"),
    "stray bytes in the header": lambda file: inserted(file, file.index(b"\xff\xdb"), JUNK),
    "stray bytes before the last scan": lambda file: inserted(file, file.rindex(b"\xff\xda"), JUNK[:12]),
    "stray bytes after the first scan": lambda file: re.sub(
        rb"(?s)(\xff\xda.*?)(\xff\xc4)", rb"\1stray bytes!\2", file
    ),
    "stray bytes before restarts": lambda file: re.sub(rb"\xff[\xd0-\xd7]", rb"stray bytes!\g<0>", file),
    "fill bytes": lambda file: inserted(file, file.index(b"\xff\xdb"), b"\xff\xff\xff"),
    "a few stray bytes at the end": lambda file: inserted(file, -2, JUNK[:12]),
    "many stray bytes at the end": lambda file: inserted(file, -2, JUNK),
    "stray markers at the end": lambda file: inserted(file, -2, JUNK[:30] + b"\xff\xd3" + JUNK + b"\xff\x55" + JUNK),
    "zeros at the end": lambda file: inserted(file, -2, bytes(500)),
    "trailing data": lambda file: file + JUNK + file[:300],
    "no end marker": lambda file: file[:-2],
}


def zeroed_middle(file):
    third = (len(file) - last_scan(file)) // 3
    return file[: last_scan(file) + third] + bytes(third) + file[last_scan(file) + 2 * third :]


DAMAGE = {
    "half a scan": lambda file: file[: (last_scan(file) + len(file)) // 2] + END,
    "zeroed second half": lambda file: file[: (last_scan(file) + len(file)) // 2].ljust(len(file) * 2, b"\0") + END,
    "zeroed middle": zeroed_middle,
}


def reasons_to_refuse(ds):
    """Reads each sample alone, in a batch and cropped. All three must agree."""
    refused = {}
    for at in range(len(ds)):
        outcomes = set()
        for chain in (None, [ops.CenterCrop(16)], "alone"):
            try:
                if chain == "alone":
                    ds[at]
                else:
                    list(anyrec.Loader(ds[at : at + 1], 1, ops=chain and {"image": chain}, threads=1))
                outcomes.add(False)
            except anyrec.DataError:
                outcomes.add(True)
        (refused[ds.keys[at]],) = outcomes
    return [key for key in refused if refused[key]]


def database(path, files):
    records = {name.encode(): file for name, file in files.items()}
    return anyrec.open(write_lmdb(path, records), dialect="images", mode="RGB", exif=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_quirks_change_no_pixel(tmp_path, kind):
    files = {name: quirk(KINDS[kind]) for name, quirk in QUIRKS.items()}
    ds = database(tmp_path / "db", files)
    assert reasons_to_refuse(ds) == []
    wanted = np.stack([decoded(KINDS[kind])] * len(ds))
    assert_same(ds.read(range(len(ds)))["image"], wanted)
    (cropped,) = anyrec.Loader(ds, len(ds), ops={"image": ops.CenterCrop(16)})
    assert_same(cropped["image"], wanted[:, 16:32, 24:40])
    cli("verify", tmp_path / "db", "--dialect", "images")


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", KINDS)
def test_quirks_hide_no_damage(tmp_path, kind, damage):
    broken = DAMAGE[damage](KINDS[kind])
    # Stray bytes right after a cut would be taken for the scan's data by any decoder.
    files = {name: quirk(broken) for name, quirk in QUIRKS.items() if not name.endswith("at the end")}
    ds = database(tmp_path / "db", files)
    assert reasons_to_refuse(ds) == sorted(files)


def test_a_progressive_file_cut_between_scans_is_damaged(tmp_path):
    file = KINDS["progressive"]
    with pytest.raises(anyrec.DataError, match="scans is missing"):
        database(tmp_path / "db", {"cut": file[: file.rindex(b"\xff\xc4")]})[0]


def test_motion_jpeg_frames_use_the_standard_tables(tmp_path):
    file = KINDS["restarts"]
    frame = file[: file.index(b"\xff\xc4")] + file[file.index(b"\xff\xdd") :]
    ds = database(tmp_path / "db", {"frame": QUIRKS["stray bytes before restarts"](frame)})
    assert_same(ds[0]["image"], decoded(file))


def test_pack_convert_verify_and_repair_judge_as_reading_does(tmp_path):
    sound = [quirk(KINDS[kind]) for kind in ("baseline", "cmyk", "odd_subsampling") for quirk in QUIRKS.values()]
    broken = [QUIRKS["stray bytes in the header"](DAMAGE["half a scan"](file)) for file in KINDS.values()]
    files = sound + broken
    (tmp_path / "tree" / "a").mkdir(parents=True)
    for at, file in enumerate(files):
        (tmp_path / "tree" / "a" / f"{at}.jpg").write_bytes(file)
    cli("pack", tmp_path / "tree", tmp_path / "packed.rec", "--on-error", "skip")
    assert len(anyrec.open(tmp_path / "packed.rec")) == len(sound)

    path = write_rec(tmp_path / "a.rec", [labelled(0, at, file) for at, file in enumerate(files)])
    report = cli("verify", path, "--json", status=1).json
    assert [entry["position"] for entry in report["exclude"]] == list(range(len(sound), len(files)))
    cli("repair", path, tmp_path / "saved.rec")
    cli("convert", tmp_path / "saved.rec", tmp_path / "converted.lmdb")
    assert len(anyrec.open(tmp_path / "converted.lmdb")) == len(sound)
