"""Decodes the pictures of several steps as one clip."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from anyrec.codecs.images import pixels_of
from anyrec.errors import DataError, with_location
from anyrec.schema import Array, Column, Lazy, Picture


@dataclass
class Series(Lazy):
    """Pictures of one size, each at an offset from a step."""

    pictures: list[Picture]
    offsets: tuple[int, ...]
    shared: dict[int, Array | None] = field(default_factory=dict)  # the pixels of those that a batch has twice, by id

    def read(self) -> Array:
        frames = list(map(self._pixels, self.pictures, self.offsets))
        kinds = {f"{frame.dtype} {list(frame.shape)}" for frame in frames}
        if len(kinds) > 1:
            raise DataError(f"the pictures of its window differ: {sorted(kinds)}; make them alike in map(), first")
        return np.stack(frames)

    def _pixels(self, picture: Picture, offset: int) -> Array:
        pixels = self.shared.get(id(picture))
        try:
            if pixels is None:
                pixels = pixels_of(picture)
        except DataError as error:
            raise with_location(error, f"the step at offset {offset}") from None
        if id(picture) in self.shared:
            self.shared[id(picture)] = pixels
        return pixels


def sharing(column: Column) -> Column:
    """Return a batch's column with series that share what they decode. Those read far ahead must hold no pixels."""
    if not isinstance(column, list) or type(column[0]) is not Series or len(set(map(type, column))) > 1:
        return column
    counts = Counter(id(picture) for series in column for picture in series.pictures)
    shared = dict.fromkeys(key for key, count in counts.items() if count > 1)
    return [replace(series, shared=shared) for series in column]
