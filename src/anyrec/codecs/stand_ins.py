"""Holds what the unpickler calls in place of numpy's, torch's and PyG's own functions.

The real ones trust their arguments: crafted ones make them run code, read stray memory or fill it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from anyrec.codecs import tensors
from anyrec.codecs.limits import Budget
from anyrec.schema import Array

MAX_KEY_DEPTH = 8
_OBJECT = object()  # only ever an argument of _reconstructor


def as_text(value: Any) -> Any:
    """Return bytes as a str, since Python 2's strings arrive as bytes, and any other value as it is."""
    if isinstance(value, bytes):
        return value.decode("latin1")
    return value


class Dtype:
    """Stands for a dtype. numpy takes any object with a `dtype` for one, and so do classes that the user allows."""

    def __init__(self, code: str | bytes, *_: object) -> None:
        code = as_text(code)
        if not isinstance(code, str) or not (code[:1].isalpha() and code[1:].isdigit()):
            raise ValueError("a dtype's code is malformed")
        if code[0] == "O":  # its size is that of a pointer on the writer's machine
            code = "O"
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Sequence[Any]) -> None:
        _, order, subarray, names, fields, *rest = state
        if names:
            parts = [fields[name] for name in names]
            formats = [part[0].dtype for part in parts]
            offsets = [part[1] for part in parts]
            self.dtype = np.dtype(
                {"names": list(map(as_text, names)), "formats": formats, "offsets": offsets, "itemsize": rest[0]}
            )
        elif subarray:
            self.dtype = np.dtype((subarray[0].dtype, subarray[1]))
        elif self.dtype.kind in "mM":
            unit, count, *_ = rest[-1][1]
            self.dtype = np.dtype(f"{as_text(order)}{self.dtype.kind}8[{int(count)}{as_text(unit)}]")
        elif as_text(order) in ("<", ">"):  # numpy takes any other letter for this machine's order
            self.dtype = self.dtype.newbyteorder(as_text(order))


class Graph:
    """Stands for a PyG object, or one of its parts."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def fields(self) -> dict[str, Any]:
        """Return the graph's attributes that are set."""
        stored = self.state
        store = stored.get("_store")
        if store:  # since PyG 2.0
            stored = store.state["_mapping"]
        fields = {}
        for name, value in stored.items():
            if name == "__num_nodes__":
                name = "num_nodes"
            if value is not None:
                fields[name] = value
        return fields


class StandIns:
    """Maps the names that a pickle may use to stand-ins, in `by_name`. They all spend one budget."""

    def __init__(self, budget: Budget, load_storage: Callable[[bytes], tensors.Storage]) -> None:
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
            "object": _OBJECT,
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
            **tensors.TYPES,
            "numpy.dtype": Dtype,
            "numpy.ndarray": object(),  # only ever an argument of _reconstruct
            "copy_reg._reconstructor": self.instance,
            "copyreg._reconstructor": self.instance,
            "_codecs.encode": self.latin1,
            "collections.OrderedDict": self.copier(dict),
            "collections.defaultdict": lambda *_: {},
            "torch.Size": self.copier(tuple),
            "torch.storage._load_from_bytes": load_storage,
            "torch._utils._rebuild_tensor": partial(tensors.rebuild, budget),
            "torch._utils._rebuild_tensor_v2": partial(tensors.rebuild, budget),
            "torch._utils._rebuild_tensor_v3": partial(tensors.rebuild_v3, budget),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }

    def check_keys(self, keys: Sequence[Any], depth: int = 0) -> None:
        """Refuse keys that are too deep or too many to hash.

        Hashing walks a tuple in C, however deep it is and however often it repeats its parts.
        """
        self.budget.spend(items=len(keys))
        for key in keys:
            if isinstance(key, tuple):
                if depth > MAX_KEY_DEPTH:
                    raise ValueError("a key is nested too deeply")
                self.check_keys(key, depth + 1)

    def copier(self, kind: type) -> Callable[..., Any]:
        """Return a stand-in for a built-in type that copies a sequence or a dict."""

        def copy(items: Any = (), encoding: str | None = None) -> Any:
            if encoding:
                items = self.latin1(items, encoding)
            if isinstance(items, bytes):
                self.budget.spend(size=8 * len(items))
            else:
                self.budget.spend(size=8 * len(items), items=len(items))
            if kind is dict and not isinstance(items, dict):
                self.check_keys([key for key, _ in items])
            return kind(items)

        return copy

    def keyed(self, kind: type) -> Callable[..., Any]:
        """Return a stand-in for a built-in type that hashes its items."""

        def copy(items: Any = ()) -> Any:
            self.check_keys(items)
            return kind(items)

        return copy

    def instance(self, cls: type, base: Any, state: Any) -> Any:
        """Create an object as protocols 0 and 1 do. `base` stands for the built-in type that its class extends."""
        if base is _OBJECT:
            return object.__new__(cls)
        content = base(state)
        kind: Any = type(content)
        created = kind.__new__(cls, content)
        if kind is not tuple:
            kind.__init__(created, content)
        return created

    def latin1(self, text: str, encoding: str) -> bytes:
        """Return the bytes that protocols up to 2 spell as text."""
        if as_text(encoding) not in ("latin1", "latin-1"):
            raise ValueError("only latin1 spells bytes")
        self.budget.spend(size=len(text))
        return text.encode("latin1")

    def scalar(self, dtype: Dtype, data: bytes) -> Any:
        """Return one of numpy's scalars."""
        if not dtype.dtype.itemsize:
            return dtype.dtype.type()
        return self.from_buffer(data, dtype, (), "C")[()]

    def from_buffer(self, data: bytes, dtype: Dtype, shape: Sequence[int], order: Any, axes: Any = None) -> Array:
        """Return a new array of the bytes, in this machine's byte order."""
        if not isinstance(data, bytes | bytearray):
            raise TypeError("an array's data is not bytes")
        self.budget.spend(size=len(data))
        flat = np.frombuffer(data, dtype.dtype)  # refuses dtypes that hold objects
        if axes:
            array = flat.reshape(shape).transpose(axes)
        else:
            array = flat.reshape(shape, order=as_text(order))
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def fill_array(self, array: Array, state: Sequence[Any]) -> None:
        """Give an empty array the content that its pickled state describes."""
        *_, shape, dtype, fortran, data = state
        if array.size or array.base is not None:
            raise ValueError("an array is filled twice")
        if dtype.dtype == object:
            self.budget.spend(items=len(data))
            found = np.fromiter(data, object, len(data)).reshape(shape)
        elif fortran:
            found = self.from_buffer(data, dtype, shape, "F")
        else:
            found = self.from_buffer(data, dtype, shape, "C")
        array.__setstate__(found.__reduce__()[2])  # type: ignore[arg-type]
