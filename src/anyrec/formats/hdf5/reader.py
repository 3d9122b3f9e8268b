"""Maps the names in an HDF5 or MATLAB v7.3 file to groups and variables, whole or damaged."""

import io
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import h5py
import numpy as np

from anyrec.errors import DataError, FormatError, wrap_parse_errors
from anyrec.formats.base import Salvage, SalvagedContainer
from anyrec.formats.hdf5.arrays import Hdf5Variable, user_attributes
from anyrec.formats.hdf5.handles import MAX_LINKS, Handle, Located, open_id
from anyrec.formats.hdf5.layout import Virtual, fill_value
from anyrec.formats.hdf5.nodes import MAX_DEPTH
from anyrec.formats.variables import Picks, Unavailable, Variable, Variables
from anyrec.lazy import cached_property
from anyrec.schema import Absent, Array, Tile
from anyrec.storage.file import File
from anyrec.storage.kept import Kept
from anyrec.storage.local import LocalFile
from anyrec.threads import Pool

_PACKING = ("scale_factor", "add_offset")
_MISSING = ("_FillValue", "missing_value")
CF_ATTRIBUTES = frozenset(name.encode() for name in (*_PACKING, *_MISSING, "_Unsigned"))
_KIND_BY_UNSIGNED = {"true": "u", "false": "i"}

HIDDEN = ("#refs#", "#subsystem#", "__anyrec__")
_NUMBER_TYPES = (h5py.h5t.TypeIntegerID, h5py.h5t.TypeFloatID)
_memory_type = cache(h5py.h5t.py_create)
_BARE_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"

_PAST_ANY_END = 1 << 60


def _packs(attribute: Any, stored: np.dtype[Any]) -> bool:
    """Tell whether a factor or offset packs, by CF 8.1: it is a float for integers, or has the array's own type."""
    number = np.asarray(attribute)
    if number.size != 1:
        return False
    return number.dtype.name == stored.name or (number.dtype.kind == "f" and stored.kind in "iu")


def _pop_missing(attrs: dict[str, Any]) -> list[float]:
    """Take out the numbers that stand for a missing value. NaN does so anyway."""
    names = [name for name in _MISSING if np.asarray(attrs.get(name)).dtype.kind in "iuf"]
    return [number for name in names for number in np.ravel(attrs.pop(name)).tolist() if not np.isnan(number)]


class _AsMeant(Variable):
    """An array as its attributes mean it. If it is packed or may miss values, it is of floats, and those are NaN."""

    def __init__(self, packed: Variable) -> None:
        super().__init__(packed.file, packed.name, packed.kind, packed.shape, packed.dtype)
        self.packed = packed
        self.is_coordinate = packed.is_coordinate
        attrs = dict(packed.attrs)
        self._attrs = attrs
        self._missing = _pop_missing(attrs)
        kind = _KIND_BY_UNSIGNED.get(str(attrs.pop("_Unsigned", "")).lower())
        if kind and packed.dtype.kind in "iu":
            self.dtype = np.dtype(f"{kind}{packed.dtype.itemsize}")
        self._meant_dtype = self.dtype
        if self._missing and packed.dtype.kind in "iu":
            self.dtype = np.result_type(packed.dtype, np.float32)
        self._is_packed = any(_packs(attrs.get(name), packed.dtype) for name in _PACKING)
        if self._is_packed:
            with wrap_parse_errors(f"{self.file.name}: scale_factor or add_offset of {self.name}"):
                given = {name: np.reshape(attrs.pop(name), ()) for name in _PACKING if name in attrs}
                self.dtype = np.result_type(packed.dtype, np.float32, *(value.dtype for value in given.values()))
                self._scale = self.dtype.type(given.get("scale_factor", 1))
                self._offset = self.dtype.type(given.get("add_offset", 0))

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self._attrs

    def _unpacked(self, stored: Array, dtype: np.dtype[Any]) -> Array:
        meant = stored.astype(self._meant_dtype, copy=False)
        values = meant.astype(self.dtype, copy=self._is_packed or bool(self._missing))
        if self._is_packed:
            values *= self._scale
            values += self._offset
        for number in self._missing:
            values[(stored == number) | (meant == number)] = np.nan  # writers state it with either sign
        return values.astype(dtype, copy=False)

    def _block(self, picks: Picks) -> Any:
        return self._unpacked(np.asarray(self.packed._block(picks)), self.dtype)

    def _box(self, box: tuple[slice, ...], kept: Kept | None) -> Array:
        return self._unpacked(self.packed._box(box, kept), self.dtype)

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        return self._unpacked(self.packed.take(rows, axis, self.packed.dtype, pool, reverse=reverse), dtype)

    def tiles(self, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Iterator[Tile] | None:
        tiles = self.packed.tiles(axis, self.packed.dtype, pool, reverse=reverse)
        if tiles is None:
            return None
        return ((corner, self._unpacked(block, dtype)) for corner, block in tiles)

    def samples_per_chunk(self, axis: int) -> int:
        return self.packed.samples_per_chunk(axis)


class Hdf5(Variables):
    """Maps names to the members of an HDF5 file, or of its group at `path`."""

    format = "hdf5"

    def __init__(
        self, file: File, *, matlab: bool, path: str = "", place: Located | None = None, ancestors: tuple[Any, ...] = ()
    ) -> None:
        self.file = file
        self.matlab = matlab
        self.path = path
        self.place = place or Located(Handle(file), "")
        self.opened = self.place.handle.opened
        self._ancestors = ancestors  # the files and addresses of the groups on the way here
        if matlab:
            self.format = "mat-v7.3"
        self._members: dict[str, Variable | Variables] = {}

    @property
    def files(self) -> list[File]:
        """The file, and those that its links have led to so far."""
        linked = self.place.handle.linked
        return [self.file, *(linked[name].file for name in sorted(linked) if name != self.file.name)]

    @cached_property
    def _names(self) -> list[str]:
        with self.opened() as opened:
            group = opened.node(self.place.path)
            names = [name for name in link_names(group) if name not in HIDDEN]
            if "_NCProperties" in opened.root.attrs:
                return [name for name in names if not _is_bare_dimension(group, name)]
            return names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Variable | Variables:
        if name not in self._members:
            member = self.member(name) if isinstance(name, str) else None
            if member is None:
                raise self._missing(name)
            self._members[name] = member
        return self._members[name]

    def member(self, name: str) -> Variable | Variables | None:
        """Return what is at a path below this group, without keeping it, or None."""
        path = f"{self.path}/{name}".lstrip("/")
        try:
            place = self.place.handle.find(f"{self.place.path}/{name}")
        except DataError as error:
            return Unavailable(self.file, path, error, is_data=True)
        if place is None:
            if name not in self._names:
                return None
            return Unavailable(self.file, path, DataError(f"{self.file.name}: {path} is a link to nothing"))
        with place.handle.opened() as opened:
            node = opened.node(place.path)
            is_group = isinstance(node, h5py.Group) and not self.matlab
            address = is_group and (place.handle.file.name, h5py.h5o.get_info(node.id).addr)
        if not is_group:
            return _variable(place, path, matlab=self.matlab)
        if address in self._ancestors or len(self._ancestors) > MAX_DEPTH:
            raise DataError(
                f"{self.file.name}: the group {path} contains itself, or is nested past the limit of {MAX_DEPTH} levels"
            )
        return Hdf5(self.file, matlab=False, path=path, place=place, ancestors=(*self._ancestors, address))

    @property
    def attrs(self) -> Mapping[str, Any]:
        with self.opened() as opened:
            return user_attributes(opened.node(self.place.path).id)

    def attrs_at(self, path: str) -> Mapping[str, Any]:
        """Return the attributes of what is at a path from the file's root. What is not there has none."""
        with self.opened() as opened:
            node_id = _open_or_none(opened.root.id, path)
            if node_id is not None:
                return user_attributes(node_id)
        member = self.member(path)
        return {} if member is None else member.attrs

    def values_at(self, paths: Sequence[str]) -> list[Any]:
        """Read whole variables by their paths from the file's root. `Absent.FIELD` stands for one that is not there."""
        with self.opened() as opened:
            values = [_plain_numbers(_open_or_none(opened.root.id, path)) for path in paths]
        for at, path in enumerate(paths):
            if values[at] is None:
                values[at] = self._value(path)
        return values

    def _value(self, path: str) -> Any:
        member = self.member(path)
        if member is None:
            return Absent.FIELD
        if not isinstance(member, Variable):
            raise DataError(f"{self.file.name}: {path} is a group, where other samples have an array")
        return member[...]


def link_names(group: h5py.Group) -> list[str]:
    """Return the names in a group, in h5py's order. Its own way looks each one up by number, which is far slower."""
    names: list[bytes] = []
    order = h5py.h5.INDEX_NAME
    if group.id.get_create_plist().get_link_creation_order() & h5py.h5p.CRT_ORDER_TRACKED:
        order = h5py.h5.INDEX_CRT_ORDER
    group.id.links.iterate(names.append, idx_type=order)
    return [name.decode(errors="surrogateescape") for name in names]


def _open_or_none(location: Any, path: str) -> Any:
    try:
        return open_id(location, path)
    except KeyError:
        return None


def _is_bare_dimension(group: h5py.Group, name: str) -> bool:
    node_id = _open_or_none(group.id, name)
    if node_id is None:
        return False
    stated = h5py.HLObject(node_id).attrs.get("NAME")
    return isinstance(stated, bytes) and stated.startswith(_BARE_DIMENSION)


def _has_cf_attributes(node_id: Any) -> bool:
    return h5py.h5a.get_num_attrs(node_id) > 0 and any(h5py.h5a.exists(node_id, name) for name in CF_ATTRIBUTES)


def _plain_numbers(node_id: Any) -> Any:
    """Read the usual array of a sample at little cost, or return None for any other."""
    if not isinstance(node_id, h5py.h5d.DatasetID) or node_id.get_offset() is None or not node_id.get_storage_size():
        return None
    stored = node_id.get_type()
    if not isinstance(stored, _NUMBER_TYPES) or _has_cf_attributes(node_id):
        return None
    dtype = stored.dtype.newbyteorder("=")
    numbers = np.empty(node_id.shape, dtype)
    node_id.read(h5py.h5s.ALL, h5py.h5s.ALL, numbers, _memory_type(dtype))
    return numbers[()]


def _variable(place: Located, name: str, *, matlab: bool) -> Variable:
    variable = _stored_variable(place, name, matlab=matlab)
    if matlab or variable.kind != "numeric" or variable.dtype.kind not in "iuf":
        return variable
    with place.handle.opened() as opened:
        node = opened.node(place.path)
        variable.is_coordinate = h5py.h5a.exists(node.id, b"REFERENCE_LIST")
        if not _has_cf_attributes(node.id):
            return variable
    return _AsMeant(variable)


def _stored_variable(place: Located, name: str, *, matlab: bool, depth: int = 0) -> Variable:
    """Return a variable as it is stored. One that cannot be read raises when it is, and hides no other."""
    file = place.handle.file
    with place.handle.opened() as opened:
        node = opened.node(place.path)
        variable = Hdf5Variable(place, name, node, matlab=matlab)
        if variable.kind == "object" and not matlab:
            return Unavailable(file, name, _unsupported(file, name, f"is {variable.matlab_class}"))
        if getattr(node, "external", None):
            return Unavailable(file, name, _unsupported(file, name, "keeps its bytes in raw files"), is_data=True)
        if not getattr(node, "is_virtual", False):
            return variable
        sources = node.virtual_sources()
        fill = fill_value(node)

    def find(file_name: str, path: str) -> Variable:
        other = place.handle.beside(file_name)
        found = other.find(path)
        if found is None or depth >= MAX_LINKS:
            raise DataError(f"{file.name}: the virtual dataset {name} needs {path}, which {other.file.name} lacks")
        return _stored_variable(found, found.path, matlab=False, depth=depth + 1)

    try:
        if matlab:
            raise _unsupported(file, name, "is virtual in a MATLAB file")
        return Virtual(variable, sources, fill, find)
    except DataError as error:
        return Unavailable(file, name, error, is_data=True)


def _unsupported(file: File, name: str, cause: str) -> FormatError:
    return FormatError(f"{file.name}: {name} {cause}, which anyrec does not support; fields= can leave it out")


class _MaybeCut(LocalFile):
    """HDF5 refuses a whole file that is shorter than it should be. This one fails only the reads past its end."""

    def stream(self) -> io.BufferedReader:
        return _Endless(super().stream().detach())


class _Endless(io.BufferedReader):
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            return super().seek(_PAST_ANY_END)
        return super().seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        size = super().readinto(buffer)
        if size < len(buffer):
            raise DataError("the file is cut short")
        return size


def salvage(file: File, *, matlab: bool) -> Salvage:
    """Open the file so that only the reads of damaged or missing chunks fail."""
    if not file.remote:
        file = _MaybeCut(file.location)
    container = Hdf5(file, matlab=matlab)
    for _, variable in container.leaves():
        if isinstance(variable, _AsMeant):
            variable = variable.packed
        if isinstance(variable, Hdf5Variable):
            variable.do_without_chunk_list()
    return SalvagedContainer(container)
