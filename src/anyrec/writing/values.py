"""Turns what callers write, images included, into equal values of the few types that anyrec stores."""

import enum
import io
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from anyrec.codecs.image_files import check_is_whole, file_type
from anyrec.codecs.images import decode, encode
from anyrec.codecs.limits import check_depth, check_pixels
from anyrec.errors import DataError, UsageError
from anyrec.layouts.names import is_image
from anyrec.lazy import is_instance
from anyrec.schema import Absent, Array, Column, DecodeOptions, Kind, Picture

if TYPE_CHECKING:
    from PIL.Image import Image

BARE_FILE = DecodeOptions(exif=True)
_SIGNATURE_BYTES = 32
_KEPT_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_MODES_WITH_ALPHA = {"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}

_ATOMS = {type(None), bool, int, float, complex, str, bytes, Absent}
# The base class's own method gives the content, whatever a subclass such as an enum makes of `str()`.
_CONTENT_OF: dict[type, Any] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
}
NUMBER_CODES = np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
_USER_DEFINED = 2  # a dtype's `isbuiltin`


def is_pillow(value: object) -> bool:
    """Tell whether the value is a Pillow image, without importing Pillow."""
    return is_instance(value, "PIL.Image", "Image")


def pillow_picture(image: "Image") -> Picture:
    """Return a lossless file of the image as it is now. It has no EXIF data, so reading does not turn it."""
    check_pixels(image.height, image.width)
    if not image.height or not image.width:
        raise DataError("the image has no pixels")
    if image.mode not in _KEPT_MODES:
        image = image.convert(_MODES_WITH_ALPHA.get(image.mode, "RGB"))
    return Picture(_lossless_file(image), style=BARE_FILE)


def _lossless_file(image: "Image") -> bytes:
    from PIL.Image import fromarray

    if image.mode == "P":
        return _saved(_with_full_palette(image), "PNG")
    pixels = np.asarray(image)
    if image.mode == "1":
        return _saved(fromarray(pixels), "PNG")
    if image.mode in ("I", "F"):
        return _saved(fromarray(pixels), "TIFF", compression="tiff_adobe_deflate")
    return encode(pixels.astype(pixels.dtype.name, copy=False), "png")


def _with_full_palette(image: "Image") -> "Image":
    """Pad the palette. Pillow cuts the indices to the bits that it needs, though a mask's may lie beyond it."""
    image = image.copy()
    mode = "RGB"
    if image.palette is not None and image.palette.mode == "RGBA":
        mode = "RGBA"
    palette = image.getpalette(mode) or []
    black = [0, 0, 0, 255][: len(mode)]
    image.putpalette(palette + black * (256 - len(palette) // len(mode)), mode)
    return image


def _saved(image: "Image", file_format: str, **options: Any) -> bytes:
    stream = io.BytesIO()
    image.save(stream, file_format, **options)
    return stream.getvalue()


def pillow_pixels(image: "Image", *, is_mask: bool) -> Array:
    """Return the image's colours, or a mask's palette indices. An image of one bit gives bools."""
    if image.mode == "1" or (is_mask and image.mode == "P"):
        return np.asarray(image)
    return decode(pillow_picture(image))


def is_hugging_face(value: object) -> bool:
    """Tell whether the value is a file in the form of `datasets`, which also holds sound and video that way."""
    return isinstance(value, dict) and value.keys() == {"bytes", "path"}


def hugging_face_picture(value: dict[str, Any]) -> Picture | None:
    """Return the image that the dict holds or names, or None if it is about something else."""
    data = value["bytes"]
    if data is None and isinstance(value["path"], str | os.PathLike):
        data = _named_file(os.fspath(value["path"]))
    if not isinstance(data, bytes | bytearray | memoryview):
        return None
    file = bytes(data)
    if not file_type(file):
        return None
    check_is_whole(file)
    return Picture(file, style=BARE_FILE)


def _named_file(path: str) -> bytes | None:
    if os.path.isfile(path):
        with open(path, "rb") as stream:
            start = stream.read(_SIGNATURE_BYTES)
            if file_type(start):
                return start + stream.read()
    if is_image(path):
        raise DataError(f"{path} is no image on this machine; put the image's file under 'bytes'")
    return None


def as_dict(sample: object) -> dict[str, Any]:
    """Return a sample as a dict. A lazy mapping is read here, once, where its errors cannot spoil a draft."""
    if not isinstance(sample, Mapping):
        raise not_a_sample(sample)
    try:
        return dict(sample)
    except Exception as error:
        raise DataError(f"the sample's fields cannot be read ({type(error).__name__}: {error})") from error


def as_column(values: Any, what: str) -> Column:
    """Return a value for each sample, as an array or a list."""
    if is_instance(values, "torch", "Tensor") or _is_pandas_column(values):
        values = plain(values)
    if isinstance(values, np.ndarray) and values.ndim:
        return values
    if isinstance(values, list | tuple | range):
        return list(values)
    raise DataError(f"{what} must be an array or a list with an item for each sample, not {str(values)[:80]!r}")


def not_a_sample(value: object) -> DataError:
    """Return the error for something that was given as a sample, and is none."""
    return DataError(f"a sample is a dict with one or more named fields, not {str(value)[:80]}")


def storable(value: Any, kind: Kind | None = None, *, is_mask: bool = False) -> Any:
    """Return the value for a field of this kind. Images become files, unless the field holds arrays or objects."""
    if kind in (None, "bytes"):
        picture = _as_picture(value)
        if picture is not None:
            return picture
    elif is_pillow(value):
        value = pillow_pixels(value, is_mask=is_mask)
    value = plain(value)
    if type(value) is np.ndarray and not value.ndim:
        return plain(value[()])
    return value


def is_plain_array(value: Any) -> bool:
    """Tell whether it is the usual array of numbers, which `storable` would leave as it is."""
    return type(value) is np.ndarray and value.ndim > 0 and value.dtype.char in NUMBER_CODES


def _as_picture(value: Any) -> Picture | None:
    if type(value) is Picture:
        return value
    if is_hugging_face(value):
        return hugging_face_picture(value)
    if is_pillow(value):
        return pillow_picture(value)
    return None


def plain(value: Any, depth: int = 0) -> Any:
    """Return an equal value made of Python's own types and numpy's."""
    if type(value) in _ATOMS:
        return value
    check_depth(depth)
    if type(value) is np.ndarray:
        return _plain_array(value, depth)
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return _plain_scalar(value)
    if isinstance(value, list):
        return _plain_items(value, depth)
    if isinstance(value, tuple):
        return tuple(_plain_items(value, depth))
    if isinstance(value, Mapping):
        pairs = zip(_plain_items(value.keys(), depth), _plain_items(value.values(), depth), strict=True)
        return _of_same_size(dict(pairs), value)
    if isinstance(value, set | frozenset):
        return _of_same_size(frozenset(_plain_items(value, depth)), value)
    for base, content in _CONTENT_OF.items():
        if isinstance(value, base):
            return content(value)
    return plain(_converted(value), depth + 1)


def _plain_items(items: Iterable[Any], depth: int) -> list[Any]:
    found = list(items)
    if _ATOMS.issuperset(map(type, found)):
        return found
    return [plain(item, depth + 1) for item in found]


def _of_same_size(converted: Any, original: Any) -> Any:
    if len(converted) != len(original):
        raise DataError("two keys of a dict, or members of a set, would become equal")
    return converted


def _plain_scalar(scalar: np.generic) -> Any:
    if scalar.dtype.isbuiltin == _USER_DEFINED:
        return _plain_array(np.asarray(scalar), 0)[()]
    return scalar


def _plain_array(array: Array, depth: int) -> Array:
    dtype = array.dtype
    if dtype.kind in "OT":  # objects, and numpy's strings of any length
        items = _plain_items(array.astype(object).flat, depth)
        return np.fromiter(items, object, len(items)).reshape(array.shape)
    if dtype.kind == "b":  # Pillow's True is the byte 255, which HDF5 and MATLAB would not give back
        return np.asarray(array.view(np.uint8) != 0)
    if dtype.isbuiltin == _USER_DEFINED:  # such as JAX's bfloat16
        return array.astype(np.float32, casting="safe")
    return array


def _converted(value: Any) -> Any:
    """Return a buffer, an image or another library's array as bytes or as numpy's array."""
    if isinstance(value, bytearray) or _is_view_of_bytes(value):
        return bytes(value)
    if isinstance(value, Picture):
        return decode(value)
    if is_pillow(value):
        return pillow_pixels(value, is_mask=False)
    if is_instance(value, "torch", "Tensor"):
        return _from_tensor(value)
    if is_instance(value, "pandas", "DataFrame"):
        raise DataError("a DataFrame would lose its column names; write .to_dict('list') or .to_numpy()")
    if _is_pandas_column(value):
        return _from_pandas(value)
    if isinstance(value, memoryview) or hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return _unmasked(np.asanyarray(value))
    if isinstance(value, enum.Enum):
        raise DataError(f"{value!r} equals nothing that can be stored; write its .name or .value")
    raise DataError(f"a value of type {type(value).__name__} cannot be stored; make text, numbers or arrays of it")


def _is_view_of_bytes(value: Any) -> bool:
    return isinstance(value, memoryview) and value.ndim == 1 and value.format[-1] in "Bc"


def _from_tensor(tensor: Any) -> Any:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.to_dense()
    # numpy lacks bfloat16, float8 and complex32. The wider types hold them exactly.
    if tensor.is_floating_point() and tensor.element_size() < 4 and str(tensor.dtype) != "torch.float16":
        tensor = tensor.float()
    if tensor.is_complex() and tensor.element_size() < 8:
        tensor = tensor.cfloat()
    return tensor.numpy(force=True)


def _is_pandas_column(value: Any) -> bool:
    if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "Index"):
        return True
    return is_instance(value, "pandas.api.extensions", "ExtensionArray")


def _from_pandas(column: Any) -> Array:
    if is_instance(column, "pandas", "Series") and column.index.dtype.kind not in "iu":
        raise DataError("a Series would lose the labels of its index; write .to_dict() or .to_numpy()")
    if not isinstance(column.dtype, np.dtype) and column.isna().any():
        column = column.astype(object)  # pandas would make floats of the integers
    return np.asarray(column)


def _unmasked(array: Array) -> Array:
    if isinstance(array, np.ma.MaskedArray) and np.ma.flatten_mask(array.mask.ravel()).any():
        raise DataError("masked values would be read as data; write .filled(np.nan), or .data and .mask as two fields")
    return np.asarray(array)


def class_names(classes: Iterable[Any]) -> list[str]:
    """Return each class's name, in the order of their labels."""
    if isinstance(classes, str | bytes | set | frozenset):
        raise UsageError(f"classes is a list of names in the order of their labels, not a {type(classes).__name__}")
    if isinstance(classes, Mapping) and list(classes.values()) != list(range(len(classes))):
        raise UsageError("classes is a list of names in the order of their labels; this dict has another order")
    return [_class_name(name, label) for label, name in enumerate(classes)]


def _class_name(name: Any, label: int) -> str:
    if isinstance(name, str):
        return str.__str__(name)
    if isinstance(name, bytes):
        return name.decode(errors="surrogateescape")
    if isinstance(name, enum.Enum):
        if isinstance(name, int) and name != label:
            raise UsageError(f"{name!r} would name the label {label}; list the classes by label, starting at 0")
        return name.name
    if hasattr(name, "tolist"):  # a tensor's own text is "tensor(3)"
        return str(storable(name))
    return str(name)
