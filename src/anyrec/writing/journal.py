"""Writes blocks on threads, and notes how far a draft has come."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from anyrec.errors import UsageError
from anyrec.system import flush
from anyrec.threads import THREAD_NAME

BUFFER_BYTES = 2 << 20
KEPT_IN_CACHE = 64 << 20


class SerialExecutor:
    """Runs steps in order. Once one has failed none runs, so nothing is committed on top of a failed write."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, THREAD_NAME)
        self._process: int | None = os.getpid()
        self.last: Future[None] = Future()
        self.last.set_result(None)
        self.run(lambda: None).result()  # starts the thread, as `close` would miss one whose start Ctrl-C interrupts

    def run(self, step: Callable[..., object], *arguments: object) -> Future[None]:
        """Queue a step. After a fork, and once Python is exiting, there is no thread, and the step runs at once."""
        earlier = self.last

        def unless_failed() -> None:
            earlier.result()
            step(*arguments)

        if self._process == os.getpid():
            try:
                self.last = self._thread.submit(unless_failed)
                return self.last
            except RuntimeError:
                self._process = None
        elif self._process and not earlier.done():
            raise UsageError("this writer was at work when the process forked; open it in the process that writes")
        unless_failed()
        return earlier

    def is_idle(self) -> bool:
        """Tell whether all steps have run."""
        return self.last.done()

    def wait(self) -> None:
        """Wait for all steps, and raise the error of one that failed."""
        self.last.result()

    def close(self) -> None:
        """Wait for all steps, and end the thread."""
        self._thread.shutdown()


class AppendFile:
    """A file that only grows, written by a thread of its own. On resuming it is cut back to its committed length."""

    def __init__(self, path: Path, size: int, *, read_again: bool) -> None:
        path.parent.mkdir(exist_ok=True)
        self.path = path
        self.size = size
        self._sent = size  # how much the thread has been given
        self._read_again = read_again
        self._stream = path.open("ab")
        self._stream.truncate(size)
        self._parts: list[bytes] = []
        self._thread = SerialExecutor()

    def append(self, *parts: bytes) -> int:
        """Add parts to the end, and return where they start."""
        start = self.size
        self._parts += parts
        self.size += sum(map(len, parts))
        if self.size - self._sent > BUFFER_BYTES:
            self.send()
        return start

    def send(self) -> Future[None]:
        """Hand all that was appended to the thread. The future is done when it is in the file."""
        written = self._thread.run(self._write, self._parts, self._sent)
        self._parts = []
        self._sent = self.size
        return written

    def _write(self, parts: list[bytes], start: int) -> None:
        self._stream.write(b"".join(parts))
        self._stream.flush()
        if hasattr(os, "posix_fadvise") and start > KEPT_IN_CACHE:
            # This starts the disk on what the next commit waits for, and frees the pages that it has written.
            first = start
            if not self._read_again:
                first -= KEPT_IN_CACHE
            os.posix_fadvise(self._stream.fileno(), first, 0, os.POSIX_FADV_DONTNEED)

    def clear(self) -> None:
        """Empty the file."""
        self.send().result()
        self._stream.truncate(0)
        self.size = self._sent = 0

    def sync(self, written: Future[None]) -> None:
        """Wait for a result of `send`, and make the file durable."""
        written.result()
        flush(self._stream.fileno())

    def close(self) -> None:
        """Close the file, and drop what was not sent."""
        self._thread.close()
        with suppress(OSError):  # a full disk refuses the rest of the buffer, which is not committed anyway
            self._stream.close()


class Journal:
    """A draft's progress. It is kept in SQLite, so that finding a duplicate key takes no memory per key.

    `state` is JSON that each commit saves, and `disk` the thread that commits.
    """

    def __init__(self, path: Path) -> None:
        self._root = path.parent.parent
        # The staging lock excludes other processes already, and SQLite's own locks fail on some network disks.
        name = quote(os.fsencode(path), safe="")  # SQLite refuses a URI with a host, as that of a Windows share
        self._db = sqlite3.connect(f"file:{name}?nolock=1", uri=True, check_same_thread=False)
        self._db.executescript(
            "PRAGMA fullfsync = ON;"  # for macOS
            "BEGIN;"
            "CREATE TABLE IF NOT EXISTS keys (key TEXT PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE IF NOT EXISTS skipped (message TEXT);"
            "CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, json TEXT);"
            "COMMIT;"
        )
        saved = self._db.execute("SELECT json FROM state").fetchone()
        self.state: dict[str, Any] = {"sizes": {}}
        if saved:
            self.state = json.loads(saved[0])
        self._files: dict[str, AppendFile] = {}
        self._new_keys: set[str] = set()
        self._saving_keys: set[str] = set()  # of the block that may still be on its way
        self._new_skipped: list[str] = []
        self._db_lock = threading.Lock()
        self.disk = SerialExecutor()
        self._saved = self.disk.last

    def is_intact(self) -> bool:
        """Tell whether the draft's files are all there, at their committed length at least."""
        paths = {self._root / name: size for name, size in self.state["sizes"].items()}
        return all(path.exists() and path.stat().st_size >= size for path, size in paths.items())

    def open_file(self, path: Path) -> AppendFile:
        """Return a file of the draft at its committed length. Each commit makes it durable."""
        name = path.relative_to(self._root).as_posix()
        size = self.state["sizes"].get(name, 0)
        self._files[name] = AppendFile(path, size, read_again=name.startswith("work/"))
        return self._files[name]

    def claim(self, keys: Sequence[bytes], *, is_trial: bool) -> bool:
        """Take all of the keys if they differ and are still free, and tell whether they are. A trial takes none."""
        texts = set(map(bytes.hex, keys))
        if len(texts) < len(keys):
            return False
        last_text, last_number = self.state.get("last_keys", ("", ""))
        as_texts = sorted(texts)
        as_numbers = sorted(as_texts, key=len)
        # Keys mostly rise, as text or as numbers. Those above all before them need no look-up.
        are_above = as_texts[0] > last_text or _as_number(as_numbers[0]) > _as_number(last_number)
        if not are_above and self._has_any(texts):
            return False
        if is_trial:
            return True
        last_text = max(as_texts[-1], last_text)
        last_number = max(as_numbers[-1], last_number, key=_as_number)
        self.state["last_keys"] = (last_text, last_number)
        self._new_keys |= texts
        return True

    def _has_any(self, texts: set[str]) -> bool:
        if texts & self._new_keys or texts & self._saving_keys:
            return True
        with self._db_lock:
            query = "SELECT 1 FROM keys WHERE key IN (SELECT value FROM json_each(?))"
            return bool(self._db.execute(query, (json.dumps(list(texts)),)).fetchall())

    def note_skipped(self, message: str) -> None:
        """Remember why a sample was left out."""
        self._new_skipped.append(message)

    def skipped(self) -> list[str]:
        """Return why each skipped sample was left out, in earlier runs too."""
        self.disk.wait()
        saved = self._db.execute("SELECT message FROM skipped ORDER BY rowid")
        return [json.loads(message) for (message,) in saved] + self._new_skipped

    def flush(self) -> None:
        """Wait until all that was handed over is in its file."""
        for file in self._files.values():
            file.send().result()
        self.disk.wait()

    def commit(self) -> None:
        """Start a commit of the files, then of keys and state. Return once the commit before it is durable."""
        for name, file in self._files.items():
            if file.size != self.state["sizes"].get(name, 0):
                self.disk.run(file.sync, file.send())
                self.state["sizes"][name] = file.size
        keys = json.dumps(sorted(self._new_keys))
        skipped = [(json.dumps(text),) for text in self._new_skipped]
        earlier = self._saved
        self._saved = self.disk.run(self._save, keys, skipped, json.dumps(self.state))
        earlier.result()
        self._saving_keys = self._new_keys
        self._new_keys = set()
        self._new_skipped = []

    def _save(self, keys: str, skipped: list[tuple[str]], state: str) -> None:
        with self._db_lock:
            self._db.execute("INSERT INTO keys SELECT value FROM json_each(?)", (keys,))
            self._db.executemany("INSERT INTO skipped VALUES (?)", skipped)
            self._db.execute("INSERT OR REPLACE INTO state VALUES (0, ?)", (state,))
            self._db.commit()

    def close(self) -> None:
        """Close the journal and its files, and forget what was not committed."""
        self.disk.close()
        self._db.close()
        for file in self._files.values():
            file.close()


def _as_number(text: str) -> tuple[int, str]:
    """Return a sort key under which digits compare as the number that they spell."""
    return len(text), text
