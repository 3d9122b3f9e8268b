"""Takes a video file through the ops' steps. Only the kept frames are decoded, and resized before they become RGB."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from anyrec.codecs.recordings import ONLY_A_PATH
from anyrec.codecs.sound import file_of
from anyrec.codecs.video import Frame, Look, Reel, Video, empty_clip
from anyrec.errors import DataError
from anyrec.imaging.canvas import Box, Canvas, Part, fitting
from anyrec.imaging.stacks import FILLED, Stack
from anyrec.ops import CropResize
from anyrec.schema import Array
from anyrec.storage.stretch import Stretch

LARGE = 4  # a frame of fewer times the result's pixels is quicker to convert whole
CHROMA_SHRINKS = {"yuv420p": 2, "yuvj420p": 2, "yuv444p": 1, "yuvj444p": 1}


def is_file(value: Any) -> bool:
    """Tell whether the value of a field that is taken for a video is a file, or the Hub's dict of one."""
    return isinstance(value, Video | Stretch | bytes) or (isinstance(value, dict) and "bytes" in value)


class Clip(Stack):
    """The frames of a file. `guess` says, from their number, which will be kept, or gives None."""

    def __init__(self, file: Any, guess: Callable[[int], Sequence[int] | None]) -> None:
        if isinstance(file, Video):
            file = file.data
        file = file_of(file)
        if file is None:
            raise DataError(ONLY_A_PATH)
        self._reel = Reel(file)
        # Only a decoded frame tells the size and the rotation, so the work begins with one that is needed anyway.
        self._guessed = set(guess(self._reel.count) or ()) & set(range(self._reel.count)) or {0}
        frames = self._reel.frames(self._guessed)
        first = next(frames)
        self._begun = chain([first], frames)
        self._look = Look(first[1])
        super().__init__(np.broadcast_to(np.uint8(0), (self._reel.count, *self._look.size, 3)))
        self._undecoded = self._planes

    def _visible(self, window: Box) -> Array:
        if self._planes is not self._undecoded:
            return super()._visible(window)
        kept = self._planes.kept
        clip = empty_clip(len(kept), window.height, window.width)
        places = defaultdict(list)
        for place, number in enumerate(kept.tolist()):
            places[number].append(place)
        wanted = places.keys() - {FILLED}
        frames = self._begun if wanted == self._guessed else self._reel.frames(wanted)
        self._guessed = set()
        for number, frame in frames:
            clip[places[number]] = self._cut(frame, window)
        if FILLED in places:
            clip[places[FILLED]] = fitting(self._planes.fill, clip[0])
        return np.moveaxis(clip, 0, 2)

    def _cut(self, frame: Frame, window: Box) -> Array:
        shrink = CHROMA_SHRINKS.get(frame.format.name)
        is_blended = self._interpolation not in (None, "nearest")
        is_large = frame.height * frame.width >= LARGE * window.height * window.width
        is_regular = frame.height % 2 == frame.width % 2 == 0 and not frame.interlaced_frame  # in its chroma
        if shrink and is_blended and is_large and is_regular:
            return self._cut_by_planes(frame, shrink, window)
        still = Canvas(self._look.rgb(frame))
        still.take(CropResize(*self._box, *self._size), self._interpolation or "nearest")
        still.take(CropResize(*window, *window[2:]))
        return still.pixels()

    def _cut_by_planes(self, frame: Frame, shrink: int, window: Box) -> Array:
        """Resize each plane alone. A box may begin in the middle of a chroma sample, which FFmpeg's crop rounds."""
        self._look.check(frame)
        small = type(frame)(window.width, window.height, "yuv444p")
        small.colorspace = frame.colorspace
        small.color_range = frame.color_range
        for source, target, by in zip(frame.planes, small.planes, (1, shrink, shrink), strict=True):
            plane = self._look.upright(_samples(source))
            _samples(target)[:] = self._resampled(plane, by, window, str(self._interpolation))
        return self._look.converted(small)

    def _resized(self, image: Array, height: int, width: int, interpolation: str, part: Part | None = None) -> Array:
        if image.ndim == 2:
            return Canvas._resized(self, image, height, width, interpolation, part)
        return super()._resized(image, height, width, interpolation, part)


def _samples(plane: Any) -> Array:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
