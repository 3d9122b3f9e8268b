"""Runs the program with small blocks, and sends it a signal at its Nth step towards the disk.

Each line of input has the signal's name, N and the command, and runs in a fork, which spares the start of Python.
"""

import os
import signal
import sys
from functools import wraps
from importlib import import_module
from unittest import mock

import anyrec.formats.hdf5.writer
import anyrec.formats.lmdb.writer
import anyrec.writing.draft
import anyrec.writing.journal
from anyrec.cli.main import main
from anyrec.formats.registry import formats

STEPS = [
    *((os, name) for name in ("fsync", "rename", "replace", "unlink", "rmdir")),
    (anyrec.writing.draft.Draft, "add"),
    (anyrec.writing.journal.Journal, "_save"),
    (anyrec.formats.lmdb.writer, "put_all"),
    (anyrec.formats.hdf5.writer.Hdf5Sink, "fill"),
    (anyrec.formats.hdf5.writer.MatSink, "fill"),
]


def run(number, left, command):
    def counting(function):
        @wraps(function)
        def step(*arguments, **options):
            nonlocal left
            if (left := left - 1) == -1:
                os.kill(os.getpid(), number)
            return function(*arguments, **options)

        return step

    for owner, name in STEPS:
        setattr(owner, name, counting(getattr(owner, name)))
    mock.patch("anyrec.writing.draft.BLOCK_SAMPLES", 5).start()
    mock.patch("anyrec.jobs.builder.batch_size", lambda _: 2).start()
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as exit:
        os._exit(exit.code or 0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell turns it off for a job in the background
    for file_format in formats().values():
        file_format.dialects()
    for module in ("lmdb", "imagecodecs._png", "PIL.Image", "natsort"):
        import_module(module)
    for line in sys.stdin:
        name, count, *command = line.rstrip("\n").split("\t")
        if not (child := os.fork()):
            os.dup2(2, 1)
            run(signal.Signals[name], int(count), command)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
