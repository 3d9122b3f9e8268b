"""LMDB as a format. Its parts are imported when a file needs them."""

from collections.abc import Iterator, Sequence

from anyrec.formats.base import RepairRequest, Salvage, WritableFormat
from anyrec.formats.dialect import Dialect, Imposed
from anyrec.formats.lmdb import writer
from anyrec.formats.lmdb.pages import is_lmdb
from anyrec.formats.lmdb.reader import DATA_NAME, REPAIR_NOTE, Lmdb
from anyrec.formats.record_sources import Raw
from anyrec.metadata import SIDECAR_SUFFIX, Metadata
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.storage.file import File
from anyrec.storage.naming import Naming
from anyrec.writing.sink import Sink


class LmdbFormat(WritableFormat[Lmdb]):
    """A database of keys and values, in a folder or as a single file."""

    name = Lmdb.format
    naming = Naming(
        suffixes=("lmdb", "aselmdb", "mdb"),
        other_files=(r".*-lock", r"lock\.mdb", r"meta_info\.\w+"),
        folder_data=(DATA_NAME,),
        folder_files=("lock.mdb", DATA_NAME + SIDECAR_SUFFIX, "meta_info.txt", "meta_info.pkl", REPAIR_NOTE),
        locks=("lock.mdb",),
    )
    write_suffixes = (".lmdb",)
    repair_suffixes = (".lmdb", ".aselmdb", ".mdb")

    def has_signature(self, start: bytes) -> bool:
        return is_lmdb(start)

    def open(self, file: File) -> Lmdb:
        return Lmdb(file)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.lmdb.dialects.images import BasicSr, Segm
        from anyrec.formats.lmdb.dialects.numbered import SceneText, StyleGan2
        from anyrec.formats.lmdb.dialects.serialised import Ase, Caffe, Folder2Lmdb, SerialisedRecords, Tensorpack
        from anyrec.formats.lmdb.dialects.template import Images, KeyTemplate

        conventions = [Ase(), BasicSr(), Caffe(), Folder2Lmdb(), SceneText(), Segm(), StyleGan2(), Tensorpack()]
        return [Images(), KeyTemplate(), Raw(), SerialisedRecords(), *conventions]

    def dialects_for(self, container: Lmdb, options: Options) -> Sequence[Dialect]:
        from anyrec.formats.lmdb.dialects.template import KeyTemplate

        if options.pattern:
            return [Imposed(KeyTemplate(), "the caller gave a pattern")]
        if container.sub_databases:
            return [Imposed(KeyTemplate(), "it has named databases")]
        return self.dialects()

    def check(self, container: Lmdb, options: Options) -> Iterator[str]:
        from anyrec.formats.lmdb.checks import check_structure

        if not container.file.remote:
            check_structure(container.file)
        return iter(())

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        from anyrec.formats.lmdb.repair import salvage

        return salvage(self, file, request)

    def sinks(self) -> Sequence[type[Sink]]:
        from anyrec.formats.lmdb.dialects.images import BasicSrSink
        from anyrec.formats.lmdb.dialects.numbered import SceneTextSink
        from anyrec.formats.lmdb.dialects.serialised import CaffeSink, FolderSink

        return [writer.NativeLmdbSink, SceneTextSink, FolderSink, BasicSrSink, CaffeSink]

    def read_metadata(self, container: Lmdb) -> Metadata | None:
        return writer.read_metadata(container)

    def inline_fields(self, container: Lmdb, metadata: Metadata, options: Options) -> Source | None:
        return writer.inline_fields(container, metadata)
