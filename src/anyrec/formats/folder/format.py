"""Defines the formats of loose files: a folder, and a list that names files."""

from collections.abc import Sequence
from pathlib import Path

from anyrec.errors import FormatError, wrap_os_errors
from anyrec.formats.base import Format, TreeFormat
from anyrec.formats.dialect import Container, Dialect, Evidence, Strength
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.storage.file import File
from anyrec.storage.naming import Naming
from anyrec.storage.paths import ImageFolder


class FolderFormat(TreeFormat[Container]):
    """Files of any kind, below one folder."""

    name = "folder"
    naming = Naming()

    def may_be(self, file: File, start: bytes) -> bool:
        return isinstance(file, ImageFolder)

    def open(self, file: File) -> Container:
        from anyrec.formats.folder.files import LooseFiles

        assert isinstance(file, ImageFolder)
        return LooseFiles(file)


class ListFormat(Format[Container]):
    """A `.lst`, `.csv` or `.tsv` file with a row for each file."""

    name = "list"
    naming = Naming()

    def has_signature(self, start: bytes) -> bool:
        return False

    def may_be(self, file: File, start: bytes) -> bool:
        return bool(start) and file.name.lower().endswith((".lst", ".csv", ".tsv", ".txt"))

    def open(self, file: File) -> Container:
        return ListFile(file)

    def dialects(self) -> Sequence[Dialect]:
        return [ListedFiles()]


class ListFile(Container):
    """A list of files, which lie beside it or below."""

    format = "list"


class ListedFiles(Dialect):
    """Takes each row for a sample, as `pack` does."""

    name = "rows"

    def detect(self, container: ListFile) -> Evidence:
        return Evidence(Strength.FALLBACK, "it is named like a list of files")

    def open(self, container: ListFile, options: Options) -> Source:
        from anyrec.formats.listing.lists import PackSpec
        from anyrec.formats.listing.rows import RowSource

        if container.file.remote:
            raise FormatError(
                f"{container.file.name}: a list is read only from a disk; `anyrec pack` it, and upload that"
            )
        with wrap_os_errors(container.file.name):
            return RowSource(PackSpec(Path(container.file.location), roles=dict(options.roles)))
