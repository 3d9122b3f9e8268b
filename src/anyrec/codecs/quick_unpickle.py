"""Loads ordinary pickles with the C unpickler, once a scan of their opcodes has shown that to be safe.

Ordinary are numbers, strings, lists, tuples, dicts and numpy's arrays of numbers. The scan guarantees:

- Every declared size lies within the record, and no memo index is large.
- Calls and BUILD occur only in the exact sequences that numpy and protocol 2 write, so no object gets a crafted state.
- Hashing is cheap. A costly key needs a dict, a nested tuple and a reference, so each scan admits only two of these.

Records share most of their opcodes, so a run of them that has passed is not scanned again.

Where the scan cannot tell what an opcode assigns or appends to, a rehearsal shows that it is no array or bytearray.

Whatever this declines or fails on goes to the careful unpickler, which alone decides what is an error.
"""

import io
import pickle
import re
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from anyrec.codecs.limits import is_small_tree
from anyrec.schema import Array

Without: TypeAlias = Literal["tuples", "dicts", "references", "nested tuples"]

DECLINED = object()
RUN = 4096  # opcodes that one match takes, which bounds its memory
MAX_NESTING_BYTES = 8 << 10  # of opcodes that may nest a key, whose hash recurses in C
UNFRAMED_BYTES = 64 << 10  # pickle writes a value of this size between its frames
RUN_START_BYTES = 12  # from which a run's length is guessed
MAX_KEPT_RUN_BYTES = 512
MAX_KEPT_RUNS = 4096
_NUMPY_SCALAR: Any = np.int8().__reduce__()[0]
_PLAIN_CODE = re.compile(r"[biufc]\d{1,2}").fullmatch


def _any(*choices: bytes) -> bytes:
    return b"(?:%s)" % b"|".join(choices)


def _counted(padding: bytes = b"") -> bytes:
    """Match a length below 32, and then that many bytes."""
    return _any(*(b"\\x%02x%s.{%d}" % (size, padding, size) for size in range(32)))


_PUT = rb"(?:\x94|q.|r..\0\0|)"
_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....)"
_FRAME = rb"\x95.{8}"
_SHORT_TEXT = _any(rb"[\x8cCU]" + _counted(), b"X" + _counted(rb"\0\0\0")) + _PUT
_MARK = rb"\((?!(?:%s)*e)" % _FRAME  # the C unpickler would append nothing even to what is no list
_ATOM = _any(_INT, rb"G.{8}", rb"[N\x88\x89)]", rb"\x8a(?:\x05.{5}|\x06.{6}|\x07.{7}|\x08.{8})", _SHORT_TEXT)


def _text(*words: bytes) -> bytes:
    """Match one of these strings in any protocol's spelling."""
    spelled = (rb"(?:[\x8cU]\x%02x|X\x%02x\0\0\0)%s" % (len(word), len(word), re.escape(word)) for word in words)
    return _any(*spelled) + _PUT


def _global(modules: list[bytes], name: bytes) -> bytes:
    by_line = rb"c%s\n%s\n" % (_any(*map(re.escape, modules)), name)
    return _any(_GET, _any(_any(_GET, _text(*modules)) + _text(name) + rb"\x93", by_line) + _PUT)


_MULTIARRAY = [b"numpy._core.multiarray", b"numpy.core.multiarray"]
_NUMERIC = [b"numpy._core.numeric", b"numpy.core.numeric"]
_SHAPE = _any(
    rb"\)", _INT + _any(rb"\x85", _INT + _any(rb"\x86", _INT + rb"\x87")) + _PUT, rb"\(%s{4,8}t" % _INT + _PUT
)
_NEW_DTYPE = b"".join(
    [
        _global([b"numpy"], b"dtype"),
        rb"(?:[\x8cU]\x02|X\x02\0\0\0)[biufc]\d" + _PUT + rb"(?:\x89\x88|K\0K\x01)\x87" + _PUT + b"R" + _PUT,
        rb"\(K\x03" + _any(_GET, _text(b"<", b"|")) + rb"NNNJ\xff{4}J\xff{4}K\0t" + _PUT + b"b",
    ]
)
_DTYPE = _any(_NEW_DTYPE, _GET)
_CALL_OF_PAIR = rb"\x86" + _PUT + b"R" + _PUT
# Protocol 2 spells bytes as a call with a text. That text is never a reference, so no call makes the value grow.
_ENCODE = _global([b"_codecs"], b"encode")
_AS_LATIN1 = _PUT + _any(_GET, _text(b"latin1")) + _CALL_OF_PAIR
_ENCODED = _ENCODE + b"X" + _counted(rb"\0\0\0") + _AS_LATIN1
_SCALAR = _global(_MULTIARRAY, b"scalar") + _DTYPE + _any(b"[CU]" + _counted() + _PUT, _ENCODED) + _CALL_OF_PAIR
_NO_BYTES = _global([b"__builtin__"], b"bytes") + rb"\)R" + _PUT
_ARRAY = b"".join(
    [
        _global(_MULTIARRAY, b"_reconstruct") + _global([b"numpy"], b"ndarray"),
        rb"K\0\x85" + _PUT + _any(_GET, rb"[CU]\x01b" + _PUT, _ENCODE + _text(b"b") + _AS_LATIN1),
        rb"\x87" + _PUT + b"R" + _PUT,
        rb"\(K\x01" + _SHAPE + _DTYPE + rb"\x89",
    ]
)
_BUFFER = _global(_NUMERIC, b"_frombuffer") + rb"\((?=\x96)"
_LISTED_SCALAR = rb"h.h.C(?:\x04.{4}|\x08.{8})(?:\x94\x86\x94R\x94|q.\x86q.Rq.)"  # the usual one, in fewer steps
_MAY_CALL = rb"(?=[hjc]|\x8c[\x12-\x16]numpy)"
_LONG_TEXT = rb"X(?![\0-\x1f]\0\0\0)"
_LONG_VALUE = rb"(?=[BT\x96.]|[\x8cCU][^\0-\x1f]|%s)" % _LONG_TEXT
# What must follow the long value of each kind of call. A kind is the number of its group in `_scanner`.
_ENDS = {
    1: b"(?:%s)?" % _FRAME + _PUT + b"t" + _PUT + b"b",
    2: _AS_LATIN1 + b"t" + _PUT + b"b",
    3: b"(?:%s)?" % _FRAME + _PUT + _DTYPE + _SHAPE + _any(_GET, _text(b"C")) + b"t" + _PUT + b"R" + _PUT,
    4: b"(?:%s)?" % _AS_LATIN1,  # a reference and a text may also be two values
    5: _AS_LATIN1,
}
_OF_ARRAYS = frozenset([1, 2, 3])
_END_OF_RUN = 6
_FEATURES: dict[Without, bytes] = {
    "tuples": rb"[t\x85\x86\x87]" + _PUT,
    "references": _GET,
    "dicts": rb"[su]|}" + _PUT,
}
_BYTEARRAY = pickle.BYTEARRAY8[0]
_LENGTH_BYTES = {ord("B"): 4, ord("X"): 4, ord("T"): 4, 0x96: 8, 0x8C: 1, ord("C"): 1, ord("U"): 1}


class _Scan(NamedTuple):
    """One set of admitted opcodes. Its patterns are compiled when needed, which for numpy's takes a while."""

    without: Without
    with_numpy: bool
    sees_targets: bool = False  # it admits no SETITEM, and marks only right after a list or a dict


_order = [
    *(_Scan(without, with_numpy=False) for without in get_args(Without)),
    _Scan("nested tuples", with_numpy=True, sees_targets=True),
    *(_Scan(without, with_numpy=True) for without in get_args(Without)),
]


@cache
def _scanner(scan: _Scan, kind: int, is_cut: bool) -> Any:
    """Return what matches harmless opcodes after the end of a call of this kind: up to a long value, or a cut run."""
    without = scan.without
    reference = b"(?!)" if without == "references" else _GET
    mark = _MARK + rb"(?:(?>%s|%s){2,1000}(?=e))?" % (reference, _SHORT_TEXT)  # with all of a list of words
    opcodes = [b"M.." * 8, b"K." * 8, b"G.{8}" * 4]  # which spare long lists most rounds
    calls = b"(?!)" + b"()" * len(_ENDS)
    if scan.with_numpy:
        scalars = _any(_LISTED_SCALAR * 4, _LISTED_SCALAR, _SCALAR) + b"{1,64}"
        opcodes.append(_MAY_CALL + _any(scalars, _ENCODED, _NO_BYTES))
        array = _ARRAY + _any(b"(?=[BCTU])()", _ENCODE + b"(?=X)()")
        encoded = [start + b"(?=%s)()" % _LONG_TEXT for start in (reference, _ENCODE)]
        calls = _MAY_CALL + _any(array, _BUFFER + b"()", *encoded)
    atom = _ATOM
    if without == "nested tuples":  # one of plain values is cheap to hash
        atom += b"(?:%s)?" % (_any(rb"\x85", _ATOM + _any(rb"\x86", _ATOM + rb"\x87")) + _PUT)
    if scan.sees_targets:
        opcodes += [atom, rb"[]}e]%s(?:%s)?" % (_PUT, mark), rb"[au\x94]|q.|r..\0\0", _GET, _FRAME]
    else:
        opcodes += [atom, rb"[ea\x94]|q.|r..\0\0|\]" + _PUT, mark, _FRAME]
        opcodes += [pattern for feature, pattern in _FEATURES.items() if feature not in without]
    opcode = b"(?>%s)" % b"|".join(opcodes)  # atomic, or a failure would try every way to cut up the run
    # Repeats are lazy, so that an array is tried before its first opcodes are taken for plain ones.
    run = b"%s{0,%d}?%s" % (opcode, RUN, _any(calls, _LONG_VALUE))
    if is_cut:
        run = b"%s{%d}%s" % (opcode, RUN, b"()" * _END_OF_RUN)
    return re.compile(_ENDS.get(kind, b"") + run, re.DOTALL).match


@cache
def _passed(scan: _Scan) -> tuple[dict[bytes, int], dict[tuple[int, bytes], int]]:
    """Return each passed run's length by its start, and the call after it by the call before and all its bytes."""
    return {}, {}


def _scanned(data: bytes, scan: _Scan) -> tuple[int, bytes] | None:
    """Return the size of an ordinary pickle's long values and what to rehearse, or None."""
    lengths, passed = _passed(scan)
    last = len(data) - 1
    has_arrays = False
    has_bytearrays = False
    skipped = 0
    swaps: list[tuple[int, int, bytes]] = []
    kind = 0
    at = 2
    while at <= last:
        before, kind = kind, -1
        if passed:
            run = data[at : at + lengths.get(data[at : at + RUN_START_BYTES], 0)]
            kind = passed.get((before, run), -1)
            end = at + len(run) - 1
        if kind < 0:
            found = _scanner(scan, before, False)(data, at) or _scanner(scan, before, True)(data, at)
            if not found:
                return None
            end = found.end()
            kind = found.lastindex or 0
            if kind and RUN_START_BYTES <= end - at < MAX_KEPT_RUN_BYTES:  # those without a call are soon scanned
                lengths[data[at : at + RUN_START_BYTES]] = end + 1 - at
                passed[before, data[at : end + 1]] = kind  # with the next opcode, which the pattern has seen
                if len(passed) > MAX_KEPT_RUNS:
                    _passed.cache_clear()
        at = end
        if kind == _END_OF_RUN:
            continue
        if at == last and not kind:
            if scan.without == "references" and last - skipped > MAX_NESTING_BYTES:
                return None
            if has_bytearrays or (has_arrays and scan.without != "dicts" and not scan.sees_targets):
                return skipped, _swapped(data, swaps)
            return skipped, b""
        opcode = data[at]
        width = _LENGTH_BYTES.get(opcode)
        if width is None:
            return None
        size = int.from_bytes(data[at + 1 : at + 1 + width], "little")
        skipped += size
        end = at + 1 + width + size
        if kind in _OF_ARRAYS:  # a bytearray that one lies in cannot grow
            has_arrays = True
        elif opcode == _BYTEARRAY:
            has_bytearrays = True
        if size >= UNFRAMED_BYTES:
            swaps.append((at, end, pickle.NONE))  # which spares the rehearsal a copy
        elif opcode == _BYTEARRAY:
            swaps.append((at, at + 1, pickle.BINBYTES8))
        at = end
    return None


def _swapped(data: bytes, swaps: list[tuple[int, int, bytes]]) -> bytes:
    """Return the pickle with an opcode in place of each of these ranges."""
    parts: list[bytes] = []
    at = 0
    for start, end, opcode in swaps:
        parts += data[at:start], opcode
        at = end
    return b"".join([*parts, data[at:]])


def _dtype(code: object, align: object, copy: object) -> np.dtype[Any]:
    if type(code) not in (str, bytes):
        raise TypeError("a dtype's code is no string")
    text = code.decode() if type(code) is bytes else str(code)
    if not _PLAIN_CODE(text):
        raise TypeError("the dtype is not plain")
    return np.dtype(text, False, True)  # a copy, as BUILD changes it


def _from_buffer(data: bytearray, dtype: np.dtype[Any], shape: tuple[int, ...], order: str) -> Array:
    if not isinstance(dtype, np.dtype) or not dtype.isnative or order != "C":
        raise TypeError("the array is not plain")
    return np.frombuffer(data, dtype).reshape(shape)


def _scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    if len(data) != dtype.itemsize:
        raise TypeError("the bytes are not one number")
    return _NUMPY_SCALAR(dtype, data)


def _latin1(text: str, encoding: object) -> bytes:
    if type(encoding) is not str or encoding != "latin1":
        raise TypeError("only latin1 spells bytes")
    return text.encode("latin1")


def _empty(kind: object, shape: object, code: object) -> Array:
    return np.empty(0)


def _ndarray(*_: object) -> None:
    raise TypeError("the class is only ever an argument of _reconstruct")


# The memo can put any of these into any call, so none is numpy's own. No call of a pair makes an array.
_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _ndarray,
    ("numpy", "dtype"): _dtype,
    ("_codecs", "encode"): _latin1,
    ("__builtin__", "bytes"): lambda: b"",
    **{(module.decode(), "_reconstruct"): _empty for module in _MULTIARRAY},
    **{(module.decode(), "scalar"): _scalar for module in _MULTIARRAY},
    **{(module.decode(), "_frombuffer"): _from_buffer for module in _NUMERIC},
}


class _NumpyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _GLOBALS[module, name]


class _Inert:
    """Stands for each of numpy's objects in a rehearsal. It has no items to assign."""

    __setstate__ = id  # which ignores the state faster than a method would


def _inert(*_: object) -> _Inert:
    return _Inert()


class _Rehearsal(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _inert


@cache
def _checks_frames() -> bool:
    """Later releases of Python refuse an opcode that runs past its frame, and a frame within a frame."""
    try:
        pickle.loads(pickle.FRAME + (3).to_bytes(8, "little") + b"C\2ab.")
    except pickle.UnpicklingError:
        return True
    return False


def _load(unpickler: type[pickle.Unpickler], data: bytes) -> Any:
    """Put one frame around it all, since from a stream a false frame could hide opcodes from the scan."""
    if data[1] >= 4 and _checks_frames():  # the protocols that have frames of their own
        return unpickler(io.BytesIO(data), encoding="bytes").load()
    read = partial(next, iter((pickle.FRAME, len(data).to_bytes(8, "little"), data)))
    return unpickler(SimpleNamespace(read=read, readline=read), encoding="bytes").load()


def loads(data: bytes) -> Any:
    """Return an ordinary pickle's value, or DECLINED."""
    global _order
    for scan in _order:
        scanned = _scanned(data, scan)
        if scanned:
            break
    else:
        return DECLINED
    long_bytes, rehearsal = scanned
    if scan is not _order[0]:  # a dataset's records are alike
        _order = [scan, *(other for other in _order if other is not scan)]
    try:
        if rehearsal:
            _load(_Rehearsal, rehearsal)
        if scan.with_numpy:
            value = _load(_NumpyUnpickler, data)
        else:
            value = pickle.loads(data, encoding="bytes")
    except Exception:
        return DECLINED
    if is_small_tree(value, len(data), long_bytes):
        return value
    return DECLINED
