"""Reads all labels in the background, counts them, and tells which of them a typed label means."""

import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from anyrec.display.labels import class_name, holds_labels, main_label, named_schema, single_label
from anyrec.display.text import folded, spellings, unescaped
from anyrec.display.tiles import read_samples
from anyrec.errors import DataError, Error
from anyrec.schema import Array, evenly_spaced
from anyrec.sources.base import Source
from anyrec.sources.scan import windows
from anyrec.threads import SERIAL

WAIT_SECONDS = 2.0
ESTIMATE_SAMPLES = 2000  # their labels stand for all, until all are read
HISTOGRAM_BINS = 20
EMPTY = '""'  # stands for the empty text, since an empty filter matches all
_RANGE = re.compile(r"(\S+) to (\S+)")


class Labelled(NamedTuple):
    """The samples that have a readable label, and those labels: numbers, or else texts."""

    positions: Array
    labels: Array


class ClassCounts(NamedTuple):
    """The size of each class, or of each range of float labels."""

    counts: dict[str, int]
    examined: int  # the samples that were looked at
    unlabelled: int  # those among them without a readable label


class Labels:
    """The labels of one dataset."""

    def __init__(self, source: Source) -> None:
        self._name, field = main_label(named_schema(source.schema))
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

    def class_counts(self) -> ClassCounts:
        """Count the classes, empty ones included. Until all labels are read, only some samples count."""
        if not self.exist:
            return ClassCounts({}, 0, 0)
        found = self.all()
        examined = len(self._source)
        if found is None:
            some = evenly_spaced(examined, ESTIMATE_SAMPLES)
            found = _labelled(some, self._read(some))
            examined = len(some)
        return ClassCounts(_counts(found.labels, self.classes), examined, examined - len(found.labels))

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
