"""The language of `pattern=`, by which names are sorted into samples and fields."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby, islice, pairwise
from operator import itemgetter
from typing import NamedTuple, Self

import numpy as np

from anyrec.errors import UsageError
from anyrec.keys import STEP, ByteKeys, as_bytes, as_key, byte_keys, decimals, gather, offsets_of, printable
from anyrec.lazy import cached_property
from anyrec.schema import Array

Match = re.Match[bytes]

_TOKEN = re.compile(r"\{(\w+)(?::([^{}]*))?\}|\*|[^{}*]+|.")
_LABEL = re.compile(r"\{label[:}]")
_SPECS = {"": ".+?", "d": "[0-9]+", "w": "[A-Za-z0-9]+", "name": "[^/]+?", "long": ".+"}

PROBES = 192
MOST_FIELDS = 40  # more than these are classes, clips or people

TEMPLATE_DIALECT = "template"
MAX_FIELDS = 256
SEPARATORS = "/._-:| #"
_END = b"\x01"  # closes each sample's key, as numpy's strings lose their last NULs


class _Piece(NamedTuple):
    role: str  # "field", "sample", "literal" or "any". A label is a part of the sample's name.
    expression: str


class Pattern:
    """A pattern such as `{person}/{field}/{index}`.

    `{field}` names the field, and all other parts in braces name the sample. `{label}` is its class too.
    Each matches as little as it can.
    `{x:d}` matches only digits, `{x:w}` letters and digits, `{x:name}` no slash, and `{x:a|b}` one of these texts.
    `{x:long}` matches as much as it can. `*` matches what belongs to neither.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        pieces = list(_pieces(text))
        roles = [piece.role for piece in pieces]
        if "sample" not in roles or roles.count("field") > 1:
            raise UsageError(
                f"pattern={text!r} needs a part for the sample, such as {{key}}, and at most one {{field}}"
            )
        if len(_LABEL.findall(text)) > 1:
            raise UsageError(f"pattern={text!r} has several {{label}}; name the others differently")
        self.has_field = "field" in roles
        if not self.has_field:
            pieces.append(_Piece("field", ""))
        runs = groupby(pieces, lambda piece: piece.role in ("field", "any"))
        expression = "".join(_grouped(list(run)) for _, run in runs)
        regex = re.compile(as_bytes(expression), re.DOTALL)
        self.match = regex.fullmatch
        self.has_label = "label" in regex.groupindex
        self._groups = [number for number in range(1, regex.groups + 1) if number not in regex.groupindex.values()]

    def sample(self, found: Match) -> bytes:
        """Return the parts of a matched name that stand for the sample, with a slash between them."""
        return b"/".join(map(found.group, self._groups))

    def parts(self, found: Match) -> list[bytes]:
        """Return the parts of a matched name that stand for the sample."""
        return list(map(found.group, self._groups))

    def with_parts(self, found: Match, parts: list[bytes]) -> bytes:
        """Return the name that the same field has in the sample with these parts."""
        name = found.string
        for group, part in reversed(list(zip(self._groups, parts, strict=True))):
            name = name[: found.start(group)] + part + name[found.end(group) :]
        return name


def as_literal(text: str) -> str:
    """Return a pattern's piece that matches this text."""
    return re.sub("[{}]", "*", text)


def _pieces(text: str) -> Iterator[_Piece]:
    for token in _TOKEN.finditer(text):
        name, spec = token.groups("")
        if token[0] in "{}":
            raise UsageError(f"pattern={text!r} has a stray brace; write it like '{{field}}/{{index}}'")
        if token[0] == "*":
            yield _Piece("any", "[^/]*?")
        elif not name:
            yield _Piece("literal", re.escape(token[0]))
        elif name == "field":
            yield _Piece("field", _expression(spec, text))
        elif name == "label":
            yield _Piece("sample", f"(?P<label>{_expression(spec, text)})")
        else:
            yield _Piece("sample", _expression(spec, text))


def _expression(spec: str, text: str) -> str:
    if "|" in spec:
        return "(?:" + "|".join(map(re.escape, spec.split("|"))) + ")"
    if spec not in _SPECS:
        raise UsageError(f"pattern={text!r}: after a colon comes d, w, name, long or a list like a|b, not {spec!r}")
    return _SPECS[spec]


def _grouped(run: list[_Piece]) -> str:
    """Return the expression of neighbouring pieces, in which one group spans all that name the sample."""
    expressions = [piece.expression for piece in run]
    for at, piece in enumerate(run):
        if piece.role == "field":
            expressions[at] = f"(?P<field>{piece.expression})"
    samples = [at for at, piece in enumerate(run) if piece.role == "sample"]
    if samples:
        expressions[samples[0]] = "(" + expressions[samples[0]]
        expressions[samples[-1]] += ")"
    return "".join(expressions)


class Pairing(NamedTuple):
    """What a pattern makes of some names."""

    pattern: Pattern
    examples: dict[bytes, list[Match]]  # the probed names, by field
    share: float  # of the probed names, those whose sample has the next field too

    @property
    def fields(self) -> list[str]:
        """The parts that the pattern takes for fields."""
        return [str(printable(field)) for field in self.examples]


def probed_rows(count: int) -> Array:
    """Return some rows. Even steps could meet the same field each time, so the steps follow the golden ratio."""
    if count <= PROBES:
        return np.arange(count)
    return np.unique((np.arange(PROBES) * 0.6180339887 % 1 * count).astype(np.int64))


def pairing(pattern: Pattern, probes: Sequence[bytes], count_present: Callable[[list[bytes]], int]) -> Pairing | None:
    """Return a pattern's pairing, if it gives few fields, and most names have a sibling in another."""
    by_field = defaultdict(list)
    for found in filter(None, map(pattern.match, probes)):
        by_field[found["field"]].append(found)
    most = max(map(len, by_field.values()), default=0)
    examples = {field: found for field, found in by_field.items() if len(found) >= max(2, most / 4)}
    if not 2 <= len(examples) <= MOST_FIELDS:
        return None
    groups = list(examples.values())
    siblings = [
        pattern.with_parts(following[0], pattern.parts(found))
        for group, following in zip(groups, [*groups[1:], groups[0]], strict=True)
        for found in group
    ]
    paired = count_present(siblings)
    if 2 * paired <= len(probes):
        return None
    return Pairing(pattern, examples, paired / len(probes))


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
    text = text_of(names.blob.tobytes())
    if len(text) == len(names.blob):  # a character for each byte
        return [text[start:end] for start, end in pairwise(names.bounds.tolist())]
    return list(map(text_of, names.stored()))


def names_of(names: list[str]) -> ByteKeys:
    """Return names that are text as a table."""
    text = "".join(names)
    if text.isascii():  # a byte for each character
        return ByteKeys(np.frombuffer(text.encode(), np.uint8), offsets_of(np.fromiter(map(len, names), np.int64)))
    return byte_keys(list(map(as_bytes, names)))
