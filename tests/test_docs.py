"""Runs each page's `python` and `sh` blocks in order, and the examples."""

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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch, request):
    text, names = page.read_text(), {}
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        assert not anchor or re.search(f"(?mi)^#+ {anchor.replace('-', ' ')}$", linked.read_text())
    if re.search(r"(?m)^(import|from) .*\btorch\b|anyrec\.torch|dropin\.dloc", text):
        pytest.importorskip("torch")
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
