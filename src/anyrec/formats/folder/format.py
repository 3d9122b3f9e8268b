"""Defines the formats of loose files: a folder, and a list that names files."""

from collections.abc import Sequence

from anyrec.formats.base import Format
from anyrec.formats.container import Container
from anyrec.formats.dialect import Dialect
from anyrec.storage.file import File
from anyrec.storage.image_folder import ImageFolder
from anyrec.storage.naming import Naming


class FolderFormat(Format[Container]):
    """Files of any kind, below one folder."""

    name = "folder"
    naming = Naming()

    def has_signature(self, start: bytes) -> bool:
        return False

    def may_be(self, file: File, start: bytes) -> bool:
        return isinstance(file, ImageFolder)

    def open(self, file: File) -> Container:
        from anyrec.formats.folder.files import Folder

        assert isinstance(file, ImageFolder)
        return Folder(file)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.shared.trees import Tree

        return [Tree("images")]


class ListFormat(Format[Container]):
    """A `.lst`, `.csv` or `.tsv` file with a row for each file."""

    name = "list"
    naming = Naming()

    def has_signature(self, start: bytes) -> bool:
        return False

    def may_be(self, file: File, start: bytes) -> bool:
        return bool(start) and file.name.lower().endswith((".lst", ".csv", ".tsv", ".txt"))

    def open(self, file: File) -> Container:
        from anyrec.formats.folder.lists import ListFile

        return ListFile(file)

    def dialects(self) -> Sequence[Dialect]:
        from anyrec.formats.folder.lists import Rows

        return [Rows()]
