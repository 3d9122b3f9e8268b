"""Reads the files of a folder in place, on a disk or a server."""

import os
from contextlib import suppress

import numpy as np
import xxhash

from anyrec.errors import DataError, wrap_os_errors
from anyrec.formats.finding import folders_beside
from anyrec.formats.listing.rows import WAITING_READS, read_each, read_file, version_of
from anyrec.formats.members import Members
from anyrec.keys import ByteKeys
from anyrec.layouts.names import is_litter, without_litter
from anyrec.layouts.patterns import names_of
from anyrec.layouts.stems import mains_of
from anyrec.schema import Array, evenly_spaced
from anyrec.storage.file import File
from anyrec.storage.filesystems import file_system, with_retries
from anyrec.storage.local import LocalFile, Walk, walk
from anyrec.storage.paths import ImageFolder, cached_listing, walk_server
from anyrec.storage.remote import RemoteFile, info_of, joined_url
from anyrec.storage.stretch import LARGE
from anyrec.threads import Pool

SIZED_FILES = 16


class LooseFiles(Members):
    """All files below a folder, by their sorted paths."""

    format = "folder"
    is_folder = True
    file: ImageFolder

    def __init__(self, file: ImageFolder) -> None:
        super().__init__(file)
        walked = file.take_walk()
        with wrap_os_errors(file.name):
            if file.remote:
                table = self._list_server(walked or walk_server(file.location, file.storage_options))
            elif file.choose:
                table, _ = self._list_disk(walked)
            else:
                table = cached_listing(file.location, lambda: self._list_disk(walked))
        self.keys = ByteKeys(table["blob"], table["bounds"])
        self.empty_folders = table["empty"].tolist()
        file.size = int(table["size"][0])
        file.version = str(table["version"][0])

    def _list_disk(self, walked: Walk | None) -> tuple[dict[str, Array], Walk]:
        root = self.file.location
        walked = walked or walk(root, is_litter)
        if walked.loops:
            raise DataError(f"{walked.loops[0]} is a link to a folder that contains it; remove the link")
        paths = _files_in(walked)
        empty = walked.empty
        if self.file.choose:
            paths, empty = self.file.choose(paths, empty)
        mains = list(mains_of(dict(enumerate(paths))).paths.values())
        sizes = []
        for at in evenly_spaced(len(mains), SIZED_FILES):
            with suppress(OSError):  # reading reports it
                sizes.append(os.path.getsize(f"{root}/{mains[at]}"))
        return _table(paths, sorted(empty), sum(sizes) * len(mains) // max(1, len(sizes))), walked

    def _list_server(self, walked: Walk) -> dict[str, Array]:
        infos = walked.infos
        paths = _files_in(walked)
        self._remote_version = xxhash.xxh3_64_hexdigest(ascii([infos[name] for name in paths]).encode())
        mains = mains_of(dict(enumerate(paths))).paths.values()
        return _table(paths, [], sum(infos[name]["size"] or 0 for name in mains))

    def folders_beside(self, top: str) -> dict[str, list[str]]:
        return folders_beside(self.file.location, top, self.file.storage_options)

    def file_at(self, row: int) -> File:
        if not self.file.remote:
            return LocalFile(self._path(row))
        url = joined_url(self.file.location, self.path(row))
        return RemoteFile(url, info_of(url, self.file.storage_options), self.file.storage_options)

    def large_file(self, row: int, *, checksums: bool) -> File | None:
        path = self._path(row)
        with suppress(OSError):  # reading reports it
            if os.path.getsize(path) >= LARGE and os.access(path, os.R_OK):
                return LocalFile(path)
        return None

    def _path(self, row: int) -> str:
        return f"{self.file.location}/{os.fsdecode(self.keys.at(row))}"

    def location(self, row: int) -> str:
        return f"{self.file.name}/{self.path(row)}"

    def read(self, rows: Array) -> list[bytes]:
        with Pool(WAITING_READS) as pool, wrap_os_errors(self.file.name):
            if self.file.remote:
                return pool.map(self._fetch, rows.tolist())
            return read_each(read_file, list(map(self._path, rows.tolist())), pool)

    def _fetch(self, row: int) -> bytes:
        url = joined_url(self.file.location, str(self.keys[row]))
        system, path = file_system(url, self.file.storage_options)
        return bytes(with_retries(url, lambda: system.cat_file(path), self.file.storage_options))

    def content_version(self) -> str:
        """Return a text that differs whenever a file may."""
        if self.file.remote:
            return self._remote_version
        return version_of(map(self._path, range(len(self))))


def _files_in(walked: Walk) -> list[str]:
    return sorted(name for name in without_litter(walked.names) if name and name[-1] != "/")


def _table(paths: list[str], empty: list[str], size: int) -> dict[str, Array]:
    keys = names_of(paths)
    version = xxhash.xxh3_64_hexdigest(b"".join([keys.blob.data, keys.bounds.data, ascii(empty).encode()]))
    table = {"empty": np.array(empty, str), "size": np.array([size]), "version": np.array([version])}
    return table | {"blob": keys.blob, "bounds": keys.bounds}
