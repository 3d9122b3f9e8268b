"""The cache folder: where it is, what it holds, and which entries are in use."""

import json
import os
import secrets
import shutil
import socket
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import platformdirs

from anyrec.errors import wrap_os_errors
from anyrec.redaction import url_name
from anyrec.storage.durable import let_go
from anyrec.storage.urls import local_path
from anyrec.system import is_mapped, locked, private_temporary_folder

ABOUT = "anyrec-cache.json"
MANY_ENTRIES = 256
LISTING_REUSE = 100  # times as long as it took to make
OTHER_HOSTS_KEPT = 24 * 3600  # seconds; this host cannot see whether their files have changed
OTHER_CODE_KEPT = 2  # entries of the same data, for those who switch between environments or dialects

EntryInfo = dict[str, Any]

_listings: dict[Path, tuple[float, list[str]]] = {}


def cache_folder(chosen: str | os.PathLike[str] | None = None) -> Path:
    """Return the chosen folder, or $ANYREC_CACHE, or the user's own, or a private one among the temporary files."""
    chosen = chosen or os.environ.get("ANYREC_CACHE")
    if chosen:
        path = local_path(chosen)
        if not str(path).startswith("~"):  # which stays where there is no home
            return path.absolute()
    with suppress(OSError, RuntimeError, KeyError):
        path = Path(platformdirs.user_cache_dir("anyrec"))
        if path.is_absolute():
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(path, os.W_OK | os.X_OK):
                return path
    with wrap_os_errors("there is no cache folder, so set ANYREC_CACHE to a writable one"):
        return private_temporary_folder()


def read_about(folder: Path) -> EntryInfo:
    """Return what an entry says of itself, or nothing where that is lost."""
    try:
        return dict(json.loads((folder / ABOUT).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def entries(root: Path) -> Iterator[dict[str, Any]]:
    """List what a cache folder holds. Anything that anyrec did not put there is passed over."""
    for marker in sorted(root.glob(f"*/{ABOUT}")):
        about = read_about(marker.parent)
        try:
            size = sum(path.stat().st_size for path in marker.parent.iterdir())
        except FileNotFoundError:  # another process has just removed it
            continue
        yield {"path": str(marker.parent), "kind": about.get("kind"), "files": about.get("files", []), "bytes": size}


def remove_entries(root: Path, sources: Sequence[str]) -> list[dict[str, Any]]:
    """Remove all entries, or those made from files at or below `sources`. One that is being filled stays."""
    prefixes = tuple(url_name(source).rstrip("/") + "/" for source in sources)
    removed = []
    for entry in entries(root):
        if prefixes and not any(f"{file}/".startswith(prefixes) for file in entry["files"]):
            continue
        folder = Path(entry["path"])
        if read_about(folder).get("host") != this_host() and _is_in_use(folder):
            continue
        with wrap_os_errors(folder), suppress(BlockingIOError), entry_lock(folder, wait=False):
            discard(folder)
            removed.append(entry)
    return removed


def remove_outdated(path: Path, current: EntryInfo) -> None:
    """Remove the entries that the one at `path` replaces, and the drafts of killed builds."""
    subject = path.name.rpartition("-")[0]
    same_data = []
    names = _names_in(path.parent)
    for name in names[bisect_left(names, f"{subject}-") : bisect_left(names, f"{subject}.")]:
        folder = path.parent / name
        if folder == path or not folder.is_dir():
            continue
        about = read_about(folder)
        if folder.suffix or not about or _is_outdated(folder, about, current):
            _discard_unless_locked(folder, locked_entry=path)
        elif (about["host"], about["real_paths"]) == (current["host"], current["real_paths"]):
            same_data.append((about["time"], folder))
    for _, folder in sorted(same_data)[:-OTHER_CODE_KEPT]:
        if not _is_in_use(folder):
            _discard_unless_locked(folder, locked_entry=path)


def _names_in(root: Path) -> list[str]:
    """Return the sorted names in a cache folder. A long list serves a while, so that new entries share its cost."""
    start = time.monotonic()
    valid_until, names = _listings.get(root, (0.0, []))
    if start >= valid_until:
        names = sorted(os.listdir(root))
        if len(names) > MANY_ENTRIES:
            _listings[root] = start + LISTING_REUSE * (time.monotonic() - start), names
    return names


def _is_outdated(folder: Path, about: EntryInfo, current: EntryInfo) -> bool:
    if about["host"] != current["host"]:
        return time.time() - about["time"] > OTHER_HOSTS_KEPT and not _is_in_use(folder)
    if about["real_paths"] == current["real_paths"]:
        return bool(about["data"] != current["data"])
    return not all(map(os.path.exists, about["real_paths"]))


def _is_in_use(folder: Path) -> bool:
    """Tell whether an entry is mapped. On NFS, removing such a file kills the process on the other node."""
    return any(map(is_mapped, folder.glob("*")))


def _discard_unless_locked(folder: Path, locked_entry: Path) -> None:
    if folder.stem == locked_entry.name:
        with suppress(BlockingIOError):
            discard(folder)
        return
    with suppress(OSError), entry_lock(folder, wait=False):
        discard(folder)


def new_draft_path(folder: Path) -> Path:
    """Return an unused name that shares the entry's lock. Not all file systems share locks between nodes."""
    return folder.with_suffix("." + secrets.token_hex(4))


def discard(folder: Path) -> None:
    """Remove a folder, so that nobody sees a part of it under its name. On Windows, one in use is BlockingIOError."""
    let_go(folder, seconds=0)
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(new_draft_path(folder)), ignore_errors=True)


def entry_lock(folder: Path, *, wait: bool) -> AbstractContextManager[None]:
    """Hold the lock under which an entry and its drafts are filled and removed."""
    return locked(folder.with_suffix(".lock"), wait=wait)


def this_host() -> str:
    """Return this machine's name."""
    return socket.gethostname()
