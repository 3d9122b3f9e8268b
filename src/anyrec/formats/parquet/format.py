"""Defines the format Parquet. pyarrow is imported only when a file needs it."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from anyrec.errors import UsageError
from anyrec.formats.base import WritableFormat
from anyrec.formats.dialect import Dialect
from anyrec.metadata import SIDECAR_SUFFIX, Metadata
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.storage.file import File
from anyrec.storage.naming import Naming, Sidecar
from anyrec.writing.sink import Sink

if TYPE_CHECKING:
    from anyrec.formats.parquet.reader import Parquet


def _require_pyarrow() -> None:
    if find_spec("pyarrow") is None:
        raise UsageError("Parquet needs pyarrow; install anyrec[parquet]")


class ParquetFormat(WritableFormat["Parquet"]):
    """A table in groups of rows, each of which is stored column by column."""

    name = "parquet"
    naming = Naming(archives=(r".*\.(parquet|pq)",), sidecars=(Sidecar(".parquet", "{name}" + SIDECAR_SUFFIX),))
    write_suffixes = (".parquet",)

    def has_signature(self, start: bytes) -> bool:
        return start.startswith((b"PAR1", b"PARE"))  # the second has an encrypted footer

    def open(self, file: File) -> "Parquet":
        _require_pyarrow()
        from anyrec.formats.parquet.reader import Parquet

        return Parquet(file)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.parquet.written import ParquetColumns

        return [ParquetColumns()]

    def dialects_for(self, container: "Parquet", options: Options) -> Sequence[Dialect]:
        from anyrec.formats.parquet.written import check_knows_masks

        check_knows_masks(container, options)
        return self.dialects()

    def check(self, container: "Parquet", options: Options) -> Iterator[str]:
        if self.read_metadata(container) is None:
            return iter(())  # reading the samples checks every page
        return self.open(container.file).damaged_groups()

    def sinks(self) -> Sequence[type[Sink]]:
        _require_pyarrow()
        from anyrec.formats.parquet.writer import ParquetSink

        return [ParquetSink]

    def read_metadata(self, container: "Parquet") -> Metadata | None:
        return Metadata.beside(container.file)

    def inline_fields(self, container: "Parquet", metadata: Metadata, options: Options) -> Source:
        from anyrec.formats.parquet.written import written_fields

        return written_fields(container, metadata.manifest)
