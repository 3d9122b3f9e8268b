"""Saves the samples of an HDF5 or MATLAB file that lie in valid chunks."""

import io
from typing import Any

from anyrec.errors import DataError
from anyrec.formats.hdf5.arrays import Hdf5Variable
from anyrec.formats.hdf5.packing import Unpacked
from anyrec.formats.hdf5.reader import Hdf5
from anyrec.formats.salvage import Salvage, SalvagedContainer
from anyrec.storage.file import File
from anyrec.storage.local import LocalFile

_PAST_ANY_END = 1 << 60


class _MaybeCut(LocalFile):
    """HDF5 refuses a whole file that is shorter than it should be. This one fails only the reads past its end."""

    def stream(self) -> io.BufferedReader:
        return _Endless(super().stream().detach())


class _Endless(io.BufferedReader):
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            return super().seek(_PAST_ANY_END)
        return super().seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        size = super().readinto(buffer)
        if size < len(buffer):
            raise DataError("the file is cut short")
        return size


def salvage(file: File, *, matlab: bool) -> Salvage:
    """Open the file so that only the reads of damaged or missing chunks fail."""
    if not file.remote:
        file = _MaybeCut(file.location)
    container = Hdf5(file, matlab=matlab)
    for _, variable in container.leaves():
        if isinstance(variable, Unpacked):
            variable = variable.packed
        if isinstance(variable, Hdf5Variable):
            variable.do_without_chunk_list()
    return SalvagedContainer(container)
