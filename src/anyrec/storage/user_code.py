"""Hashes a user's code with all that it refers to, so that what it made is reused only while none of that changes."""

import builtins
import copyreg
import dis
import functools
import logging
import os
import struct
import sys
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import xxhash

from anyrec.lazy import cached_property
from anyrec.storage.cache import decoder_versions, file_version
from anyrec.storage.file import File, FileView

# Libraries whose results follow from their arguments and their version, but for the names below.
PURE_LIBRARIES = frozenset(
    """abc anyrec array ast base64 binascii bisect builtins bz2 codecs collections contextlib copy copyreg csv
    dataclasses enum functools hashlib io itertools json lzma math operator re string struct types typing
    unicodedata zlib imagecodecs msgpack numpy simplejpeg""".split()  # noqa: SIM905
)
# These reach files, or code and values that cannot be followed from here.
IMPURE_NAMES = frozenset(
    """open FileIO input sibling sidecar arrays detect load loadtxt genfromtxt fromfile memmap random default_rng
    BZ2File LZMAFile imread eval exec globals __import__""".split()  # noqa: SIM905
)
_ATOMS = (type(None), bool, int, float, complex, str, type(...))
_MISSING = object()
_MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class UnknownCodeError(Exception):
    """The code may depend on something that cannot be seen from here, such as a file or the environment."""


def code_version(value: object) -> str:
    """Hash a value, and the code, closures, globals and attributes that it leads to. Raises UnknownCodeError."""
    hasher = _Hasher()
    try:
        hasher.add((sys.version, decoder_versions(), value))
    except UnknownCodeError:
        raise
    except Exception as error:  # such as an object that refuses to be taken apart
        raise UnknownCodeError(f"a value that cannot be inspected ({type(error).__name__})") from error
    return hasher.digest.hexdigest()


def is_built_in(code: object) -> bool:
    """Tell whether a class or function is anyrec's own."""
    return _library(getattr(code, "__module__", None)) == "anyrec"


def allowed_code(name: str) -> object:
    """Return what `code_version` needs to know of a global that `allow=` lets pickles call."""
    import pkgutil

    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return name
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return None  # nor can a pickle call it
    path = getattr(sys.modules[package], "__file__", None) or ""
    if "/site-packages/" in path or "/dist-packages/" in path:
        return name, os.stat(path).st_mtime_ns  # which each installation changes
    return found


class _Hasher:
    def __init__(self) -> None:
        self.digest = xxhash.xxh3_128()
        self._seen: dict[int, tuple[int, object]] = {}  # holds each object, so that its id is not reused

    def add(self, value: object) -> None:
        if type(value) in _ATOMS:
            self.digest.update(f"{value!a},".encode())
        elif type(value) is bytes:
            self.digest.update(b"b%d:%b" % (len(value), value))
        elif type(value) is tuple:
            self._add_all(value)
        elif id(value) in self._seen:
            self.digest.update(b"@%d," % self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_all((type(value).__name__, *_parts(value)))

    def _add_all(self, values: tuple[object, ...]) -> None:
        self.digest.update(b"(%d:" % len(values))
        for value in values:
            self.add(value)


def _parts(value: Any) -> Iterator[object]:
    """Yield all that makes a value what it is."""
    kind = type(value)
    if kind is list:
        yield from value
    elif kind is dict:
        yield from value.items()
    elif kind in (set, frozenset):
        yield from sorted(value, key=repr)
    elif kind is np.ndarray and not value.dtype.hasobject:
        yield str(value.dtype), value.shape, xxhash.xxh3_128_digest(value.ravel().view(np.uint8).data)
    elif kind is struct.Struct:
        yield value.format
    elif kind is CodeType:
        yield value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable
    elif kind is FunctionType:
        yield from _function_parts(value)
    elif kind is MethodType:
        yield value.__self__, value.__func__
    elif kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
        yield value.__self__, value.__name__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, functools.cached_property):  # noqa: TID251
        yield value.func
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, ModuleType):
        yield _library_name(value.__name__, "")
    elif isinstance(value, type):
        yield from _class_parts(value)
    elif isinstance(value, File):
        yield value.name, file_version(value)
    elif not isinstance(value, logging.Logger):
        yield from _object_parts(value)


def _function_parts(function: FunctionType) -> Iterator[object]:
    yield function.__defaults__, function.__kwdefaults__, vars(function)
    yield tuple(cell.cell_contents for cell in function.__closure__ or ())
    module = function.__globals__.get("__name__")  # decorators copy `__module__` from what they wrap
    if _is_library(module):
        yield _library_name(module, function.__code__.co_qualname)
    else:
        yield function.__code__
        yield from _globals_used(function.__code__, function.__globals__)


def _globals_used(code: CodeType, scope: dict[str, Any]) -> Iterator[object]:
    """Yield the globals that the code loads. Of a module, only the attributes that it takes count."""
    impure = IMPURE_NAMES.intersection(code.co_names)
    if impure:
        raise UnknownCodeError(min(impure))
    found: object = _MISSING
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        name = instruction.argval
        if operation == "EXTENDED_ARG":
            continue
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(found, ModuleType):
            found = getattr(found, name)
            continue
        if found is not _MISSING:
            yield found
            found = _MISSING
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            found = scope.get(name, vars(builtins).get(name, _MISSING))
        elif operation == "IMPORT_NAME":
            yield _library_name(name, "")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant, scope)


def _class_parts(kind: type) -> Iterator[object]:
    # A class that `exec` or a factory made may bear a library's name, yet not be in it.
    is_in_module = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    if _is_library(kind.__module__) and (is_in_module or not kind.__flags__ & _MADE_AT_RUN_TIME):
        yield _library_name(kind.__module__, kind.__qualname__)
        return
    yield kind.__qualname__, kind.__bases__
    for name, member in vars(kind).items():
        if isinstance(member, MethodDescriptorType | WrapperDescriptorType) and member.__objclass__ is kind:
            yield _library_name(kind.__module__, kind.__qualname__)  # compiled code cannot be followed
            return
        is_bookkeeping = name == "_abc_impl" or (name.startswith("__") and not callable(member))
        # A dialect's `open` and `detect` have run by now, and code that calls them again is refused.
        if not is_bookkeeping and name not in ("open", "detect", "__repr__"):
            yield name, member


def _object_parts(value: Any) -> Iterator[object]:
    kind = type(value)
    yield kind
    if is_built_in(kind) and isinstance(value, FileView):
        yield value._address()
        return
    if kind.__module__ == "functools" and hasattr(value, "__wrapped__"):
        yield value.__wrapped__
        return
    attributes = getattr(value, "__dict__", {})
    if is_built_in(kind) and attributes and not hasattr(kind, "__members__"):
        yield from ((name, member) for name, member in attributes.items() if not _is_lazy(kind, name))
        return
    reduced = _reduced(value)
    if isinstance(reduced, str):  # a compiled function, which pickles as its name
        yield _library_name(getattr(value, "__module__", None) or kind.__module__, reduced)
        return
    yield attributes, reduced[:3]  # the attributes too, in case `__getstate__` leaves some out
    for items in reduced[3:5]:
        yield from items or ()


def _reduced(value: Any) -> Any:
    """Take a value apart as pickle would."""
    reduce = copyreg.dispatch_table.get(type(value))
    if reduce:
        return reduce(value)
    return value.__reduce_ex__(4)


def _is_lazy(kind: type, name: str) -> bool:
    """Tell whether an attribute is worked out at its first use, and so follows from the rest."""
    return isinstance(getattr(kind, name, None), cached_property)


def _library(module: str | None) -> str:
    return (module or "").partition(".")[0].lstrip("_")


def _is_library(module: str | None) -> bool:
    if module == "__main__":
        return False
    return _library(module) in PURE_LIBRARIES or (module or "").partition(".")[0] in sys.stdlib_module_names


def _library_name(module: str | None, name: str) -> str:
    """Name something in a library that need not be looked into."""
    library = _library(module)
    full_name = f"{module}.{name}".rstrip(".")
    is_impure = name in IMPURE_NAMES or ".random" in full_name
    if library not in PURE_LIBRARIES or is_impure:
        raise UnknownCodeError(full_name)
    return full_name
