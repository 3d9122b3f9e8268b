"""Reads the arrays of `.npy` and `.npz` files where they lie, or else from their inflated bytes."""

import copy
import math
import shutil
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from anyrec.codecs.values import NPY_MAGIC, from_npy
from anyrec.errors import DataError, with_location, wrap_os_errors, wrap_parse_errors
from anyrec.formats.arrays import Arrays
from anyrec.formats.base import Format
from anyrec.formats.dialect import Dialect
from anyrec.formats.variables import Picks, Variable, VariableKind, Variables, batch_axes, objects
from anyrec.lazy import cached_property
from anyrec.schema import Array, Options, Shape
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File
from anyrec.storage.kept import HELD_BYTES, Held
from anyrec.storage.naming import Naming
from anyrec.storage.rows import GAP_BYTES, read_box, read_header, read_rows
from anyrec.threads import SERIAL, Pool

LONE_NAME = "data"  # the same in all shards
SMALL_BYTES = 16 << 20  # a larger member is inflated into the cache
KEPT_MEMBERS = 16
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Stored:
    """A `.npy` file, or a member of a `.npz`."""

    def __init__(self, file: File, stream: IO[bytes], size: int, member: zipfile.ZipInfo | None = None) -> None:
        self.file = file
        self.member = member
        self.shape, self.is_fortran, self.dtype = read_header(stream)
        self.start = stream.tell()
        needed = math.prod(self.shape) * self.dtype.itemsize
        is_whole = self.dtype.hasobject or needed == size - self.start
        if not is_whole or not self.dtype.itemsize or min(self.shape, default=0) < 0:
            raise ValueError(f"it has {size - self.start} bytes for {list(self.shape)} of {self.dtype}")
        self.is_in_place = bool(needed) and not self.dtype.hasobject and not (member and member.compress_type)
        self.is_loaded = not self.is_in_place and (self.dtype.hasobject or size <= SMALL_BYTES)
        self._held = Held()
        self._spent = 0  # on scattered reads, as the bytes that one read would have given in that time
        if member and self.is_in_place:
            sizes = _LOCAL_HEADER.unpack(file.read(member.header_offset, _LOCAL_HEADER.size))
            self.start += member.header_offset + _LOCAL_HEADER.size + sum(sizes)

    def stream(self) -> IO[bytes]:
        if self.member is None:
            return self.file.stream()
        return zipfile.ZipFile(self.file.stream()).open(self.member)

    def read(self, picks: Picks) -> Array:
        if not self.is_in_place:
            return self._whole()[*picks, ...]
        if self.is_fortran:
            return self._in_place(self.shape[::-1], picks[::-1]).T
        return self._in_place(self.shape, picks)

    def in_memory(self, pieces: int) -> Any:
        """Return the whole array once reads of so many `pieces` have cost as much as that does, and None before."""
        whole = self._held.get("whole")
        if whole is not None:
            self.file.read_many([0], [0])  # which fails if the file has changed
            return whole
        self._spent += pieces * GAP_BYTES
        if math.prod(self.shape) * self.dtype.itemsize < min(self._spent, HELD_BYTES):
            self._spent = 0
            whole = self.read((slice(None),) * len(self.shape))
            self._held.keep("whole", whole, whole.nbytes)
        return whole

    def _in_place(self, shape: Shape, picks: tuple[Any, ...]) -> Array:
        axis = next((at for at, pick in enumerate(picks) if isinstance(pick, np.ndarray)), None)
        if axis is None:
            return read_box(self.file, self.start, shape, self.dtype, picks)
        wanted = picks[axis]
        step = math.prod(shape) // shape[axis] * self.dtype.itemsize
        if not len(wanted):
            return self._in_place(shape, (*picks[:axis], slice(0), *picks[axis + 1 :]))
        if axis == 0 and step < SMALL_BYTES:
            axes = tuple(range(len(shape)))
            rows = read_rows(self.file, self.start + wanted * step, shape[1:], self.dtype, axes, self.dtype, SERIAL)
            return rows[:, *picks[1:]]
        parts = []
        for near in np.split(wanted, np.flatnonzero(np.diff(wanted * step // SMALL_BYTES)) + 1):
            box = self._in_place(shape, (*picks[:axis], slice(near[0], near[-1] + 1), *picks[axis + 1 :]))
            parts.append(box.take(near - near[0], axis))
        return np.concatenate(parts, axis)

    def _whole(self) -> Array:
        if self.is_loaded:
            return _loaded(self)
        return np.ndarray(self.shape, self.dtype, self._cached, self.start, order="F" if self.is_fortran else "C")

    @cached_property
    def _cached(self) -> Array:
        def fill(folder: Path) -> None:
            with wrap_parse_errors(self.file.name), wrap_os_errors(folder), (folder / "array").open("wb") as target:
                shutil.copyfileobj(self.stream(), target)

        with wrap_os_errors(f"inflating {self.file.name}"):
            return CacheEntry("inflated", [self.file], self.member and self.member.filename).contents(fill)["array"]


@lru_cache(maxsize=KEPT_MEMBERS)
def _loaded(stored: _Stored) -> Array:
    with wrap_parse_errors(stored.file.name):
        data = stored.stream().read()
    try:
        value = from_npy(data)
    except DataError as error:
        raise with_location(error, stored.file.name) from None
    if not stored.shape and stored.dtype.hasobject:
        return objects([value], ())
    if np.shape(value) != stored.shape:
        raise DataError(f"{stored.file.name} is damaged: an array has another shape than it states")
    return np.asarray(value)


class NumpyVariable(Variable):
    """An array, or the column of a structured one that `names` lead to."""

    def __init__(self, name: str, stored: _Stored, names: tuple[str, ...] = ()) -> None:
        self._stored = stored
        self._names = names
        blank = self._column(np.empty(0, stored.dtype))
        kind: VariableKind = "numeric"
        dtype = blank.dtype.newbyteorder("=")
        if dtype.kind in "OSU":
            kind, dtype = "cell", np.dtype(object)
        super().__init__(stored.file, name, kind, stored.shape + blank.shape[1:], dtype)

    def _column(self, block: Array) -> Array:
        for name in self._names:
            block = block[name]
        return block

    def members(self) -> Mapping[str, Variable]:
        names = self.dtype.names or ()
        return {name: NumpyVariable(f"{self.name}/{name}", self._stored, (*self._names, name)) for name in names}

    def _block(self, picks: Picks) -> Any:
        stored = self._stored
        outer = len(stored.shape)
        block = self._column(stored.read(picks[:outer]))[..., *picks[outer:]]
        if stored.dtype.hasobject:
            return copy.deepcopy(block)
        with wrap_parse_errors(f"{self.file.name}: {self.name}"):
            return block.astype(self.dtype, copy=not stored.is_in_place)

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        stored = self._stored
        axes = batch_axes(self.ndim, axis, reverse)
        is_plain = stored.is_in_place and self.kind == "numeric"
        if is_plain and not (stored.is_fortran or axis or self._names):
            starts = stored.start + rows * (math.prod(self.shape[1:]) * stored.dtype.itemsize)
            return read_rows(self.file, starts, self.shape[1:], stored.dtype, axes, dtype, pool)
        if is_plain and pool.may_keep:
            slower = self.shape[axis + 1 : len(stored.shape)] if stored.is_fortran else self.shape[:axis]
            whole = stored.in_memory(len(rows) * math.prod(slower))
            if whole is not None:
                return np.ascontiguousarray(self._column(whole).transpose(axes)[rows], dtype)
        return super().take(rows, axis, dtype, pool, reverse=reverse)

    def samples_per_chunk(self, axis: int) -> int:
        is_outermost = axis == (len(self._stored.shape) - 1) * self._stored.is_fortran
        if is_outermost and not self._stored.is_loaded:
            return 1
        return self.shape[axis]


class NumpyFile(Variables):
    """Maps names to arrays. What precedes a slash in a name is a group too."""

    format = "numpy"
    matlab = False

    def __init__(self, file: File, variables: dict[str, Variable]) -> None:
        super().__init__(file)
        self._variables = variables

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __getitem__(self, name: str) -> Variable | Variables:
        if name in self._variables:
            return self._variables[name]
        group = f"{name}/"
        inside = {path.removeprefix(group): own for path, own in self._variables.items() if path.startswith(group)}
        if not inside:
            raise self._missing(name)
        return NumpyFile(self.file, inside)


def _variables_of(file: File) -> dict[str, Variable]:
    """Read the header of each array."""
    variables: dict[str, Variable] = {}
    with file.stream() as stream, wrap_parse_errors(file.name):
        if stream.peek().startswith(NPY_MAGIC):
            return {LONE_NAME: NumpyVariable(LONE_NAME, _Stored(file, stream, file.size))}
        archive = zipfile.ZipFile(stream)
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            with wrap_parse_errors(f"{file.name}: {member.filename}"):
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # which inflate unbounded
                    raise ValueError("numpy does not compress like this")
                variables[name] = NumpyVariable(name, _Stored(file, archive.open(member), member.file_size, member))
        # `zipfile` reads the count, but neither checks nor gives it.
        count = zipfile._EndRecData(stream)[zipfile._ECD_ENTRIES_TOTAL]  # type: ignore[attr-defined]
        if count != len(archive.infolist()):
            raise ValueError(f"it counts {count} members, but lists {len(archive.infolist())}")
    return variables


class NumpyFormat(Format[Variables]):
    """One array, or a zip of them. Folders are not searched for them, as there each is mostly one sample."""

    name = "numpy"
    naming = Naming()
    has_axes = True

    def has_signature(self, start: bytes) -> bool:
        return False  # or folders would be searched by it

    def may_be(self, file: File, start: bytes) -> bool:
        return start.startswith(NPY_MAGIC)

    def open(self, file: File) -> Variables:
        return NumpyFile(file, _variables_of(file))

    def dialects(self) -> Sequence[Dialect]:
        return [Arrays()]

    def check(self, container: Variables, options: Options) -> Iterator[str]:
        """A read in place does not look at a member's checksum."""
        with container.file.stream() as stream, wrap_parse_errors(container.file.name):
            if not stream.peek().startswith(NPY_MAGIC) and (name := zipfile.ZipFile(stream).testzip()):
                yield f"{container.file.name}: {name} fails its checksum"
