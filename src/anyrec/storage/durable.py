"""Writes that survive a crash, and locks that a crash releases."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anyrec.system import WINDOWS
from anyrec.system import locked as locked


def sync(*paths: Path) -> None:
    """Force files, or a folder's list of names, to disk."""
    for path in paths:
        if WINDOWS and path.is_dir():
            continue
        descriptor = os.open(path, os.O_RDWR if WINDOWS else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a stream whose content replaces `path`, and keeps its mode, when the block ends without an error."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as stream:
            with suppress(OSError):  # there is no old file, or this disk has no modes
                shutil.copymode(path, draft)
            yield stream
        sync(draft)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)
