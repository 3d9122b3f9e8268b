"""Finds a page of samples that match a filter, without keeping the user waiting for a pass over the whole file."""

import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from anyrec.display.text import folded
from anyrec.display.tiles import key_text, read_samples
from anyrec.schema import Array, evenly_spaced
from anyrec.sources.base import Source
from anyrec.threads import SERIAL
from anyrec.viewer.labels import Labels, classes_named

TIMEOUT_SECONDS = 2.0
BATCH_SIZE = 2048
KEY_PROBES = 16


class Filter(NamedTuple):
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

    def page(self, wanted: Filter, start: int, size: int, *, backwards: bool = False) -> SearchResult:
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

    def random_start(self, wanted: Filter, size: int) -> int:
        """Return a position from which, as far as is known, `size` samples match."""
        candidates: range | Array | None = self.labels.matching(wanted.label) if wanted.label else None
        if candidates is None or not len(candidates):
            candidates = range(len(self._source) or 1)
        return int(candidates[secrets.randbelow(max(1, len(candidates) - size + 1))])

    def _matching(self, positions: Array, wanted: Filter) -> list[int]:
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
