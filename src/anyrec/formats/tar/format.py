"""Defines the format of tar files."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from anyrec.formats.base import RepairRequest, Salvage, SalvagedContainer, TreeFormat, WritableFormat
from anyrec.metadata import SIDECAR_SUFFIX, Metadata
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.storage.file import File
from anyrec.storage.naming import Naming, Sidecar
from anyrec.writing.sink import Sink

if TYPE_CHECKING:
    from anyrec.formats.tar.reader import Tar

MAGIC_AT = 257


class TarFormat(TreeFormat["Tar"], WritableFormat["Tar"]):
    """Files end to end, each behind a header."""

    name = "tar"
    naming = Naming(
        archives=(r".*\.(tar(\.gz|\.bz2|\.xz)?|tgz)",), sidecars=(Sidecar(".tar", "{name}" + SIDECAR_SUFFIX),)
    )
    write_suffixes = (".tar",)

    def may_be(self, file: File, start: bytes) -> bool:
        return bool(start) and file.peek(MAGIC_AT, 5) == b"ustar"

    def open(self, file: File) -> "Tar":
        from anyrec.formats.tar.reader import Tar

        return Tar(file)

    def check_detectable(self, container: "Tar") -> None:
        from anyrec.formats.tar.reader import refuse_lost_sidecar

        refuse_lost_sidecar(container)

    def check(self, container: "Tar", options: Options) -> Iterator[str]:
        len(container)  # which walks every header
        return iter(())

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        from anyrec.formats.tar.reader import Tar

        return SalvagedContainer(Tar(file, request.report.lost))

    def sinks(self) -> Sequence[type[Sink]]:
        from anyrec.formats.tar.writer import TarSink

        return [TarSink]

    def read_metadata(self, container: "Tar") -> Metadata | None:
        return Metadata.beside(container.file)

    def inline_fields(self, container: "Tar", metadata: Metadata, options: Options) -> Source:
        from anyrec.formats.tar.reader import WrittenFields

        return WrittenFields(container, metadata)
