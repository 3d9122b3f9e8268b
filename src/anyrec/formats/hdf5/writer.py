"""Writes HDF5 and MATLAB v7.3 files, and reads their metadata back.

An HDF5 file does not survive a crash, so samples are spooled to the sidecar, which resumes, and copied at the end.
By then the shapes are known too.
"""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import h5py
import numpy as np

from anyrec.codecs import field_values
from anyrec.errors import DataError
from anyrec.formats.array_source import ArraySource, Sliced, as_file
from anyrec.formats.hdf5.reader import Hdf5
from anyrec.formats.variables import MATLAB_DTYPES, Variable
from anyrec.keys import offsets_of
from anyrec.metadata import RESERVED, FieldMeta, Manifest, Metadata, load_block
from anyrec.schema import Array, Column, Columns, Kind, Shape
from anyrec.sources.base import Fields
from anyrec.storage.durable import sync
from anyrec.storage.local import LocalFile
from anyrec.threads import Pool
from anyrec.writing.sink import EncodedBatch, Sink, Store, read_arrays

MATLAB_HOME = f"#refs#/{RESERVED}"  # MATLAB takes everything outside #refs# for a variable

LARGEST_CHUNK = 1 << 31
SMALL_SAMPLE = 4 << 10  # bytes; up to here, a chunk of its own would cost more than a sample's values
MAX_AXES = 31  # HDF5 has 32, and the samples take one
FILLED_TOGETHER = 32  # samples; their fields lie side by side, so a cut file loses few in part
FILLED_ALONE = 256  # where only one field is spooled, so that no sample can be lost in part

_NOT_IN_STRINGS = re.compile("[\0\ud800-\udfff]")

MAT_HEADER = b"MATLAB 7.3 MAT-file, Platform: anyrec, HDF5 schema 1.00 .".ljust(116) + bytes(8) + b"\0\2IM"
MATLAB_CLASSES = {dtype: name for name, dtype in MATLAB_DTYPES.items()}
MATLAB_CLASSES |= {"complex64": "single", "complex128": "double"}
MAX_NAME_LENGTH = 60  # MATLAB allows 63, which leaves room to number a repeat

_INT_DECODE = {"logical": 1, "char": 2}  # tells MATLAB what the stored integers stand for
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_SCALAR = h5py.h5s.create(h5py.h5s.SCALAR)
_UNTIMED = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
_UNTIMED.set_obj_track_times(False)
_type_of = cache(h5py.h5t.py_create)

_Targets = list[tuple[h5py.Dataset, FieldMeta]]  # each variable, with the field that it holds


def read_metadata(container: Hdf5) -> Metadata | None:
    """Return the metadata in the file, if it has any."""
    home = RESERVED
    if container.matlab:
        home = MATLAB_HOME

    def read(name: str, part: slice) -> bytes:
        with container.opened() as opened:
            group = opened.root.get(opened.root.attrs.get(RESERVED, home))
            if group is None:
                return b""
            return bytes(group[name][part].tobytes())

    text = read("manifest", slice(None))
    if not text:
        return None
    return Metadata.parse(container.file, text, lambda _, offset, size: read("rows", slice(offset, offset + size)))


def _sample_shape(field: FieldMeta, variable: Variable) -> Shape | None:
    """MATLAB pads shapes to two axes, so the manifest has the true one."""
    if variable.kind != "numeric":
        return None
    if field.kind == "number":
        return ()
    return field.shape


class InlineFields(ArraySource):
    """The variables that hold the fields of a file that anyrec wrote."""

    def __init__(self, container: Hdf5, metadata: Metadata) -> None:
        self._field_metas = {field.name: field for field in metadata.manifest.fields}
        fields = {}
        for name, field in self._field_metas.items():
            variable = container.get(field.variable or name)
            if not isinstance(variable, Variable):
                raise DataError(
                    f"{container.file.name} lacks {field.variable}, which anyrec wrote; dialect='arrays' reads the rest"
                )
            fields[name] = Sliced(variable, 0, shape=_sample_shape(field, variable))
        super().__init__(container.file, fields)

    def _probe(self, name: str, allow: Sequence[str]) -> None:
        """The manifest says what the fields hold."""

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        columns = super().fetch(positions, fields, pool)
        return {name: self._as_written(name, column) for name, column in columns.items()}

    def _as_written(self, name: str, column: Column) -> Column:
        field = self._field_metas[name]
        if isinstance(column, np.ndarray) or field.kind == "text":
            return column
        if field.kind == "array" and field.natural:  # a cell of arrays, which have two axes at least
            return [array.reshape(array.shape[: field.rank]) for array in column]
        return list(map(as_file, column))


class Hdf5Sink(Sink):
    """Writes a variable for each field, with the samples on its first axis."""

    home: ClassVar[str] = RESERVED  # the group that holds the metadata
    user_block: ClassVar[bytes] = b""  # what the file starts with, before HDF5's own part

    def sidecar_path(self) -> Path:
        return self.work / "spool"

    def inline_fields(self, kinds: Mapping[str, Kind]) -> list[str]:
        return []

    def prepare(self, batch: EncodedBatch, inline: Sequence[str]) -> Store:
        for name, (values, data, _) in batch.columns.items():
            size = max(map(len, data), default=0)
            if size >= LARGEST_CHUNK:
                raise DataError(f"the field {name!r} has {size} bytes, and an HDF5 chunk holds under 2 GiB")
            if isinstance(values, np.ndarray):
                values = values[:1]  # all are alike
            for value in values:
                if isinstance(value, np.ndarray) and value.ndim > MAX_AXES:
                    raise DataError(f"the field {name!r} has {value.ndim} axes, and HDF5 holds {MAX_AXES} at most")
                self.check(name, value)
        return dict  # no field is inline, so there is nothing to write and no place to report

    def check(self, name: str, value: Any) -> None:
        """Raise a DataError if the format cannot hold this value of the field `name`."""
        if isinstance(value, str) and _NOT_IN_STRINGS.search(value):
            raise DataError(f"the text in {name!r} has a NUL or a lone surrogate, which HDF5's strings cannot hold")

    def placed(self, fields: Sequence[FieldMeta]) -> list[FieldMeta]:
        """Return the fields' entries, each with a distinct variable whose path the format accepts."""
        names = [_NOT_IN_STRINGS.sub("_", field.name) for field in fields]
        groups = {name[: slash.start()] for name in names for slash in re.finditer("/", name)}
        return _held_in(fields, [_usable_path(name, groups) for name in names], groups)

    def finish(self, manifest: Manifest) -> None:
        self.journal.flush()
        spool = LocalFile(self.sidecar.path)
        fields = self.placed(manifest.fields)
        # Through a Python file, a full disk is an ordinary OSError.
        with self.path.open("w+b") as stream:
            with h5py.File(stream, "w", userblock_size=len(self.user_block), libver="earliest", rdcc_nbytes=0) as root:
                variables = [(self.create(root, field, manifest.count), field) for field in fields]
                self._copy_metadata(root, spool, replace(manifest, fields=tuple(fields)))
                for start, offset, size, checksum in manifest.blocks:
                    table = load_block(spool.read(offset, size), checksum)
                    self._fill_block(variables, start, table, spool)
                    if start and self.journal.disk.is_idle():  # so that the disk works now, and not only afterwards
                        self.journal.disk.run(sync, self.path)
            stream.seek(0)
            stream.write(self.user_block)
        spool.close()
        self.journal.disk.wait()

    def _fill_block(self, variables: _Targets, start: int, table: Mapping[str, Array], spool: LocalFile) -> None:
        """Copy the samples that one block of metadata describes."""
        spooled = []
        for number, (variable, field) in enumerate(variables):
            if field.kind == "number":
                self.fill(variable, field, start, table[f"value{number}"])
            else:
                spooled.append(number)
        spooled.sort(key=lambda number: variables[number][1].bytes)  # a cut takes the least share of the largest
        step = FILLED_ALONE
        if len(spooled) > 1:
            step = FILLED_TOGETHER
        if all(_is_small(field) for _, field in variables):  # these cannot lie side by side
            step = len(table["sound"])
        for at in range(0, len(table["sound"]), step):
            for number in spooled:
                variable, field = variables[number]
                offsets = table[f"offset{number}"][at : at + step]
                sizes = table[f"size{number}"][at : at + step]
                if is_regular(field):
                    self.fill(variable, field, start + at, read_arrays(spool, field, offsets, sizes))
                else:
                    self.fill(variable, field, start + at, spool.read_many(offsets.tolist(), sizes.tolist()))

    def _copy_metadata(self, root: h5py.File, spool: LocalFile, manifest: Manifest) -> None:
        blocks = manifest.blocks
        bounds = offsets_of([size for _, _, size, _ in blocks]).tolist()
        moved = tuple(block._replace(offset=start) for start, block in zip(bounds, blocks, strict=False))
        root[f"{self.home}/manifest"] = np.frombuffer(replace(manifest, blocks=moved).dump(), np.uint8)
        if self.home != RESERVED:  # a cut file loses the list of all that `#refs#` holds, but not this shortcut
            root.attrs[RESERVED] = root[self.home].ref
        rows = root.create_dataset(f"{self.home}/rows", (bounds[-1],), "u1")
        for start, (_, offset, size, _) in zip(bounds, blocks, strict=False):
            rows[start : start + size] = np.frombuffer(spool.read(offset, size), np.uint8)

    def create(self, root: h5py.File, field: FieldMeta, count: int) -> h5py.Dataset:
        """Create the variable for `count` samples of a field."""
        if field.kind == "text":
            return create_contiguous(root, field, (count,), h5py.string_dtype())
        if not is_regular(field):
            return create_contiguous(root, field, (count,), h5py.vlen_dtype("u1"))
        if not field.shape:
            return create_contiguous(root, field, (count,), field.dtype)
        if _is_small(field):  # its first write places it behind the metadata, which a cut then spares
            return root.create_dataset(field.variable, (count, *field.shape), field.dtype)
        return root.create_dataset(field.variable, (count, *field.shape), field.dtype, chunks=(1, *field.shape))

    def fill(self, variable: h5py.Dataset, field: FieldMeta, start: int, values: Any) -> None:
        """Write the samples from `start` on. `values` is an array if the field is regular, and else encoded."""
        stop = start + len(values)
        corner = (0,) * len(field.shape or ())
        if not is_regular(field):
            if field.kind != "text":
                values = [np.frombuffer(data, np.uint8) for data in values]
            variable.write_direct(np.fromiter(values, variable.dtype, len(values)), dest_sel=np.s_[start:stop])
        elif _is_small(field):  # h5py's low-level calls cost a fifth of an assignment
            rows = np.ascontiguousarray(values, field.dtype)
            target = variable.id.get_space()
            target.select_hyperslab((start, *corner), rows.shape)
            variable.id.write(h5py.h5s.create_simple(rows.shape), target, rows, _type_of(rows.dtype))
        else:
            for at, sample in enumerate(values, start):
                variable.id.write_direct_chunk((at, *corner), sample.tobytes())


def create_contiguous(root: h5py.File, field: FieldMeta, shape: Shape, dtype: Any) -> h5py.Dataset:
    """Create a variable without chunks. It serves every sample, so it is placed at once, where no cut reaches it."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return root.create_dataset(field.variable, shape, dtype, dcpl=properties)


def is_regular(field: FieldMeta) -> bool:
    """Tell whether all of a field's values fit one plain array."""
    if field.kind == "number":
        return True
    return bool(field.kind == "array" and field.dtype and field.shape and all(field.shape))


def _is_small(field: FieldMeta) -> bool:
    return is_regular(field) and np.dtype((field.dtype, field.shape or ())).itemsize <= SMALL_SAMPLE


def _usable_path(name: str, groups: Collection[str]) -> str:
    """Return the name as it is, or flattened where HDF5 cannot take it for a variable's path."""
    has_reserved_part = {"", ".", RESERVED} & set(name.split("/"))
    if has_reserved_part or name in groups:
        return "x" + name.replace("/", "_")
    return name


def _held_in(fields: Sequence[FieldMeta], names: Sequence[str], groups: Collection[str] = ()) -> list[FieldMeta]:
    """Give each field its variable. A name that is taken, also by one of the `groups`, gets a number."""
    held: dict[str, FieldMeta] = {}
    for field, name in zip(fields, names, strict=True):
        if name in held or name in groups:
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            name = next(candidate for candidate in numbered if candidate not in held)
        held[name] = replace(field, variable=name, held=True)
    return list(held.values())


class MatSink(Hdf5Sink):
    """Writes variables that MATLAB sees with the samples on the first axis. What differs in size is an N-by-1 cell."""

    home = MATLAB_HOME
    user_block = MAT_HEADER.ljust(512, b"\0")

    def check(self, name: str, value: Any) -> None:
        if isinstance(value, str) and _SURROGATE_PAIR.search(value):
            raise DataError(f"the text in {name!r} has two surrogates, which MATLAB's UTF-16 would join")
        is_inexact = isinstance(value, np.ndarray | np.number) and value.dtype.kind in "fc"
        if is_inexact and value.dtype.name not in MATLAB_CLASSES:
            raise DataError(
                f"MATLAB has no class for the {value.dtype} of {name!r}; write HDF5, or leave it out with --fields"
            )

    def placed(self, fields: Sequence[FieldMeta]) -> list[FieldMeta]:
        marked = []
        for field in fields:
            if not is_regular(field):
                field = replace(field, natural=field.kind == "array" and field.rank is not None)
            marked.append(field)
        return _held_in(marked, [_identifier(field.name) for field in fields])

    def create(self, root: h5py.File, field: FieldMeta, count: int) -> h5py.Dataset:
        if not is_regular(field):
            variable = create_contiguous(root, field, (1, count), h5py.ref_dtype)
            _set_class(variable.id, "cell")
            return variable
        shape = _matlab_shape((count, *(field.shape or ())))[::-1]
        stored_dtype = _as_matlab(np.empty(0, field.dtype)).dtype
        if field.kind == "number":
            variable = create_contiguous(root, field, shape, stored_dtype)
        else:
            variable = root.create_dataset(field.variable, shape, stored_dtype, chunks=(*shape[:-1], 1))
        _set_class(variable.id, MATLAB_CLASSES[str(field.dtype)])
        return variable

    def fill(self, variable: h5py.Dataset, field: FieldMeta, start: int, values: Any) -> None:
        stop = start + len(values)
        if not is_regular(field):
            home = variable.file["#refs#"].id
            references = [
                _write_element(home, f"{field.variable}_{at}", field, data) for at, data in enumerate(values, start)
            ]
            variable[0, start:stop] = np.array(references, h5py.ref_dtype)
        elif field.kind == "number":
            variable[0, start:stop] = _as_matlab(values.astype(field.dtype))
        else:
            corner = (0,) * (variable.ndim - 1)
            for at, sample in enumerate(values, start):
                variable.id.write_direct_chunk((*corner, at), sample.tobytes("F"))


def _identifier(name: str) -> str:
    """Return a name that MATLAB accepts for a variable: a letter, and then letters, digits and underscores."""
    identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
    if not identifier[:1].isalpha():
        identifier = "x" + identifier
    return identifier[:MAX_NAME_LENGTH]


def _matlab_shape(shape: Shape) -> Shape:
    if len(shape) < 2:
        return *shape, 1
    return shape


def _as_matlab(array: Array) -> Array:
    if array.dtype.kind == "c":
        part = np.finfo(array.dtype).dtype
        return np.ascontiguousarray(array).view([("real", part), ("imag", part)])
    if array.dtype == bool:
        return array.view(np.uint8)
    return array


def _set_class(node: h5py.h5d.DatasetID, matlab_class: str) -> None:
    _set_attribute(node, b"MATLAB_class", np.array(matlab_class, "S"))
    if matlab_class in _INT_DECODE:
        _set_attribute(node, b"MATLAB_int_decode", np.array(_INT_DECODE[matlab_class], np.int32))


def _set_attribute(node: h5py.h5d.DatasetID, name: bytes, value: Array) -> None:
    stored_type = _type_of(value.dtype)
    h5py.h5a.create(node, name, stored_type, _SCALAR).write(value, stored_type)


def _write_element(home: h5py.h5g.GroupID, name: str, field: FieldMeta, data: bytes) -> h5py.Reference:
    """Write one element of a cell, through h5py's low-level calls, as there is one a sample and they cost half."""
    if field.kind == "text":
        units = field_values.decode("text", data).encode("utf-16-le", "surrogatepass")
        array = np.frombuffer(units, "<u2")[None]
        matlab_class = "char"
    else:
        if field.natural:
            array = field_values.decode("array", data)
        else:
            array = np.frombuffer(data, np.uint8)
        array = array.reshape(_matlab_shape(array.shape))
        matlab_class = MATLAB_CLASSES[field_values.dtype_name(array.dtype)]

    if array.size:
        stored = np.ascontiguousarray(_as_matlab(array.T))
    else:
        stored = np.array(array.shape, "<u8")  # an empty array holds its shape in place of values
    stored_type = _type_of(stored.dtype)
    node = h5py.h5d.create(home, name.encode(), stored_type, h5py.h5s.create_simple(stored.shape), _UNTIMED)
    node.write(h5py.h5s.ALL, h5py.h5s.ALL, stored, stored_type)
    _set_class(node, matlab_class)
    if not array.size:
        _set_attribute(node, b"MATLAB_empty", np.array(1, np.uint8))
    return h5py.h5r.create(node, b".", h5py.h5r.OBJECT)
