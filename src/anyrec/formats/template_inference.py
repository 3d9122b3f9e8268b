"""Infers from some of many names which of their parts stand for the field, or refuses with each plausible call."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from anyrec.keys import ByteKeys, as_bytes, byte_keys, printable
from anyrec.layouts.decide import AmbiguousError, listed, several_splits
from anyrec.layouts.patterns import Match, Pattern
from anyrec.layouts.templates import SEPARATORS

PROBES = 192
MOST_FIELDS = 40  # more than these are classes, clips or people
MOST_IN_DOUBT = 8
MOST_NUMBERED = 6  # such as the cameras around a car

# Where the values are all of one kind, only these words tell fields from classes.
FIELD_WORDS = frozenset(
    """
    a albedo alpha ann anno annotation attr audio b bbox bicubic blur blurred blurry box caption class clean clear cls
    color data degraded depth disp disparity edge emb embedding feat feature flow frame gt haze hazy high hq hr id im
    image img in input ir jpeg jpg json key keypoint label lbl left length lidar low lq lr map mask matte mel meta name
    noise noisy norain normal npy num out output path photo png point pose rain rainy raw ref rgb right score seg
    segmentation sem semantic shape sharp size sketch source spec src sr target text tgt thermal token trimap txt
    value wav x y
    """.split()  # noqa: SIM905
)
_SPLIT = re.compile(
    rb"((?:[^/]*/)*?)(train|training|trainval|val|valid|validation|dev|eval|test|testing|holdout|query|gallery)[/_:.-]",
    re.IGNORECASE,
)
_IMAGE_NAME = re.compile(rb".*\.(jpe?g|png|webp|bmp|gif|tiff?|ppm)", re.IGNORECASE)

_SAMPLE_NAME = re.compile(
    rb"(?:(?:.*[_ -])?(?:sample|example|item|image|img|frame|patch|tile|slice|scene|clip|video|case|demo|episode|traj"
    rb"|trajectory|event|utt|mol|id)[_ -]?)?0(?:[_-]0)*",
    re.IGNORECASE,
)
_DIGITS = re.compile(rb"\d+")

KindOf = Callable[[int], Hashable]


class _Candidate(NamedTuple):
    pattern: Pattern
    examples: dict[bytes, list[Match]]  # the probed names, by field
    paired: float  # the share of the probed names whose sample has the next field too


def infer_pattern(names: ByteKeys, where: str, kind_of: KindOf | None = None) -> str | None:
    """Return the pattern that sorts names into samples of several fields, or None if each name stands for itself.

    Args:
        names: The names.
        where: Names the file in errors.
        kind_of: Gives the kind of the value in a row. Values of different kinds are fields, whatever their names.

    Raises:
        AmbiguousError: The names hold several splits, or may as well be classes as fields.
    """
    probes = _probes(names)
    _refuse_splits(names, probes, where, kind_of)
    fields, doubtful = _judged(names, probes, kind_of)
    if fields:
        return fields.pattern.text
    if not doubtful:
        return None
    labels = listed(str(printable(label)) for label in doubtful.examples)
    problem = f"{where}: {labels} in its names may be the fields of one sample, or not"
    choices = [{"pattern": doubtful.pattern.text}, {"pattern": "{key}"}]
    if not any(map(_is_field_word, doubtful.examples)):
        choices.reverse()
    raise AmbiguousError(problem, choices)


def shape_of(name: bytes) -> bytes:
    """Return a name with 0 in place of each number."""
    return _DIGITS.sub(b"0", name)


def has_number(name: bytes) -> bool:
    """Tell whether a name has a digit."""
    return bool(_DIGITS.search(name))


def is_sample_name(shape: bytes) -> bool:
    """Tell whether names of this shape number samples, as `17`, `frame_17` and `17.png` do, and `layer_17` does not."""
    return bool(_SAMPLE_NAME.fullmatch(shape) or _IMAGE_NAME.fullmatch(shape))


def _probes(names: ByteKeys) -> list[bytes]:
    """Return some names. Even steps could meet the same field each time, so the steps follow the golden ratio."""
    rows = np.arange(len(names))
    if len(names) > PROBES:
        rows = np.unique((np.arange(PROBES) * 0.6180339887 % 1 * len(names)).astype(np.int64))
    return list(map(names.at, rows.tolist()))


def _judged(names: ByteKeys, probes: list[bytes], kind_of: KindOf | None) -> tuple[_Candidate | None, ...]:
    """Return the best candidate that is sure to name fields, and the best one that may."""
    starts_with_size = all(_is_image_size(re.split(rb"\D", probe)[0]) for probe in probes)
    if len(set(map(shape_of, probes))) < 2 and not starts_with_size:  # only numbers tell the names apart
        return None, None
    candidates = filter(None, (_tried(Pattern(text), names, probes) for text in _patterns(names, probes)))
    best: dict[str, _Candidate] = {}
    for candidate in sorted(candidates, key=_rank):
        best.setdefault(_verdict(candidate, names, kind_of), candidate)
        if "fields" in best:
            break
    return best.get("fields"), best.get("doubt")


def _rank(candidate: _Candidate) -> tuple[float, bool]:
    """Of those that pair about as many names, one whose fields have no numbers is the best."""
    return -round(min(candidate.paired, 0.8), 1), any(map(has_number, candidate.examples))


def _patterns(names: ByteKeys, probes: list[bytes]) -> Iterator[str]:
    """Yield the patterns that are worth trying, the narrowest first."""
    text = b"".join(probes)
    marks = [mark for mark in SEPARATORS if mark.encode() in text]
    yield from _optional_suffixes(names, probes, marks)
    for form in (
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
    ):
        yield from (form.replace("~", mark) for mark in marks)
    yield "{key:name}/{field}"
    yield "{group}/{field:name}/{key:name}"
    yield "{group}/{field:name}/{key:name}.*"
    yield "{field}{index:d}"


def _optional_suffixes(names: ByteKeys, probes: list[bytes], marks: Sequence[str]) -> Iterator[str]:
    """Yield the pattern for names that add a suffix to another name, as `KEY.meta` does to `KEY`."""
    suffixes: Counter[bytes] = Counter()
    for mark in map(str.encode, marks):
        for stem, _, word in (name.rpartition(mark) for name in probes):
            if word.isalpha() and mark != b"|" and names.find(stem):
                suffixes[mark + word] += 1
    if suffixes:
        yield "{key}{field:" + b"|".join(sorted(suffixes)).decode() + "|}"


def _tried(pattern: Pattern, names: ByteKeys, probes: list[bytes]) -> _Candidate | None:
    """Return a pattern's candidate, if it gives few fields, and most names have a sibling in another."""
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
    paired = np.count_nonzero(names.rows_of(siblings) >= 0)
    if 2 * paired <= len(probes):
        return None
    return _Candidate(pattern, examples, paired / len(probes))


def _verdict(candidate: _Candidate, names: ByteKeys, kind_of: KindOf | None) -> Literal["fields", "doubt", "samples"]:
    """Tell what the parts that a candidate takes for fields stand for."""
    labels = list(candidate.examples)
    if all(map(_is_image_size, labels)):
        return "fields"
    if (
        max(Counter(map(shape_of, labels)).values()) > MOST_NUMBERED
        or sum(map(is_sample_name, map(shape_of, labels))) > 2
    ):
        return "samples"
    if kind_of and len({_usual_kind(found, names, kind_of) for found in candidate.examples.values()}) > 1:
        return "fields"
    if len({shape_of(label) for label in labels}) == 1:  # numbered clips, frames or people
        return "samples"
    known = list(map(_is_field_word, labels))
    if all(known):
        return "fields"
    if len(labels) > MOST_IN_DOUBT:
        return "samples"
    if any(known):
        return "doubt"
    example = candidate.examples[labels[0]][0]
    is_class_folder = _IMAGE_NAME.fullmatch(example.string) and example.end("field") < len(example.string)
    if is_class_folder or candidate.paired < 0.9:
        return "samples"
    return "doubt"


def _usual_kind(examples: list[Match], names: ByteKeys, kind_of: KindOf) -> Hashable:
    rows = names.rows_of(found.string for found in examples[:5])
    return Counter(map(kind_of, rows.tolist())).most_common(1)[0][0]


def _is_image_size(label: bytes) -> bool:
    return label in (b"%d" % (16 << power) for power in range(9))


def _is_field_word(label: bytes) -> bool:
    words = re.findall("[a-z]+", re.sub(r"\.\w+$", "", str(printable(label)).lower().lstrip(".")))
    return all({word, word.removesuffix("s"), word.removesuffix("es")} & FIELD_WORDS for word in words)


def _refuse_splits(names: ByteKeys, probes: list[bytes], where: str, kind_of: KindOf | None) -> None:
    """Raise if most names start with a split's name, and not all with the same."""
    if 4 * len(list(filter(_SPLIT.match, probes))) < 3 * len(probes):
        return
    by_split = defaultdict(list)
    for found in filter(None, map(_SPLIT.match, names.stored())):
        by_split[found[2]].append(found.string)
    splits = {split: own for split, own in by_split.items() if len(own) > 1}
    if len(splits) < 2:
        return
    order = sorted(splits, key=lambda split: (not split.lower().startswith(b"train"), -len(splits[split])))
    choices = [{"pattern": _split_pattern(splits[split], kind_of, names)} for split in order[:4]]
    raise several_splits(where, map(bytes.decode, order), choices)


def _split_pattern(own: list[bytes], kind_of: KindOf | None, names: ByteKeys) -> str:
    """Return the pattern of one split's names, which leaves the other splits out."""
    starts = {found[0]: found for found in filter(None, map(_SPLIT.match, own))}
    start, found = next(iter(starts.items()))
    if len(starts) > 1:  # as in images/train/1 and masks/train/1
        rest = str(printable(start[found.end(1) :]))
        labels = [other[1] for other in starts.values()]
        first = "{field}" if all(map(_is_field_word, labels)) else "{group}"
        extension = ".*" if _IMAGE_NAME.fullmatch(found.string) else ""
        return first + "/" + rest + "{key}" + extension
    rests = byte_keys([name.removeprefix(start) for name in own])

    def kind_in_split(row: int) -> Hashable:
        return kind_of and kind_of(names.find(as_bytes(own[row]))[0])

    fields, _ = _judged(rests, _probes(rests), kind_in_split)
    rest = fields.pattern.text if fields else "{key}"
    return f"{printable(start)}{rest}"
