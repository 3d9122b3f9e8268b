"""Reads all labels in the background, counts them, and finds the samples that match a filter."""

import re
import secrets
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np
from rich.filesize import decimal

from anyrec.display.drawing import key_text, pixels_of, read_samples
from anyrec.display.labels import class_name, counted_label, holds_labels, named_schema, single_label
from anyrec.display.text import folded, spellings, unescaped
from anyrec.errors import DataError, Error
from anyrec.schema import Array, evenly_spaced
from anyrec.sources.base import Source, windows
from anyrec.threads import SERIAL, Pool
from anyrec.tools.info import info

WAIT_SECONDS = 2.0
ESTIMATE_SAMPLES = 2000  # their labels stand for all, until all are read
HISTOGRAM_BINS = 20
EMPTY = '""'  # stands for the empty text, since an empty filter matches all
_RANGE = re.compile(r"(\S+) to (\S+)")

MEASURED_SAMPLES = 256  # for the chart of image sizes
MEASURING_READS = 16
MAX_LISTED_FILES = 3

TIMEOUT_SECONDS = 2.0
BATCH_SIZE = 2048
KEY_PROBES = 16


class Labelled(NamedTuple):
    """The samples that have a readable label, and those labels: numbers, or else texts."""

    positions: Array
    labels: Array


class Labels:
    """The labels of one dataset."""

    def __init__(self, source: Source) -> None:
        self._name, field = counted_label(named_schema(source.schema))
        self.exist = holds_labels(field)
        self.classes = field.classes or ()
        self._source = source
        self._all: Labelled | None = None
        self._reader: threading.Thread | None = None
        self._lock = threading.Lock()

    def all(self) -> Labelled | None:
        """Return all labels, or None while they are being read. A call starts that, also after a failure."""
        with self._lock:
            if self._all is None and not (self._reader and self._reader.is_alive()):
                self._reader = threading.Thread(target=self._read_all, daemon=True)
                self._reader.start()
                self._reader.join(WAIT_SECONDS)
        return self._all

    def _read_all(self) -> None:
        everyone = np.arange(len(self._source))
        with suppress(Error):  # such as a server's outage, which the page's own reads report
            with suppress(DataError):
                self._all = _labelled(everyone, self._source.column(self._name, SERIAL))
                return
            self._all = _labelled(everyone, [label for part in windows(self._source) for label in self._read(part)])

    def _read(self, positions: Array) -> list[Any]:
        samples = read_samples(self._source, positions, SERIAL, [self._name])
        return [sample.get(self._name) if isinstance(sample, Mapping) else None for sample in samples]

    def class_counts(self) -> tuple[dict[str, int], list[str]]:
        """Return the size of each class or range of floats, empty ones included, and notes on what is left out."""
        if not self.exist:
            return {}, []
        found = self.all()
        examined = len(self._source)
        notes = []
        if found is None:
            some = evenly_spaced(examined, ESTIMATE_SAMPLES)
            found = _labelled(some, self._read(some))
            examined = len(some)
        if examined < len(self._source):
            notes.append(
                f"The labels are still being read, so these counts are of {examined:,} samples. Reload for all."
            )
        unlabelled = examined - len(found.labels)
        if unlabelled == 1:
            notes.append("1 sample has no readable label, and is not counted.")
        if unlabelled > 1:
            notes.append(f"{unlabelled:,} samples have no readable label, and are not counted.")
        return _counts(found.labels, self.classes), notes

    def matching(self, typed: str, among: Array | None = None) -> Array | None:
        """Return the positions that have this label: among some, or else among all if those are known."""
        if not self.exist:
            return np.empty(0, np.int64)
        found = self.all() if among is None else _labelled(among, self._read(among))
        if found is None:
            return None
        return found.positions.compress(_matches(found.labels, typed, self.classes))


def _labelled(positions: Array, values: Sequence[Any] | Array) -> Labelled:
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.size == len(positions):
        return Labelled(positions, values.ravel())
    labels = list(map(single_label, values))
    positions = positions[np.array([label is not None for label in labels], bool)]
    labels = [label for label in labels if label is not None]
    if all(isinstance(label, int | float | np.bool_ | np.integer | np.floating) for label in labels):
        return Labelled(positions, np.array(labels))
    return Labelled(positions, np.array([class_name(label, None) for label in labels], object))


def _counts(labels: Array, classes: Sequence[str] | None) -> dict[str, int]:
    by_name = Counter(dict.fromkeys(classes or (), 0))
    if labels.dtype.kind == "f":
        is_finite = np.isfinite(labels)
        if (labels[is_finite] % 1).any():
            by_name = Counter(_histogram(labels[is_finite].astype(float)))
            labels = labels[~is_finite]
    values, counts = np.unique(labels, return_counts=True)
    for label, size in zip(values.tolist(), counts.tolist(), strict=True):
        by_name[class_name(label, classes) or EMPTY] += size
    return by_name


def _histogram(labels: Array) -> dict[str, int]:
    """The bins' edges are round numbers, so that their names mean exactly them."""
    low, high = labels.min(), labels.max()
    width = max(high / HISTOGRAM_BINS - low / HISTOGRAM_BINS, abs(high) * 1e-9, 1e-300)
    unit = 10 ** np.floor(np.log10(width))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= width)
    edges: list[float] = []
    for number in count(int(low // step) - 1):
        edge = float(f"{number * step:.12g}")
        edges = [*edges, edge] if edge > low else [edge]
        if edge > high:
            break
    counts, _ = np.histogram(labels, edges)
    return {
        f"{start:.12g} to {end:.12g}": int(size) for (start, end), size in zip(pairwise(edges), counts, strict=True)
    }


def classes_named(typed: str, classes: Sequence[str]) -> list[int]:
    """Return the classes of this very name. Failing that, neither case counts nor the number after an equal name."""
    names = {name for text in (typed, unescaped(typed)) for name in spellings(text)}
    exact = [number for number, name in enumerate(classes) if (name or EMPTY) in names]
    typed = folded(typed.strip())
    return exact or [number for number, name in enumerate(classes) if folded(name) in (typed, f"{typed} ({number})")]


def _matches(labels: Array, typed: str, classes: Sequence[str]) -> Array:
    """A class's name comes before a number. `A to B` leaves B out."""
    if labels.dtype == object:
        texts, codes = np.unique(labels, return_inverse=True)
        return np.isin(codes, classes_named(typed, texts.tolist()))
    numbers = classes_named(typed, classes)
    if numbers:
        return np.isin(labels, numbers)
    typed = typed.strip().lower()
    typed = {"true": "1", "false": "0"}.get(typed, typed)
    if typed == "nan":
        return np.asarray(labels != labels)
    bounds = _RANGE.fullmatch(typed)
    with suppress(ValueError, OverflowError), np.errstate(over="ignore"):
        if bounds:
            return np.asarray((labels.astype(float) >= float(bounds[1])) & (labels.astype(float) < float(bounds[2])))
        is_whole = labels.dtype.kind in "iu" and typed.lstrip("-").isdigit()
        return np.asarray(labels == (int(typed) if is_whole else float(typed)))
    return np.zeros(len(labels), bool)


def description(source: Source) -> dict[str, Any]:
    """Return the dataset's files and fields, and how often each image size occurs among samples from all over it."""
    report = info(source)
    facts = {"format": report.format, "dialect": report.dialect, "evidence": report.evidence}
    facts["size"] = decimal(report.bytes)
    facts["files"] = ", ".join(file["path"] for file in report.files[:MAX_LISTED_FILES])
    if len(report.files) > MAX_LISTED_FILES:
        facts["files"] += f" and {len(report.files) - MAX_LISTED_FILES:,} more"
    sizes_note = f", from {MEASURED_SAMPLES} samples" if len(source) > MEASURED_SAMPLES else ""
    return {"facts": facts, "schema": report.schema, "sizes": _image_sizes(source), "sizes_note": sizes_note}


def _image_sizes(source: Source) -> dict[str, Counter[str]]:
    if not any(field.kind == "picture" or field.dtype == "uint8" for field in source.schema.values()):
        return {}
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    with Pool() as pool:
        for part in np.array_split(evenly_spaced(len(source), MEASURED_SAMPLES), MEASURING_READS):
            samples = [sample for sample in read_samples(source, part, pool) if isinstance(sample, Mapping)]
            for name, value in (item for sample in samples for item in sample.items()):
                pixels = pixels_of(value, source.schema.get(name))
                if pixels is not None:
                    height, width, _ = pixels.shape
                    sizes[name][f"{width} × {height}"] += 1
    return sizes


def chosen_classes(counts: Mapping[str, int], text: str, order: str) -> list[tuple[str, int]]:
    """Return the classes whose names hold a text: by label, or the "smallest" or "largest" first."""
    text = folded(text)
    chosen = [(name, size) for name, size in counts.items() if text in folded(name)]
    if order in ("smallest", "largest"):
        chosen.sort(key=lambda item: item[1], reverse=order == "largest")
    return chosen


class Query(NamedTuple):
    """What the user typed. An empty part matches all."""

    label: str
    text: str


class SearchResult(NamedTuple):
    """The samples of one page."""

    positions: list[int]  # ascending, whichever way the search went
    stopped: int | None  # where the search goes on, or None if it has reached the end
    timed_out: bool
    matches: Array | None  # in the whole dataset, where those are known


class Search:
    """Filters one dataset by label and by text."""

    def __init__(self, source: Source) -> None:
        self.labels = Labels(source)
        self._source = source
        self._text_fields = [name for name, field in source.schema.items() if field.kind == "text"]
        self._searched = self._text_fields + [name for name, field in source.schema.items() if field.kind == "object"]

    def page(self, wanted: Query, start: int, size: int, *, backwards: bool = False) -> SearchResult:
        """Find up to `size` matching samples from `start` on."""
        candidates: range | Array = range(start, -1, -1) if backwards else range(start, len(self._source))
        labelled = self.labels.matching(wanted.label) if wanted.label else None
        if labelled is not None:
            candidates = np.flip(labelled[labelled <= start]) if backwards else labelled[labelled >= start]
            wanted = wanted._replace(label="")  # no sample has to be read for it
        matches = None if wanted.text else labelled
        deadline = time.monotonic() + TIMEOUT_SECONDS
        found: list[int] = []
        for first in range(0, len(candidates), BATCH_SIZE):
            if first > 0 and time.monotonic() > deadline:
                return SearchResult(sorted(found), int(candidates[first]), True, matches)
            found += self._matching(np.asarray(candidates[first : first + BATCH_SIZE]), wanted)
            if len(found) > size:
                return SearchResult(sorted(found[:size]), found[size], False, matches)
        return SearchResult(sorted(found), None, False, matches)

    def random_start(self, wanted: Query, size: int) -> int:
        """Return a position from which, as far as is known, `size` samples match."""
        candidates: range | Array | None = self.labels.matching(wanted.label) if wanted.label else None
        if candidates is None or not len(candidates):
            candidates = range(len(self._source) or 1)
        return int(candidates[secrets.randbelow(max(1, len(candidates) - size + 1))])

    def _matching(self, positions: Array, wanted: Query) -> list[int]:
        if wanted.label:
            positions = np.asarray(self.labels.matching(wanted.label, positions))
        found: list[int] = positions.tolist()
        if not wanted.text:
            return found
        text = folded(wanted.text)
        hits = set(self._source.find(wanted.text.strip()))
        if classes_named(wanted.text, self.labels.classes):
            hits.update(np.asarray(self.labels.matching(wanted.text, positions)).tolist())
        if self._may_mean_keys(text):
            hits.update(position for position in found if self._key_has(position, text))
        for name in self._searched:  # one by one, as a sample may lack some
            for position, sample in zip(found, read_samples(self._source, positions, SERIAL, [name]), strict=True):
                if isinstance(sample, Mapping) and _has_text(sample.get(name), text):
                    hits.add(position)
        return [position for position in found if position in hits]

    def _key_has(self, position: int, text: str) -> bool:
        return text in folded(key_text(self._source, position))

    def _may_mean_keys(self, text: str) -> bool:
        """Beside texts, keys such as `image-000000017` must answer neither for "age" nor for "17"."""
        if not self._text_fields:
            return True
        probes = evenly_spaced(len(self._source), KEY_PROBES).tolist()
        return not text.isdigit() and not all(self._key_has(position, text) for position in probes)


def _has_text(value: object, text: str) -> bool:
    """Look into lists and dicts too, as for several captions or the turns of a chat."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(_has_text(item, text) for item in value)
    return isinstance(value, str) and text in folded(value)
