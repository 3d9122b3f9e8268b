"""Environments, workloads, and interleaved turns between contenders."""

import compileall
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

HERE = Path(__file__).parent
WORK = Path(os.environ.get("ANYREC_BENCH_WORK", HERE / "work")).absolute()
TORCH, OPENCV = "torch==2.13.0", "opencv-python-headless"
# name: (the Python that it needs, then each list of arguments to `pip install`)
ENVIRONMENTS = {
    "tools": (None, ["numpy", "pillow", "h5py", "matplotlib", "py-spy"], ["--no-deps", "scikit-image", "scikit-learn"]),
    "usual": (None, [TORCH, OPENCV, "lmdb", "h5py", "scipy"]),
    "spdl": (None, [TORCH, OPENCV, "lmdb", "spdl"]),
    "grain": (None, [TORCH, OPENCV, "grain", "array-record"]),
    "dali": (None, ["numpy", "nvidia-dali-cuda120"]),
    "ffcv": (
        None,
        [
            TORCH,
            OPENCV,
            "numba",
            "terminaltables",
            "pytorch_pfn_extras",
            "fastargs",
            "assertpy",
            "psutil",
            "tqdm",
            "pillow",
        ],
        ["--upgrade", "setuptools", "wheel"],
        ["--no-deps", "--no-build-isolation", "ffcv"],
    ),
    "vision": (None, ["torchvision", "pillow"]),
    "hub": (None, ["torchvision", "pillow", "webdataset", "datasets", "tfrecord"]),
    "mxnet": ("3.10", ["mxnet==1.9.1", "numpy<1.24", f"{OPENCV}<4.11"]),
    "packer": ("3.8", ["lmdb==1.2.1", "pyarrow==3.0.0", "numpy<1.21", f"{OPENCV}<4.6", "tqdm"]),
}


def isolate():
    """A cache folder of the benchmarks' own, and peers that call no server."""
    quiet = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
    os.environ.update(ANYREC_CACHE=str(WORK / "cache"), **quiet)
    compileall.compile_dir(HERE.parent / "src", quiet=1)  # as an install does


def sh(*command, **options):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL, **options)


def python_of(environment):
    """Builds the environment at first use. "anyrec" is the one that runs this script."""
    if environment == "anyrec":
        return sys.executable
    version, *installs = ENVIRONMENTS[environment]
    folder = WORK / "environments" / environment
    if not (folder / "done").exists():
        base = os.environ.get(f"PYTHON{version.replace('.', '')}", f"python{version}") if version else sys.executable
        sh(base, "-m", "venv", folder)
        for arguments in installs:
            sh(folder / "bin/pip", "install", "--quiet", *arguments)
        (folder / "done").touch()
    return folder / "bin/python"


def anyrec_command(*arguments):
    return [sys.executable, "-m", "anyrec", *arguments]


def made(name, make):
    """A workload, which `make(path)` writes once."""
    path, marker = WORK / "data" / name, WORK / "data" / f".{name}.done"
    if not marker.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(path)
        make(path)
        marker.touch()
    return path


def remove(*paths):
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def pictures(workload):
    return made(workload, lambda path: sh(python_of("tools"), HERE / "make_pictures.py", workload, path))


def packed(workload, suffix):
    return made(workload + suffix, lambda path: sh(*anyrec_command("pack", pictures(workload), path, "--overwrite")))


def dloc(layout):
    options = ["--layout", layout, "--dtype", "float64" if layout == "matlab" else "float32"]
    return made(f"dloc_{layout}.mat", lambda path: sh(python_of("tools"), HERE / "make_dloc.py", path, *options))


@contextmanager
def worker(environment, script, *arguments):
    """A contender in a process of its own. It is frozen between its turns, so it cannot work ahead in another's."""
    command = [python_of(environment), HERE / "contenders" / f"{script}.py", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), start_new_session=True, **pipes) as process:

        def turn():
            os.killpg(process.pid, signal.SIGCONT)
            print(file=process.stdin, flush=True)
            answer = next(line for line in process.stdout if line.startswith("{"))
            os.killpg(process.pid, signal.SIGSTOP)
            return json.loads(answer)

        try:
            turn()  # it prepares its files and picks its best setting
            yield turn
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def slow_server(folder):
    """Gives the address of a server for the folder's files, which S3's client is sent to as well."""
    command = [sys.executable, HERE / "contenders/slow_server.py", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        address = f"http://127.0.0.1:{server.stdout.readline().strip()}"
        os.environ.update(AWS_ENDPOINT_URL=address, AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none")
        try:
            yield address
        finally:
            server.kill()


def race(contenders, turns):
    """Each contender's results, from turns taken in rotation. A contender is a worker's arguments, or a function."""
    with ExitStack() as stack:
        runs = {name: c if callable(c) else stack.enter_context(worker(*c)) for name, c in contenders.items()}
        results = {name: [] for name in runs}
        for _ in range(turns):
            for name, run in runs.items():
                results[name].append(run())
    for name, found in results.items():
        rate, last = statistics.median(turn["rate"] for turn in found), found[-1]
        print(f"  {name:28} {rate:>12,.1f} a second  {last.get('setting', '')}", file=sys.stderr)
    return results


def process_turn(count, *command, before=lambda: None):
    """A turn that times a whole process, which handles `count` items."""

    def turn():
        before()
        os.sync()
        start = time.perf_counter()
        sh(*command, stderr=subprocess.DEVNULL)
        return {"rate": count / (time.perf_counter() - start)}

    return turn


def ratio(results, ours, theirs):
    """The median over the rounds, each of which compares turns that ran within seconds."""
    return statistics.median(one["rate"] / other["rate"] for one, other in zip(results[ours], results[theirs]))
