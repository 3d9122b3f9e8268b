"""What pip installs on each system, and what anyrec does when the fast resizer is of no use."""

import os
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT, picture_file, python, write

RESIZE = """
import sys, anyrec
loader = anyrec.Loader(anyrec.open(sys.argv[1]), 1, ops={"image": anyrec.ops.Resize((5, 7))})
print(next(iter(loader))["image"].shape)
"""


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("win32", "AMD64", True),
        ("win32", "ARM64", False),
        ("darwin", "arm64", True),
        ("darwin", "x86_64", True),
        ("linux", "x86_64", True),
        ("linux", "aarch64", False),
    ],
)
def test_the_fast_resizer_is_required_where_it_has_a_wheel(system, machine, has_wheel):
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    (resizer,) = [line for line in map(Requirement, lines) if line.name == "cykooz.resizer"]
    assert resizer.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == has_wheel


@pytest.mark.portable
def test_a_resizer_that_fails_to_load_gives_way_to_pillow(tmp_path):
    path = write(tmp_path / "a.rec", [{"image": picture_file(0)}])
    (tmp_path / "cykooz_resizer.py").write_text("raise ImportError('DLL load failed')")
    folders = os.pathsep.join([str(tmp_path), str(ROOT / "src")])
    assert python(RESIZE, path, env=os.environ | {"PYTHONPATH": folders}) == "(1, 5, 7, 3)\n"
