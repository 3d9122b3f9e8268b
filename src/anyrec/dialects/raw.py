"""Every record as it is stored."""

from anyrec.containers.records import Records
from anyrec.dialects.base import Dialect, Evidence, Strength
from anyrec.schema import Field, Options
from anyrec.sources.base import Source
from anyrec.sources.records import Part, PartsSource


class Raw(Dialect):
    name = "raw"
    formats = ("lmdb", "recordio")

    def detect(self, container: Records) -> Evidence:
        return Evidence(Strength.FALLBACK, "no convention was recognised")

    def open(self, container: Records, options: Options) -> Source:
        return PartsSource(container, {"data": Part(Field("bytes"), None, bytes)})
