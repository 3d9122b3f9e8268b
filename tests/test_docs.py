"""Runs each page's `python`, `sh` and `console` blocks in order, and the examples."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.example_files import make_what_the_pages_name
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def check_output_shown(block, env):
    command, shown = block.removeprefix("$ ").split("\n", 1)
    done = subprocess.run(["bash", "-c", command], env=env, capture_output=True, text=True)
    assert doctest.OutputChecker().check_output(shown, done.stdout + done.stderr, doctest.ELLIPSIS), done


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, request):
    text, names = page.read_text(), {}
    if re.search(r"(?m)^(import|from) .*\btorch\b|anyrec\.torch|dropin\.dloc", text):
        pytest.importorskip("torch")
    if "s3://" in text:
        request.getfixturevalue("s3").makedirs("my-bucket", exist_ok=True)
    monkeypatch.chdir(tmp_path)
    make_what_the_pages_name()
    shell = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    shell |= {"SLURM_ARRAY_TASK_ID": "0", "SLURM_ARRAY_TASK_COUNT": "1"}
    for language, code in re.findall(r"(?ms)^```(python|sh|console)\n(.*?)^```", text):
        if language == "python":
            exec(code, names)
        elif language == "console":
            check_output_shown(code, os.environ | shell)
        else:
            subprocess.run(["bash", "-ec", code], env=os.environ | shell, check=True)


def example(name, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, *map(str, arguments)], text=True)


@pytest.mark.portable
def test_the_demo_loads_three_formats_and_trains():
    output = example("demo.py")
    assert re.findall(r"demo\.(\w+): (\d+) samples", output) == [("lmdb", "2000"), ("rec", "2000"), ("mat", "500")]
    assert int(re.findall(r"accuracy (\d+)%", output)[-1]) > 70


@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist")
def test_fashion_mnist_trains_alike_from_three_formats(tmp_path):
    output = example("fashion_mnist.py", tmp_path, "--limit", 3000)
    assert min(map(float, re.findall(r"accuracy ([\d.]+)%", output))) > 70
    assert "identical batches" in output
