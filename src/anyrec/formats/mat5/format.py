"""Defines the format of MATLAB's files before v7.3."""

from collections.abc import Sequence

from anyrec.formats.arrays import Arrays
from anyrec.formats.base import Format
from anyrec.formats.dialect import Dialect
from anyrec.formats.dloc import DLoc
from anyrec.formats.variables import Variables
from anyrec.storage.file import File
from anyrec.storage.naming import Naming

V4_HEADER_BYTES = 20


class Mat5Format(Format[Variables]):
    """Keeps a sequence of variables, each perhaps compressed as a whole."""

    name = "mat-v5"
    naming = Naming(suffixes=("mat",))
    has_axes = True

    def has_signature(self, start: bytes) -> bool:
        return start[124:] in (b"\0\1IM", b"\1\0MI")

    def may_be(self, file: File, start: bytes) -> bool:
        """A v4 file has no signature. It starts with its first matrix's type, which is a small number."""
        header = start[:V4_HEADER_BYTES]
        return file.name.endswith(".mat") and len(header) == V4_HEADER_BYTES and 0 in header[:4] and any(header)

    def open(self, file: File) -> Variables:
        from anyrec.formats.mat5.reader import Mat5

        return Mat5(file)

    def dialects(self) -> Sequence[Dialect]:
        return [Arrays(), DLoc()]
