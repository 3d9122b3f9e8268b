"""Runs the demo or the tests, after installing what they need into .venv.

python run.py demo
python run.py test [pytest's options]
"""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = sysconfig.get_path("scripts", "venv", {"base": VENV})


def python(*arguments):
    status = subprocess.call([Path(SCRIPTS, "python"), *arguments], cwd=ROOT)
    if status:
        sys.exit(status)


def install(requirement):
    if not any(Path(SCRIPTS).glob("pip*")):
        venv.create(VENV, with_pip=True, symlinks=sys.platform != "win32")
    python("-m", "pip", "install", "--quiet", "--editable", requirement)


def portable_tests():
    """The other files need not even import without Linux."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return ["-m", "portable", *(path for path in files if "mark.portable" in path.read_text("utf-8"))]


def demo():
    install(".")
    python("examples/demo.py")


def test(options):
    install(".[test]")
    if sys.platform != "linux":
        options = [*portable_tests(), *options]
    python("-m", "pytest", "-n", "auto", *options)


if __name__ == "__main__":
    if sys.argv[1:] == ["demo"]:
        demo()
    elif sys.argv[1:2] == ["test"]:
        test(sys.argv[2:])
    else:
        sys.exit(__doc__)
