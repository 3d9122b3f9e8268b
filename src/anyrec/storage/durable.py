"""Writes that survive a crash."""

import errno
import gc
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anyrec.storage.local import close_oldest
from anyrec.system import HAS_MODES, MOVES_OPEN_FILES, SYNCS_READERS, flush, is_held

HELD_SECONDS = 3  # virus scanners and indexers open each new file for a moment
PAUSE_SECONDS = 0.1


def sync(*paths: Path) -> None:
    """Force files, or a folder's list of names, to disk."""
    for path in paths:
        if SYNCS_READERS:
            descriptor = os.open(path, os.O_RDONLY)
        elif path.is_dir():
            continue
        else:
            descriptor = os.open(path, os.O_WRONLY)
        try:
            flush(descriptor)
        finally:
            os.close(descriptor)


def let_go(*paths: Path, seconds: float = HELD_SECONDS) -> None:
    """Make sure that files and folders can be moved or removed, or raise BlockingIOError.

    Where open files cannot, ours are closed. Their readers open them again, and notice if they were replaced.
    """
    if MOVES_OPEN_FILES:
        return
    found = [inner for path in paths if not path.is_symlink() for inner in (path, *path.rglob("*"))]
    held = [path for path in found if not path.is_symlink() and is_held(path)]  # a link's target stays as it is
    if held:
        gc.collect()  # a dataset that nobody has any more may still have maps
    deadline = time.monotonic() + seconds
    for path in held:
        close_oldest(keep=0)
        while is_held(path):
            if time.monotonic() >= deadline:
                reason = "it is open in a program, so it cannot be replaced or removed; close it there, and try again"
                raise BlockingIOError(errno.EAGAIN, reason, str(path))
            time.sleep(PAUSE_SECONDS)
            close_oldest(keep=0)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a stream whose content replaces `path`, and keeps its mode, when the block ends without an error."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as stream:
            with suppress(OSError):  # there is no old file, or this disk has no modes
                if HAS_MODES:
                    shutil.copymode(path, draft)
            yield stream
        sync(draft)
        let_go(draft, path)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)
