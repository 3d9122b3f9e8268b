"""Writes to a URL. Each shard is built on a local disk, and the file that makes it visible is uploaded last."""

import json
import posixpath
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from anyrec.errors import ExistsError, NotFoundError, StorageError, wrap_os_errors
from anyrec.formats.registry import naming
from anyrec.metadata import SIDECAR_SUFFIX
from anyrec.redaction import url_name
from anyrec.storage.cache_folder import cache_folder
from anyrec.storage.durable import let_go
from anyrec.storage.filesystems import file_system, with_retries
from anyrec.storage.remote import CONTENT_TAGS, TIME_TAGS
from anyrec.writing.staging import check_only_dataset, is_dataset_part, staging_name


def objects_at(url: str) -> set[str]:
    """Return the object at the URL as "", and those below it as "/NAME"."""
    system, path = file_system(url)

    def find() -> list[str]:
        if system.isfile(path):  # an object store may have both, and then lists only those below
            return [path, *system.find(path)]
        return list(system.find(path))

    return {name.removeprefix(path) for name in with_retries(url, find) if not name.endswith("/")}


def first_name(rest: str) -> str:
    """Return the entry of a folder in which an object "/NAME/..." from `objects_at` lies."""
    return rest.split("/")[1]


def without_drafts(names: Iterable[str]) -> set[str]:
    """Leave out what an upload to a file system left when it broke off."""
    return {name for name in names if not name.endswith(".tmp")}


def names_in(folder: str) -> list[str]:
    """Return the names of the objects and folders directly in a folder."""
    system, path = file_system(folder)
    try:
        found = with_retries(folder, lambda: system.ls(path, detail=False))
    except NotFoundError:
        return []
    return [posixpath.basename(name.rstrip("/")) for name in found]


def remove(urls: Iterable[str]) -> None:
    """Remove these objects in turn, if they are there."""
    for url in urls:
        system, path = file_system(url)
        with suppress(NotFoundError):
            with_retries(url, partial(system.rm_file, path))


def check_free(folder: str, datasets: Sequence[str], names: Sequence[str]) -> None:
    """Refuse to replace these datasets, or the sidecars among `names`."""
    # anyrec's own sidecar without its data file shows that the others are from an upload that broke off.
    broke_off = any(objects_at(f"{folder}/{name}") for name in names if name.endswith(SIDECAR_SUFFIX))
    must_be_free = list(datasets)
    if not broke_off:
        must_be_free += names
    for name in dict.fromkeys(must_be_free):
        url = f"{folder}/{name}"
        if objects_at(url):
            raise ExistsError(f"{url_name(url)} exists; pass --overwrite (overwrite=True) to replace it")


def check_replaceable(url: str) -> None:
    """Refuse to replace a folder that holds more than a dataset."""
    check_only_dataset(url_name(url), map(first_name, objects_at(url) - {""}), naming())


@contextmanager
def workspace(url: str) -> Iterator[Path]:
    """Give a local folder in which to build what goes to `url`. It stays after an error, so that a rerun resumes."""
    uploads = cache_folder() / "uploads"
    folder = uploads / xxhash.xxh3_64_hexdigest(url.encode())
    with wrap_os_errors(folder):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        uploads.mkdir(mode=0o700, exist_ok=True)
        yield folder
        let_go(folder)
        shutil.rmtree(folder)


def put_all(local: Path, folder: str) -> None:
    """Upload the files below `local` to the same names below `folder`."""
    names = [path.relative_to(local).as_posix() for path in local.rglob("*") if path.is_file()]
    for name in sorted(names, key=_arrival_order):
        _put(local / name, f"{folder}/{name}")


def _is_data(name: str) -> bool:
    base = posixpath.basename(name)
    is_sidecar = base.endswith(".tmp") or naming().is_sidecar(base) or naming().is_in_dataset_folder(base)
    return base in naming().folder_data or not is_sidecar


def _arrival_order(name: str) -> tuple[bool, bool, str]:
    """Put anyrec's sidecar first, as it marks the others as ours, and data last, as it makes a dataset visible."""
    return _is_data(name), not name.endswith(SIDECAR_SUFFIX), name


def _put(local: Path, url: str) -> None:
    system, path = file_system(url)
    if system.async_impl:  # object stores, where an upload appears whole
        with_retries(url, lambda: system.put_file(str(local), path))
        return
    parent, name = posixpath.split(path)
    with_retries(url, lambda: system.makedirs(parent, exist_ok=True))
    with_retries(url, lambda: system.put_file(str(local), f"{parent}/.{name}.tmp"))
    with_retries(url, lambda: system.mv(f"{parent}/.{name}.tmp", path))


def _move(source: str, url: str) -> None:
    system, path = file_system(url)
    source_path = file_system(source)[1]
    if system.async_impl:  # object stores copy on the server
        with_retries(url, lambda: system.cp_file(source_path, path))
        remove([source])
        return
    _remove_empty_folders(url)
    with_retries(url, lambda: system.makedirs(posixpath.dirname(path), exist_ok=True))
    with_retries(url, lambda: system.mv(source_path, path))


def _remove_empty_folders(url: str) -> None:
    """Remove the folder at `url` and those in it, as far as they are empty. Object stores have none."""
    system, path = file_system(url)
    if system.async_impl or not with_retries(url, lambda: system.isdir(path)):
        return
    found = with_retries(url, lambda: system.find(path, withdirs=True))
    for folder in sorted({path, *found}, reverse=True):
        with suppress(OSError):
            system.rmdir(folder)


def _version(url: str) -> str | None:
    system, path = file_system(url)
    try:
        info = with_retries(url, lambda: system.info(path))
    except NotFoundError:
        return None
    return str([info.get(tag) for tag in ("type", "size", *CONTENT_TAGS, *TIME_TAGS)])


class RemoteStaging:
    """The hidden folder beside a URL in which finished shards wait, and their move into place.

    The moves are listed in the object `ready` before the first is made, so that a later run can finish them.
    """

    def __init__(self, destination: str) -> None:
        self._parent, name = posixpath.split(destination)
        self.folder = f"{self._parent}/{staging_name(name)}"
        self._ready = f"{self.folder}/ready"

    def settle(self) -> bool:
        """Finish an interrupted move, and tell whether there was one."""
        system, path = file_system(self._ready)
        try:
            text = with_retries(self._ready, lambda: system.cat_file(path))
        except NotFoundError:
            return False
        try:
            plan = json.loads(text)
        except ValueError:  # it was being written, so nothing has moved
            remove([self._ready])
            return False
        self._move_into_place(plan)
        return True

    def tidy(self) -> None:
        """Remove the hidden folder."""
        urls = {self.folder + name for name in objects_at(self.folder)}
        remove(sorted(urls, key=lambda url: (url == self._ready, not _is_data(url))))
        _remove_empty_folders(self.folder)

    def publish(self, built: str, datasets: Sequence[str], count: int, *, exclusive: bool) -> bool:
        """Replace `datasets` by what the folder `built` holds, which includes `count` data files.

        With `exclusive`, other processes may try the same. One of them does it, and the others get False.
        """
        new = {name.lstrip("/") for name in without_drafts(objects_at(built))}
        if sum(map(_is_data, new)) != count:  # another process has begun
            return False
        plan = self._plan(new, datasets) | {"pieces": posixpath.basename(built)}
        if not self._announce(plan, exclusive):
            return False
        if sum(map(_is_data, without_drafts(objects_at(built)))) != count:  # another process was quicker
            remove([self._ready])
            return False
        self._move_into_place(plan)
        return True

    def _plan(self, new: set[str], datasets: Sequence[str]) -> dict[str, Any]:
        """List what is removed before the moves, the moves, and what is removed after them.

        Old data files go before new ones come, so that shards or splits of two runs are never seen together.
        One is replaced in a single step instead, so that a lone dataset stays until its successor has arrived.
        """
        old = {name for dataset in datasets for name in self._files_of(dataset)}
        moves = sorted(new, key=_arrival_order)
        first = [name for name in moves if _is_data(name) and name in old and _notices_new_data(name, old)][:1]
        before = {name for name in old if _is_data(name) and name not in first}
        after = old - new - before
        if not first:  # on a file system, they may be in the way
            before |= after
        return {
            "before": self._versions(before),
            "moves": list(dict.fromkeys([*first, *moves])),
            "after": self._versions(after - before),
        }

    def _files_of(self, dataset: str) -> Iterator[str]:
        for rest in objects_at(f"{self._parent}/{dataset}"):
            if not rest:
                yield dataset
                for sidecar in naming().sidecars_of(dataset):
                    if "" in objects_at(f"{self._parent}/{sidecar}"):
                        yield sidecar
            elif is_dataset_part(first_name(rest), naming()):
                yield dataset + rest

    def _versions(self, names: Iterable[str]) -> dict[str, str | None]:
        data_first = sorted(names, key=_arrival_order, reverse=True)
        return {name: _version(f"{self._parent}/{name}") for name in data_first}

    def _announce(self, plan: Mapping[str, Any], exclusive: bool) -> bool:
        """Store the plan as `ready`. Return False if another process has stored its own."""
        system, path = file_system(self._ready)
        options = {}
        if exclusive:
            options["mode"] = "create"

        def create() -> bool:
            try:
                system.pipe_file(path, json.dumps(plan).encode(), **options)
            except FileExistsError:
                return False
            return True

        return with_retries(self._ready, create)

    def _move_into_place(self, plan: Mapping[str, Any]) -> None:
        """Carry out a plan. Each step can be repeated after a crash."""
        built = f"{self.folder}/{plan['pieces']}"
        try:
            waiting = objects_at(built)
            moves = [name for name in plan["moves"] if f"/{name}" in waiting]
            arrived = set(plan["moves"]) - set(moves)
            self._remove_old({name: version for name, version in plan["before"].items() if name not in arrived})
            for name in moves:
                _move(f"{built}/{name}", f"{self._parent}/{name}")
            self._remove_old(plan["after"])
            self.tidy()
        except StorageError as error:
            raise StorageError(
                f"{error}. The new dataset is safe under {url_name(self.folder)}; "
                "run the same command again to move it into place"
            ) from None

    def _remove_old(self, versions: Mapping[str, str | None]) -> None:
        for name, version in versions.items():
            url = f"{self._parent}/{name}"
            if _version(url) == version:  # or else it is the new one already
                remove([url])


def _notices_new_data(name: str, old: set[str]) -> bool:
    """Tell whether new data beside the old sidecars would be refused. A bare index would be trusted."""
    sidecars = old.intersection(naming().sidecars_of(name))
    return not sidecars or name + SIDECAR_SUFFIX in sidecars
