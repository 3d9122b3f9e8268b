"""How far a draft has come: its keys, its state, and the lengths of its files, all committed at once."""

import json
import os
import sqlite3
from pathlib import Path
from typing import Any, BinaryIO


class Log:
    """A file that only grows. On resuming it is cut back to its committed length."""

    def __init__(self, path: Path, size: int) -> None:
        path.parent.mkdir(exist_ok=True)
        self.path, self.size = path, size
        self._stream: BinaryIO = path.open("ab", buffering=1 << 20)
        self._stream.truncate(size)

    def append(self, data: bytes) -> int:
        """Returns where the data starts."""
        self._stream.write(data)
        self.size += len(data)
        return self.size - len(data)

    def clear(self) -> None:
        self._stream.truncate(0)
        self.size = 0

    def sync(self) -> None:
        self._stream.flush()
        os.fsync(self._stream.fileno())

    def close(self) -> None:
        self._stream.close()


class Journal:
    """Kept in SQLite, so that finding a repeated key takes no memory per key."""

    def __init__(self, path: Path) -> None:
        self._root = path.parent.parent
        # The staging lock excludes other processes already, and SQLite's own locks fail on some network disks.
        self._db = sqlite3.connect(f"{path.as_uri()}?nolock=1", uri=True, check_same_thread=False)
        self._db.executescript(
            "CREATE TABLE IF NOT EXISTS keys (key BLOB PRIMARY KEY) WITHOUT ROWID;"
            "CREATE TABLE IF NOT EXISTS skipped (message TEXT);"
            "CREATE TABLE IF NOT EXISTS state (id INTEGER PRIMARY KEY, json TEXT);"
        )
        saved = self._db.execute("SELECT json FROM state").fetchone()
        self.state: dict[str, Any] = json.loads(saved[0]) if saved else {"sizes": {}}
        self._logs: dict[str, Log] = {}

    def is_intact(self) -> bool:
        """Whether the draft's files are all there, at their committed length at least."""
        paths = {self._root / name: size for name, size in self.state["sizes"].items()}
        return all(path.exists() and path.stat().st_size >= size for path, size in paths.items())

    def log(self, path: Path) -> Log:
        name = str(path.relative_to(self._root))
        self._logs[name] = Log(path, self.state["sizes"].get(name, 0))
        return self._logs[name]

    def claim(self, key: bytes) -> bool:
        """Whether the key was still free."""
        return self._db.execute("INSERT OR IGNORE INTO keys VALUES (?)", (key,)).rowcount == 1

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
