"""Holds what the unpickler calls in place of numpy's, torch's and Python's own constructors.

The real ones trust their arguments: crafted ones make them run code, read stray memory or fill it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyrec.codecs.limits import Budget
from anyrec.errors import DataError
from anyrec.schema import Array

MAX_AXES = 32
EXTENT_LIMIT = 2**48  # of an offset, a side or a stride

MAX_KEY_DEPTH = 8
_OBJECT = object()  # only ever an argument of _reconstructor


@dataclass(frozen=True)
class ElementType:
    """Stands for one of torch's dtypes or storage classes."""

    name: str
    stored: str  # a numpy dtype of its width
    widen: Callable[[Array], Array] | None = None

    @property
    def size(self) -> int:
        """Return the bytes of one stored element."""
        return np.dtype(self.stored).itemsize


class Storage(NamedTuple):
    """Holds the bytes that one or more tensors lie in."""

    element_type: ElementType
    content: bytes


def _from_bfloat16(codes: Array) -> Array:
    return np.asarray(codes.astype("<u4") << 16).view("<f4")


def _from_complex32(codes: Array) -> Array:
    return codes.view("<f2").astype("<f4").view("<c8")


def _from_float8(codes: Array, *, mantissa_bits: int, bias: int, nans: Sequence[int]) -> Array:
    exponents, mantissas = np.divmod(np.arange(128), 1 << mantissa_bits)
    mantissas[exponents > 0] += 1 << mantissa_bits
    magnitudes = np.ldexp(mantissas.astype(np.float32), np.maximum(exponents, 1) - bias - mantissa_bits)
    values = np.concatenate([magnitudes, -magnitudes])
    values[list(nans)] = np.nan
    found: Array = values[codes]
    return found


def _from_float8_e5m2(codes: Array) -> Array:
    return np.asarray(codes.astype("<u2") << 8).view("<f2").astype("<f4")


def _from_float8_e8m0(codes: Array) -> Array:
    values = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
    found: Array = values[codes]
    return found


def _refuse_packed(codes: Array) -> Array:
    raise DataError("a tensor holds raw bits or packed numbers; save it as `tensor.view(torch.uint8)`")


_STORAGE_CLASSES = {
    "Double": "<f8", "Float": "<f4", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Short": "<i2",
    "Char": "i1", "Byte": "u1", "Bool": "?", "ComplexFloat": "<c8", "ComplexDouble": "<c16",
}  # fmt: skip
_PACKED = ("bits1x8", "bits2x4", "bits4x2", "bits8", "bits16", "float4_e2m1fn_x2")
TYPES = {
    f"torch.{element_type.name}": element_type
    for element_type in (
        *(ElementType(f"{name}Storage", stored) for name, stored in _STORAGE_CLASSES.items()),
        ElementType("BFloat16Storage", "<u2", _from_bfloat16),
        # Newer types have no storage class. They are saved as bytes and a dtype.
        ElementType("storage.UntypedStorage", "u1"),
        ElementType("uint16", "<u2"),
        ElementType("uint32", "<u4"),
        ElementType("uint64", "<u8"),
        ElementType("complex32", "<u4", _from_complex32),
        ElementType("float8_e4m3fn", "u1", partial(_from_float8, mantissa_bits=3, bias=7, nans=(0x7F, 0xFF))),
        ElementType("float8_e4m3fnuz", "u1", partial(_from_float8, mantissa_bits=3, bias=8, nans=(0x80,))),
        ElementType("float8_e5m2fnuz", "u1", partial(_from_float8, mantissa_bits=2, bias=16, nans=(0x80,))),
        ElementType("float8_e5m2", "u1", _from_float8_e5m2),
        ElementType("float8_e8m0fnu", "u1", _from_float8_e8m0),
        *(ElementType(name, "u1", _refuse_packed) for name in _PACKED),
    )
}


def rebuild(
    budget: Budget,
    storage: Storage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    requires_grad: object = None,
    hooks: object = None,
    metadata: dict[str, bool] | None = None,
) -> Array:
    """Return a tensor as an array, from the arguments of torch's `_rebuild_tensor_v2`."""
    element_type = storage.element_type
    if type(element_type) is not ElementType:  # a pickle could build a lookalike that holds any function
        raise ValueError("a tensor's type is malformed")
    elements = np.frombuffer(storage.content, element_type.stored)
    array = _strided_copy(budget, elements, offset, shape, strides)
    if element_type.widen:
        array = element_type.widen(array.reshape(-1)).reshape(array.shape)
    # torch conjugates and negates lazily: it keeps the numbers, and sets a flag.
    for flag, is_set in (metadata or {}).items():
        if flag not in ("conj", "neg"):
            raise DataError(f"a tensor has the flag {flag!r}, whose meaning anyrec does not know")
        if is_set:
            {"conj": np.conjugate, "neg": np.negative}[flag](array, out=array)
    return array


def rebuild_v3(budget: Budget, storage: Storage, *arguments: Any) -> Array:
    """Return a tensor as an array, from the arguments of `_rebuild_tensor_v3`, which include a dtype."""
    offset, shape, strides, requires_grad, hooks, element_type, *metadata = arguments
    typed = Storage(element_type, storage.content)
    return rebuild(budget, typed, offset, shape, strides, requires_grad, hooks, *metadata)


def _strided_copy(budget: Budget, elements: Array, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    if len(shape) > MAX_AXES or not all(type(n) is int and 0 <= n < EXTENT_LIMIT for n in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is malformed")
    budget.spend(size=math.prod(shape) * elements.itemsize)
    if 0 in shape:
        return np.empty(shape, elements.dtype)
    last = offset + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    if last >= len(elements):
        raise ValueError("a tensor lies outside its storage")
    steps = [stride * elements.itemsize for stride in strides]
    return np.ndarray(shape, elements.dtype, elements, offset * elements.itemsize, steps).copy()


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
            **TYPES,
            "numpy.dtype": Dtype,
            "numpy.ndarray": object(),  # only ever an argument of _reconstruct
            "copy_reg._reconstructor": self.instance,
            "copyreg._reconstructor": self.instance,
            "_codecs.encode": self.latin1,
            "collections.OrderedDict": self.copier(dict),
            "collections.defaultdict": lambda *_: {},
            "torch.Size": self.copier(tuple),
            "torch.storage._load_from_bytes": load_storage,
            "torch._utils._rebuild_tensor": partial(rebuild, budget),
            "torch._utils._rebuild_tensor_v2": partial(rebuild, budget),
            "torch._utils._rebuild_tensor_v3": partial(rebuild_v3, budget),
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
