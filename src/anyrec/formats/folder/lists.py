"""Reads the files that a list names in place."""

from pathlib import Path

from anyrec.errors import FormatError, wrap_os_errors
from anyrec.formats.container import Container
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.listing.pack_spec import PackSpec
from anyrec.formats.listing.reading import RowSource
from anyrec.schema import Options
from anyrec.sources.base import Source


class ListFile(Container):
    """A list of files, which lie beside it or below."""

    format = "list"


class Rows(Dialect):
    """Takes each row for a sample, as `pack` does."""

    name = "rows"

    def detect(self, container: ListFile) -> Evidence:
        return Evidence(Strength.FALLBACK, "it is named like a list of files")

    def open(self, container: ListFile, options: Options) -> Source:
        if container.file.remote:
            raise FormatError(
                f"{container.file.name}: a list is read only from a disk; `anyrec pack` it, and upload that"
            )
        with wrap_os_errors(container.file.name):
            return RowSource(PackSpec(Path(container.file.location), masks=options.masks))
