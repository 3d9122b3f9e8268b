"""Makes the audit's one pass over a dataset, for statistics and each sample's hash, signature and label."""

import math
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from anyrec.codecs import field_values
from anyrec.codecs.images import describe
from anyrec.display.labels import class_name, main_label, named_schema, single_label
from anyrec.errors import DataError
from anyrec.imaging.as_image import as_image
from anyrec.layouts.names import is_id_name
from anyrec.schema import Array, Picture, kind_of
from anyrec.sources.base import Source
from anyrec.sources.decoding import to_samples
from anyrec.sources.scan import each_or_error, in_slices
from anyrec.threads import Pool
from anyrec.tools.auditing import near_duplicates
from anyrec.tools.auditing.statistics import Statistics, are_blank, as_levels, image_sums, moments_of

MAX_STACKED_VALUES = 1 << 20
GREY_PROBE_STEP = 8
DISTINCTIVE_NUMBERS = 8
DISTINCTIVE_LENGTH = 24
CATEGORY_ROWS = 10  # content that this many rows share on average, such as a URL or a prompt, does not identify them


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
        self.label_name, self.label_field = main_label(named_schema(source.schema))
        self._tags = {name for name, field in source.schema.items() if field.role == "label" or is_id_name(name)}
        self._annotations = {
            name for name, field in source.schema.items() if field.role not in (None, "image", "fixed")
        }
        self.fields: dict[str, Statistics] = defaultdict(Statistics)
        self.undecodable: dict[int, str] = {}
        self.hashes = np.zeros(count, np.uint64)
        self.rests = np.zeros(count, np.uint64)
        self._row_hashes = np.zeros(count, np.uint64)  # of all fields, where a sample has no image
        self.signatures = np.zeros((count, near_duplicates.SIGNATURE_SIZE), np.float16)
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
        for at, sample in enumerate(to_samples(self.source, columns, positions, pool)):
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
            shown, has_contrast = near_duplicates.visible(levels)
            self.signatures[positions] = near_duplicates.signatures(shown)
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
