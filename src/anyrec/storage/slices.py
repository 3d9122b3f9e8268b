"""A file that lies inside another."""

from collections.abc import Sequence

from anyrec.storage.file import File
from anyrec.storage.versions import file_version


class Slice(File):
    """The bytes of an archive's member, where they are stored as they are."""

    def __init__(self, whole: File, path: str, start: int, size: int) -> None:
        self.location = whole.location
        self.name = f"{whole.name}/{path}"
        self.size = size
        self.version = f"{file_version(whole)}:{start}"
        self.remote = whole.remote
        self._whole = whole
        self._start = start

    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return self._whole.read_many([self._start + offset for offset in offsets], sizes)

    def sibling(self, name: str) -> File | None:
        return None

    def close(self) -> None:
        self._whole.close()
