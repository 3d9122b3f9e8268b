"""Reports on a console that is not UTF-8, such as piped output on Windows."""

import os
import subprocess
import sys

import pytest

from tests.helpers import write_tree


@pytest.mark.slow
@pytest.mark.portable
@pytest.mark.parametrize("command", ["info", "audit"])
def test_a_report_survives_a_name_that_the_console_cannot_show(tmp_path, command):
    root = write_tree(tmp_path / "pets", ("dog", "猫"))
    variables = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-m", "anyrec", command, root], capture_output=True, env=variables)
    assert done.returncode == 0, done.stderr
    assert done.stdout
