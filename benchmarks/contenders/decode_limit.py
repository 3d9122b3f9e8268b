"""Bare full decodes from memory on one thread, times the number of cores."""

import os
import sys
from pathlib import Path

import simplejpeg
from turns import listing, serve

tree = Path(sys.argv[1])
files = [(tree / path).read_bytes() for path, _ in listing(tree)[::2]]


def turn():
    for file in files:
        simplejpeg.decode_jpeg(file)
    return len(files) * len(os.sched_getaffinity(0))


serve(lambda _: turn)
