"""An LMDB of bare picture files, such as LSUN."""

from anyrec.codecs.picture_files import file_type
from anyrec.containers.lmdb import Lmdb
from anyrec.dialects.base import Dialect, Evidence, Strength, mostly
from anyrec.dialects.lmdb_order import sample_probes, sample_rows
from anyrec.schema import Field, Options, Picture
from anyrec.sources.base import Source
from anyrec.sources.records import Part, PartsSource


class Images(Dialect):
    name = "images"
    formats = ("lmdb",)

    def detect(self, container: Lmdb) -> Evidence | None:
        return (
            Evidence(Strength.LOOKS, "values are picture files")
            if mostly(file_type, sample_probes(container))
            else None
        )

    def open(self, container: Lmdb, options: Options) -> Source:
        return PartsSource(container, {"image": Part(Field("picture"), sample_rows(container), Picture)})
