"""Runs the README's first example with the installed anyrec, on an LMDB that it packs in a temporary folder."""

import os
import re
import tempfile
from contextlib import chdir
from pathlib import Path

from PIL import Image

import anyrec

ROOT = Path(__file__).resolve().parent.parent

assert not Path(anyrec.__file__).is_relative_to(ROOT / "src"), "this is the checkout, not an install"
example = re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"))[1]

with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
    os.environ["ANYREC_CACHE"] = f"{scratch}/cache"
    for colour in ("red", "green", "blue"):
        Path("pictures", colour).mkdir(parents=True)
        Image.new("RGB", (320, 240), colour).save(f"pictures/{colour}/0.jpg")
    anyrec.pack("pictures", "train.lmdb")
    names = {}
    exec(example, names)

assert names["images"].shape == (3, 3, 224, 224)
assert sorted(names["labels"].tolist()) == [0, 1, 2]
print(f"The README's example runs on anyrec {anyrec.__version__}.")
