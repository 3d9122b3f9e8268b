"""Caffe's LMDBs of Datum messages."""

from anyrec.codecs.protobuf import datum
from anyrec.containers.lmdb import Lmdb
from anyrec.dialects.base import Dialect, Evidence, Strength, mostly
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.sources.records import RecordSource


class Caffe(Dialect):
    name = "caffe"
    formats = ("lmdb",)

    def detect(self, container: Lmdb) -> Evidence | None:
        if mostly(lambda record: record.startswith((b"\x08", b"\x22")) and datum(record), container.probes.values()):
            return Evidence(Strength.FITS, "values are Datum messages")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        return RecordSource(container, datum)
