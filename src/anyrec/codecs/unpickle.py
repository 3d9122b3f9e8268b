"""Reads pickles without running their code.

This builds on Python's slower unpickler, as only there can each operation be checked. The C one allocates
whatever a pickle declares, and lets a pickle alter any class or function that it may name.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from anyrec.codecs.limits import Budget, check_depth
from anyrec.codecs.stand_ins import Dtype, Graph, StandIns, Storage, StorageType, as_text, storage_of
from anyrec.errors import RefusedError, parsing

__all__ = ["as_text", "is_pickle", "loads", "plain"]

_OPERATIONS: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch
_ATOMS = {str, bytes, int, float, bool, type(None)}


def is_pickle(data: bytes) -> bool:
    return len(data) > 3 and data[0] == 0x80 and 2 <= data[1] <= 5 and data.endswith(pickle.STOP)


def loads(data: bytes, allow: Sequence[str] = ()) -> Any:
    """The value, with arrays for tensors and dicts for PyG objects. `allow` names further globals."""
    budget = Budget(len(data))
    with parsing("the pickle"):
        return plain(_Unpickler(io.BytesIO(data), allow, budget).load(), budget)


def plain(value: Any, budget: Budget, depth: int = 0) -> Any:
    """The value as a tree within the limits, without stand-ins."""
    check_depth(depth)
    if isinstance(value, Graph):
        value = value.fields()
    kind = type(value)
    if kind is np.ndarray and value.dtype == object:
        items = plain(list(value.flat), budget, depth)
        return np.fromiter(items, object, len(items)).reshape(value.shape)
    if kind is dict:
        return dict(zip(value, plain(list(value.values()), budget, depth), strict=True))
    if kind is list or kind is tuple:
        budget.spend(items=len(value))
        return kind([item if type(item) in _ATOMS else plain(item, budget, depth + 1) for item in value])
    return value.dtype if kind is Dtype else value


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_OPERATIONS)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: io.BytesIO, allow: Sequence[str], budget: Budget, *, in_storage: bool = False) -> None:
        super().__init__(stream, encoding="bytes")
        self._allow, self._budget, self._in_storage = allow, budget, in_storage
        self._stand_ins: StandIns | None = None
        self._globals: list[Any] = []

    @property
    def stand_ins(self) -> StandIns:
        self._stand_ins = self._stand_ins or StandIns(self._budget, self._load_storage)
        return self._stand_ins

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{module}.{name}"
        found = self.stand_ins.by_name.get(dotted)
        if found is None and dotted not in self._allow:
            raise RefusedError(
                f"the pickle names {dotted}, and loading that could run code. "
                f"If you trust the file, open it with allow={[*self._allow, dotted]!r}"
            )
        try:
            self._globals.append(super().find_class(module, name) if found is None else found)
        except ImportError as error:
            raise RefusedError(f"{dotted} is allowed, but cannot be imported ({error}); install its package") from error
        return self._globals[-1]

    def persistent_load(self, pid: Any) -> Any:
        if not self._in_storage:
            raise ValueError("it refers to data outside itself")
        return pid

    def _load_storage(self, data: bytes) -> Storage:
        """torch's own function would hand these bytes, five more pickles, to an unrestricted unpickler."""
        if self._in_storage:
            raise ValueError("a tensor's storage holds another")
        self._budget.spend(size=len(data), items=min(len(data), 300))
        stream = io.BytesIO(data)
        parts = [_Unpickler(stream, self._allow, self._budget, in_storage=True).load() for _ in range(5)]
        kind: StorageType = parts[3][1]
        count = int.from_bytes(stream.read(8), "little")
        return storage_of(kind, stream.read(), count)

    def _build(self) -> None:
        target = self.stack[-2]
        if type(target) is np.ndarray:
            self.stand_ins.fill_array(target, self.stack.pop())
        elif type(target) is dict:
            self.stack.pop()  # an OrderedDict's attributes
        elif type(target) in (Dtype, Graph) or (self._allow and all(target is not named for named in self._globals)):
            _OPERATIONS[pickle.BUILD[0]](self)
        else:
            raise ValueError(f"it tries to alter a {type(target).__name__}")

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def _extension(self) -> None:
        raise RefusedError("the pickle names a global by an extension code, which cannot be checked")

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    dispatch[pickle.EXT1[0]] = dispatch[pickle.EXT2[0]] = dispatch[pickle.EXT4[0]] = _extension


def _check_keys_before(opcode: bytes, keys: slice) -> None:
    operation = _OPERATIONS[opcode[0]]

    def checked(unpickler: _Unpickler) -> None:
        if nested := [key for key in unpickler.stack[keys] if type(key) not in _ATOMS]:
            if not all(key.__hash__ for key in nested):  # as an index into an array it would be no key at all
                raise TypeError("a key is not hashable")
            unpickler.stand_ins.check_keys(nested)
        operation(unpickler)

    _Unpickler.dispatch[opcode[0]] = checked


_check_keys_before(pickle.SETITEM, slice(-2, -1))
_check_keys_before(pickle.SETITEMS, slice(None, None, 2))
_check_keys_before(pickle.DICT, slice(None, None, 2))
_check_keys_before(pickle.ADDITEMS, slice(None))
_check_keys_before(pickle.FROZENSET, slice(None))
