"""Cache entries: files derived from data files, built once for each version and shared by all processes."""

import json
import logging
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from anyrec.errors import Error, StorageError
from anyrec.schema import Array
from anyrec.storage.cache_folder import (
    ABOUT,
    EntryInfo,
    cache_folder,
    discard,
    entry_lock,
    new_draft_path,
    read_about,
    remove_outdated,
    this_host,
)
from anyrec.storage.durable import let_go, sync
from anyrec.storage.file import File
from anyrec.storage.local import LocalFile
from anyrec.storage.rows import npy_view
from anyrec.system import map_file

SECOND = 10**9
DECODERS = ("anyrec", "h5py", "imagecodecs", "msgpack", "numpy", "pillow", "scipy", "simplejpeg")

MAPPED_ABOVE = 256 << 10  # a process may have only some 65,000 maps
NPY_HEADER_BYTES = 10_240  # numpy reads no longer one

Contents = dict[str, Array]  # the bytes of each file, by its name

log = logging.getLogger("anyrec")


def file_version(file: File) -> str:
    """Return a version that also tells apart local files of one size and time."""
    if not isinstance(file, LocalFile):
        return file.version
    has_whole_seconds = file.changed_ns % SECOND == 0
    if has_whole_seconds and abs(file.opened_ns - file.changed_ns) < SECOND:
        # Lustre, for one, would give a second change within this second the same time.
        return f"{file.version}:{file.inode}:{file.opened_ns}"
    return f"{file.version}:{file.inode}"


@cache
def decoder_versions() -> dict[str, str]:
    """Return the installed versions of the libraries that make values of bytes."""
    from importlib import metadata

    versions = {}
    for name in DECODERS:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def is_built_in(code: object) -> bool:
    """Tell whether a class or function is anyrec's own, which `CODE_VERSION` covers."""
    return str(getattr(code, "__module__", "")).partition(".")[0] == "anyrec"


def package_version(name: str) -> object:
    """Return the version of the package that has this dotted name, or None unless it is an installed one."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return sys.version
    with suppress(ValueError):  # as for `__main__`
        path = getattr(find_spec(package), "origin", None) or ""
        if {"site-packages", "dist-packages"} & set(Path(path).parts):
            return os.stat(path).st_mtime_ns  # which each installation changes
    return None


def _code_files(package: Path) -> Iterator[str]:
    if not package.is_dir():  # it was imported from an archive
        yield from (str(parent) for parent in package.parents if parent.is_file())
    for folder, folders, names in os.walk(package):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".so")) and not name.startswith("."):
                yield os.path.join(folder, name)


def _code_version() -> str:
    """Hash anyrec's own files, since a checkout changes while its version number stays."""
    digest = xxhash.xxh3_64()
    try:
        for path in _code_files(Path(__file__).parent.parent):
            with open(path, "rb", buffering=0) as stream:
                digest.update(stream.read())
    except OSError:  # it is being replaced at this moment
        return secrets.token_hex()
    return digest.hexdigest()


CODE_VERSION = _code_version()  # at import, as the files may later differ from the code that runs


@dataclass(frozen=True)
class CacheEntry:
    """One folder of the cache. Its name depends on anyrec's code, and on the version of each file it comes from."""

    kind: str
    files: Sequence[File]
    options: object = None
    root: Path | None = None
    code: object = None  # the version of any other code that makes it

    @property
    def path(self) -> Path:
        """The entry's folder, which may not exist yet."""
        subject = _hash([[file.name for file in self.files], self.options])
        version = _hash([self._data_version(), CODE_VERSION, self.code])
        return (self.root or cache_folder()) / f"{self.kind}-{subject}-{version}"

    def _data_version(self) -> str:
        return _hash([file_version(file) for file in self.files])

    def is_to_build(self) -> bool:
        """Tell whether it is missing, and no other process is filling it."""
        path = self.path
        if not path.exists():
            with suppress(BlockingIOError), entry_lock(path, wait=False):
                return not path.exists()
        return False

    def make_room(self) -> None:
        """Remove the entries that this one is about to replace."""
        path = self.path
        with suppress(BlockingIOError), entry_lock(path, wait=False):
            remove_outdated(path, self._about())

    def contents(self, fill: Callable[[Path], None]) -> Contents:
        """Return the entry's files, which outlive its removal. One process fills it while the others wait."""
        path = self.path
        with suppress(OSError):
            return _load(path)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with entry_lock(path, wait=True):
            with suppress(FileNotFoundError, _DamagedError):
                return _load(path)
            discard(path)
            remove_outdated(path, self._about())
            self._build(path, fill)
            return _load(path)

    def _build(self, path: Path, fill: Callable[[Path], None]) -> None:
        draft = new_draft_path(path)
        about = self._about()
        try:
            draft.mkdir(mode=0o700)
            (draft / ABOUT).write_text(json.dumps(about))  # so that `cache clear` knows a killed build for ours
            fill(draft)
            made = [file for file in draft.iterdir() if file.name != ABOUT]
            about["contents"] = {file.name: _summary(_read(file)) for file in made}
            (draft / ABOUT).write_text(json.dumps(about))
            sync(*draft.iterdir())
            let_go(draft)
            draft.rename(path)
        except OSError:
            if not path.exists():  # or a node that does not see our lock was faster
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _about(self) -> EntryInfo:
        return {
            "kind": self.kind,
            "files": [file.name for file in self.files],
            "real_paths": [file.real_path for file in self.files if isinstance(file, LocalFile)],
            "data": self._data_version(),
            "host": this_host(),
            "time": time.time(),
        }

    def arrays(self, build: Callable[[], Mapping[str, Array]]) -> dict[str, Array]:
        """Return what `build` gives. Large arrays are mapped read-only, so processes share their memory."""
        built: list[Mapping[str, Array]] = []

        def fill(folder: Path) -> None:
            built.append(build())
            for name, array in built[0].items():
                _save_array(folder / f"{name}.npy", array)

        try:
            entry = replace(self, root=self.root or cache_folder())
        except StorageError as error:
            log.warning("%s", error)
            return dict(build())
        try:
            contents = entry.contents(fill)
        except Error:
            raise
        except OSError as error:
            log.warning("cannot use the cache folder (%s); set ANYREC_CACHE to a writable one with room", error)
            if not built:
                built.append(build())
            return dict(built[0])
        return {name.removesuffix(".npy"): npy_view(data.data) for name, data in contents.items()}


class _DamagedError(OSError):
    """An entry is not as it was written."""


def _load(folder: Path) -> Contents:
    listed = read_about(folder).get("contents")
    contents = {name: _read(folder / name) for name in listed or ()}
    if {name: _summary(data) for name, data in contents.items()} != listed:
        raise _DamagedError(f"{folder} is not as it was written")
    return contents


def _read(path: Path) -> Array:
    if path.stat().st_size > MAPPED_ABOVE:
        return map_file(path)
    return np.frombuffer(bytearray(path.read_bytes()), np.uint8)


def _summary(data: Array) -> list[int]:
    """Return the size and a checksum, which for a mapped file covers only the start."""
    checked = data
    if len(data) > MAPPED_ABOVE:
        checked = data[:NPY_HEADER_BYTES]
    return [len(data), xxhash.xxh3_64_intdigest(checked.data)]


def _save_array(path: Path, array: Array) -> None:
    with path.open("wb") as stream:
        # Given a real file, numpy writes it through C's buffers, and misses a full disk when they are flushed.
        writer: Any = SimpleNamespace(write=stream.write)
        np.lib.format.write_array(writer, np.asarray(array, order="C"), (1, 0), allow_pickle=False)


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
