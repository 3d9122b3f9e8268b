"""Reads the archives inside a tree as if each were unpacked into a folder of its name."""

from collections.abc import Callable, Sequence

import numpy as np

from anyrec.formats.members import Members
from anyrec.keys import ByteKeys, byte_keys, offsets_of
from anyrec.layouts.stems import archive_folder
from anyrec.schema import Array
from anyrec.storage.file import File


class Nested(Members):
    """A tree's own files, and then those of each archive in it."""

    def __init__(self, outer: Members, rows: Array, open_archive: Callable[[File], Members]) -> None:
        super().__init__(outer.file)
        self.format = outer.format
        self._outer = outer
        self._own_rows = np.delete(np.arange(len(outer)), rows)
        self._inner = [open_archive(outer.file_at(row)) for row in rows.tolist()]
        self.archives = [archive_folder(outer.path(row)) for row in rows.tolist()]
        self._bounds = offsets_of([len(self._own_rows), *map(len, self._inner)])
        self.links = [*outer.links, *self._inside(lambda inner: inner.links)]
        self.empty_folders = [*outer.empty_folders, *self._inside(lambda inner: inner.empty_folders)]
        table = self.remember_all("nested names", self._names)
        self.keys = ByteKeys(table["blob"], table["bounds"])

    def _inside(self, paths_of: Callable[[Members], Sequence[str]]) -> list[str]:
        pairs = zip(self.archives, self._inner, strict=True)
        return [f"{folder}/{path}" for folder, inner in pairs for path in paths_of(inner)]

    def _names(self) -> dict[str, Array]:
        names = [*map(self._outer.path, self._own_rows.tolist()), *self._inside(Members.paths)]
        keys = byte_keys([name.encode(errors="surrogateescape") for name in names])
        return {"blob": keys.blob, "bounds": keys.bounds}

    def __len__(self) -> int:
        return int(self._bounds[-1])

    @property
    def files(self) -> list[File]:
        if self._outer.is_folder:  # whose own version knows only names
            return [self.file, *(inner.file for inner in self._inner)]
        return [self.file]

    def read(self, rows: Array) -> list[bytes]:
        owners = self._bounds.searchsorted(rows, "right") - 1
        found = [b""] * len(rows)
        for owner in set(owners.tolist()):
            places = np.flatnonzero(owners == owner)
            within = rows[places] - self._bounds[owner]
            contents = self._inner[owner - 1].read(within) if owner else self._outer.read(self._own_rows[within])
            for place, content in zip(places.tolist(), contents, strict=True):
                found[place] = content
        return found

    def folders_beside(self, top: str) -> dict[str, list[str]]:
        return self._outer.folders_beside(top)
