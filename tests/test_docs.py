"""Runs each page's `python` and `sh` blocks in order, and the examples."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

from tests.helpers import FIXTURES, ROOT, cli, encoded, files_in, picture_file, write_lmdb, write_tree

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def make_what_the_pages_name():
    for name in files_in(write_tree(Path("pictures"))):
        (mask := Path("masks", name).with_suffix(".png")).parent.mkdir(parents=True, exist_ok=True)
        mask.write_bytes(encoded(np.ones((24, 32), np.uint8)))
    for at, name in enumerate(files_in(shutil.copytree("pictures", Path("others")))):
        Path("others", name).write_bytes(picture_file(100 + at))
    cli("pack", "pictures", "train.lmdb")
    cli("pack", "others", "test.rec")
    Path("list.csv").write_text("path,label\ncat/0.jpg,0\n")
    write_lmdb(Path("captions.lmdb"), {b"caption/0": b'{"text": "a cat"}'})
    copies = {
        "faces": "recordio/insightface_classic",
        "lq.lmdb": "lmdb/basicsr/data.lmdb",
        "gt.lmdb": "lmdb/basicsr/data.lmdb",
        "words/real": "lmdb/scene_text/data.lmdb",
        "arrow.lmdb": "lmdb/folder_arrow_2/data.lmdb",
        "dloc": "mat/dloc_short_names",
    }
    for name, case in copies.items():
        shutil.copytree(FIXTURES / case, name)
    for path, name in zip(sorted(Path("dloc").glob("*.mat")), "ab"):
        path.rename(f"dloc/{name}.mat")
    scipy.io.savemat("svhn.mat", {"X": np.zeros((32, 32, 3, 5), np.uint8), "y": np.ones((5, 1))})
    scipy.io.savemat("nyu.mat", {"images": np.zeros((4, 6, 3, 5), np.uint8), "depths": np.ones((4, 6, 5))})
    for name in "xy":
        with h5py.File(f"pcam_{name}.h5", "w") as file:
            file[name] = np.zeros((5, 2), np.uint8)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch, request):
    text, names = page.read_text(), {}
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        assert not anchor or re.search(f"(?mi)^#+ {anchor.replace('-', ' ')}$", linked.read_text())
    if "s3://" in text:
        request.getfixturevalue("s3").makedirs("my-bucket", exist_ok=True)
    monkeypatch.chdir(tmp_path)
    make_what_the_pages_name()
    shell = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shell |= {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_COUNT": "1"}
    for language, code in re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", text):
        if language == "python":
            exec(code, names)
        else:
            subprocess.run(["bash", "-ec", code], env=os.environ | shell, check=True)


def example(name, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, *map(str, arguments)], text=True)


def test_the_demo_loads_three_formats():
    assert re.findall(r"demo\.(\w+) +4000 samples", example("demo.py")) == ["lmdb", "rec", "mat"]


@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist")
def test_fashion_mnist_trains_alike_from_three_formats(tmp_path):
    output = example("fashion_mnist.py", tmp_path, "--limit", 3000)
    assert min(map(float, re.findall(r"accuracy ([\d.]+)%", output))) > 70 and "identical batches" in output
