"""A folder of images, which stands where a data file would."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from anyrec.errors import StorageError
from anyrec.redaction import url_name
from anyrec.schema import Array
from anyrec.storage.cache import CacheEntry
from anyrec.storage.cache_folder import discard
from anyrec.storage.file import File
from anyrec.storage.filesystems import StorageOptions
from anyrec.storage.urls import is_url

SETTLED_NS = 2 * 10**9


class ImageFolder(File):
    """It has no bytes of its own. Its format sets `version` and `size` once it has listed the files."""

    # Given a local folder's files and empty folders, returns those that count.
    choose: Callable[[list[str], list[str]], tuple[list[str], list[str]]] | None = None

    def __init__(self, location: str, storage_options: StorageOptions = None) -> None:
        self.location = location
        self.name = url_name(location).rstrip("/")
        self.remote = is_url(location)
        self.storage_options = storage_options
        self.size = 0
        self.version = ""

    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return [b""] * len(offsets)

    def sibling(self, name: str) -> File | None:
        return None

    def close(self) -> None:
        pass

    def digest(self) -> str:
        return self.version


def cached_listing(folder: str, build: Callable[[], tuple[dict[str, Array], list[str]]]) -> dict[str, Array]:
    """Return a local folder's listing. `build` gives it with the folders whose times guard it."""

    def stamped() -> dict[str, Array]:
        start = time.time_ns()
        listing, folders = build()
        stamps = _stamps(folders)
        if stamps[:, 0].max() > start - SETTLED_NS:  # a further change might leave such a time as it is
            stamps[:] = -1
        return listing | {"folders": np.array(folders), "stamps": stamps}

    entry = _entry(folder)
    if not is_known_image_folder(folder):
        with suppress(OSError, StorageError):
            discard(entry.path)
        return stamped() if _exists(entry) else entry.arrays(stamped)
    return entry.arrays(stamped)


def is_known_image_folder(folder: str) -> bool:
    """Tell whether a folder was listed as one of images, and none of its folders has changed since."""
    entry = _entry(folder)
    if not _exists(entry):
        return False
    table = entry.arrays(dict)
    try:
        return bool(table) and np.array_equal(table["stamps"], _stamps(table["folders"].tolist()))
    except OSError:
        return False


def is_plain_tree(folder: str) -> bool:
    """Tell whether a folder is known to be a tree of files whatever the options, which spares a walk."""
    return not is_url(folder) and is_known_image_folder(folder) and not _exists(_entry(folder, "mixed"))


def mark_as_mixed(folder: str) -> None:
    """Note that a tree also holds data files, so that its listing does not settle what it is."""
    if not is_url(folder):
        _entry(folder, "mixed").arrays(lambda: {"mixed": np.ones(1)})


def _entry(folder: str, kind: str = "listing") -> CacheEntry:
    return CacheEntry(kind, [ImageFolder(folder)])


def _exists(entry: CacheEntry) -> bool:
    try:
        return entry.path.exists()
    except (OSError, StorageError):
        return False


def _stamps(folders: list[str]) -> Array:
    return np.array([(status.st_ctime_ns, status.st_ino % 2**63) for status in map(os.stat, folders)])
