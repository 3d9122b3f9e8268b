"""Sorts many names, such as LMDB keys or HDF5 paths, into samples and fields. It knows nothing but the names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import compress, islice
from operator import itemgetter
from typing import Self

import numpy as np

from anyrec.errors import UsageError
from anyrec.keys import STEP, ByteKeys, as_bytes, as_key, byte_keys, decimals, gather, offsets_of, printable
from anyrec.layouts.patterns import Match, Pattern
from anyrec.lazy import cached_property
from anyrec.schema import Array

TEMPLATE_DIALECT = "template"
MAX_FIELDS = 256
SEPARATORS = "/._-:| #"
_END = b"\x01"  # closes each sample's key, as numpy's strings lose their last NULs


def are_unused(count: int, used: Iterable[Array | None]) -> Array:
    """Tell for each of `count` rows whether no field has it. A field's None stands for all rows, and -1 for none."""
    is_unused = np.ones(count + 1, bool)  # the last takes the -1
    for rows in used:
        is_unused[rows] = False
    return is_unused[:-1]


@dataclass(frozen=True)
class Template:
    """Names, sorted into samples and fields. A row is a name's place among the names.

    Attributes:
        names: All names.
        pattern: What they were sorted by. Its `text` is fit for `pattern=`.
        keys: The samples' keys, which are the parts of the names that stand for the sample.
        fields: For each field the row of each sample's name, or -1. Without `{field}`, the one field is "".
    """

    names: ByteKeys
    pattern: Pattern
    keys: ByteKeys
    fields: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def others(self) -> Array:
        """The rows of the names that belong to no sample."""
        return np.flatnonzero(are_unused(len(self.names), self.fields.values()))

    def is_optional(self, field: str) -> bool:
        """Tell whether most samples lack a field, so that lacking it is no fault."""
        return bool(2 * np.count_nonzero(self.fields[field] >= 0) < len(self))

    def name(self, field: str, position: int) -> str | bytes:
        """Return the name that a field has in a sample, or that it would have if it is missing."""
        rows = self.fields[field]
        if rows[position] >= 0:
            return as_key(self.names.at(rows[position]))
        sibling = max(other[position] for other in self.fields.values())
        parts = [self.keys.at(position)]
        if sibling >= 0:
            parts = self.pattern.parts(self._match(sibling))
        return as_key(self.pattern.with_parts(self._match(rows.max()), parts))

    def _match(self, row: int) -> Match:
        found = self.pattern.match(self.names.at(row))
        assert found
        return found

    def select(self, positions: Array) -> Self:
        """Return only these samples, in this order."""
        fields = {name: rows[positions] for name, rows in self.fields.items()}
        return replace(self, keys=_picked(self.keys, positions), fields=fields)

    def numbered(self, numbers: range) -> Self:
        """Return the samples with these numbers, be they there or not. The keys must be numbers."""
        present, _ = self.keys.as_numbers()
        wanted = np.arange(numbers.start, numbers.stop)
        if np.array_equal(present, wanted):
            return self
        at = present.searchsorted(wanted).clip(max=len(self) - 1)
        fields = {name: np.where(present[at] == wanted, rows[at], -1) for name, rows in self.fields.items()}
        fields = {name: rows for name, rows in fields.items() if (rows >= 0).any()}
        width = len(self.keys.at(0))
        return replace(self, keys=byte_keys([b"%0*d" % (width, number) for number in numbers]), fields=fields)

    def to_arrays(self) -> dict[str, Array]:
        """Return all but the names as arrays, for the cache."""
        return {
            "texts": np.array([self.pattern.text, *self.fields]),
            "blob": self.keys.blob,
            "bounds": self.keys.bounds,
            "rows": np.array(list(self.fields.values()), np.int64),
        }

    @classmethod
    def from_arrays(cls, names: ByteKeys, arrays: Mapping[str, Array]) -> Self:
        """Return the template that `to_arrays` was called on."""
        pattern, *fields = arrays["texts"].tolist()
        keys = ByteKeys(arrays["blob"], arrays["bounds"])
        return cls(names, Pattern(pattern), keys, dict(zip(fields, arrays["rows"], strict=True)))


def apply_pattern(names: ByteKeys, text: str, where: str) -> Template:
    """Sort names by a pattern. Numbered samples come by number. `where` names the file in errors.

    A name is left over if it does not match, or if its field is rare and no common field has its sample.
    """
    pattern = Pattern(text)
    rows, samples, numbers, labels = _matches(names, pattern, where)
    distinct, firsts, owners = np.unique(samples, return_index=True, return_inverse=True)
    table = np.full((len(labels), len(distinct)), -1)
    table[numbers, owners] = rows
    hidden = np.flatnonzero(table[numbers, owners] != rows)
    if len(hidden):
        one, other = rows[hidden[0]], table[numbers[hidden[0]], owners[hidden[0]]]
        raise UsageError(f"{where}: by pattern={text!r}, {names[one]!r} and {names[other]!r} are the same value")
    counts = np.bincount(numbers)
    is_common = (4 * counts >= counts.max()) & (counts >= min(2, counts.max()))
    kept = np.flatnonzero((table[is_common] >= 0).any(axis=0))
    keys = _unpadded(distinct[kept])
    order = _order(keys, firsts[kept])
    fields = dict(zip(_field_names(labels), table[:, kept[order]], strict=True))
    fields = {name: found for name, found in fields.items() if (found >= 0).any()}
    return Template(names, pattern, _picked(keys, order), fields)


def _matches(names: ByteKeys, pattern: Pattern, where: str) -> tuple[Array, Array, Array, list[bytes]]:
    """Return the row, the sample and the field's number of each name that matches, and then the fields."""
    rows = []
    samples = []
    numbers = []
    labels: dict[bytes, int] = {}
    stored = names.stored()
    for start in range(0, len(names), STEP):
        results = list(map(pattern.match, islice(stored, STEP)))
        found = list(filter(None, results))
        fields = list(map(itemgetter("field"), found))
        for label in dict.fromkeys(fields):
            labels.setdefault(label, len(labels))
        if len(labels) > MAX_FIELDS:
            raise UsageError(
                f"{where}: pattern={pattern.text!r} gives over {MAX_FIELDS} fields, such as {as_key(fields[-1])!r}. "
                "Narrow its parts: {index:d} matches only digits, and {field:w} only letters and digits"
            )
        rows.append(np.fromiter(compress(range(start, start + STEP), results), np.int64))
        samples.append(np.array([sample + _END for sample in map(pattern.sample, found)], bytes))
        numbers.append(np.fromiter(map(labels.__getitem__, fields), np.int16))
    if not labels:
        some = list(map(as_key, islice(filter(None, names.stored()), 3)))
        raise UsageError(f"{where}: pattern={pattern.text!r} matches none of its names, which start with {some}")
    return np.concatenate(rows), np.concatenate(samples), np.concatenate(numbers), list(labels)


def _field_names(labels: list[bytes]) -> list[str]:
    names = [str(printable(label)) for label in labels]
    bare = [name.strip(SEPARATORS) for name in names]
    if len(set(bare)) < len(names):
        return names
    return bare


def _unpadded(samples: Array) -> ByteKeys:
    padded = samples.view(np.uint8).reshape(len(samples), -1)
    sizes = padded.shape[1] - 1 - (padded[:, ::-1] != 0).argmax(axis=1)
    return ByteKeys(padded[np.arange(padded.shape[1]) < sizes[:, None]], offsets_of(sizes))


def _picked(keys: ByteKeys, rows: Array) -> ByteKeys:
    sizes = np.diff(keys.bounds)[rows]
    starts = keys.bounds[rows]
    parts = [gather(keys.blob, starts[at : at + STEP], sizes[at : at + STEP]) for at in range(0, len(rows), STEP)]
    return ByteKeys(np.concatenate([keys.blob[:0], *parts]), offsets_of(sizes))


def _order(keys: ByteKeys, firsts: Array) -> Array:
    """Return the order of sorted keys by the numbers in them. Binary keys keep the order that they came in."""
    if (keys.blob < ord(" ")).any():
        return np.argsort(firsts)
    numbers, is_number = decimals(keys.blob, keys.bounds[:-1], keys.bounds[1:])
    if is_number.all():
        return np.argsort(numbers, kind="stable")
    sizes = np.diff(keys.bounds)
    if sizes.min() == sizes.max():  # padded numbers, or hashes
        return np.arange(len(keys))
    return np.argsort(_with_number_lengths(keys), kind="stable")


def _with_number_lengths(keys: ByteKeys) -> Array:
    """Return strings in which each run of digits follows its length, so that 9 sorts before 10."""
    text = np.insert(keys.blob, keys.bounds[1:], 0)
    is_digit = text - np.uint8(ord("0")) < 10
    starts, ends = np.flatnonzero(np.diff(is_digit, prepend=False)).reshape(-1, 2).T
    text = np.insert(text, starts, ord("0") + np.minimum(ends - starts, 64))
    sizes = np.diff(np.flatnonzero(text == 0), prepend=-1)
    padded = np.zeros((len(keys), sizes.max()), np.uint8)
    padded[np.arange(sizes.max()) < sizes[:, None]] = text
    return padded.view(f"S{sizes.max()}").ravel()


def key_order(keys: list[str]) -> list[str]:
    """Sort keys as a template's samples are."""
    keys = sorted(keys, key=as_bytes)
    return [keys[at] for at in _order(names_of(keys), np.arange(len(keys))).tolist()]


def text_of(name: bytes) -> str:
    """Return a name as text, from which `as_bytes` gives it back."""
    return name.decode(errors="surrogateescape")


def texts_of(names: ByteKeys) -> list[str]:
    """Return all names as text."""
    return list(map(text_of, names.stored()))


def names_of(names: list[str]) -> ByteKeys:
    """Return names that are text as a table."""
    return byte_keys(list(map(as_bytes, names)))
