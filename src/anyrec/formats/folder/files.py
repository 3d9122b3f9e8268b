"""Reads the files of a folder in place, on a disk or a server."""

import os
from contextlib import suppress

import numpy as np
import xxhash

from anyrec.errors import wrap_os_errors
from anyrec.formats.finding import folders_beside
from anyrec.formats.listing.rows import WAITING_READS, read_each, read_file, version_of
from anyrec.formats.members import Members
from anyrec.keys import ByteKeys
from anyrec.layouts.names import is_litter
from anyrec.layouts.patterns import names_of
from anyrec.layouts.stems import mains_of
from anyrec.schema import Array, evenly_spaced
from anyrec.storage.file import File
from anyrec.storage.filesystems import file_system, with_retries
from anyrec.storage.local import LocalFile, visible_entries, walk
from anyrec.storage.paths import ImageFolder, cached_listing
from anyrec.storage.remote import RemoteFile, info_of, joined_url
from anyrec.threads import Pool

SIZED_FILES = 16


class LooseFiles(Members):
    """All files below a folder, by their sorted paths."""

    format = "folder"
    is_folder = True
    file: ImageFolder

    def __init__(self, file: ImageFolder) -> None:
        super().__init__(file)
        with wrap_os_errors(file.name):
            if file.remote:
                table = self._list_server()
            elif file.choose:
                table, _ = self._list_disk()
            else:
                table = cached_listing(file.location, self._list_disk)
        self.keys = ByteKeys(table["blob"], table["bounds"])
        self.empty_folders = table["empty"].tolist()
        file.size = int(table["size"][0])
        file.version = str(table["version"][0])

    def _list_disk(self) -> tuple[dict[str, Array], list[str]]:
        root = self.file.location
        folders = []
        empty: list[str] = []

        def entries(folder: str) -> list[os.DirEntry[str]]:
            found = [entry for entry in visible_entries(folder) if not is_litter(entry.name)]
            folders.append(folder)
            if not found and folder != root:
                empty.append(os.path.relpath(folder, root))
            return found

        paths = sorted(walk(root, entries))
        if self.file.choose:
            paths, empty = self.file.choose(paths, empty)
        mains = list(mains_of(dict(enumerate(paths))).paths.values())
        sizes = []
        for at in evenly_spaced(len(mains), SIZED_FILES):
            with suppress(OSError):  # reading reports it
                sizes.append(os.path.getsize(f"{root}/{mains[at]}"))
        return _table(paths, sorted(empty), sum(sizes) * len(mains) // max(1, len(sizes))), sorted(folders)

    def _list_server(self) -> dict[str, Array]:
        url, options = self.file.location, self.file.storage_options
        system, path = file_system(url, options)
        root = joined_url(path, "")
        found = with_retries(url, lambda: system.find(root, detail=True), options)
        infos = {name.removeprefix(root.rstrip("/")).lstrip("/"): info for name, info in found.items()}
        paths = sorted(name for name in infos if name and not name.endswith("/") and not is_litter(name))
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


def _table(paths: list[str], empty: list[str], size: int) -> dict[str, Array]:
    keys = names_of(paths)
    version = xxhash.xxh3_64_hexdigest(b"".join([keys.blob.data, keys.bounds.data, ascii(empty).encode()]))
    table = {"empty": np.array(empty, str), "size": np.array([size]), "version": np.array([version])}
    return table | {"blob": keys.blob, "bounds": keys.bounds}
