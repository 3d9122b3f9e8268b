"""The cache folder: arrays derived from data files, built once and shared by all processes."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import xxhash

from anyrec.errors import Error
from anyrec.schema import Array
from anyrec.storage.durable import locked, sync
from anyrec.storage.file import File

LAYOUT = 1  # raise it when any entry's content changes meaning
MAPPED_ABOVE = 4 << 20  # a map holds a descriptor open, which small arrays are not worth
ABOUT = "anyrec-cache.json"

log = logging.getLogger("anyrec")


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    folder = chosen or os.environ.get("ANYREC_CACHE") or platformdirs.user_cache_dir("anyrec")
    return Path(folder).expanduser().absolute()


@dataclass(frozen=True)
class Entry:
    """One folder of the cache. Its name depends on the version of every file that it comes from."""

    kind: str
    files: Sequence[File]
    options: object = None
    root: Path | None = None

    @property
    def path(self) -> Path:
        subject = _hash([LAYOUT, [file.name for file in self.files], self.options])
        version = _hash([file.version for file in self.files])
        return (self.root or cache_folder()) / f"{self.kind}-{subject}-{version}"

    def is_whole(self) -> bool:
        path = self.path
        try:
            sizes = json.loads((path / ABOUT).read_bytes())["sizes"]
            return all((path / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return False

    def is_to_build(self) -> bool:
        """Whether it is missing, and no other process is filling it."""
        lock = _lock_of(self.path)
        with suppress(BlockingIOError):
            if lock.exists():
                with locked(lock, wait=False):
                    lock.unlink()
            return not self.is_whole()
        return False

    def ensure(self, fill: Callable[[Path], None]) -> Path:
        """The entry's folder. One process fills it while the others wait, and it appears whole."""
        path = self.path
        if self.is_whole():
            return path
        subject = path.name.rpartition("-")[0]
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock, draft = _lock_of(path), path.with_name(f"{subject}-draft")
        with locked(lock, wait=True):
            try:
                if not self.is_whole():
                    for outdated in path.parent.glob(f"{subject}-*"):
                        shutil.rmtree(outdated)
                    draft.mkdir(mode=0o700)
                    self._describe(draft, {})  # so that `cache clear` knows a killed build for ours
                    fill(draft)
                    self._describe(draft, {p.name: p.stat().st_size for p in draft.iterdir() if p.name != ABOUT})
                    sync(*draft.iterdir())
                    draft.rename(path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
                lock.unlink()
        return path

    def _describe(self, folder: Path, sizes: dict[str, int]) -> None:
        about = {"kind": self.kind, "files": [file.name for file in self.files], "sizes": sizes}
        (folder / ABOUT).write_text(json.dumps(about))

    def arrays(self, build: Callable[[], Mapping[str, Array]]) -> dict[str, Array]:
        """What `build` gives, read-only. Large arrays are mapped, so processes share their memory."""
        built: dict[str, Array] = {}

        def fill(folder: Path) -> None:
            built.update(build())
            for name, array in built.items():
                np.save(folder / f"{name}.npy", array, allow_pickle=False)

        try:
            return {path.stem: load(path) for path in self.ensure(fill).glob("*.npy")}
        except Error:
            raise
        except OSError as error:
            log.warning("cannot use the cache folder (%s); set ANYREC_CACHE to a writable one", error)
            return built or dict(build())


def load(path: Path) -> Array:
    return np.asarray(np.load(path, mmap_mode="r" if path.stat().st_size > MAPPED_ABOVE else None))


def entries(root: Path) -> Iterator[dict[str, Any]]:
    """What a cache folder holds. Anything that anyrec did not put there is passed over."""
    for marker in sorted(root.glob(f"*/{ABOUT}")):
        about = json.loads(marker.read_bytes() or "{}")
        size = sum(path.stat().st_size for path in marker.parent.iterdir())
        yield {"path": str(marker.parent), "kind": about.get("kind"), "files": about.get("files", []), "bytes": size}


def remove_entries(root: Path, sources: Sequence[str]) -> list[dict[str, Any]]:
    """All entries, or those made from files at or below `sources`. One that is being filled stays."""
    removed = []
    for entry in entries(root):
        if not sources or any(f"{file}/".startswith(f"{source}/") for file in entry["files"] for source in sources):
            lock = _lock_of(Path(entry["path"]))
            with suppress(BlockingIOError), locked(lock, wait=False):
                shutil.rmtree(entry["path"])
                lock.unlink()
                removed.append(entry)
    return removed


def _lock_of(entry: Path) -> Path:
    """All versions of one subject share it."""
    return entry.with_name(entry.name.rpartition("-")[0] + ".lock")


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
