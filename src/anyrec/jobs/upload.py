"""Writes to a URL. Each piece is built on a local disk, and the file that makes it visible is uploaded last."""

import posixpath
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import xxhash

from anyrec.containers.ledger import SIDE_SUFFIX
from anyrec.errors import ExistsError, accessing
from anyrec.storage.derived import cache_folder
from anyrec.storage.places import LMDB_DATA
from anyrec.storage.servers import file_system, persistently
from anyrec.writing.staging import LMDB_FILES, check_only_dataset

Result = TypeVar("Result")

UNSHARDED = {"", *(f"/{file}" for file in LMDB_FILES)}  # the objects that a single dataset may have at its URL


def _objects_at(url: str) -> set[str]:
    """The object at the URL as "", and those below it as "/NAME"."""
    system, path = file_system(url)
    # An object store may have both, and then lists only those below.
    found = persistently(url, lambda: [path] * system.isfile(path) + system.find(path))
    return {name.removeprefix(path) for name in found if not name.endswith("/")}


def _shards_among(names: Iterable[str]) -> set[str]:
    return {name for name in names if re.match(r"/part-\d+-of-", name)}


def _remove(url: str, names: Iterable[str]) -> None:
    system, path = file_system(url)
    for name in sorted(names):  # a data file sorts before its side files
        persistently(url, partial(system.rm_file, path + name))


def check_free(url: str, *, but_shards: bool = False) -> None:
    """With `but_shards`, the side files of shards that are on their way do not count."""
    found = _objects_at(url)
    if found - (_shards_among(found) if but_shards else set()):
        raise ExistsError(f"{url} exists; pass --overwrite to replace it")


def check_sides_free(url: str, names: Sequence[str]) -> None:
    """Unless they are from an upload that broke off, which anyrec's own side file shows."""
    for name in names if names and not _objects_at(url + SIDE_SUFFIX) else ():
        check_free(posixpath.join(posixpath.dirname(url), name))


def check_replaceable(url: str) -> None:
    own = {"", *(f"/.{file}.tmp" for file in LMDB_FILES)}  # which an upload that broke off may leave
    check_only_dataset(url, [name.split("/")[1] for name in _objects_at(url) - own])


def remove_replaced(url: str, shards: int | None) -> None:
    """What is left of an overwritten dataset that was cut differently, and would hide the new one or mix with it."""
    found = _objects_at(url)
    old = _shards_among(found)
    if shards:
        old = {name for name in old if f"-of-{shards:05d}." not in name} | (found & UNSHARDED)
    _remove(url, old)


def upload(url: str, write: Callable[[Path], Result]) -> Result:
    """`write` gets the same local path on each try, so that an interrupted one resumes."""
    folder = cache_folder() / "uploads" / xxhash.xxh3_64_hexdigest(url.encode())
    parent, name = posixpath.split(url)
    with accessing(folder):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        result = write(folder / name)
        main = folder / name / LMDB_DATA if (folder / name).is_dir() else folder / name
        sides = [path for path in folder.rglob("*") if path.is_file() and path != main]
        sides.sort(key=lambda path: path.suffix != SIDE_SUFFIX)  # it marks the others as ours
        old = _objects_at(url) & UNSHARDED
        if sides or old != {str(main).removeprefix(str(folder / name))}:  # old and new files must never be seen mixed
            _remove(url, old)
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
