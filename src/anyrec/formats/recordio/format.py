"""RecordIO as a format. Its parts are imported when a file needs them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from anyrec.formats.base import IndexReport, RepairRequest, Salvage, WritableFormat
from anyrec.formats.dialect import Dialect
from anyrec.formats.record_sources import Raw
from anyrec.formats.recordio import writer
from anyrec.formats.recordio.frames import MAGIC_BYTES
from anyrec.formats.recordio.reader import RecordIO, index_name
from anyrec.metadata import SIDECAR_SUFFIX, Manifest, Metadata
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.storage.file import File
from anyrec.storage.naming import Naming, Sidecar
from anyrec.writing.sink import Sink


class RecordIOFormat(WritableFormat[RecordIO]):
    """MXNet's sequence of framed records, with an index beside it."""

    name = RecordIO.format
    naming = Naming(
        suffixes=("rec", r"part\d+", "pbr?"),
        sidecars=(Sidecar(".rec", "{name}" + SIDECAR_SUFFIX), Sidecar(".rec", "{stem}.idx")),
        shared_sidecars=("property",),
        other_files=(r".*\.(idx|lst|meta)",),
    )
    write_suffixes = (".rec",)
    repair_suffixes = (".rec",)

    def has_signature(self, start: bytes) -> bool:
        return start.startswith(MAGIC_BYTES)

    def may_be(self, file: File, start: bytes) -> bool:
        """Take an empty file for RecordIO only beside an empty index, since a failed download is empty too."""
        if start:
            return False
        index = file.sidecar(index_name)
        return index is not None and not index.size

    def open(self, file: File) -> RecordIO:
        return RecordIO(file)

    def open_with_index(self, file: File, index: File) -> RecordIO:
        return RecordIO(file, index)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.record_values import EncodedRecords
        from anyrec.formats.recordio.im2rec import Detection, Im2rec, SageMaker
        from anyrec.formats.recordio.insightface import InsightFace

        return [Detection(), EncodedRecords(), Im2rec(), InsightFace(), Raw(), SageMaker()]

    def check_detectable(self, container: RecordIO) -> None:
        writer.refuse_lost_sidecar(container)

    def check(self, container: RecordIO, options: Options) -> Iterator[str]:
        from anyrec.formats.recordio.indexing import index_against_data

        if not options.index:
            yield from index_against_data(container)

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        from anyrec.formats.recordio.repair import salvage

        return salvage(file, request)

    def build_index(self, file: File, target: Path | None, keys: Literal["count", "id"] | None) -> IndexReport:
        from anyrec.formats.recordio.indexing import build_index

        return build_index(file, target, keys)

    def sinks(self) -> Sequence[type[Sink]]:
        from anyrec.formats.recordio.insightface import InsightFaceSink

        return [writer.RecSink, InsightFaceSink]

    def read_metadata(self, container: RecordIO) -> Metadata | None:
        return Metadata.beside(container.file)

    def inline_fields(self, container: RecordIO, metadata: Metadata, options: Options) -> Source:
        return writer.Bodies(container.file, metadata, checksums=options.checksums)

    def open_written(self, container: RecordIO, metadata: Metadata, options: Options) -> tuple[str, Source]:
        writer.check_size(container.file, metadata.manifest)
        if not container.subset_is_meant:
            return super().open_written(container, metadata, options)
        name, source = super().open_written(writer.whole_of(container), metadata, options)
        return name, writer.subset_of(source, container, metadata)

    def index_keys(self, file: File, manifest: Manifest) -> Iterator[int | None]:
        if manifest.is_native:
            return writer.header_ids(file)
        return super().index_keys(file, manifest)
