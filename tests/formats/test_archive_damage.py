"""An archive is whole, or an error."""

import gzip
import io
import shutil
import struct
import tarfile
import warnings
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec.dropin import MXIndexedRecordIO
from tests.containers import palette_mask, write_tfrecord, write_zip
from tests.helpers import (
    FIXTURES,
    assert_same,
    cli,
    encoded,
    flip_bit,
    labelled,
    picture_file,
    pixels,
    write,
    write_rec,
)
from tests.servers import http_server


def tar_of(members):
    """A member whose content is a text is a hard link to that name, and one without content a symbolic link."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            else:
                member.type = tarfile.LNKTYPE if content else tarfile.SYMTYPE
                member.linkname = content or "elsewhere"
                archive.addfile(member)
    return stream.getvalue()


def zip_of(members, method=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(stream, "w", method) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return stream.getvalue()


def saved(path, content):
    path.write_bytes(content)
    return path


def numbered(numbers):
    """In a tar, each of these takes 1,024 bytes."""
    return [(f"{number}.cls", b"%d" % number) for number in numbers]


def labels(path):
    return [sample["label"] for sample in anyrec.open(path)]


def pets(folders=("c0", "c1"), separator="/"):
    return [
        (f"{folder}{separator}{at}{n}.png", picture_file(at)) for at, folder in enumerate(folders) for n in range(3)
    ]


@pytest.mark.parametrize("first_size", [4096, 10240])
def test_tars_end_to_end_are_all_read(tmp_path, first_size):
    parts = [tar_of(numbered(range(3)))[:first_size], tar_of(numbered([3])), tar_of(numbered([4])) + bytes(3 << 20)]
    path = saved(tmp_path / "a.tar", b"".join(parts))
    assert labels(path) == list(range(5))
    assert anyrec.verify(path).ok
    assert not anyrec.repair(path, tmp_path / "b.tar").lost
    anyrec.convert(saved(tmp_path / "a.tgz", b"".join(map(gzip.compress, parts))), tmp_path / "c.tar")
    assert labels(tmp_path / "b.tar") == labels(tmp_path / "c.tar") == list(range(5))


@pytest.mark.parametrize("zeroed", [2, 10, 1100])
def test_a_stretch_of_zeros_is_no_end(tmp_path, zeroed):
    whole = tar_of(numbered(range(zeroed + 5)))
    path = saved(tmp_path / "a.tar", whole[:3072] + bytes(1024 * zeroed) + whole[3072 + 1024 * zeroed :])
    with pytest.raises(anyrec.DataError, match="offset 3072.*anyrec repair"):
        anyrec.open(path)
    assert not anyrec.verify(path).ok
    assert anyrec.repair(path, tmp_path / "b.tar").lost
    assert labels(tmp_path / "b.tar") == [0, 1, 2, zeroed + 3, zeroed + 4]


@pytest.mark.parametrize("rest", [b"x", b"x" * 2048, bytes(2 << 20) + b"x", tar_of(numbered([7]))[:1024]], ids=range(4))
def test_nothing_else_may_follow_a_tar(tmp_path, rest):
    with pytest.raises(anyrec.DataError, match="anyrec repair"):
        anyrec.open(saved(tmp_path / "a.tar", tar_of(numbered(range(3))) + rest))


def test_a_hard_link_is_what_its_target_was_then(tmp_path):
    members = [(".store/x", b"5"), ("a.cls", b"1"), ("b.cls", "./a.cls"), ("c.cls", "b.cls"), ("d.cls", ".store/x")]
    members += [("a.cls", b"2"), ("e.cls", "a.cls"), ("e.cls", "e.cls"), ("f.cls", None), ("g.cls", "f.cls")]
    assert labels(saved(tmp_path / "a.tar", tar_of(members))) == [2, 1, 1, 5, 2]


def test_a_hard_link_to_nothing_is_an_error(tmp_path):
    path = saved(tmp_path / "a.tar", tar_of([("a.cls", b"1"), ("b.cls", "gone.cls"), ("c.cls", b"3")]))
    with pytest.raises(anyrec.DataError, match="b.cls is a hard link to gone.cls"):
        anyrec.open(path)
    anyrec.repair(path, tmp_path / "b.tar")
    assert labels(tmp_path / "b.tar") == [1, 3]


@pytest.mark.parametrize(("suffix", "archive_of"), [(".tar", tar_of), (".zip", zip_of)])
def test_a_later_member_replaces_an_earlier_one(tmp_path, suffix, archive_of):
    path = saved(tmp_path / f"a{suffix}", archive_of([*pets(), ("./c0/01.png", picture_file(9))]))
    ds = anyrec.open(path)
    assert len(ds) == 6
    assert_same(ds[1], {"image": pixels(9), "label": 0})


def test_links_and_files_replace_each_other(tmp_path):
    members = [("a.cls", None), ("b.cls", b"2"), ("c.cls", b"3"), ("a.cls", b"1"), ("b.cls", None)]
    assert labels(saved(tmp_path / "a.tar", tar_of(members))) == [3, 1]


def turned_picture():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(Image.fromarray(pixels(0)), "JPEG", exif=exif)


def test_our_tar_does_not_lose_its_masks_with_its_sidecar(tmp_path):
    path = write(tmp_path / "a.tar", [{"image": picture_file(0), "parts": palette_mask(3)}], masks=["parts"])
    bare = shutil.copy(path, tmp_path / "bare.tar")
    with pytest.raises(anyrec.DataError, match='bare.tar.anyrec.*dialect="archive"'):
        anyrec.open(bare)
    (sample,) = anyrec.open(bare, dialect="archive", masks=["parts.png"])
    assert sample["parts.png"].tolist() == [[3]]
    assert "bare.tar.anyrec" in anyrec.repair(bare, tmp_path / "b.tar").lost[-1]
    cut = saved(tmp_path / "cut.tar", path.read_bytes()[:-1536])
    assert "cut.tar.anyrec" in anyrec.repair(cut, tmp_path / "c.tar").lost[-1]


def test_our_tar_needs_its_sidecar_only_if_a_picture_is_turned(tmp_path):
    path = write(tmp_path / "a.tar", [{"image": picture_file(0)}, {"image": turned_picture()}])
    with pytest.raises(anyrec.DataError, match="EXIF"):
        anyrec.open(shutil.copy(path, tmp_path / "bare.tar"))
    assert_same(list(anyrec.open(tmp_path / "bare.tar", dialect="archive", exif=True)), list(anyrec.open(path)))
    anyrec.convert(anyrec.open(path, exif=False), tmp_path / "b.tar")
    assert anyrec.open(shutil.copy(tmp_path / "b.tar", tmp_path / "c.tar"))[1]["image"].shape == (24, 32, 3)


@pytest.mark.parametrize("name", ["data.tar", "upright.tar"])
def test_a_tar_of_release_0_2_is_known_without_its_sidecar(tmp_path, name):
    written = FIXTURES / "written/version_1" / name
    bare = shutil.copy(written, tmp_path)
    with pytest.raises(anyrec.DataError, match='dialect="archive"'):
        anyrec.open(bare)
    assert len(anyrec.open(bare, dialect="archive")) == len(anyrec.open(written))


def test_other_tars_are_not_taken_for_ours(tmp_path):
    for count in range(10):
        members = [("a.jpg", turned_picture()), ("a.seg.png", palette_mask(3)), ("a.txt", b"x" * 1024 * count)]
        assert len(anyrec.open(saved(tmp_path / f"{count}.tar", tar_of(members)))) == 1


@pytest.mark.parametrize("name", [b"c1/02.png", b"b0/02.png", b".0/02.png", b"c0/01.png", b"c0/02.pn/"])
def test_a_zips_list_is_held_against_the_members_headers(tmp_path, name):
    before, _, after = zip_of(pets()).rpartition(b"c0/02.png")
    path = saved(tmp_path / "a.zip", before + name + after)
    with pytest.raises(anyrec.DataError, match="own header"):
        anyrec.open(path)
    with http_server(tmp_path) as server, pytest.raises(anyrec.DataError, match="own header"):
        ds = anyrec.open(f"{server.url}/a.zip")
        assert (len(ds), ds.classes) == (6, ["c0", "c1"])
        list(ds)
    assert anyrec.repair(path, tmp_path / "b.tar").lost
    assert labels(tmp_path / "b.tar") == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("zip64", [False, True])
def test_a_zips_list_is_held_against_its_count(tmp_path, monkeypatch, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 1)
    path = saved(tmp_path / "a.zip", zip_of(pets()))
    assert len(anyrec.open(path)) == 6
    comment_size = path.read_bytes().rindex(b"c1/10.png") - 14
    flip_bit(path, comment_size + 1)  # the comment swallows the rest of the list
    with pytest.raises(anyrec.DataError, match="counts 6 members, but lists 4"):
        anyrec.open(path)


def encoded_names(members, encoding, *, field_checksum=None):
    class Info(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(encoding), self.flag_bits & ~0x800  # the flag that says UTF-8

    for name, content in members:
        info = Info(name)
        if field_checksum:
            field = struct.pack("<BI", 1, field_checksum(name.encode(encoding))) + name.encode()
            info.extra = struct.pack("<HHB", 0x5455, 1, 0) + struct.pack("<HH", 0x7075, len(field)) + field
        yield info, content


@pytest.mark.parametrize("separator", "/\\")
def test_the_unicode_path_field_counts(tmp_path, separator):
    members = encoded_names(pets(["表", "猫"], separator), "shift_jis", field_checksum=zlib.crc32)
    assert anyrec.open(saved(tmp_path / "a.zip", zip_of(members))).classes == ["猫", "表"]


@pytest.mark.parametrize("field_checksum", [None, zlib.adler32])
def test_half_a_character_is_no_backslash(tmp_path, field_checksum):
    folders = ["表a", "表b"]
    members = encoded_names(pets(folders), "shift_jis", field_checksum=field_checksum)
    ds = anyrec.open(saved(tmp_path / "a.zip", zip_of(members)))
    assert [name.encode("cp437").decode("shift_jis") for name in ds.classes] == folders


def test_backslashes_between_folders_count_unless_they_are_in_doubt(tmp_path):
    path = saved(tmp_path / "a.zip", zip_of(encoded_names(pets(["猫", "狗"], "\\"), "gbk")))
    assert labels(path) == [0, 0, 0, 1, 1, 1]
    with pytest.raises(anyrec.FormatError, match="backslash"):
        anyrec.open(saved(tmp_path / "b.zip", zip_of(encoded_names(pets(["表a", "表b"], "\\"), "shift_jis"))))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_the_methods_of_zipfile_are_read_up_to_the_stated_size(tmp_path, method):
    texts = ["", "a", np.random.default_rng(0).bytes(9000).hex() * 3, "b" * 50_000]
    path = write_zip(tmp_path / "a.zip", {f"{at}.txt": text.encode() for at, text in enumerate(texts)}, method)
    assert [sample["text"] for sample in anyrec.open(path)] == texts
    understated = path.read_bytes().replace(struct.pack("<I", 50_000), struct.pack("<I", 50))
    with pytest.raises(anyrec.DataError, match="3.txt"):
        anyrec.open(saved(tmp_path / "b.zip", understated))[3]


def test_another_method_concerns_only_its_member(tmp_path):
    data = bytearray(zip_of(pets()))
    data[data.rindex(b"PK\1\2") + 10] = 9
    ds = anyrec.open(saved(tmp_path / "a.zip", data))
    assert_same(ds[4], {"image": pixels(1), "label": 1})
    with pytest.raises(anyrec.DataError, match="c1/12.png.*Deflate64"):
        ds[5]


@pytest.mark.parametrize("start", [b"PK\7\x08", b"#!/bin/sh\nexit\n"])
def test_bytes_may_precede_a_zip(tmp_path, start):
    with zipfile.ZipFile(saved(tmp_path / "a.zip", start), "a") as archive:
        for name, content in pets():
            archive.writestr(name, content)
    assert labels(tmp_path / "a.zip") == labels(saved(tmp_path / "b.zip", start + zip_of(pets()))) == [0] * 3 + [1] * 3


@pytest.mark.parametrize("start", [b"", b"PK\7\x08"])
def test_the_last_of_two_zips_is_not_taken_for_the_whole(tmp_path, start):
    with pytest.raises(anyrec.DataError, match="whole file"):
        anyrec.open(saved(tmp_path / "a.zip", start + zip_of(pets()) + zip_of(pets("ab"))))


def test_an_index_whose_keys_hide_records_is_refused(tmp_path):
    path = tmp_path / "a.rec"
    records = [labelled(at, at, picture_file(at)) for at in range(4)]
    write_rec(path, records, [0, 1, 1, 2])
    assert MXIndexedRecordIO(str(tmp_path / "a.idx"), str(path), "r").read_idx(1) == records[2]
    with pytest.raises(anyrec.DataError, match="a.idx repeats keys, such as 1.*anyrec index"):
        anyrec.open(path)
    assert anyrec.open(path, index=tmp_path / "a.idx").by_key(1)["label"] == 2
    assert not anyrec.verify(path).ok
    anyrec.repair(path, tmp_path / "b.rec")
    assert list(anyrec.open(tmp_path / "b.rec").keys) == [0, 4, 1, 2]
    cli("index", path)
    assert labels(path) == labels(tmp_path / "b.rec") == [0, 1, 2, 3]


def test_a_tfrecord_in_zlib_is_converted_whole_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.storage.inflated.STEP", 100)
    source = FIXTURES / "containers/examples.tfrecord"
    data = zlib.compress(source.read_bytes())
    with pytest.raises(anyrec.FormatError, match="anyrec convert"):
        anyrec.open(saved(tmp_path / "a.tfrecord", data))
    anyrec.convert(tmp_path / "a.tfrecord", tmp_path / "a.rec")
    assert_same(list(anyrec.open(tmp_path / "a.rec")), list(anyrec.open(source)))
    for damaged in (data[:-1], data + data):
        with pytest.raises(anyrec.DataError, match="damaged or cut short"):
            anyrec.convert(saved(tmp_path / f"{len(damaged)}.tfrecord", damaged), tmp_path / "b.rec")


@pytest.mark.parametrize("size", [0x0178, 0x088B1F])
def test_a_tfrecord_that_starts_like_a_compressed_file_is_none(tmp_path, size):
    anyrec.convert(write_tfrecord(tmp_path / "a.tfrecord", [b"\xff" * size]), tmp_path / "a.rec")
    assert anyrec.open(tmp_path / "a.rec")[0] == {"data": b"\xff" * size}
