"""Defines what MATLAB and HDF5 files have in common: named variables that are read when indexed."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from anyrec.errors import DataError, FormatError, MissingKeyError, OutOfRangeError, wrap_parse_errors
from anyrec.formats.dialect import Container
from anyrec.schema import Array, Shape, Tile
from anyrec.storage.file import File
from anyrec.storage.kept import Kept
from anyrec.threads import Pool

VariableKind: TypeAlias = Literal["numeric", "char", "sparse", "cell", "struct", "object"]
Picks: TypeAlias = tuple[slice | Array, ...]  # ascending, one per axis, and at most one array

MATLAB_DTYPES = {
    "double": "float64", "single": "float32", "logical": "bool",
    **{name: name for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")},
}  # fmt: skip
NO_CHARACTER = 0xFFFFFFFF  # fills the end of a row whose length was counted in bytes
TRANSPOSED_BLOCK = 1 << 17  # elements
MAX_LISTED_NAMES = 50


@dataclass(frozen=True)
class Unreadable:
    """Stands inside a cell or struct for a value of a class that anyrec cannot read."""

    matlab_class: str


@dataclass(eq=False)
class Variable(ABC):
    """Reads one array of a MATLAB or HDF5 file, in the orientation that its author saw.

    Index it as in numpy to read a part, or with `[:]` to read all of it. Each read gives a new value:

    - Numbers come as a numpy array, and a sparse matrix as scipy's.
    - A char array comes as a str, or as an array of str for several rows.
    - A cell comes as an object array, of which only the indexed elements are read.
    - A struct comes as a dict for each element, and `variable["name"]` gives one field as a `Variable`.
    - Any other class, such as a table, raises a `FormatError` that names it.

    Args:
        file: The file that holds it.
        name: Its path in the file, such as "group/x".
        kind: "numeric", "char", "sparse", "cell", "struct", or "object" for a class that cannot be read.
        shape: Its shape. In a MATLAB file, that is what MATLAB's `size` gives.
        dtype: The type of its elements, which is `object` for a cell or struct.
        matlab_class: MATLAB's name for its class, such as "double". None for a plain HDF5 array.

    Attributes:
        is_coordinate: Whether it labels an axis of other variables, as NetCDF's coordinates do.

    Example:
        >>> images = anyrec.arrays("svhn.mat")["X"]
        >>> images.shape, images.dtype
        ((32, 32, 3, 5), dtype('uint8'))
        >>> images[:, :, :, 0].shape
        (32, 32, 3)
    """

    file: File
    name: str
    kind: VariableKind
    shape: Shape
    dtype: np.dtype[Any]
    matlab_class: str | None = None
    is_coordinate = False

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Return its attributes, without those that the format keeps for itself or that reading has applied."""
        return {}

    @abstractmethod
    def _block(self, picks: Picks) -> Any:
        """Read numbers, a char array's codes, an object array of a cell's or struct's values, or a sparse matrix."""

    def _box(self, box: tuple[slice, ...], kept: Kept | None) -> Array:
        """Read numbers as `_block` does, and leave in `kept` the chunks of which only a part was wanted."""
        return np.asarray(self._block(box))

    def members(self) -> Mapping[str, "Variable"]:
        """Return a table's columns or a struct's fields by name. Those of a struct array are cells of its shape."""
        return {}

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        """Read some samples into one array, whose first axis counts them. Dialects use this.

        Args:
            rows: The samples' positions, in any order and with any repeats.
            axis: The axis that counts the samples.
            dtype: The type to cast them to.
            pool: The threads that may share the work.
            reverse: Transpose each sample.
        """
        wanted: slice | Array
        order: slice | Array
        if len(rows) == 1:
            wanted, order = slice(rows[0], rows[0] + 1), slice(None)
        else:
            wanted, order = np.unique(rows, return_inverse=True)
        picks: list[slice | Array] = [slice(None)] * self.ndim
        picks[axis] = wanted
        block = self._block(tuple(picks))
        if self.kind == "sparse":
            block = block.toarray()
        taken = np.ascontiguousarray(block.transpose(batch_axes(self.ndim, axis, reverse))[order], dtype)
        if taken.dtype.hasobject and block.shape[axis] < len(rows):  # a repeated sample gets values of its own
            for at in range(len(rows)):
                taken[at : at + 1] = copy.deepcopy(taken[at : at + 1])
        return taken

    def tiles(self, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Iterator[Tile] | None:
        """Read all samples in bounded blocks that share no chunk, or return None where `take` does as well.

        Args:
            axis: The axis that counts the samples. It comes first in each block.
            dtype: The type to cast them to.
            pool: The threads that may share the work.
            reverse: Transpose each sample.
        """
        return None

    def samples_per_chunk(self, axis: int) -> int:
        """Return how many samples are stored together, so that reading one reads them all.

        Args:
            axis: The axis that counts the samples.
        """
        return 1

    @property
    def ndim(self) -> int:
        """Return the number of its axes."""
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            return 1
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            members = self.members()
            if index not in members:
                raise MissingKeyError(f"{self.file.name}: {self.name} has no field {index!r}, only {list(members)}")
            return members[index]
        if self.kind == "object":
            raise FormatError(
                f"{self.file.name}: {self.name} is of class {self.matlab_class}, which anyrec cannot read. "
                "Save it as numbers, char, cells or structs"
            )
        try:
            picks, rest = _plan(index, self.shape)
            found = self._block(picks)[rest]
        except IndexError as error:
            raise OutOfRangeError(f"{self.file.name}: {self.name} has shape {self.shape}: {error}") from None
        if self.kind == "char":
            return text_of(found)
        if isinstance(found, np.ndarray) and found.ndim:
            return in_c_order(found)
        return found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        found = self[...]
        if self.kind == "sparse":
            found = found.toarray()
        return np.asarray(found, dtype)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.matlab_class or self.dtype} {list(self.shape)}>"


class Unavailable(Variable):
    """Stands for a variable that cannot be read, so that it hides no other. With `is_data`, it is never passed over."""

    def __init__(self, file: File, name: str, error: DataError, *, is_data: bool = False) -> None:
        super().__init__(file, name, "object", (0,) if is_data else (), np.dtype(object))
        self._error_type = type(error)
        self._message = str(error)

    def _block(self, picks: Picks) -> Any:
        raise self._error_type(self._message)

    def __getitem__(self, index: Any) -> Any:
        return self._block(())


class Variables(Container, Mapping[str, "Variable | Variables"]):
    """Maps names to the variables of a MATLAB or HDF5 file, or of a group in it. `anyrec.arrays` returns one.

    It is a read-only mapping, whose values are a `Variable` for an array and `Variables` for an HDF5 group. A name
    that the file lacks raises a `MissingKeyError`. Leaving a `with` block calls `close`.

    Args:
        file: The file that holds them.

    Attributes:
        format: "hdf5", "mat-v7.3", "mat-v5" or "numpy".
        matlab: Whether it is a MATLAB file, whose variables have MATLAB's classes and orientation.

    Example:
        >>> with anyrec.arrays("svhn.mat") as variables:
        ...     {name: variable.shape for name, variable in variables.items()}
        {'X': (32, 32, 3, 5), 'y': (5, 1)}
    """

    matlab: bool

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Return the attributes of the file or group, without those that the format keeps for itself."""
        return {}

    def leaves(self) -> Iterator[tuple[str, Variable]]:
        """Yield every variable with its path, looking into groups and into structs of one element."""

        def walk(members: Mapping[str, "Variable | Variables"], prefix: str) -> Iterator[tuple[str, Variable]]:
            for name, member in members.items():
                if isinstance(member, Variables):
                    yield from walk(member, f"{prefix}{name}/")
                elif member.kind == "struct" and member.shape == (1, 1):
                    yield from walk(member.members(), f"{prefix}{name}/")
                else:
                    yield prefix + name, member

        return walk(self, "")

    def close(self) -> None:
        """Close the file. A later read opens it again."""
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self.file.name}: {', '.join(self)}>"

    def _missing(self, name: str) -> MissingKeyError:
        return MissingKeyError(f"{self.file.name} has no variable {name!r}, only {list(self)[:MAX_LISTED_NAMES]}")


@cache
def batch_axes(ndim: int, sample_axis: int, reverse: bool) -> Shape:
    """Return an array's axes in a batch's order."""
    others = [axis for axis in range(ndim) if axis != sample_axis]
    if reverse:
        others.reverse()
    return sample_axis, *others


def text_of(units: Array) -> Any:
    """Return one row of a char array as a str, and several as an array of str."""
    units = np.atleast_2d(units)
    rows = np.moveaxis(units, 1, -1).astype("<u4")
    texts = [_row_text(rows[at]) for at in np.ndindex(rows.shape[:-1])]
    if len(texts) <= 1:
        return "".join(texts)
    return np.array(texts).reshape(rows.shape[:-1])


def _row_text(units: Array) -> str:
    """MATLAB stores a character past U+FFFF as two surrogates, and Python's writers as one number."""
    with wrap_parse_errors("the text"):
        text: str = units[units != NO_CHARACTER].tobytes().decode("utf-32-le", "surrogatepass")
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def whole_value(kind: VariableKind, block: Any) -> Any:
    """Return a whole variable as it appears inside a cell or struct."""
    if kind == "char":
        return text_of(block)
    if kind == "struct" and block.shape == (1, 1):
        return block[0, 0]
    return block


def in_c_order(array: Array) -> Array:
    """Return a C-contiguous, writable array. A transposed one is copied in blocks that the processor's cache holds."""
    if array.size < TRANSPOSED_BLOCK or array.ndim < 2 or array.strides[-1] <= array.strides[0]:
        return np.require(array, requirements=["C", "W"])
    out = np.empty(array.shape, array.dtype)
    step = max(64, TRANSPOSED_BLOCK * array.shape[-1] // array.size)
    for start in range(0, array.shape[-1], step):
        out[..., start : start + step] = array[..., start : start + step]
    return out


def sparse_matrix(values: Array, rows: Array, starts: Array, shape: Shape) -> Any:
    """Return a matrix of compressed columns. It is checked in full, as scipy's own reads trust it."""
    from scipy.sparse import csc_array

    matrix = csc_array((values, rows.astype(np.int64), starts), shape)
    matrix.check_format(full_check=True)
    return matrix


def objects(values: list[Any], shape: Shape) -> Array:
    """Return an object array of the values. `np.array` would look inside them."""
    return np.fromiter(values, object, len(values)).reshape(shape)


def _plan(index: Any, shape: Shape) -> tuple[Picks, Any]:
    """Split a numpy index into what to read from the file and what to apply to that."""
    if not shape:
        return (), ()
    parts = index
    if not isinstance(index, tuple):
        parts = (index,)
    others = [part for part in parts if type(part) not in (slice, int)]
    if any(part is None or np.ndim(part) > 1 or isinstance(part, bool) for part in others):  # these change the axes
        return (slice(None),) * len(shape), index

    picks: list[slice | Array] = []
    rest: list[Any] = []
    for part, side in zip(_one_for_each_axis(parts, len(shape)), shape, strict=True):
        if isinstance(part, slice):
            chosen = range(side)[part]
            direction = chosen.step // abs(chosen.step)
            rising = chosen[::direction]
            picks.append(slice(rising.start, rising.stop, rising.step))
            rest.append(slice(None, None, direction))
        elif isinstance(part, int | np.integer):
            at = range(side)[part]
            picks.append(slice(at, at + 1, 1))
            rest.append(0)
        elif any(isinstance(pick, np.ndarray) for pick in picks):
            picks.append(slice(None))
            rest.append(part)
        else:
            wanted, order = np.unique(np.arange(side)[part], return_inverse=True)
            picks.append(wanted)
            rest.append(order)
    return tuple(picks), tuple(rest)


def _one_for_each_axis(parts: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """Put whole slices in place of an index's `...`, or else at its end."""
    dots = next((at for at, part in enumerate(parts) if part is Ellipsis), len(parts))
    before = parts[:dots]
    after = parts[dots + 1 :]
    missing = ndim - len(before) - len(after)
    if missing < 0:
        raise IndexError("too many indices")
    return before + (slice(None),) * missing + after
