"""Reads what `np.save` and `np.savez` write. Arrays of objects go through the restricted unpickler."""

import io
import math
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyrec.codecs import unpickle
from anyrec.codecs.limits import Budget
from anyrec.errors import wrap_parse_errors
from anyrec.storage.rows import parse_header

MAGIC = b"\x93NUMPY"
_SIZE_AT = 8  # after the magic string and the version


def loads(data: bytes, allow: Sequence[str] = ()) -> Any:
    """Return the array in a `.npy` file, or the object that was saved in place of one."""
    with wrap_parse_errors("the .npy value"):
        end = _SIZE_AT + 4
        if data.startswith(MAGIC + b"\1"):
            end = _SIZE_AT + 2
        start = end + int.from_bytes(data[_SIZE_AT:end], "little")
        shape, is_fortran, dtype = parse_header(data[:start])
        if dtype.hasobject:
            return unpickle.loads(data[start:], allow)[()]
        if not dtype.itemsize or len(data) - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"it has {len(data) - start} bytes for {list(shape)} of {dtype}")
        array = np.ndarray(shape, dtype, data, start, order="F" if is_fortran else "C")
        return array.astype(dtype.newbyteorder("="), order="C")


def loads_archive(data: bytes, allow: Sequence[str] = ()) -> dict[str, Any]:
    """Return the arrays in a `.npz` file by name."""
    budget = Budget(len(data))
    with wrap_parse_errors("the .npz value"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        return {
            name.removesuffix(".npy"): loads(unpickle.zip_member(archive, name, budget), allow)
            for name in archive.namelist()
        }
