"""Proves from all records what type each feature of their Examples has, and how many values."""

import json
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs.protobuf import example
from anyrec.errors import DataError
from anyrec.schema import Array


class Use(NamedTuple):
    """One way in which a feature occurs."""

    name: str
    kind: str  # "int64", "float32", "text" or "bytes"
    size: int | None  # of its list; None for a sequence without steps
    in_steps: bool
    row: int  # the first that has it so
    optional: bool  # whether any Example of the file lacks the feature


class Survey:
    """Notes the uses of features, record by record."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, Any, bool], dict[int | None, int]] = {}
        self._counts: Counter[str] = Counter()
        self._examples = 0

    def add(self, row: int, record: bytes) -> None:
        """Note a record, unless it is no Example. Reading that reports it."""
        try:
            features = example(record)
        except DataError:
            return
        self._examples += 1
        self._counts.update(features.keys())
        for name, held in features.items():
            in_steps = type(held) is tuple
            if in_steps and not held:
                self._rows.setdefault((name, None, True), {None: row})
            for values in held if in_steps else [held]:
                rows = self._rows.setdefault((name, _kind(values), in_steps), {})
                if len(rows) < 2:  # two sizes prove that there is no one size
                    rows.setdefault(len(values), row)

    def stored(self) -> Array:
        """Return the uses as the cache holds them."""
        uses = [
            Use(name, str(kind), size, in_steps, row, self._counts[name] < self._examples)
            for (name, kind, in_steps), rows in self._rows.items()
            for size, row in rows.items()
        ]
        return np.frombuffer(json.dumps(uses).encode(), np.uint8)


def _kind(values: Any) -> object:
    if type(values) is not list:
        return values.dtype
    try:
        for value in values:
            value.decode()
    except UnicodeDecodeError:
        return "bytes"
    return "text"
