"""A dataset that is being written, with its keys and numbers. It commits a block at a time."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import NoneType
from typing import Any, Self

import numpy as np
from deflate import crc32

from anyrec.errors import DataError
from anyrec.keys import MAX_DIGITS, as_bytes, as_key
from anyrec.metadata import Block, KeyType, Manifest, dump_block
from anyrec.roles import Role
from anyrec.schema import Key, Kind
from anyrec.sources.base import window_size
from anyrec.writing.fields import EncodedColumn, FieldStats, UnevenError, stored_kind
from anyrec.writing.journal import Journal
from anyrec.writing.samples import Samples
from anyrec.writing.sink import EncodedBatch, Places, Sink
from anyrec.writing.values import not_a_sample, plain, storable

MAX_KEY_BYTES = 4096
INT_LIMIT = 2**63

PAGE_BITS = 512

BLOCK_SAMPLES = 4096
BLOCK_BYTES = 32 << 20
BATCH_BYTES = 4 << 20
BATCHES_PER_BLOCK = 8

_POSITION_AS_KEY = {"int": b"%d", "text": b"%010d"}


class DuplicateKeyError(DataError):
    """An earlier sample has the same key."""

    @classmethod
    def of(cls, key: Key | None) -> Self:
        """Return the error for this key."""
        return cls(f"the key {key!r} is taken by an earlier sample; keys must differ")


def fitted_key(key: Any, key_type: KeyType) -> Key:
    """Return the key as a dataset of this key type has it. Among text keys, an int is spelled out."""
    plain = _plain_key(key)
    if isinstance(plain, int) and key_type == "text":
        return str(plain)
    if not isinstance(plain, int) and key_type == "int":
        raise DataError(f"keys are all ints, or text and bytes; {key!r} does not fit")
    return plain


def plain_index_key(index_key: Any) -> int:
    """Return a sample's number in a RecordIO index as an int."""
    number = _plain_key(index_key)
    if not isinstance(number, int) or abs(number) >= INT_LIMIT:
        raise DataError(f"an index_key is an int of 64 bits, unlike {index_key!r}")
    return number


def _plain_key(key: Any) -> Key:
    if type(key) in (str, int, bytes):
        plain: Key = key
        return plain
    with suppress(Exception):
        key = storable(key)
        if isinstance(key, str | bytes):
            return key
        return int(operator.index(key))
    raise DataError(f"a key is an int, text or bytes, not a {type(key).__name__}")


def _are_unset(values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {NoneType}


class Numbering:
    """The numbers that an index has given out, as a bitmap in pages, so that those of a list take little memory."""

    def __init__(self, taken: Iterable[int]) -> None:
        self._pages: defaultdict[int, int] = defaultdict(int)
        self._highest = -1
        self.take(taken)

    def choose(self, wanted: Sequence[int | None], first_position: int) -> list[int]:
        """Return a free number for each sample. One that wants none gets its position, or else the next above all."""
        chosen: dict[int, None] = {}
        highest = self._highest
        for position, number in enumerate(wanted, first_position):
            if number is None:
                number = position
                if number in chosen or self._is_taken(number):
                    number = highest + 1
            elif number in chosen or self._is_taken(number):
                raise DataError(
                    f"an earlier sample has the number {number} in the .idx, and MXNet would find only one of the two; "
                    f"give this one a number above {highest} in its list, or pass --renumber"
                )
            chosen[number] = None
            highest = max(highest, number)
        return list(chosen)

    def take(self, numbers: Iterable[int]) -> None:
        """Mark these numbers as given out."""
        for number in numbers:
            page, bit = divmod(number, PAGE_BITS)
            self._pages[page] |= 1 << bit
            self._highest = max(self._highest, number)

    def _is_taken(self, number: int) -> bool:
        page, bit = divmod(number, PAGE_BITS)
        return self._pages.get(page, 0) & (1 << bit) != 0


def batch_size(sample_bytes: int) -> int:
    """Return how many samples of this size are best added at once."""
    return max(1, window_size(sample_bytes, BATCH_BYTES, BLOCK_SAMPLES // BATCHES_PER_BLOCK))


@dataclass(frozen=True)
class DatasetInfo:
    """What the writer knows of a dataset beyond its samples."""

    classes: list[str] | None = None
    roles: Mapping[str, Role] = field(default_factory=dict)
    kinds: Mapping[str, Kind] = field(default_factory=dict)  # for fields whose first value does not show their kind
    manifest: Manifest = field(default_factory=Manifest)  # with the entries that describe the job
    field_overrides: Mapping[str, Any] = field(default_factory=dict)  # for each field's entry in the manifest
    features: Mapping[str, Any] = field(default_factory=dict)  # as the manifest has them
    copied: int = 0  # how many of the first samples bring their numbers from an old index, where they may repeat


class Draft:
    """Encodes samples, hands them to a sink, and keeps their rows of metadata."""

    def __init__(self, sink: type[Sink], path: Path, work: Path, journal: Journal, info: DatasetInfo) -> None:
        self._journal = journal
        self._state = journal.state
        self._info = info
        self._sink = sink(path, work, journal)
        self.count: int = self._state.get("count", 0)
        self.skipped: int = self._state.get("skipped", 0)
        self._stats = [FieldStats(**saved) for saved in self._state.get("accounts", ())]
        self._inline: list[str] = self._state.get("held", [])
        self._numbering: Numbering | None = None
        self._start_block()

    def add(self, samples: Samples, *, may_decline: bool = False, is_trial: bool = False) -> bool:
        """Add all of the samples, or leave the draft as it was, as a trial always does.

        Returns False if it declines several as too large for one batch. Raises a DataError if one is refused.
        """
        old_stats = self._stats
        inline = self._inline
        if not old_stats:
            old_stats = self._first_stats({name: column[0] for name, column in samples.columns.items()})
            inline = self._sink.inline_fields({stats.name: stats.kind for stats in old_stats})
        names = [stats.name for stats in old_stats]
        if samples.columns.keys() != set(names):
            message = f"the sample has the fields {list(samples.columns)}, but the first had {names}"
            raise UnevenError(message, *sorted(map(str, samples.columns.keys() ^ names)))

        new_stats = []
        columns = {}
        size = 0
        for stats in old_stats:
            updated, columns[stats.name] = stats.updated(samples.columns[stats.name], self._info.roles.get(stats.name))
            new_stats.append(updated)
            size += updated.size - stats.size
        if may_decline and size > 2 * BATCH_BYTES and len(samples) > 1:
            return False

        key_type = self._state.get("keys") or self._first_key_type(samples.keys[0])
        is_keyed = self._state.get("keyed") or not _are_unset(samples.keys)
        batch = self._batch(samples, key_type, columns)
        store = self._sink.prepare(batch, inline)
        if self._keys and len(self._keys) + len(samples.keys) > BLOCK_SAMPLES:
            self.commit()
        if is_keyed:
            self._claim(batch.keys, key_type, is_trial=is_trial)
        if is_trial:
            return True

        # From here on nothing is refused.
        self._stats = new_stats
        self._inline = inline
        self._state["keys"] = key_type
        self._state["keyed"] = is_keyed
        self._add_rows(batch, store())
        if not is_keyed:
            self._state["unkeyed"] = self.count
        if self._numbering is not None:
            self._numbering.take(batch.index_keys)
        self._bytes += size
        if len(self._keys) >= BLOCK_SAMPLES or self._bytes >= BLOCK_BYTES:
            self.commit()
        return True

    def skip(self, message: str) -> None:
        """Note a sample that is left out."""
        self._journal.note_skipped(message)
        self.skipped += 1

    def commit(self) -> None:
        """End the open block, so that a rerun can resume after it."""
        if self._keys:
            self._store_blocks()
        self._sink.commit()
        self._state |= {
            "count": self.count,
            "skipped": self.skipped,
            "held": self._inline,
            "accounts": list(map(vars, self._stats)),
        }
        self._journal.commit()
        self._start_block()

    def finish(self) -> None:
        """Commit the last block, and have the sink complete its files."""
        self.commit()
        self._sink.finish(self._manifest())

    def close(self) -> None:
        """Let go of the sink's files, finished or not."""
        self._journal.disk.close()  # it may still be using them
        self._sink.close()

    def _start_block(self) -> None:
        self._keys: list[bytes] = []
        self._rows: defaultdict[str, list[Any]] = defaultdict(list)  # by column; a field's numbers in lists and arrays
        self._bytes = 0

    def _first_stats(self, sample: Mapping[str, Any]) -> list[FieldStats]:
        if not sample or not all(isinstance(name, str) and name for name in sample):
            raise not_a_sample(sample)
        stats = []
        for name in map(plain, sample):
            if name in self._info.kinds:
                stats.append(FieldStats(name, stored_kind(self._info.kinds[name])))
            else:
                stats.append(FieldStats.starting_with(name, sample[name], self._info.roles.get(name)))
        return stats

    def _first_key_type(self, key: Key | None) -> KeyType:
        if key is None:
            return self._sink.default_key_type
        if isinstance(_plain_key(key), int):
            return "int"
        return "text"

    def _claim(self, keys: Sequence[bytes], key_type: KeyType, *, is_trial: bool) -> None:
        """Take the keys. The journal lacks those of the samples before the first given key, which are positions."""
        parts = self._sink.unique_parts(keys)
        unkeyed = self._state.get("unkeyed")
        numbers = (part for part in parts if part.isdigit() and len(part) <= MAX_DIGITS)
        is_position = unkeyed and any(int(n) < unkeyed and _POSITION_AS_KEY[key_type] % int(n) == n for n in numbers)
        if is_position or not self._journal.claim(parts, is_trial=is_trial):
            if key_type == "int":
                raise DuplicateKeyError.of(int(keys[-1]))
            raise DuplicateKeyError.of(as_key(keys[-1]))

    def _batch(self, samples: Samples, key_type: KeyType, columns: Mapping[str, EncodedColumn]) -> EncodedBatch:
        """Give each sample its stored key and its number in an index."""
        positions = range(self.count, self.count + len(samples.keys))
        spelling = _POSITION_AS_KEY[key_type]
        has_own_numbers = self._state.get("own_numbers", False)
        if not has_own_numbers and _are_unset(samples.keys) and _are_unset(samples.numbers):
            return EncodedBatch(positions, [spelling % position for position in positions], positions, columns)
        stored_keys = []
        index_keys = []
        usual_type = str if key_type == "text" else int
        for position, key, index_key in zip(positions, samples.keys, samples.numbers, strict=True):
            if key is None and key_type == "text":
                key = spelling % position
            elif key is None:
                key = position
            elif type(key) is not usual_type:
                key = fitted_key(key, key_type)
            try:
                stored = as_bytes(key)
            except ValueError as error:
                raise DataError(f"the key cannot be spelled in UTF-8 ({error})") from None
            number = position
            if isinstance(key, int):
                number = key
            if not 0 < len(stored) <= MAX_KEY_BYTES or abs(number) >= INT_LIMIT:
                raise DataError(
                    f"a key has 1 to {MAX_KEY_BYTES} bytes, or is an int of 64 bits, unlike {stored[:60]!r}"
                )
            if index_key is not None:
                number = plain_index_key(index_key)
                has_own_numbers = True
            stored_keys.append(stored)
            index_keys.append(number)
        if has_own_numbers:
            index_keys = self._checked_numbers(samples, index_keys, key_type)
        return EncodedBatch(positions, stored_keys, index_keys, columns)

    def _checked_numbers(self, samples: Samples, numbers: list[int], key_type: KeyType) -> list[int]:
        """Return index keys that differ. Positions and int keys do so by themselves, until a sample brings its own."""
        if self._numbering is None:
            taken = self._sink.taken_numbers()
            if taken is None:
                return numbers
            self._numbering = Numbering(taken)
            self._state["own_numbers"] = True
        if self.count < self._info.copied:
            return numbers
        wanted: list[int | None] = list(numbers)
        for at, (key, index_key) in enumerate(zip(samples.keys, samples.numbers, strict=True)):
            if index_key is None and (key is None or key_type == "text"):
                wanted[at] = None
        return self._numbering.choose(wanted, self.count)

    def _add_rows(self, batch: EncodedBatch, places: Mapping[str, Places]) -> None:
        """Write the fields that are not inline to the sidecar, and note where each value lies."""
        rest = {name: column for name, column in batch.columns.items() if column.data and name not in self._inline}
        if rest:
            places = {**places, **self._sink.write_sidecar(rest)}
        nowhere = [0] * len(batch.keys)
        for number, (name, column) in enumerate(batch.columns.items()):
            if self._stats[number].kind == "number":
                parts = self._rows[f"value{number}"]
                if parts and type(parts[-1]) is type(column.values) is list:
                    parts[-1] += column.values
                else:
                    parts.append(column.values)
            else:
                offsets, sizes = places.get(name, (nowhere, nowhere))
                self._rows[f"crc{number}"] += column.checksums
                self._rows[f"offset{number}"] += offsets
                self._rows[f"size{number}"] += sizes
        self._keys += batch.keys
        self.count += len(batch.keys)

    def _store_blocks(self) -> None:
        """Store the open block, in several if a single batch has overfilled it."""
        columns = {}
        for number, stats in enumerate(self._stats):
            if stats.kind == "number":
                dtype = np.result_type(*stats.dtypes)
                parts = [np.asarray(part, dtype) for part in self._rows[f"value{number}"]]
                columns[f"value{number}"] = np.concatenate(parts)
            else:
                dtypes = {f"crc{number}": "<u4", f"offset{number}": "<i8", f"size{number}": "<i8"}
                columns |= {name: np.array(self._rows[name], dtype) for name, dtype in dtypes.items()}
        blocks = self._state.setdefault("blocks", [])  # before the sink can ask for the manifest
        for start in range(0, len(self._keys), BLOCK_SAMPLES):
            rows = slice(start, start + BLOCK_SAMPLES)
            block = dump_block(self._keys[rows], {name: column[rows] for name, column in columns.items()})
            first = self.count - len(self._keys) + start
            offset = self._sink.add_block(first, block, self._manifest)
            blocks.append([first, offset, len(block), crc32(block)])

    def _manifest(self) -> Manifest:
        info = self._info
        fields = [stats.entry(info.roles.get(stats.name), inline=stats.name in self._inline) for stats in self._stats]
        return replace(
            info.manifest,
            dialect=self._sink.dialect,
            count=self.count,
            keys=self._state["keys"],
            keyed=self._state["keyed"],
            fields=tuple(replace(entry, **info.field_overrides) for entry in fields),
            main=next(iter(self._inline), None),
            blocks=tuple(map(Block._make, self._state["blocks"])),
            classes=info.classes,
            features=info.features or None,
            skipped=self.skipped or None,
        )
