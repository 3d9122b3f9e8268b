"""The hidden folder beside a destination in which it is built, and the move that puts it in the old one's place."""

import json
import os
import re
import shutil
import sqlite3
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from anyrec.errors import ExistsError, StorageError, wrap_os_errors
from anyrec.storage.durable import let_go, replacing, sync
from anyrec.storage.naming import Naming
from anyrec.system import HAS_MODES, locked

EVERYONE = 0o7777

_SHARD_NAME = re.compile(r"part-\d+-of-\d+\..+")
_DRAFT_NAME = re.compile(r"\.(.+)\.(anyrec-)?tmp")


def inherit(new: Path, old: Path, dataset: Path, naming: Naming) -> None:
    """Give `new`, and all in it, the mode and owner of its counterpart in `old`.

    What has no counterpart is closed to those who cannot read `dataset`.
    """
    if old.exists() and old.is_dir() == new.is_dir():
        status = old.stat()
        mode = stat.S_IMODE(status.st_mode)
        if new.is_dir():
            mode |= stat.S_IRWXU  # or it could not be moved into place
        _apply(new, mode, status)
    else:
        restrict(new, dataset, naming)
    if new.is_dir():
        for path in new.iterdir():
            inherit(path, old / path.name, dataset, naming)


def restrict(path: Path, dataset: Path, naming: Naming) -> None:
    """Close `path` to those who cannot read `dataset`, if there is one."""
    with suppress(FileNotFoundError, NotADirectoryError):
        allowed = _allowed_bits(dataset, naming)
        if allowed != EVERYONE:
            _apply(path, stat.S_IMODE(path.stat().st_mode) & allowed, dataset.stat())


def _allowed_bits(dataset: Path, naming: Naming) -> int:
    """Return a mask that takes all rights from the group or the others if they cannot read the dataset."""
    mode = dataset.stat().st_mode
    allowed = EVERYONE
    group_needs = stat.S_IRGRP
    others_need = stat.S_IROTH
    if stat.S_ISDIR(mode):
        group_needs = stat.S_IXGRP
        others_need = stat.S_IXOTH
        for pattern in (*naming.folder_data, "part-00000-of-*"):
            for path in dataset.glob(pattern):
                allowed &= _allowed_bits(path, naming)
    if not mode & group_needs:
        allowed &= ~stat.S_IRWXG
    if not mode & others_need:
        allowed &= ~stat.S_IRWXO
    return allowed


def _apply(path: Path, mode: int, owner: os.stat_result) -> None:
    if not HAS_MODES:
        return
    with suppress(OSError):  # only root can give a file away
        os.chown(path, owner.st_uid, -1)
    with suppress(OSError):
        os.chown(path, -1, owner.st_gid)
    if path.stat().st_gid != owner.st_gid:  # another group gets no more than everyone had
        others_as_group = (mode & stat.S_IRWXO) << 3
        mode &= ~stat.S_IRWXG | others_as_group
    with suppress(OSError):  # some network disks have no modes
        path.chmod(mode)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Report the errors of the disk, and of the journal's database, as ours."""
    try:
        with wrap_os_errors(path):
            yield
    except sqlite3.Error as error:
        raise StorageError(f"{path}: {error}; is the disk full?") from error


def check_only_dataset(folder: object, names: Iterable[str], naming: Naming) -> None:
    """Refuse a folder whose entries `names` are more than a dataset, as overwriting it removes them."""
    strangers = {name for name in names if not is_dataset_part(name, naming)}
    if strangers:
        raise ExistsError(
            f"{folder} is a folder that holds {min(strangers)}, which is no part of a dataset; move it first"
        )


def is_dataset_part(name: str, naming: Naming) -> bool:
    """Tell whether this entry of a folder belongs to a database or to a set of shards."""
    draft = _DRAFT_NAME.fullmatch(name)
    if draft:
        name = draft[1]
    return naming.is_in_dataset_folder(name) or bool(_SHARD_NAME.fullmatch(name))


def staging_name(name: str) -> str:
    """Return the name of the hidden folder in which the destination `name` is built."""
    return f".{name}.anyrec-tmp"


class Staging:
    """A destination's hidden folder, which one process at a time has.

    `out` holds the files under their final names, and `work` all else.
    A link at the destination is replaced, and what it leads to stays as it is.
    """

    def __init__(self, destination: Path, naming: Naming) -> None:
        self._naming = naming
        self.destination = destination
        self.folder = destination.with_name(staging_name(destination.name))
        self.out = self.folder / "out"
        self.work = self.folder / "work"
        self.journal = self.work / "journal"
        self._ready = self.folder / "ready"  # lists the moves, from before the first until after the last
        self._done = self.folder / "done"  # the same file from then on
        self._lock = ExitStack()

    def acquire(self, *, wait: bool = False) -> str | None:
        """Take the lock. If a killed writer was moving its result into place, finish that and name its job."""
        try:
            self._lock.enter_context(locked(self.folder / "lock", wait=wait))
        except BlockingIOError:
            raise StorageError(f"another process is writing {self.destination}; wait for it to end") from None
        try:
            self.restrict([self.destination.name])
            if self._ready.exists():
                self._move_into_place()
        except BaseException:
            self._lock.close()
            raise
        if not self._done.exists():
            return None
        job: str | None = json.loads(self._done.read_bytes())["job"]
        return job

    def restrict(self, names: Sequence[str]) -> None:
        """Close the folder to those who cannot read the datasets that it will replace."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            restrict(self.folder, self.destination.with_name(name), self._naming)

    def check_free(self, names: Sequence[str], *, overwrite: bool) -> None:
        """Refuse to replace what has these names, unless that is asked for and it is a dataset."""
        for name in reversed(names):
            path = self.destination.with_name(name)
            if os.path.lexists(path) and not overwrite:
                raise ExistsError(f"{path} exists; pass --overwrite (overwrite=True) to replace it")
            if path.is_dir():
                check_only_dataset(path, os.listdir(path), self._naming)

    def reset(self) -> None:
        """Start with empty folders."""
        self._clear()
        self.out.mkdir()
        self.work.mkdir()

    def adopt(self, folder: Path) -> None:
        """Take a folder of finished files as `out`."""
        self._clear()
        let_go(folder)
        folder.rename(self.out)

    def publish(self, names: Sequence[str], job: str | None, mains: Sequence[str] = ()) -> None:
        """Move `names` from `out` into place. `mains` are those that make a dataset visible; by default the last."""
        mains = list(mains or names[-1:])
        parent = self.destination.parent
        for name in names:
            self._inherit_permissions(name, mains)
        old_sidecars: list[str] = []
        for main in mains:
            if (parent / main).is_file():
                old_sidecars += self._naming.sidecars_of(main)
        plan: dict[str, Any] = {
            "sides": [name for name in names if name not in mains],
            "mains": mains,
            "stale": [name for name in old_sidecars if name not in names and (parent / name).is_file()],
            "job": job,
        }
        sync(*self.out.rglob("*"), self.out)
        self._let_go(plan)  # once the plan is there, the old data must give way
        with replacing(self._ready) as stream:
            stream.write(json.dumps(plan).encode())
        self._move_into_place()

    def _inherit_permissions(self, name: str, mains: Sequence[str]) -> None:
        """Give a new file the permissions of the one that it replaces. A sidecar may belong to any of `mains`."""
        if not (self.out / name).exists():
            return
        if name in mains:
            mains = [name]
        parent = self.destination.parent
        for main in mains:
            inherit(self.out / name, parent / name, parent / main, self._naming)

    def _let_go(self, plan: dict[str, Any]) -> None:
        let_go(self.out, *map(self.destination.with_name, [*plan["sides"], *plan["mains"], *plan.get("stale", ())]))

    def _move_into_place(self) -> None:
        """Carry out the plan in `ready`. Each step can be repeated after a crash."""
        plan = json.loads(self._ready.read_bytes())
        parent = self.destination.parent
        self._let_go(plan)
        moves = [(self.out / name, parent / name) for name in (*plan["sides"], *plan["mains"])]
        new, old = moves[0]
        data = self._only_data(new, old)
        if len(moves) == 1 and data:
            moves = [(new / data, old / data)]
        elif len(moves) > 1 or new.is_dir() or old.is_dir():  # one rename cannot do it, so the old is set aside
            (self.folder / "old").mkdir(exist_ok=True)
            for name in plan["mains"]:
                if (self.out / name).exists() and os.path.lexists(parent / name):
                    (parent / name).rename(self.folder / "old" / name)
            for name in plan.get("stale", ()):
                (parent / name).unlink(missing_ok=True)
            sync(parent)
        for new, old in moves:
            if new.exists():
                new.replace(old)
                sync(old.parent)
        self._ready.rename(self._done)  # from here on the rest is only litter
        self._remove_drafts()

    def _only_data(self, new: Path, old: Path) -> str | None:
        """Name the data file of two folders that hold nothing else but its lock, so that one rename replaces all."""
        if not all(folder.is_dir() and not folder.is_symlink() for folder in (new, old)):
            return None
        names = {*os.listdir(new), *os.listdir(old)} - set(self._naming.locks)
        return next((data for data in self._naming.folder_data if names <= {data}), None)

    def settle(self) -> bool:
        """Finish a killed writer's move, so that the destination can be read. Its rerun still learns of it.

        Return whether a writer was stopped after it had begun to move its result into place.
        """
        if self._ready.exists():
            self.acquire(wait=True)
            self.release(keep=self._done.exists())
        try:
            left = set(os.listdir(self.folder))
        except FileNotFoundError:
            return False
        return self._done.name in left or left <= {"lock"}

    def tidy(self) -> None:
        """Remove what a writer left that was killed after its last rename."""
        if self.folder.exists():
            self.acquire(wait=True)
            self.release()

    def _remove_drafts(self) -> None:
        # The journal goes first, so that what a crash leaves is never taken for a draft.
        remove(self.journal, self.work, self.out, self.folder / "old", *self.folder.glob(".ready*"))

    def _clear(self, *more: Path) -> None:
        self._remove_drafts()
        remove(*more, self._done)

    def release(self, *, keep: bool = False) -> None:
        """Give up the lock. The folder is removed, unless it is to be kept or a move is unfinished."""
        with self._lock:
            if keep or self._ready.exists():
                return
            self._clear(*self.folder.glob("pieces-*"))
        with suppress(OSError):  # the next writer is here already
            self.folder.rmdir()


def remove(*paths: Path) -> None:
    """Remove files and folders, if they are there. Links are not followed."""
    let_go(*paths)
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
