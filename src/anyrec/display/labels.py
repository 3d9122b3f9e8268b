"""Finds the labels in a schema, and names their classes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.schema import Field, kind_of


def named_schema(schema: Mapping[str, Field]) -> dict[str, Field]:
    """Return the schema with each field's class names as they are shown. Equal names get their numbers."""
    return {name: replace(field, classes=_told_apart(field.classes or ())) for name, field in schema.items()}


def _told_apart(classes: Sequence[str]) -> tuple[str, ...]:
    uses = Counter(classes)
    return tuple(name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(classes))


def main_label(schema: Mapping[str, Field]) -> tuple[str, Field]:
    """Return the label that is counted and filtered by: `label`, or else the one with the most classes."""
    labels = [(name, field) for name, field in schema.items() if field.role == "label"]
    labels.sort(key=lambda item: (item[0] != "label", not holds_labels(item[1]), -len(item[1].classes or ())))
    return next(iter(labels), ("", Field("object")))


def holds_labels(field: Field) -> bool:
    """Tell whether a field has one number or text for each sample, as an [N, 1] array has too."""
    return field.kind in ("number", "text") or (field.shape is not None and math.prod(field.shape) == 1)


def single_label(value: Any) -> Any:
    """Return a value's only number or text, or None if it is something else."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    if kind_of(value) in ("number", "text"):
        return value
    return None


def class_name(label: Any, classes: Sequence[str] | None) -> str:
    """Return the name of a label's class, or the label itself where it has none. MATLAB's labels are floats."""
    if isinstance(label, float | np.floating) and float(label).is_integer() and abs(float(label)) < 2**53:
        label = int(label)
    if classes and isinstance(label, int | np.integer) and 0 <= label < len(classes):
        return classes[int(label)]
    return str(label)
