"""Writing, locking and caching keep their promises where open files stay put and ctime is the time of creation."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import lmdb
import numpy as np
import pytest

import anyrec
from tests.helpers import FORMATS, cli, data_file, picture_file, write, write_tree

pytestmark = pytest.mark.portable
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="other systems replace open files")

WRITER = """
import sys, time, anyrec, anyrec.writing.draft
anyrec.writing.draft.BLOCK_SAMPLES = 5
writer = anyrec.Writer(sys.argv[1], overwrite=True, job="numbers")
for at in range(23):
    writer.write({"data": b"\\r\\n\\x1a%d" % at, "label": at})
print("waiting", flush=True)
time.sleep(100)
"""
READER = """
import sys, time, anyrec
dataset = anyrec.open(sys.argv[1], cache=len(sys.argv) > 2)
dataset[0]
print("waiting", flush=True)
time.sleep(100)
"""


@pytest.fixture(params=FORMATS)
def path(request, tmp_path):
    if request.param == ".parquet":
        pytest.importorskip("pyarrow")
    (tmp_path / "data").mkdir()
    return tmp_path / "data" / f"a{request.param}"


@contextmanager
def killed_afterwards(code, *arguments):
    with subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().strip() == b"waiting"
            yield
        finally:
            process.kill()


def samples(numbers):
    """The values hold what a file in text mode would change, or end at."""
    return [{"data": b"\r\n\x1a%d" % at, "label": at} for at in numbers]


def read(path):
    return list(anyrec.open(path))


def hidden(folder):
    return [name for name in os.listdir(folder) if name.startswith(".")]


def cache_entries():
    return cli("cache", "list", "--json").json["entries"]


def large_array(path, value=1):
    np.save(path, np.full((4, 1 << 17), value, np.uint8))
    return path


@pytest.mark.slow
def test_a_killed_writer_leaves_the_old_data_and_no_lock_and_is_resumed(path):
    write(path, samples([7]))
    with killed_afterwards(WRITER, path), pytest.raises(anyrec.StorageError, match="another process"):
        anyrec.Writer(path, overwrite=True)
    assert read(path) == samples([7])
    assert sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file()) < 1 << 20
    with anyrec.Writer(path, overwrite=True, job="numbers") as writer:
        assert 15 <= writer.done <= 20
        for sample in samples(range(writer.done, 30)):
            writer.write(sample)
    assert read(path) == samples(range(30))
    assert not hidden(path.parent)


def test_an_open_dataset_is_overwritten_and_never_gives_the_new_samples(path):
    old = anyrec.open(write(path, samples([1, 2])))
    assert list(old) == samples([1, 2])
    write(path, samples([3, 4]), overwrite=True)
    assert read(path) == samples([3, 4])
    assert not hidden(path.parent)
    try:
        assert list(old) == samples([1, 2])
    except anyrec.StorageError as error:
        assert "changed after it was opened" in str(error)


def test_an_open_dataset_is_appended_to_and_converted_in_place(path):
    dataset = anyrec.open(write(path, samples([1, 2])))
    dataset[0]
    with anyrec.Writer(path, append=True) as writer:
        writer.write(samples([3])[0])
    anyrec.convert(anyrec.open(path)[1:], path, overwrite=True)
    assert read(path) == samples([2, 3])


def test_open_shards_are_overwritten(path, tmp_path):
    anyrec.convert(write(tmp_path / "old.rec", samples(range(4))), path, shards=2)
    old = anyrec.open(path)
    assert list(old) == samples(range(4))
    anyrec.convert(write(tmp_path / "new.rec", samples(range(6))), path, shards=3, overwrite=True)
    assert read(path) == samples(range(6))
    assert not hidden(path.parent)


def test_a_repair_replaces_an_open_dataset(path):
    source = write(path.with_stem("b"), samples([3, 4]))
    old = anyrec.open(write(path, samples([1])))
    old[0]
    anyrec.repair(source, path, overwrite=True)
    assert read(path) == samples([3, 4])


def test_the_index_of_an_open_dataset_is_written_again(tmp_path):
    dataset = anyrec.open(write(tmp_path / "a.rec", samples([1, 2])))
    dataset[0]
    index = (tmp_path / "a.idx").read_bytes()
    cli("index", tmp_path / "a.rec")
    assert (tmp_path / "a.idx").read_bytes() == index


@on_windows
@pytest.mark.slow
def test_data_that_another_process_reads_stays_whole(path):
    write(path, samples([1, 2]))
    with killed_afterwards(READER, path):
        with pytest.raises(anyrec.StorageError, match="is open in a program"):
            write(path, samples([3]), overwrite=True)
        assert read(path) == samples([1, 2])
    assert read(path) == samples([1, 2])
    assert not hidden(path.parent)


@on_windows
def test_a_read_only_file_stays_whole(tmp_path):
    path = write(tmp_path / "a.rec", samples([1]))
    path.chmod(0o444)
    with suppress(PermissionError), path.open("ab"):
        pytest.skip("this user may write any file")
    with pytest.raises(anyrec.StorageError, match=r"a\.rec"):
        write(path, samples([3]), overwrite=True)
    assert read(path) == samples([1])
    assert not hidden(tmp_path)


def test_threads_read_one_file_at_their_own_offsets(tmp_path):
    dataset = anyrec.open(write(tmp_path / "a.rec", samples(range(500))))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(dataset.__getitem__, range(500))) == samples(range(500))


@pytest.mark.parametrize("size", [1, 2100, 100_000])
def test_an_lmdb_is_no_larger_than_its_pages(tmp_path, size):
    count = min(5000, 4_000_000 // size)
    path = write(tmp_path / "a.lmdb", [{"data": bytes(size)}] * count)
    on_disk = data_file(path).stat().st_size
    assert read(path) == [{"data": bytes(size)}] * count
    with lmdb.open(str(path), readonly=True, lock=False) as env:
        assert on_disk <= (env.info()["last_pgno"] + 1) * env.stat()["psize"]


def test_an_edit_that_keeps_size_and_time_is_not_served_from_the_cache(tmp_path):
    path = large_array(tmp_path / "a.npy")
    old = anyrec.open(path, cache=True)
    assert old[0]["data"][0] == 1
    before = path.stat()
    time.sleep(0.05)
    large_array(path, 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert anyrec.open(path, cache=True)[0]["data"][0] == 2
    assert old[0]["data"][0] == 1


def test_a_file_added_to_a_folder_whose_time_is_kept_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.storage.paths.SETTLED_NS", 0)
    root = write_tree(tmp_path / "tree")
    count = len(anyrec.open(root))
    before = (root / "cat").stat()
    time.sleep(0.05)
    (root / "cat" / "new.png").write_bytes(picture_file(0))
    os.utime(root / "cat", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len(anyrec.open(root)) == count + 1


def test_clearing_the_cache_spares_its_reader_and_later_leaves_nothing(tmp_path, cache):
    dataset = anyrec.open(large_array(tmp_path / "a.npy"), cache=True)
    dataset[0]
    cli("cache", "clear")
    assert dataset[3]["data"].all()
    del dataset
    cli("cache", "clear")
    assert not os.listdir(cache)


@on_windows
def test_an_entry_stays_until_its_reader_is_killed(tmp_path):
    with killed_afterwards(READER, large_array(tmp_path / "a.npy"), "cached"):
        cli("cache", "clear")
        assert cache_entries()
    cli("cache", "clear")
    assert not cache_entries()


@on_windows
def test_a_temporary_folder_serves_as_cache_only_within_the_home(tmp_path, monkeypatch):
    monkeypatch.delenv("ANYREC_CACHE")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda _: "nowhere")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    assert os.path.samefile(cli("cache", "list", "--json").json["folder"], tmp_path / "anyrec-cache")
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    with pytest.raises(anyrec.StorageError, match="ANYREC_CACHE"):
        anyrec.open(large_array(tmp_path / "a.npy"), cache=True)[0]


def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    synced = []
    with anyrec.Writer(tmp_path / "a.rec") as writer:
        writer.write(samples([1])[0])
        monkeypatch.setattr("anyrec.system.sys", type("sys", (), {"platform": "darwin", "maxsize": sys.maxsize}))
        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", lambda number, command: synced.append((os.fstat(number).st_ino, command)))
    assert ((tmp_path / "a.rec").stat().st_ino, 51) in synced
