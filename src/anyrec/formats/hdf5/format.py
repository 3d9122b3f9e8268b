"""Defines the formats HDF5 and MATLAB v7.3. h5py is imported only when a file needs it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from anyrec.formats.arrays import Arrays
from anyrec.formats.base import RepairRequest, Salvage, WritableFormat
from anyrec.formats.dialect import Dialect, Imposed
from anyrec.formats.dloc import DLoc
from anyrec.formats.variables import Variable
from anyrec.metadata import Metadata
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.storage.file import File
from anyrec.storage.naming import Naming
from anyrec.writing.sink import Sink

if TYPE_CHECKING:
    from anyrec.formats.hdf5.reader import Hdf5

SIGNATURE = b"\x89HDF\r\n\x1a\n"
USER_BLOCK_SIZES = [512 << doublings for doublings in range(12)]


class _Hdf5Based(WritableFormat["Hdf5"]):
    has_axes = True
    is_matlab: bool

    def open(self, file: File) -> "Hdf5":
        from anyrec.formats.hdf5.reader import Hdf5

        return Hdf5(file, matlab=self.is_matlab)

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        from anyrec.formats.hdf5.reader import salvage

        return salvage(file, matlab=self.is_matlab)

    def read_metadata(self, container: "Hdf5") -> Metadata | None:
        from anyrec.formats.hdf5.writer import read_metadata

        return read_metadata(container)

    def inline_fields(self, container: "Hdf5", metadata: Metadata, options: Options) -> Source:
        from anyrec.formats.hdf5.writer import InlineFields

        return InlineFields(container, metadata)


class Hdf5Format(_Hdf5Based):
    """Keeps named arrays in groups."""

    name = "hdf5"
    naming = Naming(suffixes=("h5", "hdf5?", "nc4?"))
    write_suffixes = (".h5", ".hdf5")
    is_matlab = False

    def has_signature(self, start: bytes) -> bool:
        return start.startswith(SIGNATURE)

    def may_be(self, file: File, start: bytes) -> bool:
        return any(file.peek(offset, len(SIGNATURE)) == SIGNATURE for offset in USER_BLOCK_SIZES)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.hdf5.paths import GroupsDialect, PathTemplate

        return [Arrays(), DLoc(), GroupsDialect(), PathTemplate()]

    def dialects_for(self, container: "Hdf5", options: Options) -> Sequence[Dialect]:
        arrays, dloc, groups, template = self.dialects()
        if options.pattern:
            return [Imposed(template, "the caller gave a pattern")]
        if options.sample_axis == "file":
            return [arrays]
        names_variables = any(isinstance(container.member(name), Variable) for name in options.fields or ())
        # Listing every path takes long where each sample has a group.
        if options.sample_axis is not None or names_variables or groups.detect(container):
            return [arrays, dloc, groups]
        return [arrays, dloc, template]

    def sinks(self) -> Sequence[type[Sink]]:
        from anyrec.formats.hdf5.writer import Hdf5Sink

        return [Hdf5Sink]


class Mat73Format(_Hdf5Based):
    """Keeps MATLAB's variables in an HDF5 file, behind a header of its own."""

    name = "mat-v7.3"
    naming = Naming(suffixes=("mat",))
    write_suffixes = (".mat",)
    is_matlab = True

    def has_signature(self, start: bytes) -> bool:
        return start[124:] in (b"\0\2IM", b"\2\0MI")

    def dialects(self) -> Sequence[Dialect]:
        return [Arrays(), DLoc()]

    def sinks(self) -> Sequence[type[Sink]]:
        from anyrec.formats.hdf5.writer import MatSink

        return [MatSink]
