"""The hidden folder beside a destination in which it is built, and the move into place."""

import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from anyrec.containers.lmdb import REPAIR_NOTE
from anyrec.errors import ExistsError, StorageError, accessing
from anyrec.storage.durable import locked, replacing, sync

LMDB_FILES = {"data.mdb", "lock.mdb", "data.mdb.anyrec", "meta_info.txt", "meta_info.pkl", REPAIR_NOTE}


@contextmanager
def storing(path: Path) -> Iterator[None]:
    """Report the errors of the disk, and of the libraries that write to it, as ours."""
    try:
        with accessing(path):
            yield
    except Exception as error:
        if isinstance(error, sqlite3.Error) or type(error).__module__ == "lmdb":
            raise StorageError(f"{path}: {error}; is the disk full?") from error
        raise


def check_only_dataset(folder: object, names: Iterable[str]) -> None:
    """Overwriting a folder removes it, so it must hold nothing but a dataset."""
    if strangers := [name for name in names if name not in LMDB_FILES and not name.lstrip(".").startswith("part-")]:
        raise ExistsError(
            f"{folder} is a folder that holds {min(strangers)}, which is no part of a dataset; move it first"
        )


class Staging:
    """`out` holds the files under their final names, and `work` all else. One process at a time has it."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self.folder = destination.with_name(f".{destination.name}.anyrec-tmp")
        self.out, self.work = self.folder / "out", self.folder / "work"
        self._ready, self._lock = self.folder / "ready", ExitStack()

    def acquire(self, *, wait: bool = False) -> str | None:
        """Take the lock. If a killed writer was moving its result into place, finish that and name its job."""
        try:
            self._lock.enter_context(locked(self.folder / "lock", wait=wait))
        except BlockingIOError:
            raise StorageError(f"another process is writing {self.destination}; wait for it to end") from None
        if self._ready.exists():
            return self._move_into_place()
        return json.loads(done.read_bytes())["job"] if (done := self.folder / "done").exists() else None

    def check_free(self, names: Sequence[str], *, overwrite: bool) -> None:
        for path in (self.destination.with_name(name) for name in reversed(names)):
            if os.path.lexists(path) and not overwrite:
                raise ExistsError(f"{path} exists; pass --overwrite (overwrite=True) to replace it")
            if path.is_dir():
                check_only_dataset(path, os.listdir(path))

    def reset(self) -> None:
        self._clear()
        self.out.mkdir()
        self.work.mkdir()

    def adopt(self, folder: Path) -> None:
        """Take a folder of finished files as `out`."""
        self._clear()
        folder.rename(self.out)

    def publish(self, names: Sequence[str], job: str | None, mains: Sequence[str] = ()) -> None:
        """Move `names` from `out` into place. `mains` are those that make a dataset visible; by default the last."""
        mains = list(mains or names[-1:])
        sync(*self.out.rglob("*"), self.out)
        with replacing(self._ready) as stream:
            stream.write(
                json.dumps({"sides": [n for n in names if n not in mains], "mains": mains, "job": job}).encode()
            )
        self._move_into_place()

    def _move_into_place(self) -> str | None:
        """Each step can be repeated after a crash. Unless one rename does it all, the old is set aside first."""
        plan, parent = json.loads(self._ready.read_bytes()), self.destination.parent
        moves = [(self.out / name, parent / name) for name in (*plan["sides"], *plan["mains"])]
        if len(moves) == 1 and all(map(_holds_only_data, moves[0])):
            moves = [(moves[0][0] / "data.mdb", moves[0][1] / "data.mdb")]
        elif len(moves) > 1 or any(path.is_dir() for path in moves[0]):
            (self.folder / "old").mkdir(exist_ok=True)
            for name in plan["mains"]:
                if (self.out / name).exists() and os.path.lexists(parent / name):
                    (parent / name).rename(self.folder / "old" / name)
            sync(parent)
        for new, old in moves:
            if new.exists():
                new.replace(old)
                sync(old.parent)
        self._ready.rename(self.folder / "done")  # from here on the rest is only litter
        self._clear()
        job: str | None = plan["job"]
        return job

    def settle(self) -> None:
        """Finish a killed writer's move, so that the destination can be read. Its rerun still learns of it."""
        if self._ready.exists():
            (self.folder / "done").write_text(json.dumps({"job": self.acquire()}))
            self.release(keep=True)

    def tidy(self, *, wait: bool = False) -> None:
        """Remove what a writer left that was killed after its last rename."""
        if self.folder.exists():
            self.acquire(wait=wait)
            self.release()

    def _clear(self, *more: Path) -> None:
        # The journal goes first, so that what a crash leaves is never taken for a draft.
        litter = *self.folder.glob(".ready*"), self.folder / "done"
        for path in (self.work / "journal", self.work, self.out, self.folder / "old", *more, *litter):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def release(self, *, keep: bool = False) -> None:
        with self._lock:
            if not keep and not self._ready.exists():
                self._clear(*self.folder.glob("pieces-*"))
                (self.folder / "lock").unlink()
                with suppress(OSError):  # the next writer is here already
                    self.folder.rmdir()


def _holds_only_data(folder: Path) -> bool:
    return folder.is_dir() and set(os.listdir(folder)) <= {"data.mdb", "lock.mdb"}
