"""Writes to a URL. Each piece is built on a local disk, and the file that makes it visible is uploaded last."""

import posixpath
import re
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import xxhash

from anyrec.errors import ExistsError, accessing
from anyrec.storage.derived import cache_folder
from anyrec.storage.places import LMDB_DATA
from anyrec.storage.servers import file_system, persistently

Result = TypeVar("Result")


def objects_at(url: str) -> list[str]:
    """The paths of the object at the URL and of all below it."""
    system, path = file_system(url)
    return sorted(persistently(url, lambda: system.find(path) if system.exists(path) else []))


def check_free(url: str, *, but_shards: bool) -> None:
    """With `but_shards`, the side files of shards that are on their way do not count."""
    if set(objects_at(url)) - set(_shards_at(url) if but_shards else ()):
        raise ExistsError(f"{url} exists; pass --overwrite to replace it")


def _shards_at(url: str) -> list[str]:
    path = file_system(url)[1]
    return [found for found in objects_at(url) if re.match(r"/part-\d+-of-", found.removeprefix(path))]


def remove(url: str, paths: Sequence[str]) -> None:
    for path in paths:
        persistently(url, partial(file_system(url)[0].rm_file, path))


def remove_other_shards(url: str, wanted: str | None) -> None:
    """Those that an overwritten dataset had beyond the new ones, whose names hold `wanted`."""
    remove(url, [found for found in _shards_at(url) if wanted is None or wanted not in found])


def upload(url: str, write: Callable[[Path], Result]) -> Result:
    """`write` gets the same local path on each try, so that an interrupted one resumes."""
    folder = cache_folder() / "uploads" / xxhash.xxh3_64_hexdigest(url.encode())
    parent, name = posixpath.split(url)
    with accessing(folder):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        result = write(folder / name)
        main = folder / name / LMDB_DATA if (folder / name).is_dir() else folder / name
        sides = sorted(path for path in folder.rglob("*") if path.is_file() and path != main)
        if sides:  # the old data must never be seen with the new side files
            remove(url, objects_at(f"{parent}/{main.relative_to(folder)}"))
        for path in (*sides, main):
            _put(path, f"{parent}/{path.relative_to(folder)}")
        shutil.rmtree(folder)
    return result


def _put(local: Path, url: str) -> None:
    system, path = file_system(url)
    if system.async_impl:  # object stores, where an upload appears whole
        persistently(url, lambda: system.put_file(str(local), path))
        return
    parent, name = posixpath.split(path)
    persistently(url, lambda: system.makedirs(parent, exist_ok=True))
    persistently(url, lambda: system.put_file(str(local), f"{parent}/.{name}.tmp"))
    persistently(url, lambda: system.mv(f"{parent}/.{name}.tmp", path))
