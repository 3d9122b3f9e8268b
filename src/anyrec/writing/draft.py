"""A dataset that is being written. It commits a block at a time, and resumes after the last one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from deflate import crc32

from anyrec.containers.ledger import VERSION, dump_block
from anyrec.errors import DataError
from anyrec.keys import as_bytes
from anyrec.schema import Key, Kind, kind_of
from anyrec.writing.fields import Account, Cell
from anyrec.writing.journal import Journal
from anyrec.writing.sinks import Entry, OwnLmdbSink, Sink

BLOCK_SAMPLES = 4096
BLOCK_BYTES = 32 << 20
LONGEST_KEY = 4096


@dataclass
class About:
    """What the writer knows of a dataset beyond its samples."""

    classes: list[str] | None
    masks: tuple[str, ...]
    kinds: dict[str, Kind] = field(default_factory=dict)  # for fields whose first value does not show their kind
    notes: dict[str, Any] = field(default_factory=dict)  # further entries for the manifest
    marks: dict[str, Any] = field(default_factory=dict)  # and for each of its fields


class Draft:
    def __init__(self, sink: type[Sink], path: Path, work: Path, journal: Journal, about: About) -> None:
        self._journal, self._state, self._about = journal, journal.state, about
        self._sink = sink(path, work, journal)
        self.count: int = self._state.get("count", 0)
        self.skipped: int = self._state.get("skipped", 0)
        self._accounts = [Account(**account) for account in self._state.get("accounts", ())]
        self._held: list[str] = self._state.get("held", [])
        self._start_block()

    def _start_block(self) -> None:
        self._keys: list[bytes] = []
        self._rows: list[list[Any]] = []
        self._bytes = 0

    def add(self, sample: Mapping[str, Any], key: Key | None, index_key: int | None = None) -> None:
        """A sample that is refused leaves the draft as it was."""
        accounts, held = self._accounts, self._held
        if not accounts:
            accounts = [
                Account.of(name, self._about.kinds.get(name) or kind_of(value)) for name, value in sample.items()
            ]
            held = self._sink.held({account.name: account.kind for account in accounts})
        if sample.keys() != {account.name for account in accounts}:
            raise DataError(f"the sample has the fields {list(sample)}, but the first had {[a.name for a in accounts]}")
        entry = self._entry(key, index_key, {account.name: account.cell(sample[account.name]) for account in accounts})
        store = self._sink.prepare(entry, held)
        if not self._journal.claim(self._sink.unique_part(entry)):
            raise DataError(f"the key {entry.key!r} is taken by an earlier sample; keys must differ")

        self._accounts, self._held = accounts, held
        self._state.setdefault("keys", "int" if isinstance(entry.key, int) else "text")
        self._state["keyed"] = self._state.get("keyed", False) or key is not None
        places = store()
        row: list[Any] = []
        for account, cell in zip(accounts, entry.cells.values(), strict=True):
            account.note(cell)
            self._bytes += len(cell.data)
            if account.kind == "number":
                row.append(cell.value)
            elif account.name in held:
                row.append((cell.checksum, *places.get(account.name, (0, 0))))
            else:
                row.append((cell.checksum, self._sink.side.append(cell.data), len(cell.data)))
        self._rows.append(row)
        self._keys.append(entry.stored_key)
        self.count += 1
        if len(self._rows) >= BLOCK_SAMPLES or self._bytes >= BLOCK_BYTES:
            self.commit()

    def _entry(self, key: Key | None, index_key: int | None, cells: Mapping[str, Cell]) -> Entry:
        key_type = self._state.get("keys")
        if key is None:  # padded in LMDB, so that its key order is the samples' order
            is_text = key_type == "text" or (key_type is None and isinstance(self._sink, OwnLmdbSink))
            key = f"{self.count:010d}" if is_text else self.count
        elif isinstance(key, int | np.integer):
            key = str(key) if key_type == "text" else int(key)
        elif not isinstance(key, str | bytes) or key_type == "int":
            raise DataError(f"keys are all ints, or text and bytes; {key!r} does not fit")
        stored = as_bytes(key)
        if not 0 < len(stored) <= LONGEST_KEY or (isinstance(key, int) and not abs(key) < 2**63):
            raise DataError(f"a key has 1 to {LONGEST_KEY} bytes, or is an int of 64 bits, unlike {stored[:60]!r}")
        number = key if isinstance(key, int) else self.count
        return Entry(self.count, key, stored, cells, number if index_key is None else index_key)

    def skip(self, message: str) -> None:
        self._journal.note_skipped(message)
        self.skipped += 1

    def commit(self) -> None:
        if self._rows:
            columns = {}
            for number, (account, values) in enumerate(zip(self._accounts, zip(*self._rows, strict=True), strict=True)):
                if account.kind == "number":
                    columns[f"value{number}"] = np.array(values, np.result_type(*account.dtypes))
                else:
                    checksums, offsets, sizes = np.array(values, np.int64).T
                    columns |= {
                        f"crc{number}": checksums.astype("<u4"),
                        f"offset{number}": offsets,
                        f"size{number}": sizes,
                    }
            block = dump_block(self._keys, columns)
            blocks, first = self._state.setdefault("blocks", []), self.count - len(self._rows)
            blocks.append([first, self._sink.add_block(first, block, self._manifest), len(block), crc32(block)])
        self._sink.commit()
        self._state |= {
            "count": self.count,
            "skipped": self.skipped,
            "held": self._held,
            "accounts": list(map(vars, self._accounts)),
        }
        self._journal.commit()
        self._start_block()

    def finish(self) -> None:
        self.commit()
        self._sink.finish(self._manifest())

    def _manifest(self) -> dict[str, Any]:
        state, about = self._state, self._about
        return {
            "format": "anyrec",
            "version": VERSION,
            "dialect": self._sink.dialect,
            "count": self.count,
            "keys": state["keys"],
            "keyed": state["keyed"],
            "fields": [
                account.entry(about.masks) | {"held": account.name in self._held} | about.marks
                for account in self._accounts
            ],
            "main": next(iter(self._held), None),
            "blocks": state["blocks"],
            "classes": about.classes,
            **about.notes,
        }

    def close(self) -> None:
        self._sink.close()
