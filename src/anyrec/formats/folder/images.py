"""Reads a folder of images in place, on a disk or a server."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from anyrec.errors import UsageError, wrap_os_errors
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.listing.pack_spec import PackSpec
from anyrec.formats.listing.reading import read_each, read_file
from anyrec.formats.listing.rows import Listing
from anyrec.formats.members import Members, is_clutter
from anyrec.formats.shared.class_folders import ClassFolders, labels_of
from anyrec.keys import ByteKeys
from anyrec.layouts.templates import names_of
from anyrec.schema import Array, Options, evenly_spaced
from anyrec.sources.base import Source
from anyrec.storage.filesystems import file_system, with_retries
from anyrec.storage.folder_names import annotations_among, image_root, mixed_splits, subfolders
from anyrec.storage.folders import is_image
from anyrec.storage.image_folder import ImageFolder, cached_listing
from anyrec.storage.remote import joined_url
from anyrec.threads import Pool

WAITING_READS = 16  # at once, where each waits for a disk or a server
SIZED_FILES = 16


class Folder(Members):
    """The images below a folder, as `pack` lists them."""

    format = "folder"
    file: ImageFolder

    def __init__(self, file: ImageFolder) -> None:
        super().__init__(file)
        with wrap_os_errors(file.name):
            self.table = self._list_server() if file.remote else cached_listing(file.location, self._list_disk)
        self.keys = ByteKeys(self.table["blob"], self.table["bounds"])
        file.listed = self.keys.blob.data
        file.size = int(self.table["size"][0])
        file.version = file.digest()

    def _list_disk(self) -> tuple[dict[str, Array], list[str]]:
        listing = Listing(PackSpec(Path(self.file.location)))
        paths = [row.path for row in listing.rows]
        sizes = [0]
        for at in evenly_spaced(len(paths), SIZED_FILES):
            with suppress(OSError):  # reading reports it
                sizes.append(os.path.getsize(f"{self.file.location}/{paths[at]}"))
        size = sum(sizes) * len(paths) // max(1, len(sizes) - 1)
        return self._table(paths, listing.classes or [], size), sorted(listing.folders)

    def _list_server(self) -> dict[str, Array]:
        url, options = self.file.location, self.file.storage_options
        system, path = file_system(url, options)
        root = joined_url(path, "")
        found = with_retries(url, lambda: system.find(root, detail=True), options)
        infos = {name.removeprefix(root.rstrip("/")).lstrip("/"): info for name, info in found.items()}
        paths = sorted(name for name in infos if is_image(name) and not is_clutter(name))
        _check_are_classes(self.file.name, subfolders(paths))
        self._remote_version = xxhash.xxh3_64_hexdigest(ascii([infos[name] for name in paths]).encode())
        return self._table(paths, None, sum(infos[name]["size"] or 0 for name in paths))

    def _table(self, paths: list[str], classes: list[str] | None, size: int) -> dict[str, Array]:
        keys = names_of(paths)
        labels = labels_of(paths, self.file.name, classes)
        return {"blob": keys.blob, "bounds": keys.bounds, "size": np.array([size])} | labels

    def _path(self, row: int) -> str:
        return f"{self.file.location}/{os.fsdecode(self.keys.at(row))}"

    def location(self, row: int) -> str:
        return f"{self.file.name}/{self.keys[row]!s}"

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
        """Return a text that differs whenever an image may."""
        if self.file.remote:
            return self._remote_version
        return version_of(map(self._path, range(len(self))))


def _check_are_classes(url: str, folders: dict[str, set[str]]) -> None:
    for folder, names in folders.items():
        where = f"{url}/{folder}".rstrip("/")
        splits = mixed_splits(names)
        if splits:
            raise UsageError(f"{where} holds {' and '.join(splits)}, named like splits; open one of them")
        for name in annotations_among(names):
            raise UsageError(f"{where} holds {name}, named like the images' labels; open the images' own folder")
    inner = image_root(folders.get("", ()), lambda name: f"{name}/" in folders)
    if inner:
        raise UsageError(f"{url}/{inner} seems to hold the class folders; open that instead")


def version_of(paths: Iterable[str]) -> str:
    """Return a digest of the files' sizes and times."""
    digest = xxhash.xxh3_64()
    for path in paths:
        stamp = b"missing,"
        with suppress(OSError, ValueError):
            status = os.stat(path)
            stamp = b"%d %d %d," % (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(stamp)
    return digest.hexdigest()


class Images(Dialect):
    """Takes each image for a sample, and its first folder for its class."""

    name = "images"

    def detect(self, container: Folder) -> Evidence:
        return Evidence(Strength.FALLBACK, "the folder holds images, and no data file")

    def open(self, container: Folder, options: Options) -> Source:
        table = container.table
        source = ClassFolders(container, np.arange(len(container)), container.keys, table["classes"], table["labels"])
        source.info = replace(source.info, hints=replace(source.info.hints, find_version=container.content_version))
        return source
