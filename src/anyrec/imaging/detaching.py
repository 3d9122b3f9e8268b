"""Copies what a user's function returns, since its next call may write to the same memory."""

import copy
import dataclasses
from array import array
from collections import UserDict
from types import SimpleNamespace
from typing import Any

import numpy as np

from anyrec.lazy import is_instance

_FIXED = {str, bytes, int, float, bool, type(None)}


def detached(value: Any, copies: dict[int, tuple[Any, Any]]) -> Any:
    """Return a copy of the value's containers and buffers. `copies` collects each original with its copy, by id."""
    if type(value) in _FIXED:
        return value
    if id(value) in copies:
        return copies[id(value)][1]
    if isinstance(value, tuple):
        items = [detached(item, copies) for item in value]
        if type(value) is tuple:
            return tuple(items)
        return getattr(value, "_make", lambda _: value)(items)
    new = _shallow_copy(value)
    if new is value:
        return value
    copies[id(value)] = value, new
    if isinstance(new, list):
        if not _FIXED.issuperset(map(type, new)):
            new[:] = [detached(item, copies) for item in new]
    elif isinstance(new, dict | UserDict):
        for name, item in value.items():
            new[name] = detached(item, copies)
    elif _is_record(new):
        for name in (*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())):
            object.__setattr__(new, name, detached(getattr(value, name, None), copies))
    return new


def _shallow_copy(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    if isinstance(value, dict | list | set | bytearray | array | UserDict) or _is_record(value):
        return copy.copy(value)
    if is_instance(value, "torch", "Tensor"):
        return value.clone()
    if is_instance(value, "PIL.Image", "Image") and not is_instance(value, "PIL.ImageFile", "ImageFile"):
        return value.copy()  # that of an open file would lack its other frames
    return value


def _is_record(value: Any) -> bool:
    return isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))


def memory_of(value: Any) -> int:
    """Return a number that all views of one buffer share, for as long as it lives."""
    while isinstance(value, np.ndarray | memoryview):
        owner = getattr(value, "base", getattr(value, "obj", None))
        if owner is None:
            break
        value = owner
    if is_instance(value, "torch", "Tensor") and not value.is_sparse:
        return int(value.untyped_storage().data_ptr())
    return id(value)
