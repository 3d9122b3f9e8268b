"""Tells what an open HDF5 object means, in a plain file or in one of MATLAB's (v7.3), and reads its values."""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import h5py
import numpy as np

from anyrec.errors import DataError, FormatError
from anyrec.formats.hdf5.handles import open_id, wrapped
from anyrec.formats.variables import MATLAB_DTYPES, Picks, Unreadable, VariableKind, objects, sparse_matrix, whole_value
from anyrec.schema import Array, Shape

MAX_DEPTH = 100
_OBJECT_DTYPE = np.dtype(object)
_CLASS_DTYPE = np.dtype("S7")  # holds the names of MATLAB's real types
_CLASS_TYPE = h5py.h5t.py_create(_CLASS_DTYPE)
_REAL_TYPES = {dtype: h5py.h5t.py_create(dtype) for dtype in MATLAB_DTYPES.values() if dtype != "bool"}


class NodeFacts(NamedTuple):
    """Describes the variable that an HDF5 object stands for."""

    kind: VariableKind
    shape: Shape
    dtype: np.dtype[Any]
    matlab_class: str | None


def child(group: h5py.Group, name: str | h5py.Reference) -> Any:
    """Return a part of a MATLAB value. It must lie in this file, or HDF5 would fill in zeros for what it lacks."""
    if isinstance(name, str):
        node = wrapped(open_id(group.id, name))
    else:
        node = group[name]
    if _has_data_in_other_files(node.id):
        raise FormatError(f"{node.name} is kept in other files, which is not supported within MATLAB's values")
    return node


def _has_data_in_other_files(node_id: Any) -> bool:
    if not isinstance(node_id, h5py.h5d.DatasetID):
        return False
    properties = node_id.get_create_plist()
    return bool(properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL)


def member_names(node: h5py.Group) -> list[str]:
    """Return the names in a group, or a struct's fields in MATLAB's order."""
    if not isinstance(node, h5py.Group):  # a struct without fields
        return []
    if "MATLAB_fields" in node.attrs:
        names = node.attrs["MATLAB_fields"]
        if isinstance(names, h5py.Reference):  # a long list lies in a dataset of its own
            names = node.file[names]
        listed = [name.tobytes().decode() for name in names]
        # MATLAB may list a field that it does not store.
        return [name for name in listed if node.id.links.exists(name.encode())]
    return list(node)


def facts_of(node: Any, matlab: bool) -> NodeFacts:
    """Describe the variable that an HDF5 object stands for, without reading its values."""
    if not matlab:
        return _plain_facts(node)
    matlab_class = _class_of(node)
    if node.attrs.get("MATLAB_object_decode", 0) and matlab_class not in ("char", "logical"):
        return _unreadable(matlab_class)
    if "MATLAB_sparse" in node.attrs:
        return _sparse_facts(node, matlab_class)
    if isinstance(node, h5py.Group):
        return _group_facts(node, matlab_class)
    return _dataset_facts(node, matlab_class)


def _unreadable(matlab_class: str) -> NodeFacts:
    return NodeFacts("object", (), _OBJECT_DTYPE, matlab_class)


def _plain_facts(node: Any) -> NodeFacts:
    if not isinstance(node, h5py.Dataset):
        return _unreadable("a named type")
    if node.shape is None:
        return _unreadable("a dataset without any shape")
    try:
        return facts_of_type(node.shape, node.dtype)
    except TypeError:
        return _unreadable("of a type that numpy lacks")


def facts_of_type(shape: Shape, dtype: np.dtype[Any]) -> NodeFacts:
    """Describe a plain HDF5 array, or a table's column."""
    if h5py.check_ref_dtype(dtype):
        return _unreadable("a list of references")
    if h5py.check_string_dtype(dtype.base) or dtype.hasobject:
        return NodeFacts("cell", shape + dtype.shape, _OBJECT_DTYPE, None)
    return NodeFacts("numeric", shape + dtype.shape, _number_type(dtype.base), None)


def _class_of(node: Any) -> str:
    """Return the MATLAB class that an object states, or "" if it states none."""
    stated = node.attrs.get("MATLAB_class", b"")
    if isinstance(stated, bytes):
        stated = stated.decode()
    name = str(stated)
    if name == "canonical empty":
        return "double"
    return name


def _sparse_facts(node: h5py.Group, matlab_class: str) -> NodeFacts:
    if "data" in node and matlab_class != "logical":
        dtype = _number_type(node["data"].dtype)
    else:
        dtype = np.dtype(MATLAB_DTYPES[matlab_class])
    rows = int(node.attrs["MATLAB_sparse"])
    columns = len(node["jc"]) - 1
    return NodeFacts("sparse", (rows, columns), dtype, matlab_class)


def _group_facts(node: h5py.Group, matlab_class: str) -> NodeFacts:
    first = next((child(node, name) for name in member_names(node)), None)
    shape = (1, 1)
    if first is not None and _holds_references(first):
        shape = first.shape[::-1]
    if matlab_class not in ("struct", ""):
        return _unreadable(matlab_class)
    return NodeFacts("struct", shape, _OBJECT_DTYPE, "struct")


def _dataset_facts(node: h5py.Dataset, matlab_class: str) -> NodeFacts:
    is_empty = _is_empty(node)
    if is_empty:  # it holds its shape in place of values
        shape = tuple(node[...].ravel().tolist())
    else:
        shape = node.shape[::-1]
    if matlab_class == "struct":
        return NodeFacts("struct", shape, _OBJECT_DTYPE, "struct")
    if matlab_class == "cell" or (not matlab_class and node.dtype.hasobject):
        return NodeFacts("cell", shape, _OBJECT_DTYPE, "cell")
    if matlab_class == "char":
        if node.dtype.itemsize == 4:  # hdf5storage writes UTF-32 where a character needs it
            return NodeFacts("char", shape, np.dtype(np.uint32), "char")
        return NodeFacts("char", shape, np.dtype(np.uint16), "char")
    if not matlab_class:
        return NodeFacts("numeric", shape, _number_type(node.dtype), None)
    if matlab_class not in MATLAB_DTYPES:
        return _unreadable(matlab_class)
    if not is_empty and _number_type(node.dtype).kind == "c":
        return NodeFacts("numeric", shape, _number_type(node.dtype), matlab_class)
    return NodeFacts("numeric", shape, np.dtype(MATLAB_DTYPES[matlab_class]), matlab_class)


def _is_empty(node: h5py.Dataset) -> bool:
    return bool(node.attrs.get("MATLAB_empty", 0))


def _number_type(stored: np.dtype[Any]) -> np.dtype[Any]:
    if stored.names == ("real", "imag"):
        return np.result_type(stored["real"], np.complex64)
    if stored.names:
        return stored.newbyteorder("=")
    return np.dtype(stored.str).newbyteorder("=")  # without h5py's metadata


class ValueReader:
    """Reads values from one open file. It follows each reference once, however often that is named."""

    def __init__(self, root: h5py.File, matlab: bool) -> None:
        self._root = root
        self._matlab = matlab
        self._resolved: dict[Any, Any] = {}
        self._depth = 0

    def value(self, node: Any) -> Any:
        """Read all of an object, as it appears inside a cell or struct."""
        facts = facts_of(node, self._matlab)
        if facts.kind == "object":
            return Unreadable(str(facts.matlab_class))
        if self._depth >= MAX_DEPTH:
            raise DataError(f"values are nested past the limit of {MAX_DEPTH} levels, or contain themselves")
        if node.id not in self._resolved:
            self._depth += 1
            block = self.block(node, facts, (slice(None),) * len(facts.shape))
            if facts.shape:
                self._resolved[node.id] = whole_value(facts.kind, block)
            else:
                self._resolved[node.id] = block[()]
            self._depth -= 1
        return self._resolved[node.id]

    def block(self, node: Any, facts: NodeFacts, picks: Picks) -> Any:
        """Read a part of an object, in the form that `Variable._block` gives."""
        if facts.kind == "sparse":
            return _sparse(node, facts)[picks]
        if isinstance(node, h5py.Group):
            return self._struct(node, facts, picks)
        if self._matlab and _is_empty(node):
            return _empty_block(node, facts, picks)
        return self.values(self.stored(node, picks), facts)

    def values(self, stored: Array, facts: NodeFacts) -> Array:
        """Turn an array's elements as they are stored into numbers, or into a cell's values."""
        if facts.kind == "cell":
            return objects([self._element(item) for item in stored.flat], stored.shape)
        return _numbers(stored, facts.dtype)

    def stored(self, node: h5py.Dataset, picks: Picks) -> Array:
        """Read a part of an array's elements as they are stored."""
        if self._matlab:
            return np.asarray(_read(node, picks[::-1])).T
        ndim = len(node.shape)
        found = _read(node, picks[:ndim])
        if not ndim and node.dtype.hasobject:
            return objects([found], ())
        inner = picks[ndim:]  # the axes of an element that is itself an array
        return np.asarray(found)[..., *inner]

    def _element(self, item: Any) -> Any:
        if isinstance(item, h5py.Reference):
            if self._matlab:
                numbers = self._plain_numbers(h5py.h5r.dereference(item, self._root.id))
                if numbers is not None:
                    return numbers
            return self.value(child(self._root, item))
        if isinstance(item, bytes):
            try:
                return item.decode()
            except UnicodeDecodeError:
                return bytes(item)
        return item

    def _plain_numbers(self, node_id: Any) -> Any:
        """Return what `value` gives for the usual element of a cell, at half the cost, or None for any other."""
        if node_id in self._resolved:
            return self._resolved[node_id]
        dtype = _plain_type(node_id)
        if dtype is None:
            return None
        stored = np.empty(node_id.shape, dtype)
        node_id.read(h5py.h5s.ALL, h5py.h5s.ALL, stored, _REAL_TYPES[dtype])
        numbers = np.ascontiguousarray(stored.T)
        self._resolved[node_id] = numbers
        return numbers

    def _struct(self, node: h5py.Group, facts: NodeFacts, picks: Picks) -> Array:
        members = {name: child(node, name) for name in member_names(node)}
        if not any(map(_holds_references, members.values())):
            element = {name: self.value(member) for name, member in members.items()}
            return objects([element], (1, 1))[picks]
        blocks = [self.block(member, facts_of(member, matlab=True), picks) for member in members.values()]
        rows = zip(*(block.flat for block in blocks), strict=True)
        return objects([dict(zip(members, row, strict=True)) for row in rows], blocks[0].shape)


def _read(node: h5py.Dataset, picks: Picks) -> Any:
    """Read as `node[picks]` does. That joins a block for each listed place, where a vector needs only points."""
    shape = node.shape
    long_axes = [axis for axis, side in enumerate(shape) if side != 1]
    if len(long_axes) != 1 or node.dtype.shape:
        return _read_in_runs(node, picks)
    axis = long_axes[0]
    places: Any = picks[axis]
    if isinstance(places, slice):
        places = range(shape[axis])[places]
    if isinstance(places, range) and len(places) != 1:
        return node[picks]
    others = [np.size(np.zeros(1)[pick]) for pick in (*picks[:axis], *picks[axis + 1 :])]
    if 0 in others or not len(places):
        return node[picks]
    points = np.zeros((len(places), len(picks)), np.uint64)
    points[:, axis] = places
    space = node.id.get_space()
    space.select_elements(points)
    found = np.zeros((*others[:axis], len(places), *others[axis:]), node.dtype)
    node.id.read(h5py.h5s.create_simple((len(places),)), space, found)
    return found


def _read_in_runs(node: h5py.Dataset, picks: Picks) -> Any:
    """Read listed places by runs of neighbouring chunks, since HDF5 visits every chunk between a read's ends."""
    axis = next((axis for axis, pick in enumerate(picks) if isinstance(pick, np.ndarray) and len(pick)), None)
    if axis is None or not node.chunks:
        return node[picks]
    places: Any = picks[axis]
    cuts = np.flatnonzero(np.diff(places // node.chunks[axis]) > 1) + 1
    parts = []
    for start, end in pairwise([0, *cuts.tolist(), len(places)]):
        run = slice(places.item(start), places.item(end - 1) + 1)
        if run.stop - run.start > end - start:
            run = places[start:end]
        parts.append(node[*picks[:axis], run, *picks[axis + 1 :]])
    return np.concatenate(parts, axis, dtype=parts[0].dtype)


def _empty_block(node: h5py.Dataset, facts: NodeFacts, picks: Picks) -> Array:
    """Return a part of an array without elements, or of a struct array without fields."""
    if math.prod(facts.shape) and facts.kind != "struct":
        raise DataError(f"{node.name} is marked empty, but has shape {facts.shape}")
    blank: Array = np.broadcast_to(np.zeros((), facts.dtype), facts.shape)[picks]
    if facts.kind == "struct":
        return objects([{} for _ in range(blank.size)], blank.shape)
    return blank.copy()


def _plain_type(node_id: Any) -> str | None:
    """Return the dtype of a real array that lies in this file, is stored as its class says, and has no other marks."""
    if not isinstance(node_id, h5py.h5d.DatasetID) or not node_id.rank:
        return None
    attributes: set[bytes] = set()
    h5py.h5a.iterate(node_id, attributes.add)
    if attributes - {b"H5PATH"} != {b"MATLAB_class"} or _has_data_in_other_files(node_id):
        return None
    stated = h5py.h5a.open(node_id, b"MATLAB_class")
    if stated.shape != () or stated.dtype.kind != "S" or stated.get_storage_size() > _CLASS_DTYPE.itemsize:
        return None
    matlab_class = np.zeros((), _CLASS_DTYPE)
    stated.read(matlab_class, _CLASS_TYPE)
    dtype = MATLAB_DTYPES.get(matlab_class.item().decode())
    if dtype in _REAL_TYPES and node_id.get_type() == _REAL_TYPES[dtype]:
        return dtype
    return None


def _holds_references(member: Any) -> bool:
    """Tell whether it is a field of a struct array. That holds references as a cell does, but has no class."""
    return isinstance(member, h5py.Dataset) and member.dtype.hasobject and "MATLAB_class" not in member.attrs


def _numbers(stored: Array, dtype: np.dtype[Any]) -> Array:
    if stored.dtype.names == ("real", "imag"):
        numbers = np.empty(stored.shape, dtype)
        numbers.real = stored["real"]
        numbers.imag = stored["imag"]
        return numbers
    return stored.astype(dtype, order="C", copy=False)


def _sparse(node: h5py.Group, facts: NodeFacts) -> Any:
    starts = child(node, "jc")[...].ravel().astype(np.int64)

    def entries(name: str) -> Any:
        if name not in node:  # as in a matrix of zeros
            return np.empty(0)
        return child(node, name)[...].ravel()[: starts[-1]]

    return sparse_matrix(_numbers(entries("data"), facts.dtype), entries("ir"), starts, facts.shape)
