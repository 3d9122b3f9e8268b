import io
import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

import anyrec
from tests.helpers import (
    DEEP,
    assert_same,
    decoded,
    encoded,
    labelled,
    palette_picture,
    picture_file,
    pixels,
    write_lmdb,
    write_rec,
)


@pytest.fixture
def read(tmp_path_factory):
    """A picture file through a dataset of `images`, the same alone and in a batch."""

    def read(file, **options):
        ds = anyrec.open(write_lmdb(tmp_path_factory.mktemp("db"), {b"k": file}), dialect="images", **options)
        assert_same(ds.read([0, 0])["image"][1], ds[0]["image"])
        return ds[0]["image"]

    return read


def deep_tiff(image):
    """One strip of 16-bit samples, which Pillow writes only in grey."""
    height, width, channels = np.atleast_3d(image).shape
    colours = 2 if channels == 3 else 1
    tags = {256: width, 257: height, 258: 16, 259: 1, 262: colours, 273: 8, 277: channels, 279: image.nbytes}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + image.nbytes) + image.astype("<u2").tobytes() + directory


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("JPEG", "L"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("WEBP", "RGBA"), ("BMP", "RGB"), ("GIF", "P"),
     ("TIFF", "RGB"), ("PPM", "RGB"), *(("PNG", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA"))],
)  # fmt: skip
def test_modes_agree_with_pillow(read, kind, mode):
    file = encoded(Image.fromarray(pixels(0, channels=4)).convert("RGB" if mode == "P" else mode).convert(mode), kind)
    assert_same(read(file, mode="RGB"), decoded(file))
    assert_same(read(file, mode="L"), np.array(Image.fromarray(decoded(file)).convert("L")))
    assert_same(read(file), decoded(file, {"CMYK": "RGB", "P": "RGB", "1": "L"}.get(mode, mode)))


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, deep_tiff])
@pytest.mark.parametrize("image", [DEEP, DEEP[:, :, 0].copy()], ids=["colour", "grey"])
def test_no_default_narrows_16_bits(read, tmp_path, encode, image):
    file = bytes(encode(image))
    rgb = np.dstack([image] * 3) if image.ndim == 2 else image
    assert_same(read(file), image)
    assert_same(anyrec.open(write_rec(tmp_path / "a.rec", [labelled(0, 0, file)]))[0]["image"], rgb)
    assert_same(read(file, mode="RGB"), (rgb >> 8).astype(np.uint8))


def test_masks_are_class_ids(read):
    ids = pixels(2, channels=1) // 64
    for file in (
        encoded(palette_picture()),
        encoded(palette_picture(), bits=2),
        encoded(np.dstack([ids] * 3)),
        encoded(ids),
    ):
        assert_same(read(file, masks=["image"], mode="RGB"), ids)
    assert_same(read(encoded(ids > 1), masks=["image"]), (ids > 1).astype(np.uint8))
    assert_same(read(picture_file(3), masks=["image"]), pixels(3))


@pytest.mark.slow
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_exif_is_applied_to_what_anyrec_wrote_and_on_request(read, tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    file = picture_file(0, kind, exif=exif)
    upright = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert_same(read(file), decoded(file))
    assert_same(read(file, exif=True), upright)
    with anyrec.Writer(tmp_path / "a.rec") as writer:
        writer.write({"image": file})
    assert_same(anyrec.open(tmp_path / "a.rec")[0]["image"], upright)
    assert_same(anyrec.open(tmp_path / "a.rec", exif=False)[0]["image"], decoded(file))


def test_harmless_padding_is_accepted(read):
    file = picture_file(0, "JPEG")
    for padded in (file + b"trailer", file[:-2] + bytes(100) + file[-2:], file[:20] + b"\0\0" + file[20:]):
        assert_same(read(padded), decoded(file))


def test_damaged_pictures_name_their_key(read):
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    jpeg, png, palette = encoded(noise, "JPEG", quality=95), encoded(noise), encoded(palette_picture())
    cut = [file[: len(file) * 3 // 4] for file in (jpeg, png, palette, encoded(noise, "WEBP"), encoded(noise, "BMP"))]
    for file in (*cut, jpeg[:1000] + bytes(3000) + jpeg[4000:], png[:999] + b"x" + png[1000:], b"", b"text", jpeg[:30]):
        with pytest.raises(anyrec.DataError, match="key 'k'"):
            read(file)


def test_a_huge_claimed_size_is_refused(read):
    png, jpeg = picture_file(0), picture_file(0, "JPEG")
    at = jpeg.index(b"\xff\xc0") + 5
    for file in (png[:16] + struct.pack(">II", 60000, 60000) + png[24:], jpeg[:at] + b"\xf0\0\xf0\0" + jpeg[at + 4 :]):
        with pytest.raises(anyrec.DataError, match="limit"):
            read(file)


@pytest.mark.parametrize(("channels", "shape"), [((1, 1), (24, 32)), ((1, 3), (24, 32, 3))])
def test_written_pictures_of_mixed_modes_default_to_rgb(tmp_path, channels, shape):
    with anyrec.Writer(tmp_path / "a.lmdb") as writer:
        for count in channels:
            writer.write({"image": encoded(pixels(0, channels=count))})
    assert anyrec.open(tmp_path / "a.lmdb").read([0, 1])["image"].shape == (2, *shape)
