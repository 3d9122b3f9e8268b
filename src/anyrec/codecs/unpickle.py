"""Reads pickles without running their code.

For all but ordinary pickles, this builds on Python's slower unpickler, as only there can each operation be
checked. The C one allocates whatever a pickle declares, and lets a pickle alter any class or function that it names.
"""

import io
import operator
import pickle
import re
import zipfile
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar

import numpy as np

from anyrec.codecs import quick_unpickle
from anyrec.codecs.limits import Budget, check_depth
from anyrec.codecs.stand_ins import Dtype, ElementType, Graph, StandIns, Storage
from anyrec.errors import DataError, RefusedError, wrap_parse_errors
from anyrec.lazy import cached_property

_OPERATIONS: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch
_ATOMS = {str, bytes, int, float, bool, type(None)}
_STRINGS = {str, bytes, bytearray}
_MUTABLE = {dict, list, set, bytearray, np.ndarray, np.void}
_OLD_PICKLE_START = re.compile(rb"[(\]})]|c[\w.]+\n\w+\n|[IL]-?\d+L?\n|F[-+.\w]+\n|S['\"]")
_TORCH_ZIP_START = re.compile(rb"PK\x03\x04.{26}[^/]{1,255}/data\.pkl", re.DOTALL)
_TORCH_LEGACY_START = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19\.", re.DOTALL)
_TORCH_LEGACY_PREAMBLE = 3  # pickles: a magic number, a version, and facts about the machine
_MAX_PREAMBLE_BYTES = 1024
_STORAGE_START = b"storage"  # the first word of the pickle after them
_PADDING = b"\0 \r\n"


def is_pickle(data: bytes) -> bool:
    """Tell whether the bytes start and end like a pickle of protocol 2 to 5."""
    return len(data) > 3 and data[0] == 0x80 and 2 <= data[1] <= 5 and data.endswith(pickle.STOP)


def is_old_pickle(data: bytes) -> bool:
    """Tell whether the bytes start and end like a pickle of protocol 0 or 1. Those bear no mark, so text may too."""
    return data.endswith(pickle.STOP) and bool(_OLD_PICKLE_START.match(data))


def is_torch_file(data: bytes) -> bool:
    """Tell whether `torch.save` wrote the bytes."""
    return bool(_TORCH_ZIP_START.match(data) or _TORCH_LEGACY_START.match(data))


def loads(data: bytes, allow: Sequence[str] = ()) -> Any:
    """Return the value, with arrays for tensors and dicts for PyG objects. `allow` names further globals."""
    if is_pickle(data):
        value = quick_unpickle.loads(data)
        if value is not quick_unpickle.DECLINED:
            return value
    return careful_loads(data, allow)


def careful_loads(data: bytes, allow: Sequence[str] = (), shared: Budget | None = None) -> Any:
    """Do as `loads` does, checking each operation. `shared` is the limit of all the pickles in one record."""
    budget = shared or Budget(len(data))
    with wrap_parse_errors("the pickle"):
        if _TORCH_LEGACY_START.match(data):
            value = _load_torch_legacy(data, allow, budget)
        elif data.startswith(b"PK"):
            value = _load_torch_zip(data, allow, budget)
        else:
            value = _Unpickler(io.BytesIO(data), allow, budget).load_all()
        return plain(value, shared or Budget(len(data)))  # a new one, or each array would count twice


def zip_member(archive: zipfile.ZipFile, name: str, budget: Budget) -> bytes:
    """Return a file in an archive. No more is inflated than the size that it states."""
    info = archive.getinfo(name)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others cannot be stopped halfway
        raise ValueError("it is compressed in a way that neither numpy nor torch uses")
    budget.spend(size=info.file_size)
    with archive.open(info) as member:
        return member.read(info.file_size)


def _load_torch_zip(data: bytes, allow: Sequence[str], budget: Budget) -> Any:
    """Load what `torch.save` writes since torch 1.6: an archive of a pickle, and a file for each storage."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    folder = archive.namelist()[0].partition("/")[0]

    @cache
    def member(name: str) -> bytes:
        return zip_member(archive, f"{folder}/{name}", budget)

    def storage(reference: Any) -> Storage:
        return Storage(reference[1], member(f"data/{reference[2]}"))

    if f"{folder}/byteorder" in archive.namelist() and member("byteorder") != b"little":
        raise DataError("a big-endian machine saved the tensors; load and save them again with torch")
    return _Unpickler(io.BytesIO(member("data.pkl")), allow, budget, storage).load_all()


def _load_torch_legacy(data: bytes, allow: Sequence[str], budget: Budget) -> Any:
    """Load what `torch.save` wrote before: the value's pickle, a pickled list of its storages, and their bytes."""
    stream = io.BytesIO(data)
    for _ in range(_TORCH_LEGACY_PREAMBLE):
        _Unpickler(stream, (), budget).load()
    start = stream.tell()
    storages: dict[Any, Storage] = {}

    def blank_storage(reference: Any) -> Storage:
        _, element_type, key, _, count, *view = reference
        if any(view):
            raise DataError("a tensor lies in a view of a storage, as before torch 0.4; save it again with torch")
        if type(key) not in (str, bytes):
            raise ValueError("a storage's key is no string")
        if key not in storages:
            size = operator.index(count) * element_type.size
            budget.spend(size=size)
            storages[key] = Storage(element_type, bytes(size))
        return storages[key]

    # Only the value's pickle tells how wide the storages' elements are, so it is read once before them.
    _Unpickler(stream, allow, budget, blank_storage).load()
    keys = _Unpickler(stream, (), budget).load()
    if not all(type(key) in (str, bytes) for key in keys) or sorted(keys) != sorted(storages):
        raise ValueError("its list of storages is not the one that its tensors need")
    for key in keys:
        storages[key] = _next_storage(stream, storages[key].element_type)
    _check_nothing_follows(stream.read())
    stream.seek(start)
    return _Unpickler(stream, allow, budget, lambda reference: storages[reference[2]]).load()


@lru_cache(maxsize=8)  # it is the same for all tensors from one machine
def _preamble_size(start: bytes) -> int:
    stream = io.BytesIO(start)
    for _ in range(_TORCH_LEGACY_PREAMBLE):
        _Unpickler(stream, (), Budget(0)).load()
    return stream.tell()


def _next_storage(stream: io.BytesIO, element_type: ElementType) -> Storage:
    size = int.from_bytes(stream.read(8), "little") * element_type.size
    content = stream.read(size)
    if len(content) < size:
        raise ValueError("a tensor's storage is cut short")
    return Storage(element_type, content)


def _check_nothing_follows(rest: bytes) -> None:
    if rest.strip(_PADDING):
        raise DataError(
            f"{len(rest)} more bytes follow the pickle, so it is damaged or one of several; "
            "dialect='raw' gives a record's bytes"
        )


def plain(value: Any, budget: Budget, depth: int = 0) -> Any:
    """Return the value as a tree within the limits, without stand-ins."""
    check_depth(depth)
    if isinstance(value, Graph):
        value = value.fields()
    kind = type(value)
    if kind is np.ndarray and value.dtype == object:
        items = plain(list(value.flat), budget, depth)
        return np.fromiter(items, object, len(items)).reshape(value.shape)
    if kind is dict:  # its keys follow the values, only to be counted
        return dict(zip(value, plain([*value.values(), *value], budget, depth), strict=False))
    if kind is list or kind is tuple:
        budget.spend(items=len(value), size=sum([len(item) for item in value if type(item) in _STRINGS]))
        return kind([item if type(item) in _ATOMS else plain(item, budget, depth + 1) for item in value])
    if kind is set or kind is frozenset:
        plain(list(value), budget, depth)
    if isinstance(value, np.ndarray | np.generic):
        budget.spend(size=value.nbytes)
    if kind is ElementType:
        return f"torch.{value.name}"
    if kind is Dtype:
        return value.dtype
    return value


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_OPERATIONS)
    stack: list[Any]
    metastack: list[list[Any]]
    read: Callable[[int], bytes]
    _is_in_storage = False

    def __init__(
        self, stream: io.BytesIO, allow: Sequence[str], budget: Budget, storage: Callable[[Any], Any] | None = None
    ) -> None:
        """`storage` resolves torch's references to the bytes of its tensors."""
        super().__init__(stream, encoding="bytes")
        self._stream = stream
        self._allow = allow
        self._budget = budget
        self._storage = storage
        self._globals: list[Any] = []

    @cached_property
    def stand_ins(self) -> StandIns:
        return StandIns(self._budget, self._load_storage)

    def load_all(self) -> Any:
        """Load a pickle that must be all that is left of the stream."""
        value = self.load()
        _check_nothing_follows(self._stream.read())
        return value

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{module}.{name}"
        found = self.stand_ins.by_name.get(dotted)
        if found is None and dotted not in self._allow:
            raise RefusedError(
                f"the pickle names {dotted}, and loading that could run code. "
                f"If you trust the file, open it with allow={[*self._allow, dotted]!r}"
            )
        try:
            if found is None:
                found = super().find_class(module, name)
        except ImportError as error:
            raise RefusedError(f"{dotted} is allowed, but cannot be imported ({error}); install its package") from error
        self._globals.append(found)
        return found

    def persistent_load(self, pid: Any) -> Any:
        if not self._storage:
            raise ValueError("it refers to data outside itself")
        return self._storage(pid)

    def _load_storage(self, data: bytes) -> Storage:
        """torch's own function would hand these bytes, five more pickles, to an unrestricted unpickler."""
        if self._storage or self._is_in_storage:
            raise ValueError("a tensor's storage holds another")
        self._budget.spend(size=len(data), items=min(len(data), 300))
        stream = io.BytesIO(data)
        stream.seek(_preamble_size(data[:_MAX_PREAMBLE_BYTES].partition(_STORAGE_START)[0]))
        inner = _Unpickler(stream, self._allow, self._budget, tuple)
        inner.stand_ins = self.stand_ins
        self._is_in_storage = True
        reference = inner.load()
        self._is_in_storage = False
        _Unpickler(stream, (), self._budget).load()  # the storage's key
        return _next_storage(stream, reference[1])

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

    def check_target(self, target: Any, kind: type) -> None:
        """Refuse to add items to anything but the container that an opcode is for, or an allowed class's object."""
        if type(target) is not kind and (type(target) in _MUTABLE or not self._allow):
            raise ValueError(f"it tries to alter a {type(target).__name__}")

    def _bytearray(self) -> None:
        size = int.from_bytes(self.read(8), "little")
        self.stack.append(bytearray(self.read(size)))

    def _frame(self) -> None:
        """A frame only announces bytes. As in the C unpickler, they must be there, and it may end anywhere."""
        size = int.from_bytes(self.read(8), "little")
        start = self._stream.tell()
        if start + size > self._stream.seek(0, io.SEEK_END):
            raise ValueError("a frame is cut short")
        self._stream.seek(start)

    def _extension(self) -> None:
        raise RefusedError("the pickle names a global by an extension code, which cannot be checked")

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.FRAME[0]] = _frame
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    dispatch[pickle.EXT1[0]] = dispatch[pickle.EXT2[0]] = dispatch[pickle.EXT4[0]] = _extension


def _check_before(opcode: bytes, kind: type | None, keys: slice, count: int = 0) -> None:
    """Check an opcode's keys, and the container that it fills. It takes `count` items, or else all since the mark."""
    operation = _OPERATIONS[opcode[0]]

    def checked(unpickler: _Unpickler) -> None:
        stack = unpickler.stack
        if kind and stack:
            target = stack[-count - 1] if count else unpickler.metastack[-1][-1]
            # The quick unpickler cannot tell a list from a dict, and replacing one of its items costs nothing.
            replaces = kind is dict and type(target) is list and slice not in map(type, stack[keys])
            if not replaces:
                unpickler.check_target(target, kind)
        nested = [key for key in stack[keys] if type(key) not in _ATOMS]
        if nested:
            unpickler.stand_ins.check_keys(nested)
        operation(unpickler)

    _Unpickler.dispatch[opcode[0]] = checked


_check_before(pickle.APPEND, list, slice(0), count=1)
_check_before(pickle.APPENDS, list, slice(0))
_check_before(pickle.SETITEM, dict, slice(-2, -1), count=2)
_check_before(pickle.SETITEMS, dict, slice(None, None, 2))
_check_before(pickle.ADDITEMS, set, slice(None))
_check_before(pickle.DICT, None, slice(None, None, 2))
_check_before(pickle.FROZENSET, None, slice(None))
