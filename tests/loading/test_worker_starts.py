"""Workers inherit no held lock and no garbage, take only the memory that they need, and are gone after the loop."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import tracemalloc
from itertools import count, islice
from pathlib import Path

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyrec
from tests.helpers import assert_same, python
from tests.servers import http_server, stalled_loop

pytestmark = [pytest.mark.timeout(60), pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


class Labels(anyrec.Source):
    schema = {"label": anyrec.Field("number", "int64")}

    def __len__(self):
        return 32

    def fetch(self, positions, fields, pool):
        return {"label": positions}


@pytest.fixture
def labels():
    return anyrec.Dataset(Labels())


def makers(ds, transform=dict, workers=2):
    """Return the processes that make an epoch's samples."""
    loader = anyrec.Loader(ds, 2, workers=workers, transform=lambda sample: transform(sample) | {"pid": os.getpid()})
    return {pid for batch in loader for pid in batch["pid"].tolist()}


@pytest.mark.parametrize("is_consumed_meanwhile", [False, True])
def test_a_worker_inherits_no_lock_that_another_loader_holds(labels, is_consumed_meanwhile):
    lock = threading.Lock()
    done = threading.Event()

    def hold(sample):
        with lock:
            time.sleep(0.003)
        return sample

    def train():
        while not done.is_set():
            list(training)

    def validate():
        assert os.getpid() not in makers(labels[:4], lambda _: {"sound": 1 / (not lock.locked())})

    training = anyrec.Loader(labels.map(hold), 8, threads=2)
    if is_consumed_meanwhile:
        len(training.dataset.source.schema)  # which calls the function on this thread
        thread = threading.Thread(target=train)
        thread.start()
        try:
            for _ in range(3):
                time.sleep(0.02)
                validate()
        finally:
            done.set()
            thread.join()
    else:
        for _ in training:
            validate()


@pytest.mark.parametrize(("option", "workers"), [("map", 0), ("map", 2), ("transform", 0), ("transform", 2)])
def test_a_loader_runs_inside_the_function_of_another(labels, option, workers):
    def draws(_):
        inner = anyrec.Loader(labels[:4], 2, workers=1, transform=lambda _: {"draw": np.random.rand()})
        return {"draws": np.concatenate([batch["draw"] for batch in inner])}

    if option == "map":
        outer = anyrec.Loader(labels[:12].map(draws), 2, threads=2, workers=workers)
    else:
        outer = anyrec.Loader(labels[:12], 2, transform=draws, workers=workers)
    assert [row.tolist() for batch in outer for row in batch["draws"]] == [draws(None)["draws"].tolist()] * 12


@pytest.fixture
def stuck(labels):
    """A loop whose thread is inside a function that does not return."""
    entered, released = threading.Event(), threading.Event()

    def wait(sample):
        if sample["label"] == 16:
            entered.set()
            released.wait()
        return sample

    waiting = labels.map(wait)
    list(waiting[:8])  # the first calls take turns, so one that is stuck would hold up the others
    batches = iter(anyrec.Loader(waiting, 16, threads=2))
    next(batches)
    entered.wait()
    yield
    released.set()
    assert len(list(batches)) == 1


def test_beside_a_stuck_function_the_same_batches_come_without_workers(labels, request, monkeypatch, caplog):
    def epoch():
        return list(anyrec.Loader(labels.map(lambda _: {"draw": np.random.rand()}), 4, workers=2))

    wanted = epoch()
    request.getfixturevalue("stuck")
    monkeypatch.setattr("anyrec.storage.workarounds.MAX_WAIT_FOR_JOBS", 0.05)
    assert_same(epoch(), wanted)
    assert "without them" in caplog.text


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_ctrl_c_ends_the_wait_for_other_threads(labels, stuck, ctrl_c):
    threading.Timer(0.1, ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        makers(labels)
    assert gc.isenabled()
    assert len(list(anyrec.Loader(labels, 16))) == 2


@pytest.mark.slow
def test_workers_start_while_another_loader_waits_for_a_server(labels, numbered, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    numbered(40)
    with http_server(tmp_path) as web:
        batches = stalled_loop(f"{web.url}/numbered.rec", web)
        assert os.getpid() not in makers(labels)
        batches.close()


@pytest.mark.slow
def test_a_loop_runs_while_another_waits_for_a_server_inside_h5py(labels, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("anyrec.storage.workarounds.MAX_WAIT_FOR_JOBS", 0.2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(800).reshape(40, 20), chunks=(1, 20), shuffle=True)
    with http_server(tmp_path) as web:
        batches = stalled_loop(f"{web.url}/a.h5", web)
        assert makers(labels)
        batches.close()


def test_workers_start_while_another_loader_waits_for_its_own(labels):
    for _ in anyrec.Loader(labels, 1, workers=1, transform=lambda sample: time.sleep(99 * sample["label"]) or sample):
        assert os.getpid() not in makers(labels)
        break


@pytest.mark.slow
def test_ctrl_c_at_any_call_leaves_no_worker(labels, ctrl_c):
    owner = os.getpid()

    def interrupt_at(moment):
        calls = count()

        def trace(frame, *_):
            is_ours = "anyrec/loading" in frame.f_code.co_filename or "popen_fork" in frame.f_code.co_filename
            is_closing = frame.f_code.co_name in ("_from_workers", "_ctrl_c_put_off")  # Python takes no signal there
            if os.getpid() == owner and is_ours and not is_closing and next(calls) == moment:
                ctrl_c()

        return trace

    loader = anyrec.Loader(labels[:2], 1, workers=2)
    before = psutil.Process().children()
    tracer = sys.gettrace()
    for moment in count():
        sys.settrace(interrupt_at(moment))
        try:
            list(loader)
            break
        except KeyboardInterrupt:
            sys.settrace(tracer)
            assert psutil.Process().children() == before
        finally:
            sys.settrace(tracer)
    assert moment > 20


def test_workers_leave_the_garbage_of_their_parent_alone(labels):
    finalised_in = multiprocessing.Value("i", 0)

    class Resource:
        def __del__(self):
            finalised_in.value = os.getpid()

    gc.disable()
    try:
        resource = Resource()
        resource.cycle = resource
        del resource
        makers(labels[:1], lambda _: {"collected": gc.collect()})
        assert finalised_in.value == 0
    finally:
        gc.enable()
    gc.collect()
    assert finalised_in.value == os.getpid()


def test_workers_collect_their_own_garbage(labels):
    assert all(anyrec.Loader(labels, 16, workers=1, collate=lambda _: gc.isenabled()))


def shared_bytes():
    spans = [line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:anyrec" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in (span.split("-") for span in spans))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="finds the memory by the name of its memfd")
@pytest.mark.parametrize("fails", [False, True])
def test_shared_memory_fits_the_batches_and_only_a_kept_one_outlives_the_loop(labels, fails):
    def transform(sample):
        return {"x": np.full(1 << 20, sample["label"], np.uint8), "sound": 1 / (sample["label"] != 31 or not fails)}

    gc.collect()
    before = shared_bytes()
    files = psutil.Process().num_fds()
    loader = anyrec.Loader(labels, 1, transform=transform, workers=2)
    errors = []
    try:
        for step, batch in enumerate(loader):
            assert 1 << 20 < shared_bytes() - before < 16 << 20
            if step == 5:
                kept = batch
    except ZeroDivisionError as error:
        errors.append(error)  # with its frames
    del batch
    assert len(errors) == fails
    assert shared_bytes() - before < 4 << 20
    assert psutil.Process().num_fds() <= files
    list(anyrec.Loader(labels[:31], 1, transform=transform, workers=2))
    assert (kept["x"] == 5).all()
    del kept
    assert shared_bytes() - before < 2 << 20


@pytest.mark.slow
def test_workers_run_under_a_limit_on_addresses(numbered):
    code = """if True:
        import anyrec, psutil, resource, sys
        loader = anyrec.Loader(anyrec.open(sys.argv[1]), 2, workers=8)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 30), -1))
        for batch in loader:
            bytes(512 << 20)
    """
    python(code, numbered(32).source.info.name)


def test_a_default_timeout_for_sockets_does_not_end_workers(labels):
    socket.setdefaulttimeout(0.001)
    try:
        assert len([time.sleep(0.02) for _ in anyrec.Loader(labels[:8], 1, workers=1, transform=dict)]) == 8
    finally:
        socket.setdefaulttimeout(None)


@pytest.fixture(scope="module")
def chunked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chunked")
    values = np.random.default_rng(0).random((800, 500))
    pq.write_table(pa.table({"x": list(values)}), folder / "a.parquet", row_group_size=200, use_dictionary=False)
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(200, 500), compression="gzip", compression_opts=1)
    return folder, values


@pytest.mark.parametrize("name", ["a.parquet", "a.h5"])
@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_workers_together_read_shared_chunks_once(chunked, name, shuffle, is_mapped, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    folder, values = chunked
    with http_server(folder) as server:
        ds = anyrec.open(f"{server.url}/{name}")
        if is_mapped:
            ds = ds.map(dict)
        loader = anyrec.Loader(ds, 50, shuffle=shuffle, workers=4, transform=dict, with_index=True)
        ds[0]
        server.ranges.clear()
        assert all((batch["x"] == values[batch["index"]]).all() for batch in loader)
    assert sum(end - start for _, start, end in server.ranges) < 1.6 * (folder / name).stat().st_size


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("workers", [0, 2])
def test_windows_over_many_shards_keep_to_the_budget(tmp_path, shuffle, workers):
    for number in range(16):
        with h5py.File(tmp_path / f"part-{number}.h5", "w") as file:
            file.create_dataset("x", data=np.ones((130 + number, 4096), "f4"), chunks=(50, 4096), compression="gzip")
    budget = 8 << 20
    loader = anyrec.Loader(anyrec.open(tmp_path), 8, shuffle=shuffle, workers=workers, window_bytes=budget)
    tracemalloc.start()
    try:
        held = [tracemalloc.get_traced_memory()[0] for _ in loader]
    finally:
        tracemalloc.stop()
    assert np.median(held) < 1.5 * budget
    assert held[-1] < 1.5 * budget


@pytest.mark.slow
def test_many_cores_get_processes_of_threads_and_the_same_batches(tree):
    pictures = anyrec.open(tree)
    many = pictures.select(np.arange(16_384) % len(pictures))
    options = {"shuffle": True, "ops": {"image": anyrec.ops.RandomResizedCrop(16)}}
    loaders = [anyrec.Loader(many, 512, threads=cores, **options) for cores in (4, 10)]
    assert [loader.workers for loader in loaders] == [0, 3]
    assert_same(*(list(islice(loader, 8)) for loader in loaders))
    assert not anyrec.Loader(pictures, 4, threads=10, **options).workers
    assert not anyrec.Loader(many.map(dict), 4, threads=10, **options).workers
