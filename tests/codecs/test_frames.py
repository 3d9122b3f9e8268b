import io

import numpy as np
import pytest
from PIL import Image

import anyrec
from tests.helpers import cli, pixels, write_lmdb

KINDS = [("TIFF", "L"), ("TIFF", "I;16"), ("GIF", "P"), ("PNG", "RGB"), ("PNG", "P"), ("WEBP", "RGB")]


def frames_file(kind, mode="RGB", sizes=((24, 32),) * 3, **options):
    first, *others = (Image.fromarray(pixels(at, size)).convert("L").convert(mode) for at, size in enumerate(sizes))
    stream = io.BytesIO()
    first.save(stream, kind, save_all=True, append_images=others, **options)
    return stream.getvalue()


def opened(tmp_path, file, **options):
    return anyrec.open(write_lmdb(tmp_path / "db", {b"k": file}), dialect="images", **options)


@pytest.mark.parametrize(("kind", "mode"), KINDS)
def test_several_frames_are_never_decoded_to_the_first(tmp_path, kind, mode):
    file = frames_file(kind, mode)
    ds = opened(tmp_path, file)
    for use in (
        lambda: ds[0],
        lambda: ds.read([0, 0]),
        lambda: anyrec.open(tmp_path / "db", dialect="images", cache=True)[0],
        lambda: list(anyrec.Loader(ds, 1, ops={"image": anyrec.ops.Resize(8)})),
        lambda: anyrec.convert(ds, tmp_path / "small.lmdb", resize=8),
    ):
        with pytest.raises(anyrec.DataError, match=r'several frames.*mode="encoded"'):
            use()
    assert "several frames" in str(cli("verify", tmp_path / "db", "--dialect", "images", status=1))
    assert anyrec.open(tmp_path / "db", dialect="images", mode="encoded")[0]["image"] == file


@pytest.mark.parametrize(("kind", "suffix"), [("GIF", "gif"), ("PNG", "png"), ("TIFF", "tif"), ("WEBP", "webp")])
def test_packing_keeps_all_frames_or_refuses(tmp_path, kind, suffix):
    file = frames_file(kind)
    (tmp_path / "clips/a").mkdir(parents=True)
    (tmp_path / f"clips/a/0.{suffix}").write_bytes(file)
    anyrec.pack(tmp_path / "clips", tmp_path / "copy.lmdb", field="image")
    assert anyrec.open(tmp_path / "copy.lmdb", mode="encoded")[0]["image"] == file
    with pytest.raises(anyrec.DataError, match="several frames"):
        anyrec.pack(tmp_path / "clips", tmp_path / "anew.lmdb", field="image", encoding="jpg")


@pytest.mark.parametrize(
    "file",
    [
        frames_file("TIFF", sizes=[(24, 32), (20, 20)]),
        frames_file("TIFF", sizes=[(12, 16), (24, 32)]),
        frames_file("TIFF", sizes=[(24, 32), (12, 16), (24, 32)]),
        frames_file("TIFF", sizes=[(24, 32)], description="ImageJ=1.54\nimages=9\n"),
    ],
    ids=["other size", "thumbnail first", "pyramids", "one page for all planes"],
)
def test_a_tiff_with_another_picture_is_a_stack(tmp_path, file):
    with pytest.raises(anyrec.DataError, match="several frames"):
        opened(tmp_path, file)[0]


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("MPO", [(25, 33), (25, 33)]),
        ("TIFF", [(25, 33), (13, 17), (6, 8)]),
        *((kind, [(25, 33)]) for kind in ("GIF", "PNG", "WEBP")),
    ],
)
def test_previews_and_pyramids_are_one_picture(tmp_path, kind, sizes):
    file = frames_file(kind, sizes=sizes)
    expected = np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))
    assert np.abs(opened(tmp_path, file, mode="RGB")[0]["image"].astype(int) - expected).max() <= 2


def test_a_page_that_is_marked_as_a_thumbnail_may_have_any_shape(tmp_path):
    from PIL.TiffImagePlugin import AppendingTiffWriter

    stream = io.BytesIO()
    with AppendingTiffWriter(stream) as writer:
        for kind, size in enumerate([(24, 32), (20, 20)]):
            Image.fromarray(pixels(0, size)).save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
        file = stream.getvalue()
    assert np.array_equal(opened(tmp_path, file)[0]["image"], pixels(0))
