"""Checks what a user's type checker makes of anyrec, and that the lazy names are there at run time."""

import re
import subprocess
import sys

import pytest

import anyrec
from tests.helpers import ROOT, python

pytestmark = pytest.mark.slow

PROGRAM = """
import torch

import anyrec

ds = anyrec.open("train.lmdb")
torch.utils.data.DataLoader(ds, 4, sampler=anyrec.torch.Sampler(ds, shuffle=True))
anyrec.torch.Loader(ds, 4, shuffle=True, ops={"image": [anyrec.ops.Resize(8), anyrec.ops.CenterCrop(4)]})
version: str = anyrec.__version__
anyrec.dropin.MXRecordIO("train.rec", "r")
anyrec.Loadr(ds, 4)  # error: attr-defined
anyrec.torch.Loader(ds, 4, shufle=True)  # error: call-arg
ds.colum("label")  # error: attr-defined
ds + ds  # error: misc
"""


@pytest.mark.slow
def test_mypy_accepts_a_right_program_and_finds_its_slips(tmp_path):
    pytest.importorskip("mypy")
    pytest.importorskip("torch")
    program = PROGRAM + "".join(f"anyrec.{name}\n" for name in anyrec.__all__)
    (tmp_path / "program.py").write_text(program)
    # With the project's own settings and files, the cache of its last check spares this one from reading torch.
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py", "src"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = re.findall(r"(?m)program\.py:(\d+): error: .*\[([\w-]+)\]$", output)
    lines = enumerate(program.splitlines(), 1)
    assert found == [(str(number), line.split()[-1]) for number, line in lines if "# error" in line], output


@pytest.mark.slow
def test_every_public_name_is_listed_and_documented_without_torch():
    code = """
import pydoc, sys
sys.modules["torch"] = None
import anyrec
assert not any(module.startswith("anyrec.tools") for module in sys.modules)
assert {*anyrec.__all__, "__version__"} <= set(dir(anyrec))
from anyrec import *
print(pydoc.plain(pydoc.render_doc(anyrec)))
"""
    manual = python(code)
    for name in set(anyrec.__all__) - {"ops", "roles", "samplers"}:
        assert re.search(rf"(?m)^    (class )?{name}\(", manual), name
    assert anyrec.__version__ in manual
