"""The quick ways of decoding and resizing give what the plain way gives: the same pixels and the same errors."""

import io
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import anyrec
from anyrec.ops import CenterCrop, RandomFlip, RandomResizedCrop, Resize
from tests.helpers import DEEP, ROOT, assert_same, cli, encoded, labelled, pixels, write, write_rec

OPS = [
    [],
    [RandomFlip()],
    [CenterCrop((17, 9))],
    [RandomResizedCrop(48), RandomFlip()],
    [Resize((70, 51)), CenterCrop(40)],
    [RandomFlip(), CenterCrop(60), Resize(31), RandomFlip()],
]


def unchanged(value, rng):
    return value


def load(ds, ops):
    try:
        return next(iter(anyrec.Loader(ds, 1, seed=ds.keys[0], ops={"image": ops}, threads=1)))["image"][0]
    except anyrec.DataError as error:
        return str(error)


def jpeg(rng):
    image = pixels(rng.integers(99), tuple(rng.integers(1, 90, 2).tolist()), rng.choice([1, 3, 3, 3]))
    options = {"subsampling": int(rng.integers(3)), "progressive": rng.random() < 0.2, "quality": 90}
    return encoded(image, "JPEG", restart_marker_rows=int(rng.random() < 0.2), **options)


def damaged(rng):
    data = bytearray(jpeg(rng))
    for at in rng.integers(2, len(data), rng.integers(1, 4)):
        data[at] = rng.integers(256)
    return bytes(data[: rng.integers(len(data))] if rng.random() < 0.2 else data)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng = np.random.default_rng(0)
    files = [jpeg(rng) for _ in range(200)] + [damaged(rng) for _ in range(600)]
    return write_rec(tmp_path_factory.mktemp("jpeg") / "a.rec", [labelled(0, *pair) for pair in enumerate(files)])


@pytest.mark.slow
def test_gathered_steps_agree_with_single_ones_on_valid_and_damaged_images(corpus):
    ds = anyrec.open(corpus, dialect="im2rec")
    decoded = ds.map(dict)
    errors = 0
    for at in range(len(ds)):
        ops = OPS[at % len(OPS)]
        quick = load(ds[at : at + 1], [step for op in ops for step in (op, CenterCropOfAll())])
        if isinstance(quick, str):
            errors += 1
            with pytest.raises(anyrec.DataError):
                decoded[at]
            continue
        plain = load(decoded[at : at + 1], [step for op in ops for step in (op, unchanged)])
        assert np.abs(quick.astype(int) - plain).max() <= 1
    assert 200 < errors < 600


@pytest.mark.slow
def test_a_later_epoch_gives_what_the_first_gave_on_valid_and_damaged_images(corpus):
    ds = anyrec.open(corpus, dialect="im2rec")
    for at in range(len(ds)):
        first, later = (load(ds[at : at + 1], RandomResizedCrop(8, scale=(0.05, 0.5))) for _ in range(2))
        assert np.array_equal(first, later)


def test_only_the_very_bytes_that_decoded_in_full_are_cut_short_later(tmp_path, monkeypatch):
    file = encoded(pixels(91, (200, 64)), "JPEG")
    records = [labelled(0, 0, file), labelled(0, 1, file[:-40] + b"\xff\xd9" + file[-38:])]
    ds = anyrec.open(write_rec(tmp_path / "a.rec", records))
    heights = []

    def decode(data, *arguments, real=simplejpeg.decode_jpeg, **options):
        heights.append(simplejpeg.decode_jpeg_header(data)[0])
        return real(data, *arguments, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", decode)
    assert np.array_equal(load(ds[:1], CenterCrop(4)), load(ds[:1], CenterCrop(4)))
    assert heights == [200, 106]
    assert all(isinstance(load(ds[1:], CenterCrop(4)), str) for _ in range(2))


class CenterCropOfAll(anyrec.Op):
    """Changes nothing, but takes the place of a callable, so that the other ops draw the same numbers."""

    def step(self, height, width, random):
        return anyrec.ops.CropResize(0, 0, height, width, height, width)


def resized(path, size):
    return next(iter(anyrec.Loader(anyrec.open(path), 1, ops={"image": Resize(size)})))["image"][0].astype(int)


@pytest.mark.parametrize("side", [50, 100, 200, 390])
def test_a_large_jpeg_that_is_decoded_smaller_stays_close_to_a_full_decode(side, tmp_path):
    noise = np.random.default_rng(0).integers(-20, 20, (803, 1205, 3))
    file = encoded((pixels(0, (803, 1205)) + noise).clip(0, 255).astype("u1"), "JPEG", quality=92)
    full = np.array(Image.open(io.BytesIO(file)).resize((side, side), Image.Resampling.BILINEAR))
    errors = np.abs(resized(write_rec(tmp_path / "a.rec", [labelled(0, 0, file)]), (side, side)) - full)
    assert errors.mean() < 0.75
    assert errors.max() <= 6


@pytest.mark.parametrize(
    "image", [pixels(0), pixels(1, channels=1), pixels(2, channels=4), DEEP[:, :, 0]], ids=range(4)
)
def test_pillow_resizes_alike_where_cykooz_has_no_wheel(image, tmp_path, monkeypatch):
    path = write(tmp_path / "a.rec", [{"image": encoded(image)}])
    with_cykooz = resized(path, (13, 50))
    monkeypatch.setattr("anyrec.imaging.canvas._has_cykooz", lambda: False)
    assert np.abs(resized(path, (13, 50)) - with_cykooz).max() <= 1


def test_damage_below_the_crop_is_found_unless_a_checksum_rules_it_out(tmp_path, tree):
    ops = {"image": CenterCrop(4)}
    with anyrec.Writer(tmp_path / "unchecked.rec") as writer:
        writer.write({"image": encoded(pixels(0, (200, 64)), "JPEG")[:-40]})
    with pytest.raises(anyrec.DataError):
        list(anyrec.Loader(anyrec.open(tmp_path / "unchecked.rec"), 1, ops=ops))
    cli("pack", tree, path := tmp_path / "packed.rec")
    assert_same(*(list(anyrec.Loader(anyrec.open(path, checksums=on), 12, ops=ops)) for on in (True, False)))


@pytest.mark.slow
def test_the_wheel_is_pure(tmp_path):
    pytest.importorskip("setuptools", "77")
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, env=os.environ | {"CC": "false"}, check=True)
    (wheel,) = tmp_path.glob("dist/*-py3-none-any.whl")
    assert "anyrec/py.typed" in zipfile.ZipFile(wheel).namelist()
