"""Appending keeps what a dataset is besides its samples: its numbers, and its place behind a link."""

import pytest

import anyrec
from anyrec.dropin import recordio
from tests.helpers import FORMATS, cli


def write(path, numbers, **options):
    with anyrec.Writer(path, **options) as writer:
        for number in numbers:
            writer.write({"label": writer.done}, index_key=number)
    return path


def numbers_of(path):
    """The index's numbers, which the headers must share."""
    with recordio.MXIndexedRecordIO(path.with_suffix(".idx"), path, "r") as records:
        ids = [recordio.unpack(records.read_idx(key))[0].id for key in records.keys]
        assert ids == [key % 2**64 for key in records.keys]
        return records.keys


def test_old_and_new_samples_keep_their_numbers(tmp_path):
    path = write(tmp_path / "a.rec", [10, 4, -7])
    path.with_suffix(".idx").unlink()
    write(path, [None, None, 2**60], append=True)
    assert numbers_of(path) == [10, 4, -7, 3, 11, 2**60]


def test_a_number_that_is_taken_is_refused(tmp_path):
    path = write(tmp_path / "a.rec", [None, None, 7])
    for taken in (1, 7):
        with pytest.raises(anyrec.DataError, match=f"number {taken} in the .idx.*above 7"):
            write(path, [taken], append=True)
    with pytest.raises(anyrec.DataError, match="number 0"):
        write(tmp_path / "b.rec", [None, 0])
    assert numbers_of(path) == [0, 1, 7]


def test_a_resumed_append_remembers_the_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 2)
    path = write(tmp_path / "a.rec", [10, 4, 7])
    with pytest.raises(KeyboardInterrupt), anyrec.Writer(path, append=True, job="more") as writer:
        writer.write({"label": 0}, index_key=20)
        raise KeyboardInterrupt
    with anyrec.Writer(path, append=True, job="more") as writer:
        assert writer.done == 1
        writer.write({"label": 0})
    assert numbers_of(path) == [10, 4, 7, 20, 21]


def test_lists_keep_their_numbers(tmp_path, tree):
    (tree / "a.lst").write_text("10\t0\tcat/0.jpg\n0\t0\tcat/1.png\n7\t1\tdog/0.jpg\n")
    (tree / "b.lst").write_text("20\t1\tdog/1.png\n")
    (tree / "c.lst").write_text("0\t1\tdog/2.jpg\n")
    path = tmp_path / "a.rec"
    cli("pack", tree / "a.lst", path)
    cli("pack", tree / "b.lst", path, "--append")
    assert "--renumber" in cli("pack", tree / "c.lst", path, "--append", status=1).err
    cli("pack", tree / "c.lst", path, "--append", "--renumber")
    assert numbers_of(path) == [10, 0, 7, 20, 4]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_link_leads_to_the_dataset(tmp_path, suffix):
    real = write(tmp_path / "store" / f"v1{suffix}", [None])
    link = tmp_path / f"latest{suffix}"
    link.symlink_to(f"store/v1{suffix}")
    write(link, [None], append=True)
    assert link.is_symlink()
    assert len(anyrec.open(real)) == 2
    assert not list(tmp_path.glob("latest*.idx"))


def test_a_linked_data_file_leads_to_its_lmdb(tmp_path):
    real = write(tmp_path / "real.lmdb", [None])
    (tmp_path / "a.lmdb").mkdir()
    (tmp_path / "a.lmdb" / "data.mdb").symlink_to(real / "data.mdb")
    write(tmp_path / "a.lmdb", [None], append=True)
    assert len(anyrec.open(real)) == len(anyrec.open(tmp_path / "a.lmdb")) == 2
