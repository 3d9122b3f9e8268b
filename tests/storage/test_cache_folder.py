"""The cache under hard conditions: full disks, other nodes, few descriptors, no home, new code."""

import gc
import os
import resource
import shutil
import signal
import stat
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest

import anyrec
from anyrec.storage.cache import CODE_VERSION, decoder_versions
from tests.helpers import cli, flip_bit, python


def write(path, count=300, first=0, width=0):
    with anyrec.Writer(path, overwrite=True) as writer:
        for at in range(count):
            writer.write({"label": first + at, "data": bytes(width)})
    return path


def samples_entries(cache):
    return sorted(cache.glob("samples-*"))


@contextmanager
def limit(which, most):
    old = resource.getrlimit(which)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(which, (most, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, old)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_no_broken_entry(tmp_path, cache):
    path = write(tmp_path / "a.rec")
    with limit(resource.RLIMIT_FSIZE, 1000):
        assert anyrec.open(path).column("label")[299] == 299
        with pytest.raises(anyrec.StorageError, match="cannot build the cache.*larger disk"):
            anyrec.open(path, cache=True)
    assert not os.listdir(cache)
    assert anyrec.open(path, cache=True)[299]["label"] == 299


@pytest.mark.parametrize("harm", [Path.unlink, lambda p: os.truncate(p, 1), lambda p: p.write_text("[]"), "flip"])
def test_a_broken_entry_heals(tmp_path, cache, harm):
    path = write(tmp_path / "a.rec", 9, width=3)
    good = list(anyrec.open(path, cache=True))
    for file in sorted(cache.glob("*/*")):
        if harm == "flip" and file.stat().st_size:
            flip_bit(file, -1)
        elif harm != "flip":
            harm(file)
        cli("cache", "list")
        assert list(anyrec.open(path, cache=True)) == list(anyrec.open(path)) == good


def test_entries_may_be_cleared_while_they_are_in_use(tmp_path, cache):
    ds = anyrec.open(write(tmp_path / "a.rec", width=2000), cache=True)
    cli("cache", "clear")
    assert not os.listdir(cache)
    assert ds.read([5, 299])["data"] == [bytes(2000)] * 2
    assert ds.column("label").tolist() == list(range(300))


def test_old_versions_do_not_pile_up(tmp_path, cache):
    for turn in range(4):
        target = write(tmp_path / f"v{turn}" / "a.rec", 3, turn)
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(target.parent)
        assert anyrec.open(tmp_path / "current" / "a.rec", cache=True)[0]["label"] == turn
        write(target, 3, 50)
        assert anyrec.open(tmp_path / "current" / "a.rec", cache=True)[0]["label"] == 50
        assert len(samples_entries(cache)) == 1
        shutil.rmtree(target.parent)


def test_nodes_with_their_own_copy_keep_their_entries_while_recent_or_in_use(tmp_path, cache, monkeypatch):
    def run_on(node):
        monkeypatch.setattr("socket.gethostname", lambda: f"node{node}")
        ds = anyrec.open(write(tmp_path / "a.rec", first=node, width=2000), cache=True)
        assert ds[0]["label"] == node
        return ds

    running = run_on(0)
    run_on(1)
    run_on(2)
    assert len(samples_entries(cache)) == 3
    gc.collect()
    later = time.time() + 2 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    run_on(3)
    assert len(samples_entries(cache)) == 2
    cli("cache", "clear")
    assert len(samples_entries(cache)) == 1
    assert running[1]["label"] == 1


def test_new_code_reuses_no_entry_and_few_old_ones_stay(tmp_path, cache, monkeypatch):
    path = write(tmp_path / "a.rec", 3)
    seen = set()
    for turn in range(5):
        monkeypatch.setattr("anyrec.storage.cache.CODE_VERSION", str(turn))
        anyrec.open(path, cache=True)
        seen.update(cache.iterdir())
    assert len(seen) == 5
    assert len(samples_entries(cache)) == 3
    monkeypatch.setitem(decoder_versions(), "pillow", "99")
    anyrec.open(path, cache=True)
    assert set(samples_entries(cache)) - seen


def test_the_code_version_follows_the_files_of_an_install(tmp_path, monkeypatch):
    shutil.copytree(Path(anyrec.__file__).parent, tmp_path / "anyrec")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    show = "from anyrec.storage.cache import CODE_VERSION; print(CODE_VERSION)"
    assert python(show).strip() == CODE_VERSION
    with (tmp_path / "anyrec" / "formats" / "records.py").open("a") as stream:
        stream.write("FIXED = True\n")
    assert python(show).strip() != CODE_VERSION


@pytest.mark.slow
@pytest.mark.parametrize("cached", [False, True])
def test_many_files_and_fields_need_few_descriptors(tmp_path, monkeypatch, cached):
    monkeypatch.setattr("anyrec.storage.cache.MAPPED_ABOVE", 0)
    monkeypatch.setattr("anyrec.sources.cache.MAPPED_ABOVE", 0)
    monkeypatch.setattr("anyrec.storage.cache.sync", lambda *_: None)
    with h5py.File(tmp_path / "wide.h5", "w") as file:
        file.update({f"field{at}": np.arange(2) for at in range(70)})
    (tmp_path / "parts").mkdir()
    with h5py.File(tmp_path / "parts" / "0.h5", "w") as file:
        file.create_dataset("x", data=np.arange(2), chunks=(1,))
    for number in range(1, 70):
        os.link(tmp_path / "parts" / "0.h5", tmp_path / "parts" / f"{number}.h5")
    gc.collect()
    with limit(resource.RLIMIT_NOFILE, len(os.listdir("/dev/fd")) + 40):
        assert len(anyrec.open(tmp_path / "wide.h5", cache=cached)[1]) == 70
        ds = anyrec.open(tmp_path / "parts", cache=cached)
        assert sum(batch["x"].sum() for batch in anyrec.Loader(ds, 16, shuffle=True, threads=4)) == 70
        if not cached:
            cli("convert", tmp_path / "parts", tmp_path / "all.rec")


@pytest.mark.parametrize("home", [None, "/dev/null"])
def test_without_a_writable_home_the_cache_is_a_private_temporary_folder(tmp_path, monkeypatch, home):
    path = write(tmp_path / "a.rec", 2)
    for name in ("ANYREC_CACHE", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    if home:
        monkeypatch.setenv("HOME", home)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    open_to_all, link, private = (tmp_path / f"anyrec-cache-{os.geteuid()}-{number}" for number in range(3))
    open_to_all.mkdir()
    open_to_all.chmod(0o777)
    link.symlink_to(tmp_path)
    assert anyrec.open(path, cache=True)[1]["label"] == 1
    listed = cli("cache", "list", "--json").json
    assert listed["folder"] == str(private)
    assert listed["entries"]
    assert stat.S_IMODE(private.stat().st_mode) == 0o700


def test_a_url_is_no_cache_folder(tmp_path):
    with pytest.raises(anyrec.UsageError, match="local path"):
        anyrec.open(write(tmp_path / "a.rec", 2), cache="memory://bucket/cache")
