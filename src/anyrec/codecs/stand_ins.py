"""What the unpickler calls in place of numpy's, torch's and PyG's own functions.

The real ones trust their arguments: crafted ones make them run code, read stray memory or fill it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs.limits import Budget
from anyrec.schema import Array

STORAGE_TYPES = {
    "Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": "<u2", "Long": "<i8", "Int": "<i4", "Short": "<i2",
    "Char": "i1", "Byte": "u1", "Bool": "?", "ComplexFloat": "<c8", "ComplexDouble": "<c16",
}  # fmt: skip


def as_text(value: Any) -> Any:
    """Python 2's strings arrive as bytes."""
    return value.decode("latin1") if isinstance(value, bytes) else value


class Dtype:
    """numpy takes any object with a `dtype` for one, and so do classes that the user allows."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        if not isinstance(code := as_text(code), str) or not (code[:1].isalpha() and code[1:].isdigit()):
            raise ValueError("a dtype's code is malformed")
        self.dtype = np.dtype("O" if code[0] == "O" else code)

    def __setstate__(self, state: Sequence[Any]) -> None:
        _, order, subarray, names, fields, *rest = state
        if names:
            parts = [fields[name] for name in names]
            formats, offsets = [part[0].dtype for part in parts], [part[1] for part in parts]
            self.dtype = np.dtype(
                {"names": list(map(as_text, names)), "formats": formats, "offsets": offsets, "itemsize": rest[0]}
            )
        elif subarray:
            self.dtype = np.dtype((subarray[0].dtype, subarray[1]))
        elif self.dtype.kind in "mM":
            unit, count, *_ = rest[-1][1]
            self.dtype = np.dtype(f"{as_text(order)}{self.dtype.kind}8[{int(count)}{as_text(unit)}]")
        else:
            self.dtype = self.dtype.newbyteorder(as_text(order))


class StorageType(NamedTuple):
    name: str


class Storage(NamedTuple):
    elements: Array


class Graph:
    """A PyG object, or one of its parts."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def fields(self) -> dict[str, Any]:
        store = self.state.get("_store")
        found = store.state["_mapping"] if store else self.state  # from PyG 2.0, and before
        return {
            "num_nodes" if name == "__num_nodes__" else name: value
            for name, value in found.items()
            if value is not None
        }


class StandIns:
    def __init__(self, budget: Budget, load_storage: Callable[[bytes], Storage]) -> None:
        self.budget = budget
        numpy = {
            "multiarray._reconstruct": lambda *_: np.empty(0),
            "multiarray.scalar": self.scalar,
            "numeric._frombuffer": self.from_buffer,
        }
        builtins = {
            **{kind.__name__: self.copier(kind) for kind in (bytes, bytearray, list, tuple, dict)},
            **{kind.__name__: kind for kind in (complex, slice, range)},
            "xrange": range,
            "int": lambda: 0,  # these two occur as a defaultdict's factory
            "float": lambda: 0.0,
            "set": self.keyed(set),
            "frozenset": self.keyed(frozenset),
        }
        graph = ("data.Data", "data.DataEdgeAttr", "data.DataTensorAttr", "storage.GlobalStorage")
        self.by_name: dict[str, Any] = {
            **{f"{core}.{name}": call for core in ("numpy.core", "numpy._core") for name, call in numpy.items()},
            **{f"{module}.{name}": call for module in ("builtins", "__builtin__") for name, call in builtins.items()},
            **{f"torch_geometric.data.{name}": Graph for name in graph},
            **{f"torch.{name}Storage": StorageType(name) for name in STORAGE_TYPES},
            "numpy.dtype": Dtype,
            "numpy.ndarray": object(),  # only ever an argument of _reconstruct
            "_codecs.encode": self.latin1,
            "collections.OrderedDict": self.copier(dict),
            "collections.defaultdict": lambda *_: {},
            "torch.Size": self.copier(tuple),
            "torch.storage._load_from_bytes": load_storage,
            "torch._utils._rebuild_tensor": self.tensor,
            "torch._utils._rebuild_tensor_v2": self.tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }

    def check_keys(self, keys: Sequence[Any], depth: int = 0) -> None:
        """Hashing walks a tuple in C, however deep it is and however often it repeats its parts."""
        self.budget.spend(items=len(keys))
        for key in keys:
            if isinstance(key, tuple):
                if depth > 8:
                    raise ValueError("a key is nested too deeply")
                self.check_keys(key, depth + 1)

    def copier(self, kind: type) -> Callable[..., Any]:
        def copy(items: Any = (), encoding: str | None = None) -> Any:
            if encoding:
                items = self.latin1(items, encoding)
            self.budget.spend(size=8 * len(items), items=0 if isinstance(items, bytes) else len(items))
            if kind is dict and not isinstance(items, dict):
                self.check_keys([key for key, _ in items])
            return kind(items)

        return copy

    def keyed(self, kind: type) -> Callable[..., Any]:
        def copy(items: Any = ()) -> Any:
            self.check_keys(items)
            return kind(items)

        return copy

    def latin1(self, text: str, encoding: str) -> bytes:
        if as_text(encoding) not in ("latin1", "latin-1"):
            raise ValueError("only latin1 spells bytes")
        self.budget.spend(size=len(text))
        return text.encode("latin1")

    def scalar(self, dtype: Dtype, data: bytes) -> Any:
        return self.from_buffer(data, dtype, (), "C")[()] if dtype.dtype.itemsize else dtype.dtype.type()

    def from_buffer(self, data: bytes, dtype: Dtype, shape: Sequence[int], order: Any, axes: Any = None) -> Array:
        if not isinstance(data, bytes | bytearray):
            raise TypeError("an array's data is not bytes")
        self.budget.spend(size=len(data))
        flat = np.frombuffer(data, dtype.dtype)  # refuses dtypes that hold objects
        array = flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=as_text(order))
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def fill_array(self, array: Array, state: Sequence[Any]) -> None:
        *_, shape, dtype, fortran, data = state
        if array.size or array.base is not None:
            raise ValueError("an array is filled twice")
        if dtype.dtype == object:
            self.budget.spend(items=len(data))
            found = np.fromiter(data, object, len(data)).reshape(shape)
        else:
            found = self.from_buffer(data, dtype, shape, "F" if fortran else "C")
        array.__setstate__(found.__reduce__()[2])  # type: ignore[arg-type]

    def tensor(self, storage: Storage, offset: int, shape: Sequence[int], strides: Sequence[int], *_: object) -> Array:
        elements = storage.elements
        if len(shape) > 32 or not all(type(n) is int and 0 <= n < 2**48 for n in (offset, *shape, *strides)):
            raise ValueError("a tensor's shape is malformed")
        self.budget.spend(size=math.prod(shape) * elements.itemsize)
        if 0 in shape:
            return np.empty(shape, elements.dtype)
        if offset + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True)) >= len(elements):
            raise ValueError("a tensor lies outside its storage")
        steps = [stride * elements.itemsize for stride in strides]
        return np.ndarray(shape, elements.dtype, elements, offset * elements.itemsize, steps).copy()


def storage_of(kind: StorageType, data: bytes, count: int) -> Storage:
    elements = np.frombuffer(data, STORAGE_TYPES[kind.name], count)
    if kind.name == "BFloat16":  # numpy lacks it, and float32 holds it exactly
        elements = (elements.astype("<u4") << 16).view("<f4")
    return Storage(elements)
