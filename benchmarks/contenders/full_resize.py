"""Full decodes of large JPEGs from memory, each with an antialiased resize, on one thread, times the cores."""

import os
import sys
from pathlib import Path

import simplejpeg
from turns import SIZE, listing, serve

from anyrec.imaging.canvas import resize

tree = Path(sys.argv[1])
files = [(tree / path).read_bytes() for path, _ in listing(tree)[::2]]


def turn():
    for file in files:
        resize(simplejpeg.decode_jpeg(file), SIZE, SIZE, "bilinear")
    return len(files) * len(os.sched_getaffinity(0))


serve(lambda _: turn)
