"""Whatever stops a writer, the destination is absent, or old, or complete, and a rerun finishes the job."""

import gc
import shutil
import subprocess
import sys
from itertools import count

import numpy as np
import pytest

import anyrec
from tests.helpers import FORMATS, ROOT, assert_same, cli, files_in, picture_file, write_tree

pytestmark = pytest.mark.slow

every_format = pytest.mark.parametrize("suffix", FORMATS)


@pytest.fixture
def stopped():
    """Runs a command that gets a signal at its Nth step, and says whether it got that far."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, "-m", "tests.crash"], cwd=ROOT, **pipes) as server:

        def run(name, step, *command):
            print(name, step, *command, sep="\t", file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            assert status in (0, -9, 130)
            return status != 0

        yield run
        server.stdin.close()


def content(path):
    if not path.exists():
        return None
    ds = anyrec.open(path, mode="encoded")
    return list(ds.keys), list(ds), ds.classes


# Each format is killed at every step of a plain write. The variants share most of those steps, and so take strides.
@pytest.mark.parametrize(
    ("suffix", "name", "options", "stride"),
    [
        *((suffix, "SIGKILL", ["--overwrite"], 1) for suffix in FORMATS),
        *((suffix, "SIGKILL", ["--append"], 7) for suffix in FORMATS),
        *((suffix, "SIGINT", ["--overwrite"], 7) for suffix in FORMATS),
        (".lmdb", "SIGKILL", ["--overwrite", "--shards", "2"], 5),
        (".rec", "SIGKILL", ["--overwrite", "--shards", "2"], 7),
    ],
)
def test_a_signal_at_any_step(tmp_path, tree, stopped, suffix, name, options, stride):
    cli("pack", write_tree(tmp_path / "other", ["ant", "bee"], 1), tmp_path / "old" / f"a{suffix}")
    path, old = tmp_path / "out" / f"a{suffix}", content(tmp_path / "old" / f"a{suffix}")

    def reset():
        shutil.rmtree(path.parent, ignore_errors=True)
        shutil.copytree(tmp_path / "old", path.parent)

    reset()
    cli("pack", tree, path, *options)
    new, names = content(path), set(files_in(path.parent))
    for step in count(0, stride):
        reset()
        if not stopped(name, step, "pack", tree, path, *options):
            break
        found = content(path)
        assert found in (None, old, new)
        if found != new or "--append" not in options:
            cli("pack", tree, path, *options)
            assert (content(path), set(files_in(path.parent))) == (new, names)
        cli("verify", path)
    assert step > 20


@pytest.mark.parametrize(
    ("suffix", "options", "stride"),
    [
        (".rec", [], 1),
        (".lmdb", ["--dialect", "folder"], 5),
        (".h5", [], 5),
        (".mat", ["--shards", "2"], 11),
        (".rec", ["--split", "train=0.5,val=0.5"], 7),
    ],
)
def test_a_conversion_in_place_is_applied_once_wherever_it_is_killed(tmp_path, tree, stopped, suffix, options, stride):
    cli("pack", tree, tmp_path / "old" / f"a_train{suffix}")
    folder = tmp_path / "out"
    source = folder / f"a_train{suffix}"
    destination = folder / f"a{suffix}" if "--split" in options else source
    command = "convert", source, destination, "--overwrite", "--shuffle", *options

    def reset():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)

    def result():
        return {path.name: path.suffix == suffix and content(path) for path in folder.iterdir()}

    reset()
    cli(*command)
    expected = result()
    for step in count(0, stride):
        reset()
        if not stopped("SIGKILL", step, *command):
            break
        cli(*command)
        assert result() == expected
    assert step > 20


@every_format
def test_a_rerun_resumes_unless_the_sources_changed(tmp_path, stopped, suffix, caplog):
    tree, path = write_tree(tmp_path / "tree", each=20), tmp_path / f"a{suffix}"
    assert stopped("SIGKILL", 50, "pack", tree, path)
    cli("pack", tree, path)
    assert "resuming after" in caplog.text
    assert len(anyrec.open(path)) == 60
    assert stopped("SIGKILL", 50, "pack", tree, path, "--overwrite")
    (tree / "cat/0.jpg").write_bytes(picture_file(99, "JPEG"))
    cli("pack", tree, path, "--overwrite")
    assert "starting over" in caplog.text
    assert [sample["image"] for sample in content(path)[1]] == list(files_in(tree).values())


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@every_format
def test_a_full_disk(tmp_path, small_disk, suffix, monkeypatch):
    monkeypatch.setattr("anyrec.writing.draft.BLOCK_SAMPLES", 10)
    samples = [{"x": np.random.default_rng(at).random(2000)} for at in range(60)]
    with anyrec.Writer(source := tmp_path / "source.rec") as writer:
        for sample in samples:
            writer.write(sample)
    with anyrec.Writer(path := small_disk / f"a{suffix}") as writer:
        writer.write({"label": 1})
    for room in (0, 20, 200, 500, 900, 1500)[: 6 if suffix in (".h5", ".mat") else 5]:
        gc.collect()  # a replaced file takes room for as long as a dataset has it open
        (filler := small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - (room << 10)))
        old = content(path)
        message = cli("convert", source, path, "--overwrite", status=1).err
        assert "space" in message or "full" in message
        assert_same(content(path), old)
        filler.unlink()
        cli("convert", source, path, "--overwrite")
        assert_same(list(anyrec.open(path)), samples)
