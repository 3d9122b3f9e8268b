"""How far a draft has come: its keys, its state, and the lengths of its files, all committed at once."""

import json
import os
import sqlite3
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from anyrec.threads import THREAD_NAME

BUFFER_BYTES = 4 << 20
KEPT_IN_CACHE = 64 << 20


class Log:
    """A file that only grows, written by a thread of its own. On resuming it is cut back to its committed length."""

    def __init__(self, path: Path, size: int, *, read_again: bool) -> None:
        path.parent.mkdir(exist_ok=True)
        self.path, self.size, self._sent, self._read_again = path, size, size, read_again
        self._stream: BinaryIO = path.open("ab")
        self._stream.truncate(size)
        self._parts: list[bytes] = []
        self._thread = ThreadPoolExecutor(1, THREAD_NAME)
        self._writing: Future[None] | None = None

    def append(self, data: bytes) -> int:
        """Returns where the data starts."""
        self._parts.append(data)
        self.size += len(data)
        if self.size - self._sent > BUFFER_BYTES:
            self._wait()
            self._writing = self._thread.submit(self._write, self._parts, self._sent)
            self._parts, self._sent = [], self.size
        return self.size - len(data)

    def _write(self, parts: list[bytes], start: int) -> None:
        self._stream.write(b"".join(parts))
        self._stream.flush()
        if hasattr(os, "posix_fadvise") and start > KEPT_IN_CACHE and not self._read_again:
            # This starts the disk on what the next commit waits for, and frees the pages that it has written.
            os.posix_fadvise(self._stream.fileno(), start - KEPT_IN_CACHE, 0, os.POSIX_FADV_DONTNEED)

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def clear(self) -> None:
        self.sync()
        self._stream.truncate(0)
        self.size = self._sent = 0

    def sync(self) -> None:
        self._wait()
        self._write(self._parts, self._sent)
        self._parts, self._sent = [], self.size
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        self._thread.shutdown()
        self._stream.close()


class Journal:
    """Kept in SQLite, so that finding a repeated key takes no memory per key."""

    def __init__(self, path: Path) -> None:
        self._root = path.parent.parent
        # The staging lock excludes other processes already, and SQLite's own locks fail on some network disks.
        self._db = sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True, check_same_thread=False)
        self._db.executescript(
            "CREATE TABLE IF NOT EXISTS keys (key TEXT PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE IF NOT EXISTS skipped (message TEXT);"
            "CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, json TEXT);"
        )
        saved = self._db.execute("SELECT json FROM state").fetchone()
        self.state: dict[str, Any] = json.loads(saved[0]) if saved else {"sizes": {}}
        self._logs: dict[str, Log] = {}
        self._new_keys: set[str] = set()

    def is_intact(self) -> bool:
        """Whether the draft's files are all there, at their committed length at least."""
        paths = {self._root / name: size for name, size in self.state["sizes"].items()}
        return all(path.exists() and path.stat().st_size >= size for path, size in paths.items())

    def log(self, path: Path) -> Log:
        name = str(path.relative_to(self._root))
        self._logs[name] = Log(path, self.state["sizes"].get(name, 0), read_again=name.startswith("work/"))
        return self._logs[name]

    def claim(self, key: bytes) -> bool:
        """Whether the key was still free."""
        text, (last, last_number) = key.hex(), self.state.get("last_keys", ("", ""))
        # Keys mostly rise, as text or as numbers. One above all before it needs no look-up.
        number = text if (len(text), text) > (len(last_number), last_number) else last_number
        if (text <= last and number == last_number) and (
            text in self._new_keys or self._db.execute("SELECT 1 FROM keys WHERE key = ?", (text,)).fetchone()
        ):
            return False
        self.state["last_keys"] = max(text, last), number
        self._new_keys.add(text)
        return True

    def note_skipped(self, message: str) -> None:
        self._db.execute("INSERT INTO skipped VALUES (?)", (json.dumps(message),))

    def skipped(self) -> list[str]:
        return [json.loads(message) for (message,) in self._db.execute("SELECT message FROM skipped ORDER BY rowid")]

    def sync_logs(self) -> None:
        for log in self._logs.values():
            log.sync()

    def commit(self) -> None:
        self.sync_logs()
        self.state["sizes"] |= {name: log.size for name, log in self._logs.items()}
        self._db.execute("INSERT INTO keys SELECT value FROM json_each(?)", (json.dumps(sorted(self._new_keys)),))
        self._new_keys.clear()
        self._db.execute("INSERT OR REPLACE INTO state VALUES (0, ?)", (json.dumps(self.state),))
        self._db.commit()

    def close(self) -> None:
        """Forgets what was not committed."""
        self._db.close()
        for log in self._logs.values():
            try:
                log.close()
            except OSError:  # a full disk refuses the rest of the buffer, which is not committed anyway
                continue
