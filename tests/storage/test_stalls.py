"""Nothing waits for ever: for a silent server, or for a lock that a fork or the collector has got in the way of."""

import gc
import signal
import subprocess
import sys
import time

import fsspec.implementations.local
import h5py
import numpy as np
import pytest

import anyrec
from tests.helpers import python
from tests.servers import http_server, stalled_loop

PROMPTLY = 15  # seconds on a busy machine; a silent server is given 60

pytestmark = [pytest.mark.slow, pytest.mark.timeout(90)]


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http_server(tmp_path) as server:
        yield server


@pytest.fixture
def shuffled(tmp_path):
    """An HDF5 file whose samples only h5py can read."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(800).reshape(40, 20), chunks=(1, 20), shuffle=True)
    return tmp_path / "a.h5"


@pytest.mark.parametrize(
    ("name", "action"),
    [
        ("numbered.rec", "ds[3]"),
        ("numbered.rec", "list(anyrec.Loader(ds, 4))"),
        ("a.h5", "list(anyrec.Loader(ds, 4, on_error='skip'))"),
        ("numbered.rec", "sys.argv[1:] = ['verify', sys.argv[1]]; main()"),
    ],
)
def test_ctrl_c_ends_a_wait_for_a_silent_server(web, numbered, shuffled, name, action):
    numbered(9)
    code = (
        "import anyrec, signal, sys; from anyrec.cli.main import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"ds = anyrec.open(sys.argv[1]); ds[0]; print(flush=True); input(); {action}"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code, f"{web.url}/{name}"], text=True, **pipes) as job:
        try:
            job.stdout.readline()
            web.silent.set()
            print(file=job.stdin, flush=True)
            assert web.stalled.wait(PROMPTLY)
            job.send_signal(signal.SIGINT)
            errors = job.communicate(timeout=PROMPTLY)[1]
        finally:
            job.kill()
    assert job.returncode in (130, -signal.SIGINT)
    assert "skipping" not in errors


@pytest.mark.parametrize("name", ["numbered.rec", "a.h5"])
def test_a_loop_is_left_at_once_and_the_next_one_works(web, numbered, shuffled, name):
    numbered(40)
    batches = stalled_loop(f"{web.url}/{name}", web)
    start = time.monotonic()
    batches.close()
    assert time.monotonic() - start < PROMPTLY
    web.silent.clear()
    assert len(list(anyrec.Loader(anyrec.open(f"{web.url}/{name}"), 20))) == 2
    assert gc.isenabled()


def test_a_loop_over_a_blocking_file_system_is_left_at_once(web, numbered, tmp_path):
    class Blocking(fsspec.implementations.local.LocalFileSystem):
        protocol = "blocking"

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("blocking://")

        def _open(self, *arguments, **options):
            web.answer(None, None)
            return super()._open(*arguments, **options)

    numbered(40)
    fsspec.register_implementation("blocking", Blocking, clobber=True)
    batches = stalled_loop(f"blocking://{tmp_path}/numbered.rec", web)
    start = time.monotonic()
    batches.close()
    assert time.monotonic() - start < PROMPTLY


def test_a_program_ends_though_its_loader_waits_for_the_server(tmp_path, numbered):
    numbered(40)
    code = """if True:
        import sys, pathlib
        from tests.servers import http_server, stalled_loop
        serving = http_server(pathlib.Path(sys.argv[1]))
        web = serving.__enter__()
        batches = stalled_loop(f"{web.url}/numbered.rec", web)
    """
    python(code, tmp_path, timeout=3 * PROMPTLY)


def test_a_dead_server_is_not_asked_for_every_range(web, tmp_path, monkeypatch):
    monkeypatch.setattr("anyrec.storage.filesystems.FIRST_WAIT", 0.001)
    monkeypatch.setattr("anyrec.storage.filesystems.TRIES", 1)
    monkeypatch.setattr("anyrec.storage.remote.MERGED_GAP", 0)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((2000, 8)), chunks=(1, 8))
    ds = anyrec.open(f"{web.url}/a.h5")
    ds[0]
    web.targets.clear()
    web.always = 503
    with pytest.raises(anyrec.StorageError, match="503"):
        ds.read(range(0, 2000, 2))
    assert len(web.targets) < 500  # of 1,000


def test_remote_hdf5_is_read_while_h5py_objects_are_collected(web, shuffled):
    code = """if True:
        import gc, sys, weakref, anyrec, h5py
        class Reader:
            def __init__(self):
                self.file, self.cycle = h5py.File(sys.argv[2]), self
            def __del__(self):
                self.file.close()
        ds = anyrec.open(sys.argv[1])
        gc.set_threshold(100)
        first = weakref.ref(Reader())
        for at in range(20):
            Reader()
            assert ds[at]["x"][0] == 20 * at
        for batch in anyrec.Loader(ds, 4, window_bytes=1):
            Reader()
        assert gc.isenabled()
        assert first() is None
        gc.disable()
        ds[0]
        assert not gc.isenabled()
    """
    python(code, f"{web.url}/a.h5", shuffled, timeout=4 * PROMPTLY)


FORK = """if True:
    import os, signal, sys, threading, time, anyrec
    importing = threading.Event()
    def slow_down(event, arguments):
        if event == "import" and sys.argv[2] in sys.modules and not importing.is_set():
            importing.set()
            time.sleep(0.3)
    sys.addaudithook(slow_down)
    threading.Thread(target=lambda: anyrec.open(sys.argv[1])[0]).start()
    assert importing.wait(30)
    child = os.fork()
    if not child:
        signal.alarm(30)
        anyrec.open(sys.argv[1])[1]
        os._exit(0)
    print(os.waitpid(child, 0)[1])
"""


@pytest.mark.parametrize("module", ["h5py", "h5py._hl", "aiohttp.client"])
def test_a_child_forked_during_an_import_can_read(web, shuffled, module):
    assert python(FORK, f"{web.url}/a.h5", module) == "0\n"


def test_a_fork_does_not_wait_for_the_import_of_the_users_own_module(tmp_path):
    (tmp_path / "training.py").write_text(
        "import os, threading\n"
        "thread = threading.Thread(target=lambda: os.fork() or os._exit(0))\n"
        "thread.start()\n"
        "thread.join()\n"
    )
    code = "import sys, anyrec; sys.path.append(sys.argv[1]); import training"
    python(code, tmp_path, timeout=PROMPTLY)


def test_a_child_forked_while_fsspec_holds_its_lock_can_read(web, numbered):
    numbered(9)
    code = """if True:
        import os, signal, sys, anyrec, fsspec.asyn
        ds = anyrec.open(sys.argv[1])
        fsspec.asyn.get_lock().acquire()
        if not os.fork():
            signal.alarm(15)
            sys.exit(ds[1]["label"] != 1)
        print(os.wait()[1])
    """
    assert python(code, f"{web.url}/numbered.rec", timeout=3 * PROMPTLY) == "0\n"


def test_a_child_that_exits_leaves_its_parents_connections_working(web, numbered):
    numbered(9)
    code = """if True:
        import os, sys, anyrec
        ds = anyrec.open(sys.argv[1])
        ds[0]
        if not os.fork():
            sys.exit(ds[1]["label"] != 1)
        print(os.wait()[1], ds[2]["label"])
    """
    assert python(code, f"{web.url}/numbered.rec", timeout=3 * PROMPTLY) == "0 2\n"


def test_a_child_forked_while_a_thread_is_inside_an_hdf5_file_exits_cleanly(shuffled):
    code = """if True:
        import os, sys, threading, anyrec
        variables, inside, forked = anyrec.arrays(sys.argv[1]), threading.Event(), threading.Event()
        def stay():
            with variables.opened():
                inside.set()
                forked.wait()
        threading.Thread(target=stay).start()
        inside.wait()
        if not os.fork():
            sys.exit(int(variables["x"][1, 0]) != 20)
        forked.set()
        print(os.wait()[1])
    """
    assert python(code, shuffled, timeout=3 * PROMPTLY) == "0\n"
