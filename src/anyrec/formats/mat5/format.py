"""Reads MATLAB files from before v7.3. Their variables are read whole, at first use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anyrec.codecs.images import MAX_CHANNELS
from anyrec.errors import wrap_parse_errors
from anyrec.formats.arrays import Arrays
from anyrec.formats.base import Format
from anyrec.formats.dialect import Dialect
from anyrec.formats.dloc import DLoc
from anyrec.formats.mat5.matrices import V4_HEADER, Matrix, MatrixHead, variables
from anyrec.formats.variables import (
    Picks,
    Unreadable,
    Variable,
    Variables,
    batch_axes,
    in_c_order,
    objects,
    whole_value,
)
from anyrec.lazy import cached_property
from anyrec.schema import Array
from anyrec.storage.file import File
from anyrec.storage.naming import Naming
from anyrec.threads import Pool


class Mat5(Variables):
    """Maps names to the variables of a v4 or v5 file."""

    format = "mat-v5"
    matlab = True

    def __init__(self, file: File) -> None:
        self.file = file
        with wrap_parse_errors(file.name):
            self._members = {head.name: Mat5Variable(file, head.name, head, load) for head, load in variables(file)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, name: str) -> Variable:
        if name not in self._members:
            raise self._missing(name)
        return self._members[name]


class Mat5Variable(Variable):
    """Keeps a variable in memory once `load` has given its content."""

    def __init__(self, file: File, name: str, head: MatrixHead, load: Callable[[], Any]) -> None:
        self.file = file
        self.name = name
        self.kind = head.kind
        self.shape = head.shape
        self.matlab_class = head.matlab_class
        self._head = head
        self._load = load

    @cached_property
    def _content(self) -> Any:
        with wrap_parse_errors(f"{self.file.name}: the variable {self.name}"):
            return self._load()

    @cached_property
    def dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        if self.kind in ("numeric", "sparse", "char"):
            dtype: np.dtype[Any] = self._content.dtype
            return dtype
        return np.dtype(object)

    def _block(self, picks: Picks) -> Any:
        with wrap_parse_errors(f"{self.file.name}: the variable {self.name}"):
            return _part_of(Matrix(self._head, self._content), picks)

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        if self.kind not in ("numeric", "cell"):
            return super().take(rows, axis, dtype, pool, reverse=reverse)
        picked = self._content.transpose(batch_axes(self.ndim, axis, reverse))[rows]
        if self.kind == "cell":
            return objects(list(map(_value_of, picked.flat)), picked.shape)
        out = pool.empty(picked.shape, dtype)
        if picked.ndim == 4 and picked.shape[3] <= MAX_CHANNELS:  # numpy's inner loop would run over the few channels
            for channel in range(picked.shape[3]):
                out[..., channel] = picked[..., channel]
        else:
            out[...] = picked
        return out

    def members(self) -> Mapping[str, Variable]:
        if self.kind != "struct" or 0 in self.shape:
            return {}
        return {name: self._member(name) for name in self._content}

    def _member(self, name: str) -> Variable:
        matrices = self._content[name]
        if self.shape == (1, 1):
            member = matrices[0, 0]
        else:
            member = Matrix(MatrixHead(name, "cell", self.shape, "cell"), matrices)
        return Mat5Variable(self.file, f"{self.name}/{name}", member.head, lambda: member.content)


def _part_of(matrix: Matrix, picks: Picks) -> Any:
    head, content = matrix
    if head.kind == "cell":
        cells = content[picks]
        return objects([_value_of(cell) for cell in cells.flat], cells.shape)
    if head.kind == "struct":
        shape = np.broadcast_to(0, head.shape)[picks].shape
        fields = {name: matrices[picks] for name, matrices in content.items()}
        elements = []
        for at in np.ndindex(shape):
            elements.append({name: _value_of(field[at]) for name, field in fields.items()})
        return objects(elements, shape)
    part = content[picks]
    if head.kind == "numeric" and not part.flags.c_contiguous:
        return in_c_order(part)
    return part.copy()


def _value_of(matrix: Matrix) -> Any:
    head = matrix.head
    if head.kind == "numeric":
        return matrix.content.copy()
    if head.kind == "object":
        return Unreadable(head.matlab_class)
    return whole_value(head.kind, _part_of(matrix, (slice(None),) * len(head.shape)))


class Mat5Format(Format[Variables]):
    """Keeps a sequence of variables, each perhaps compressed as a whole."""

    name = "mat-v5"
    naming = Naming(suffixes=("mat",))
    has_axes = True

    def has_signature(self, start: bytes) -> bool:
        return start[124:] in (b"\0\1IM", b"\1\0MI")

    def may_be(self, file: File, start: bytes) -> bool:
        """A v4 file has no signature. It starts with its first matrix's type, which is a small number."""
        header = start[:V4_HEADER]
        return file.name.endswith(".mat") and len(header) == V4_HEADER and 0 in header[:4] and any(header)

    def open(self, file: File) -> Variables:
        return Mat5(file)

    def dialects(self) -> Sequence[Dialect]:
        return [Arrays(), DLoc()]
