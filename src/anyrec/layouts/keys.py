"""Decides what the keys of a database, or the paths of a file's arrays, say of samples and fields."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from anyrec.keys import ByteKeys
from anyrec.layouts.decide import Choice, Ground, Reading, decide, listed
from anyrec.layouts.names import (
    is_column_name,
    is_field_name,
    is_metadata_name,
    is_sample_name,
    sounds_like_a_batch,
    sounds_like_a_field,
)
from anyrec.layouts.patterns import (
    SEPARATORS,
    Pairing,
    Pattern,
    Template,
    apply_pattern,
    as_literal,
    pairing,
    probed_rows,
    text_of,
    texts_of,
)
from anyrec.schema import Array, Shape, evenly_spaced

PROBES = 8
FEW_NUMBERED = 4  # such as x1 to x4
FEW_NAMED = 23
MOST_IN_DOUBT = 8  # more parts that pair up are classes or clips
MOST_NUMBERED_FIELDS = 32
MAX_STRAYS = 100

_DIGITS = re.compile(r"\d+")
_CAMERA = re.compile(r"\D+\d")  # image_0 and image_1 may be two views of each sample
_IMAGE_SIZES = {str(16 << power) for power in range(9)}
_FORMS = (
    "{field}~{index:d}",
    "{index:d}~{field}",
    "{key}~{field:w}",
    "{key}~{field:name}",
    "{field}~{index:d}~*",
    "{field}~{key}",
    "{key}~{index:d}~{field}",
    "{group}~{field}~{key}",
    "{group}~{field:w}~{index:d}",
    "{field}~{key}.*",
)


class Stored(NamedTuple):
    """What a name holds. Only arrays have a shape."""

    type: Hashable
    shape: Shape = ()

    @property
    def kind(self) -> Hashable:
        """What all values of one field have in common."""
        return self.type, len(self.shape)


StoredAt: TypeAlias = Callable[[int], Stored]
Sorter: TypeAlias = Callable[[ByteKeys], Template]


def shape_of(name: str) -> str:
    """Return a name with 0 in place of each number."""
    return _DIGITS.sub("0", name)


def _has_number(name: str) -> bool:
    return bool(_DIGITS.search(name))


def record_pattern(names: ByteKeys, where: str, stored_at: StoredAt) -> str:
    """Return the pattern that sorts records into samples of several fields, or "" if each is a sample."""
    pairs, ground = _fields(names, cache(stored_at))
    alone = Reading({"pattern": "{key}"}, Ground.CONVENTION, lambda: "")
    if pairs is None:
        return decide(where, [alone])
    pattern = pairs.pattern.text
    readings = [Reading({"pattern": pattern}, ground, lambda: pattern), replace(alone, doubt=_may_be_fields(pairs))]
    if pattern.startswith("{field}/"):
        readings.insert(1, Reading({"pattern": "{label}/{key}"}))
    if not any(map(sounds_like_a_field, pairs.fields)):
        readings.append(readings.pop(0))
    return decide(where, readings)


def _fields(names: ByteKeys, stored_at: StoredAt) -> tuple[Pairing | None, Ground]:
    """Return the narrowest pairing that has a ground for its fields, or else one that raises a doubt."""
    probes = list(map(names.at, probed_rows(len(names)).tolist()))
    texts = list(map(text_of, probes))
    start_with_sizes = {re.split(r"\D", text)[0] for text in texts} <= _IMAGE_SIZES
    if len(set(map(shape_of, texts))) < 2 and not start_with_sizes:  # only numbers tell the names apart
        return None, Ground.NONE

    def count_present(wanted: list[bytes]) -> int:
        return int(np.count_nonzero(names.rows_of(wanted) >= 0))

    pairings = (pairing(Pattern(text), probes, count_present) for text in _patterns(names, probes))
    ranked = sorted(filter(None, pairings), key=_rank)
    for pairs in ranked:
        ground = _ground(pairs, names, stored_at)
        if ground:
            return pairs, ground
    return next(filter(_may_be_fields, ranked), None), Ground.NONE


def _rank(pairs: Pairing) -> tuple[float, bool]:
    """Of those that pair about as many names, one whose fields have no numbers is the best."""
    return -round(min(pairs.share, 0.8), 1), any(map(_has_number, pairs.fields))


def _patterns(names: ByteKeys, probes: list[bytes]) -> Iterator[str]:
    """Yield the patterns that are worth trying, the narrowest first."""
    text = b"".join(probes)
    marks = [mark for mark in SEPARATORS if mark.encode() in text]
    suffixes = set()  # that one name adds to another, as KEY.meta does
    for mark in map(str.encode, marks):
        for stem, _, word in (name.rpartition(mark) for name in probes):
            if word.isalpha() and mark != b"|" and names.find(stem):
                suffixes.add(mark + word)
    if suffixes:
        yield "{key}{field:" + b"|".join(sorted(suffixes)).decode() + "|}"
    yield from (form.replace("~", mark) for form in _FORMS for mark in marks)
    yield "{key:name}/{field}"
    yield "{group}/{field:name}/{key:name}"
    yield "{group}/{field:name}/{key:name}.*"
    yield "{field}{index:d}"


def _ground(pairs: Pairing, names: ByteKeys, stored_at: StoredAt) -> Ground:
    if _number_samples(pairs.fields):
        return Ground.NONE
    kinds = set()
    for examples in pairs.examples.values():
        rows = names.rows_of(found.string for found in examples[:5]).tolist()
        kinds.add(Counter(stored_at(row).kind for row in rows).most_common(1)[0][0])
    if len(kinds) > 1:
        return Ground.PROVED
    if all(is_field_name(name.strip(SEPARATORS).partition(".")[0]) for name in pairs.fields if name):
        return Ground.NAMED
    return Ground.NONE


def _number_samples(fields: Sequence[str]) -> bool:
    """Tell whether the parts that a pattern takes for fields hold the names of samples, or of clips or people."""
    numbered = list(filter(_has_number, fields))
    most_alike = max(Counter(map(shape_of, fields)).values())
    return most_alike > MOST_IN_DOUBT or sum(map(is_sample_name, numbered)) > 2


def _may_be_fields(pairs: Pairing) -> str:
    """Say which parts of the names might be fields, though nothing shows that they are."""
    fields = [name.strip(SEPARATORS) for name in pairs.fields]
    known = sum(map(sounds_like_a_field, fields))
    is_likely = known > 0 or (pairs.share >= 0.9 and not all(map(_has_number, fields)))
    if len(fields) > MOST_IN_DOUBT:
        is_likely = 2 * known > len(fields)
    are_numbered = _number_samples(fields) or len(set(map(shape_of, fields))) == 1
    if _IMAGE_SIZES.issuperset(fields) or (is_likely and not are_numbered):
        return f"{listed(fields)} in its names may be the fields of one sample, or not"
    return ""


def array_sorter(names: ByteKeys, where: str, stored_at: StoredAt) -> Sorter | None:
    """Return what sorts arrays into samples, or None if they are the fields and an axis counts the samples."""
    paths = [path for path in texts_of(names) if not is_metadata_name(path)]
    if len(paths) < 2 or (len(paths) < PROBES and not any(_has_number(path) or is_sample_name(path) for path in paths)):
        return None
    stored_at = cache(stored_at)
    pairs, ground = _fields(names, stored_at)
    is_table = _are_a_table(paths, {stored_at(row).shape for row in evenly_spaced(len(names), PROBES).tolist()})
    pairs_samples = bool(pairs and all(map(is_sample_name, _some_samples(pairs))))
    if is_table and (not pairs_samples or all(map(is_column_name, paths))):
        return None
    pattern, is_kept = _family(paths)
    if pairs and (ground or _are_members(pairs)) and not is_table:
        pattern, is_kept = pairs.pattern.text, None
        pairs = None

    @cache
    def sort(own: ByteKeys) -> Template:
        template = apply_pattern(own, pattern, where)
        if is_kept is None:
            return template
        are_kept = np.fromiter(map(is_kept, texts_of(own)), bool)[template.fields[""]]
        return template.select(np.flatnonzero(are_kept))

    readings = _array_readings(sort(names), stored_at, lambda: sort)
    if pairs and (pairs_samples or readings[0].ground > Ground.CONVENTION):
        doubt = f"{listed(pairs.fields)} in its names may be the fields of one sample, or not"
        choices: list[Choice] = [{"pattern": pairs.pattern.text}, {"sample_axis": 0}]
        if is_table:
            choices.reverse()
        readings = [Reading(choice, doubt=doubt) for choice in (*choices, readings[0].choice)]
    return decide(where, readings)


def _some_samples(pairs: Pairing) -> list[str]:
    return [text_of(pairs.pattern.sample(found[0])) for found in pairs.examples.values()]


def _are_members(pairs: Pairing) -> bool:
    """Tell whether the fields are the members of a group, as they are by convention if the group is a sample."""
    return bool(re.search(r"/\{field[:\w]*\}$", pairs.pattern.text)) and not any(map(is_sample_name, pairs.fields))


def _are_a_table(paths: Sequence[str], shapes: Collection[Shape]) -> bool:
    """Tell whether the arrays are vectors of one length, which is more than their number, and name no samples."""
    if len(shapes) > 1 or not all(len(shape) == 1 and shape[0] > len(paths) for shape in shapes):
        return False
    return not any(is_sample_name(part) for path in paths for part in path.split("/"))


def _family(paths: Sequence[str]) -> tuple[str, Callable[[str], bool] | None]:
    """Return the pattern of the arrays that may each be a sample, and what tells them from the others in it."""
    is_kept: Callable[[str], bool] | None = is_sample_name
    family = list(filter(is_sample_name, paths))
    if 2 * len(family) <= len(paths):
        shape = Counter(map(shape_of, paths)).most_common(1)[0][0]
        family, is_kept = [path for path in paths if shape_of(path) == shape], _has_number
    if 2 * len(family) <= len(paths):
        family, is_kept = list(paths), None
    shared = re.split(r"[{}*\d]", posixpath.commonpath(family) + "/")[0]  # a numbered group is one of several
    return shared[: shared.rfind("/") + 1].lstrip("/") + "{key}", is_kept


def _array_readings(
    template: Template, stored_at: StoredAt, build: Callable[[], Sorter]
) -> list[Reading[Sorter | None]]:
    """Return the readings by the template and by the first axis, the likeliest first."""

    def held(rows: Array) -> list[Stored]:
        return list(map(stored_at, rows[rows >= 0].tolist()))

    probed = evenly_spaced(len(template), PROBES)
    keys = [text_of(template.keys.at(position)) for position in probed.tolist()]
    by_field = [held(rows[probed]) for rows in template.fields.values()]
    values = [value for own in by_field for value in own]
    strays = held(template.others[:MAX_STRAYS])
    is_even = _have_one_length(value.shape for value in (*values, *strays))
    is_mixed = any(len({value.kind for value in own}) > 1 for own in by_field)
    has_field = template.pattern.has_field
    is_numbered = all(map(_has_number, keys))
    is_many = len(template) > FEW_NAMED or (is_numbered and len(template) > FEW_NUMBERED)
    ground = _sample_ground(keys, (value.shape for value in values))
    is_named = ground == Ground.NAMED

    first_axis: Reading[Sorter | None] = Reading({"sample_axis": 0}, Ground.CONVENTION, lambda: None)
    may_be_samples = is_named or (is_numbered and (is_many or has_field)) or (is_many and not is_mixed)
    are_columns = is_even and not has_field and all(map(is_column_name, keys))
    leaves_out_fields = is_even and strays and not is_many
    if len(template) < 2 or not may_be_samples or are_columns or leaves_out_fields:
        return [first_axis]

    choice = {"pattern": _exact(template)}
    examples = f"{listed(keys[:3])} and the like"
    if is_numbered and all(map(sounds_like_a_batch, keys)):
        doubt = f"{examples} may each be one sample, or hold one in each row"
        return [Reading({**choice, "sample_axis": 0}, doubt=doubt), Reading(choice)]
    doubt = f"{examples} may be samples, or fields"
    samples: Reading[Sorter | None] = Reading(choice, ground, build)
    if not ground:
        first_axis = replace(first_axis, doubt=doubt)
    if not (ground or is_numbered or has_field):
        return [first_axis, samples]
    may_be_views = is_even and (has_field or _CAMERA.fullmatch(keys[0]))
    is_sure = (is_many and (is_named or not is_mixed)) or (is_named and not may_be_views)
    twins = [stray for stray in strays if stray.kind == values[0].kind and stray.shape[:1] != (len(template),)]
    if not is_sure or (twins and not has_field) or 4 * len(template.others) > len(template.names):
        samples = replace(samples, doubt=doubt)
    return [samples, first_axis]


def _exact(template: Template) -> str:
    """Return a pattern that leaves out the names that the template does, where one number tells its own apart."""
    if template.pattern.has_field or not len(template.others):
        return template.pattern.text
    shapes = {shape_of(text_of(template.names.at(row))) for row in template.fields[""].tolist()}
    if len(shapes) > 1:
        return template.pattern.text
    return as_literal(shapes.pop()).replace("0", "{index:d}")


def _have_one_length(shapes: Iterable[Shape]) -> bool:
    """Tell whether the first axis of these arrays could count the samples."""
    lengths = {shape[:1] for shape in shapes}
    return len(lengths) == 1 and lengths != {()}


def _sample_ground(keys: Sequence[str], shapes: Iterable[Shape]) -> Ground:
    """Return why each of these names, of arrays or of groups, stands for a sample. `shapes` are of their arrays."""
    if all(map(is_sample_name, keys)):
        return Ground.NAMED
    if _have_one_length(shapes):
        return Ground.NONE
    return Ground.PROVED


def are_sample_groups(names: Sequence[str], shapes: Iterable[Shape]) -> bool:
    """Tell whether numbered groups are samples beyond doubt. If they are not, all paths must be judged."""
    ground = _sample_ground(names, shapes)
    if any(map(sounds_like_a_batch, names)):
        return False
    return ground == Ground.NAMED or (ground == Ground.PROVED and len(names) > FEW_NUMBERED)


def may_be_fields_of_one(members: Collection[str]) -> bool:
    """Tell whether a group's members may be the fields of one sample, and are not such as a person's frames."""
    for shape, count in Counter(map(shape_of, filter(_has_number, members))).most_common(1):
        if count > MOST_NUMBERED_FIELDS or (count > 1 and is_sample_name(shape) and 2 * count > len(members)):
            return False
    return True
