"""Decodes a `Picture` as its options ask, and encodes pixels as files."""

import io

import numpy as np
import simplejpeg

from anyrec.codecs.image_files import Header, header, orientation, pixels
from anyrec.errors import DataError
from anyrec.schema import Array, DecodeOptions, Picture

MAX_CHANNELS = 4
WORD = 8

ENCODINGS = ("jpg", "png", "webp")
_LUMA = np.array([19595, 38470, 7471])  # ITU-R 601, in 65536ths
_CHANNEL_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_STORABLE_CHANNELS = {"png": (1, 2, 3, 4), "jpg": (1, 3), "webp": (1, 3, 4)}
_STORABLE_DTYPES = {"png": ("uint8", "uint16"), "jpg": ("uint8",), "webp": ("uint8",)}

# The EXIF orientations that call for each of these steps, in this order.
_TRANSPOSED = (5, 6, 7, 8)
_UPSIDE_DOWN = (3, 4, 7, 8)
_MIRRORED = (2, 3, 6, 7)


def copy_pixels(image: Array, out: Array) -> None:
    """Copy an array into a contiguous one of its shape."""
    if image.ndim == 4 and image.size and image.shape[3] <= MAX_CHANNELS and not _has_contiguous_rows(image[0]):
        for frame, place in zip(image, out, strict=True):
            copy_pixels(frame, place)
    elif image.ndim != 3 or image.shape[2] > MAX_CHANNELS or _has_contiguous_rows(image):
        out[...] = image
    elif _has_reversed_rows(image):
        rows = image[:, ::-1, ::-1].reshape(len(image), -1)
        out.reshape(rows.shape).view("<u8")[...] = rows.view(">u8")[:, ::-1]
    else:
        # numpy's inner loop would run over the few channels, and this way it runs over a row.
        for channel in range(image.shape[2]):
            out[:, :, channel] = image[:, :, channel]


def owned(image: Array) -> Array:
    """Return the pixels contiguous and writable, copied only if they are not so yet."""
    if image.flags.c_contiguous and image.flags.writeable:
        return image
    out = np.empty(image.shape, image.dtype)
    copy_pixels(image, out)
    return out


def _has_contiguous_rows(image: Array) -> bool:
    return image.strides[1:] == (image.shape[2] * image.itemsize, image.itemsize)


def _has_reversed_rows(image: Array) -> bool:
    """Tell whether each row's bytes run backwards, and fill whole words, which can be swapped at once."""
    _, width, channels = image.shape
    return image.dtype == np.uint8 and image.strides[1:] == (-channels, -1) and width * channels % WORD == 0


def decode(image: Picture) -> Array:
    """Return the pixels as a new, C-contiguous array."""
    return owned(pixels_of(image))


def pixels_of(image: Picture) -> Array:
    """Return the pixels without a copy, perhaps as a strided view. The image's own are read-only."""
    options = image.style
    data = image.data
    if isinstance(data, bytes):
        found = pixels(data, indices=options.mode == "mask", single=True)
        if options.exif:
            found = _turned(found, orientation(data))
    else:
        found = data.view()
        found.flags.writeable = False
    if image.swapped and found.ndim == 3 and found.shape[2] == 3:
        found = found[:, :, ::-1]
    elif image.swapped and found.ndim == 3 and found.shape[2] > 3:
        found = found[:, :, [2, 1, 0, *range(3, found.shape[2])]]
    return _in_mode(found, options)


def describe(image: Picture) -> Header:
    """Return the size and channels without decoding, as the image stands after any EXIF turn."""
    data = image.data
    if not isinstance(data, bytes):
        channels = _channels(data)
        mode = _CHANNEL_MODES.get(channels, f"{channels} channels")
        return Header(data.shape[0], data.shape[1], mode, 8 * data.itemsize)
    head = header(data)
    if image.style.exif and orientation(data) in _TRANSPOSED:
        return head._replace(height=head.width, width=head.height)
    return head


def file_of(image: Picture) -> bytes:
    """Return an ordinary file with the image's true colours: its own bytes, or a PNG where there are none such."""
    if isinstance(image.data, bytes) and not image.swapped:
        return image.data
    return encode(decode(Picture(image.data, image.swapped)), "png")


def encode(image: Array, encoding: str, quality: int = 95) -> bytes:
    """Return the pixels as a file in one of `ENCODINGS`. A PNG has no use for `quality`."""
    import imagecodecs
    from PIL import Image

    channels = _channels(image)
    if channels not in _STORABLE_CHANNELS[encoding] or image.dtype.name not in _STORABLE_DTYPES[encoding]:
        raise DataError(f"a {encoding} file cannot hold {channels} channels of {image.dtype}")
    image = np.ascontiguousarray(image)
    if encoding == "png":
        return bytes(imagecodecs.png_encode(image, level=3))
    if encoding == "jpg" and channels == 3:
        return bytes(simplejpeg.encode_jpeg(image, quality, "RGB", "420"))
    if encoding == "jpg":
        return bytes(simplejpeg.encode_jpeg(np.atleast_3d(image), quality, "GRAY", "Gray"))
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, "WEBP", quality=quality)
    return stream.getvalue()


def _channels(image: Array) -> int:
    if image.ndim == 3:
        return int(image.shape[2])
    return 1


def _turned(image: Array, exif_orientation: int) -> Array:
    if exif_orientation in _TRANSPOSED:
        image = image.swapaxes(0, 1)
    if exif_orientation in _UPSIDE_DOWN:
        image = image[::-1]
    if exif_orientation in _MIRRORED:
        image = image[:, ::-1]
    return image


def _in_mode(image: Array, options: DecodeOptions) -> Array:
    if options.mode == "stored":
        return image
    if image.ndim == 3 and image.shape[2] <= 2:  # grey, perhaps with alpha
        image = image[:, :, 0]
    if options.mode == "mask":
        if image.ndim == 3 and image.shape[2] == 3 and _has_equal_channels(image):
            return image[:, :, 0]
        return image
    if options.to_8_bit and image.dtype == np.uint16:
        image = (image >> 8).astype(np.uint8)
    if options.mode == "RGB":
        if image.ndim == 2:
            return np.broadcast_to(image[:, :, None], (*image.shape, 3))
        return image[:, :, :3]
    if image.ndim == 2:
        return image
    luma: Array = (image[:, :, :3] @ _LUMA + 32768) >> 16  # rounded
    return luma.astype(image.dtype)


def _has_equal_channels(image: Array) -> bool:
    return all(np.array_equal(image[:, :, 0], image[:, :, channel]) for channel in (1, 2))
