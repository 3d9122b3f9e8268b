"""Defines the format of Arrow's files. pyarrow is imported only when a file needs it."""

from collections.abc import Sequence
from importlib.util import find_spec

from anyrec.codecs.arrow import CONTINUATION
from anyrec.errors import UsageError
from anyrec.formats.base import Format
from anyrec.formats.dialect import Container, Dialect
from anyrec.storage.file import File
from anyrec.storage.naming import Naming


class ArrowFormat(Format[Container]):
    """A table in batches of rows, as a stream or as a file with a footer."""

    name = "arrow"
    naming = Naming(archives=(r".*\.arrow",))

    def has_signature(self, start: bytes) -> bool:
        return start.startswith(b"ARROW1")

    def may_be(self, file: File, start: bytes) -> bool:
        return start.startswith(CONTINUATION) and file.name.lower().endswith((".arrow", ".arrows"))

    def open(self, file: File) -> Container:
        if find_spec("pyarrow") is None:
            raise UsageError("Arrow files need pyarrow; install anyrec[parquet]")
        from anyrec.formats.arrow.reader import Arrow

        return Arrow(file)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.columns import ColumnsDialect

        return [ColumnsDialect()]
