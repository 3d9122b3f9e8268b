"""Bytes that stay in their file, so that a decoder can seek to the part that it needs."""

import io
from dataclasses import dataclass
from typing import BinaryIO

from anyrec.schema import Lazy
from anyrec.storage.file import File, Stream

BUFFER = 32 << 10
LARGE = 512 << 10  # a smaller file is read whole in less time than a decoder takes to seek in it


@dataclass(frozen=True)
class Stretch(Lazy):
    """A file, or an archive's member, that is not read yet."""

    file: File

    def __len__(self) -> int:
        return self.file.size

    def read(self) -> bytes:
        return self.file.read()


def stream_of(value: bytes | Stretch) -> BinaryIO:
    """Open a seekable stream with a position of its own."""
    if isinstance(value, Stretch):
        return io.BufferedReader(Stream(value.file), BUFFER)
    return io.BytesIO(value)
