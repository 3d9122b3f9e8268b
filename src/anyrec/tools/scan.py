"""Makes the audit's one pass over a dataset, for statistics and for the signatures of its samples."""

import math
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import xxhash

from anyrec.codecs import field_values
from anyrec.codecs.images import describe
from anyrec.display.labels import class_name, counted_label, named_schema, single_label
from anyrec.errors import DataError
from anyrec.imaging.shapes import as_image
from anyrec.layouts.names import is_id_name
from anyrec.schema import Array, Picture, kind_of
from anyrec.sources.base import Source, each_or_error, in_slices, to_samples
from anyrec.sources.views import undecoded
from anyrec.threads import Pool

# A signature has the mean brightness, the other frequencies of the luma, and the means of two colour differences.
SIDE = 12  # frequencies along each axis
SIGNATURE_SIZE = SIDE * SIDE + 2
_DETAIL = slice(1, -2)
_MEANS = [0, -2, -1]

MAX_DISTANCE = 0.055  # see docs/audit.md for what it finds, and what it mistakes
NOISE = 20  # in grey levels; without it, faint images would be held to less than JPEG's rounding
FAINT = 32  # images that span fewer levels would all be near each other
DARK = 64
GREY = 128

# What a copy may differ by for free.
FREE_BRIGHTNESS = 3
FREE_COLOUR = 6
FREE_CONTRAST = 0.02
FREE_BLUR = 0.005

# Candidates are looked up by the lowest frequencies alone.
SEARCH_DIMENSIONS = 16
SEARCH_RADIUS = 0.15
SEARCH_TOLERANCE = 2  # without it, the search in 16 dimensions would come close to comparing all pairs
NEIGHBOURS = 6
QUERIES_AT_ONCE = 8192

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SQUARED_FREQUENCIES = np.add.outer(np.arange(SIDE) ** 2, np.arange(SIDE) ** 2).ravel()[1:].astype(np.float32)
_SEARCHED = 1 + np.argsort(_SQUARED_FREQUENCIES, kind="stable")[:SEARCH_DIMENSIONS]

MAX_CHANNELS = 16  # a longer first axis is not taken for channels

MAX_STACKED_VALUES = 1 << 20
GREY_PROBE_STEP = 8
DISTINCTIVE_NUMBERS = 8
DISTINCTIVE_LENGTH = 24
CATEGORY_ROWS = 10  # content that this many rows share on average, such as a URL or a prompt, does not identify them


@lru_cache(maxsize=1024)
def _dct_basis(length: int) -> Array:
    """Return the first cosines over `length` pixels, scaled so that the coefficients do not depend on it."""
    waves = np.arange(SIDE)[:, None]
    cosines = np.cos(np.pi * waves * (np.arange(length) + 0.5) / length)
    basis = cosines * np.where(waves == 0, 1, 2**0.5) / length
    return np.where(waves < length, basis, 0).astype(np.float32)


def visible(levels: Array) -> tuple[Array, Array]:
    """Return images [N, H, W, C] as they can be compared, and whether each has the contrast for that.

    Alpha shows against grey. An image that is very dark or beyond white is brought into range by a power of two.
    """
    if levels.shape[3] in (2, 4):
        levels = GREY + (levels[..., :-1] - GREY) * (levels[..., -1:] / 255)
    flat = levels.reshape(len(levels), -1)
    low = flat.min(axis=1)
    high = flat.max(axis=1)
    peak = np.maximum(high, -low).astype(float).clip(1e-30)
    factors = np.where((peak < DARK) | (peak > 256), 2 ** np.floor(np.log2(255 / peak)), 1).astype(np.float32)
    if (factors != 1).any():
        levels = levels * factors[:, None, None, None]
    return levels, (high - low) * factors >= FAINT


def signatures(levels: Array) -> Array:
    """Return the signatures of float32 images [N, H, W, C] with levels from 0 to 255. Their size does not matter."""
    count, height, width, channels = levels.shape
    rows = _dct_basis(height) @ levels.reshape(count, height, -1)
    rows = rows.reshape(count, SIDE, width, channels)
    if channels >= 3:
        rgb = rows[..., :3]
    else:
        rgb = rows[..., [0, 0, 0]]
    luma = ((rgb @ _LUMA) @ _dct_basis(width).T).reshape(count, -1)
    mean_red_and_blue = rgb[:, 0].mean(axis=1)[:, ::2]
    mean_luma = luma[:, :1]
    return np.column_stack([luma, mean_red_and_blue - mean_luma]).astype(np.float16)


def distances(one: Array, other: Array) -> Array:
    """Return the difference that a little blur and contrast do not explain, as a share of the images' contrast."""
    one = one.astype(np.float32)
    other = other.astype(np.float32)
    difference = one - other
    detail = (one + other)[:, _DETAIL] / 2
    residual = _without(difference[:, _DETAIL], detail, FREE_CONTRAST)
    residual = _without(residual, detail * _SQUARED_FREQUENCIES, FREE_BLUR)
    residual = _without(residual, detail, FREE_CONTRAST)  # again, since the two changes overlap
    shifts = np.maximum(0, np.abs(difference[:, _MEANS]) - (FREE_BRIGHTNESS, FREE_COLOUR, FREE_COLOUR))
    unexplained = np.sqrt((residual**2).sum(1) + (shifts**2).sum(1))
    return np.asarray(unexplained / (np.linalg.norm(detail, axis=1) + NOISE))


def _without(residual: Array, change: Array, limit: float) -> Array:
    """Subtract from each row the multiple of `change`, up to `limit`, that explains most of it."""
    factors = (residual * change).sum(1) / ((change * change).sum(1) + 1e-9)
    return np.asarray(residual - change * np.clip(factors, -limit, limit)[:, None])


def near_pairs(known: Array, known_rows: Array, asked: Array, asked_rows: Array) -> Iterator[tuple[int, int, float]]:
    """Compare the chosen rows of two arrays of signatures. Yield an asked row, a known one near it, and how far."""
    from scipy.spatial import KDTree

    if not len(known_rows) or not len(asked_rows):
        return
    tree = KDTree(_directions(known, known_rows), balanced_tree=False)
    for start in range(0, len(asked_rows), QUERIES_AT_ONCE):
        rows = asked_rows[start : start + QUERIES_AT_ONCE]
        _, neighbours = tree.query(
            _directions(asked, rows), NEIGHBOURS, eps=SEARCH_TOLERANCE, distance_upper_bound=SEARCH_RADIUS, workers=-1
        )
        query, rank = np.nonzero(neighbours < len(known_rows))  # a missing neighbour is past the end
        ones = rows[query]
        others = known_rows[neighbours[query, rank]]
        apart = distances(asked[ones], known[others])
        is_near = apart <= MAX_DISTANCE
        yield from zip(ones[is_near].tolist(), others[is_near].tolist(), apart[is_near].tolist(), strict=True)


def _directions(all_signatures: Array, rows: Array) -> Array:
    """Return the rows' lowest frequencies at about unit length, so that contrast does not count."""
    lowest = all_signatures[rows[:, None], _SEARCHED].astype(float)
    lowest /= np.sqrt(np.einsum("ij,ij->i", lowest, lowest))[:, None] + 1
    return lowest


class Moments(NamedTuple):
    """What one array or number adds to its field's statistics."""

    sums: Array | None  # [3, C]: the count, sum and sum of squares of each channel's finite values
    nan: int
    infinite: int

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to add, as for a finite number."""
        return self.sums is None and not self.nan and not self.infinite


@dataclass
class Statistics:
    """What has been seen of one field. `blank` and `not_finite` list positions."""

    sizes: Counter[str] = field(default_factory=Counter)
    modes: Counter[str] = field(default_factory=Counter)
    sums: dict[int, Array] = field(default_factory=dict)  # as in `Moments`, for each number of channels
    blank: list[int] = field(default_factory=list)
    not_finite: list[int] = field(default_factory=list)
    nan: int = 0
    infinite: int = 0

    def add_sums(self, sums: Array) -> None:
        """Add to the sums of the values that have as many channels."""
        channels = sums.shape[1]
        self.sums[channels] = self.sums.get(channels, 0) + sums

    def add_moments(self, position: int, moments: Moments) -> None:
        """Add one sample's array or number."""
        if moments.sums is not None:
            self.add_sums(moments.sums)
        if moments.nan or moments.infinite:
            self.nan += moments.nan
            self.infinite += moments.infinite
            self.not_finite.append(position)

    def mean_and_std(self) -> tuple[Array, Array]:
        """Return both for each channel. Where values differ in their channels, only the most common kind counts."""
        count, total, squares = max(self.sums.values(), key=lambda sums: sums[0, 0])
        count = np.maximum(1, count)
        mean = total / count
        variance = np.maximum(0, squares / count - mean**2)
        return mean, np.sqrt(variance)


def moments_of(value: Any) -> Moments:
    """Measure a number, or an array, which has channels if it is [C, H, W]."""
    if kind_of(value) == "number":
        is_nan = value != value
        return Moments(None, int(is_nan), int(abs(value) == np.inf))
    if value.dtype.kind == "c":
        value = np.abs(value)
    channels = 1
    if value.ndim == 3 and 0 < len(value) <= MAX_CHANNELS:
        channels = len(value)
    planes = value.reshape(channels, value.size // channels)
    is_finite = np.isfinite(planes)
    finite = np.where(is_finite, planes, 0).astype(float)
    sums = np.stack([is_finite.sum(1), finite.sum(1), np.einsum("ij,ij->i", finite, finite)])
    nan = int(np.isnan(planes).sum())
    return Moments(sums, nan, int(planes.size - is_finite.sum() - nan))


def as_levels(pixels: Array) -> Array:
    """Return images of any depth as float32, with 255 for white."""
    if pixels.dtype == np.uint8:
        return pixels.astype(np.float32)
    white = 1
    if pixels.dtype.kind == "u":
        white = np.iinfo(pixels.dtype).max
    return np.asarray(np.nan_to_num(pixels * np.float32(255 / white), posinf=0, neginf=0), np.float32)


def image_sums(levels: Array) -> Array:
    """Return the sums of [N, H, W, C] levels as `Moments` has them, on a scale from 0 to 1."""
    count, height, width, channels = levels.shape
    rows = levels.reshape(count * height, -1)
    # Summing down the rows first keeps numpy on its quick path.
    total = rows.sum(0, float).reshape(width, channels).sum(0)
    squares = np.square(rows).sum(0, float).reshape(width, channels).sum(0)
    return np.stack([np.full(channels, count * height * width), total / 255, squares / 255**2])


def are_blank(pixels: Array) -> Array:
    """Tell for each image of [N, H, W, C] whether all its pixels are the same."""
    channels = pixels.shape[3]
    flat = pixels.reshape(len(pixels), -1)
    return np.asarray((flat[:, channels:] == flat[:, :-channels]).all(axis=1))


class _Decoded(NamedTuple):
    sample: Mapping[str, Any]
    modes: dict[str, str]  # of its image files, by field


class _StackKey(NamedTuple):
    """What images have in common that are measured together."""

    field: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_main: bool  # the image stands for its whole sample, and so gets a signature


class DatasetScan:
    """What one pass over a dataset has found. Creating it makes the pass.

    Attributes:
        source: The dataset.
        fields: The statistics of each field that has images, arrays or numbers that are not finite.
        undecodable: The problem of each sample that cannot be read, by position.
        hashes: A hash of each sample's content.
        rests: A hash of what each sample has beside its picture, such as a caption or a question.
        signatures: For each sample, what `near_duplicates` compares.
        has_signature: Whether each sample has one main image, and that is not blank.
        labels: Each sample's label as a text, or as a hash where it is no text or number, or None.
    """

    def __init__(self, source: Source) -> None:
        count = len(source)
        self.source = source
        self.label_name, self.label_field = counted_label(named_schema(source.schema))
        self._tags = {name for name, field in source.schema.items() if field.role == "label" or is_id_name(name)}
        self._annotations = {
            name for name, field in source.schema.items() if field.role not in (None, "image", "fixed")
        }
        self.fields: dict[str, Statistics] = defaultdict(Statistics)
        self.undecodable: dict[int, str] = {}
        self.hashes = np.zeros(count, np.uint64)
        self.rests = np.zeros(count, np.uint64)
        self._row_hashes = np.zeros(count, np.uint64)  # of all fields, where a sample has no image
        self.signatures = np.zeros((count, SIGNATURE_SIZE), np.float16)
        self.has_signature = np.zeros(count, bool)
        self.labels: list[str | int | None] = [None] * count
        self._lock = threading.Lock()
        for _ in in_slices(source, np.arange(count), self._scan_slice, "auditing"):
            pass
        rows = np.flatnonzero(self._row_hashes)
        if CATEGORY_ROWS * len(np.unique(self.hashes[rows])) <= len(rows):
            self.hashes[rows] = self._row_hashes[rows]

    def _scan_slice(self, positions: Array, pool: Pool) -> None:
        results = each_or_error(lambda part: self._decode(part, pool), positions)
        stacks: dict[_StackKey, list[tuple[int, Array]]] = defaultdict(list)
        for position, result in zip(positions.tolist(), results, strict=True):
            if isinstance(result, DataError):
                self.undecodable[position] = str(result)
                continue
            images = self._images_of(result.sample)
            pictured = self._pictured(result.sample, images)
            self._add_sample(position, result, images, pictured)
            for name, pixels in images.items():
                is_main = list(pictured) == [name]
                stacks[_StackKey(name, pixels.shape, pixels.dtype, is_main)].append((position, pixels))
        for key, stack in stacks.items():
            step = max(1, MAX_STACKED_VALUES // math.prod(key.shape))
            for start in range(0, len(stack), step):
                chosen, arrays = zip(*stack[start : start + step], strict=True)
                self._add_images(key, np.array(chosen), np.array(arrays))

    def _decode(self, positions: Array, pool: Pool) -> list[_Decoded]:
        columns = self.source.fetch(positions, None, pool)
        decoded = []
        for at, sample in enumerate(to_samples(undecoded(self.source), columns, positions, pool)):
            modes = {name: _mode(column[at]) for name, column in columns.items() if type(column[at]) is Picture}
            decoded.append(_Decoded(sample, modes))
        return decoded

    def _images_of(self, sample: Mapping[str, Any]) -> dict[str, Array]:
        found = {name: as_image(value, self.source.schema.get(name)) for name, value in sample.items()}
        return {name: pixels for name, pixels in found.items() if pixels is not None}

    def _pictured(self, sample: Mapping[str, Any], images: Mapping[str, Array]) -> dict[str, Array]:
        """Return the largest images, which stand for a sample, and arrays as large: a scan beside its 8-bit mask."""
        if not images:
            return {}
        arrays = {name: sample[name] for name in sample.keys() - self._annotations if kind_of(sample[name]) == "array"}
        largest = max(pixels.size for pixels in images.values())
        return {name: value for name, value in (arrays | dict(images)).items() if value.size >= largest}

    def _add_sample(
        self, position: int, decoded: _Decoded, images: Mapping[str, Array], pictured: Mapping[str, Array]
    ) -> None:
        """Record all but the pixels' statistics, which are quicker for many images at once."""
        sample = decoded.sample
        if pictured:
            self.hashes[position] = _hash([_grey_as_one_channel(pictured[name]) for name in sorted(pictured)])
            rest = sorted(sample.keys() - pictured.keys() - self._tags - self._annotations)
            self.rests[position] = _hash([sample[name] for name in rest if kind_of(sample[name]) != "number"])
        else:
            self.hashes[position], self._row_hashes[position] = _hashes_of_row(sample, self._tags)
        self.labels[position] = self._label_of(sample)
        moments = {
            name: moments_of(value)
            for name, value in sample.items()
            if name not in images and kind_of(value) in ("array", "number")
        }
        with self._lock:
            for name, mode in decoded.modes.items():
                self.fields[name].modes[mode] += 1
            for name, measured in moments.items():
                if not measured.is_empty:  # or each label and id would get an empty entry in the report
                    self.fields[name].add_moments(position, measured)

    def _label_of(self, sample: Mapping[str, Any]) -> str | int | None:
        label = sample.get(self.label_name)
        if label is None:
            return None
        single = single_label(label)
        if single is None:
            return _hash([label])
        return sys.intern(class_name(single, self.label_field.classes))  # one copy for all its samples

    def _add_images(self, key: _StackKey, positions: Array, pixels: Array) -> None:
        count, height, width, _ = pixels.shape
        levels = as_levels(pixels)
        is_blank = are_blank(pixels)
        sums = image_sums(levels)
        if key.is_main:
            shown, has_contrast = visible(levels)
            self.signatures[positions] = signatures(shown)
            self.has_signature[positions] = has_contrast & ~is_blank
        with self._lock:
            statistics = self.fields[key.field]
            statistics.sizes[f"{width} × {height}"] += count
            statistics.blank += positions[is_blank].tolist()
            statistics.add_sums(sums)


def _mode(file: Picture) -> str:
    header = describe(file)
    if header.bits == 8:
        return header.mode
    return f"{header.mode}, {header.bits} bits"


def _hashes_of_row(sample: Mapping[str, Any], tags: set[str]) -> tuple[int, int]:
    """Hash a sample without images: by all but its labels and ids, if that is distinctive, and by all its fields."""
    names = sorted(sample)
    content = [sample[name] for name in names if name not in tags]
    own = _hash(content)
    whole = _hash([str(own), names, *(sample[name] for name in names if name in tags)])
    if any(map(_is_distinctive, content)):
        return own, whole
    return whole, whole


def _is_distinctive(value: Any) -> bool:
    """Tell whether a value is too long to recur by chance, as a city's name or a flag does."""
    if isinstance(value, np.ndarray):
        return value.size >= DISTINCTIVE_NUMBERS
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return len(value) >= DISTINCTIVE_LENGTH or any(map(_is_distinctive, value))
    return isinstance(value, str | bytes) and len(value) >= DISTINCTIVE_LENGTH


def _grey_as_one_channel(pixels: Array) -> Array:
    """Drop the copies of a grey channel, since grey is the same image in one channel or three."""
    if pixels.shape[2:] != (3,):
        return pixels
    probe = pixels[::GREY_PROBE_STEP, ::GREY_PROBE_STEP]  # which settles it for most colour images
    for part in (probe, pixels):
        if not (part[..., 1:] == part[..., :1]).all():
            return pixels
    return pixels[:, :, :1]


def _hash(values: Sequence[Any]) -> int:
    digest = xxhash.xxh3_64()
    for value in values:
        if kind_of(value) == "array":
            digest.update(f"{value.dtype}{value.shape}".encode())
            digest.update(value.tobytes())
            continue
        try:
            digest.update(field_values.encode("object", value))
        except DataError:
            digest.update(ascii(value).encode())
    return digest.intdigest()
