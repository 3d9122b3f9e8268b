"""Defines the operations for `Loader(ops=...)`. Images' sizes and defaults mean what they mean in torchvision."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar, cast, get_args

import numpy as np

from anyrec.errors import UsageError

__all__ = [
    "Apply", "AspectCrop", "CenterCrop", "CropResize", "Frames", "Normalize", "Op", "Pad", "RandomCrop",
    "RandomFlip", "RandomResize", "RandomResizedCrop", "RandomSpan", "Resample", "Resize", "Views",
]  # fmt: skip

Interpolation: TypeAlias = Literal["bilinear", "bicubic", "lanczos", "nearest"]
Colour: TypeAlias = float | Sequence[float]
Fill: TypeAlias = Colour | Mapping[str, Colour]
Border: TypeAlias = int | Sequence[int]
PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]
Method = TypeVar("Method", bound=Callable[..., None])

RATES = range(1000, 1_000_001)  # of sounds, in Hz
FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by their constants


class CropResize(NamedTuple):
    """Cut out a box, resize it, then perhaps mirror it. The op's `fill` stands in a box where it leaves the image.

    Args:
        top: The box's first row, which may be negative.
        left: The box's first column, which may be negative.
        height: The box's number of rows.
        width: The box's number of columns.
        new_height: The result's number of rows.
        new_width: The result's number of columns.
        flip: Mirror the result left and right.
        flip_vertically: Mirror it top and bottom.

    Example:
        >>> anyrec.ops.CenterCrop(2).step(4, 6, [])[:4]
        (1, 2, 2, 2)
    """

    top: int
    left: int
    height: int
    width: int
    new_height: int
    new_width: int
    flip: bool = False
    flip_vertically: bool = False


class Op(ABC):
    """The base of the geometric ops. An op only says which step to take, so the loader decodes no more than that.

    Attributes:
        draws: How many random numbers `step` takes.
        layout: "video" or "volume" for an op that takes nothing else, so that the field needs no role.
        resizes: Whether the op gives the fields of a group one size, whatever their scales.
        interpolation: How images are resized. Masks always take the nearest neighbour.
        fill: The value of pixels outside the image: a number, one for each channel, or a dict of those by field.
        padding_mode: "constant" for `fill`, or how the image goes on: "edge", "reflect" or "symmetric".

    Example:
        >>> class TopHalf(anyrec.Op):
        ...     def step(self, height, width, random):
        ...         return anyrec.ops.CropResize(0, 0, height // 2, width, height // 2, width)
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": TopHalf()})))["image"].shape
        (4, 12, 32, 3)
    """

    draws: ClassVar[int] = 0
    layout: ClassVar[Literal["video", "volume"] | None] = None
    resizes: ClassVar[bool] = False
    interpolation: Interpolation = "bilinear"
    fill: Fill = 0
    padding_mode: PaddingMode = "constant"

    @abstractmethod
    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        """Return what to do to one image.

        Args:
            height: The image's number of rows.
            width: The image's number of columns.
            random: `draws` numbers from [0, 1), which depend only on seed, epoch and place.
        """

    def along(self, depth: int, random: Sequence[float]) -> Sequence[int] | None:
        """Return which frames of a clip or slices of a volume to keep, or None for all as they are.

        Args:
            depth: How many there are.
            random: The numbers that `step` gets.
        """
        return None

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({options})"


def _or_max_size_second(init: Method) -> Method:
    """Take a second argument that is no interpolation as `max_size`, which had that place up to 0.2.0."""

    @wraps(init)
    def either(self: Op, *given: Any, **options: Any) -> None:
        may_be_size = len(given) == 2 and isinstance(given[1], numbers.Integral | None) and "max_size" not in options
        if may_be_size and given[1] not in range(len(PILLOW_FILTERS)):
            return init(self, given[0], max_size=given[1], **options)
        return init(self, *given, **options)

    return cast(Method, either)


@dataclass(frozen=True, init=False)
class Resize(Op):
    """Resize an image, with antialiasing.

    Args:
        size: The shorter side, where the longer keeps the ratio, or (height, width). None leaves it to `max_size`.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or torchvision's or Pillow's constant for one.
        max_size: A limit for the longer side, where `size` is the shorter.
        antialias: As in torchvision, but False is refused.

    Example:
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": anyrec.ops.Resize(12)})))["image"].shape
        (4, 12, 16, 3)
    """

    size: int | tuple[int, ...] | None
    max_size: int | None
    interpolation: Interpolation
    resizes = True

    @_or_max_size_second
    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        vars(self).update(size=size, max_size=max_size, interpolation=_filter(interpolation, antialias))
        if size is None:
            _sides(max_size)
            return
        sides = _sides(size)
        if max_size is not None and (len(sides) == 2 or _sides(max_size) <= sides):
            raise UsageError(f"max_size={max_size} needs a single, smaller size, not {size}")
        vars(self).update(size=sides if len(sides) == 2 else sides[0])

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        if isinstance(self.size, tuple):
            return CropResize(0, 0, height, width, self.size[0], self.size[1])
        short, long = sorted((height, width))
        if self.size:
            short, long = self.size, int(self.size * long / short)
        if self.max_size and (long > self.max_size or not self.size):
            short = max(1, int(self.max_size * short / long))
            long = self.max_size
        if height < width:
            return CropResize(0, 0, height, width, short, long)
        return CropResize(0, 0, height, width, long, short)


@dataclass(frozen=True, init=False)
class CenterCrop(Op):
    """Cut out the middle of an image or a volume. A smaller one is padded.

    Args:
        size: The side of a square, (height, width), or (depth, height, width).
        fill: The padding's value: a number, one for each channel, or a dict of those by field.

    Example:
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": anyrec.ops.CenterCrop(16)})))["image"].shape
        (4, 16, 16, 3)
    """

    size: tuple[int, ...]
    fill: Fill = field(default=0, hash=False)

    def __init__(self, size: int | Sequence[int], *, fill: Fill = 0) -> None:
        vars(self).update(_crop_size(size), fill=fill)

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        rows, columns = self.size[-2:]
        return CropResize(_margin(height - rows), _margin(width - columns), rows, columns, rows, columns)

    def along(self, depth: int, random: Sequence[float]) -> range | None:
        if not self.layout:
            return None
        first = _margin(depth - self.size[0])
        return range(first, first + self.size[0])


@dataclass(frozen=True, init=False)
class RandomResizedCrop(Op):
    """Cut out a random box, and resize it.

    Args:
        size: The result's side, or its (height, width).
        scale: The least and the most of the image's area that the box covers.
        ratio: The least and the most that the box's width is of its height.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or torchvision's or Pillow's constant for one.
        antialias: As in torchvision, but False is refused.

    Example:
        >>> crop = anyrec.ops.RandomResizedCrop(224, scale=(0.5, 1.0))
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": crop})))["image"].shape
        (4, 224, 224, 3)
    """

    size: tuple[int, int]
    scale: tuple[float, float]
    ratio: tuple[float, float]
    interpolation: Interpolation

    TRIES = 10
    draws = 2 + 2 * TRIES  # the box's place, then an area and a ratio for each try
    resizes = True

    def __init__(
        self,
        size: int | Sequence[int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        interpolation = _filter(interpolation, antialias)
        if not (0 <= scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]):
            raise UsageError(f"scale and ratio are positive (least, most) pairs, not {scale} and {ratio}")
        vars(self).update(size=_pair(size), scale=tuple(scale), ratio=tuple(ratio), interpolation=interpolation)

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        least, most = self.scale
        narrowest, widest = self.ratio
        for at in range(2, self.draws, 2):
            area = height * width * (least + (most - least) * random[at])
            ratio = narrowest * (widest / narrowest) ** random[at + 1]
            rows = round(math.sqrt(area / ratio))
            columns = round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top = int(random[0] * (height - rows + 1))
                left = int(random[1] * (width - columns + 1))
                return CropResize(top, left, rows, columns, *self.size)
        return self._central_step(height, width)

    def _central_step(self, height: int, width: int) -> CropResize:
        """Take the largest box in the middle whose ratio is allowed."""
        narrowest, widest = self.ratio
        rows = height
        columns = width
        if width / height < narrowest:
            rows = max(1, round(width / narrowest))
        if width / height > widest:
            columns = max(1, round(height * widest))
        return CropResize((height - rows) // 2, (width - columns) // 2, rows, columns, *self.size)


@dataclass(frozen=True, init=False)
class AspectCrop(Op):
    """Crop and resize an image to the size whose ratio is nearest its own, as `samplers.AspectBuckets` expects.

    Args:
        sizes: The (height, width) to choose from. Among those of one ratio, the nearest in area is taken.
        interpolation: As in `Resize`.
        random: Cut at a random place, and not in the middle.

    Example:
        >>> crop = anyrec.ops.AspectCrop([(16, 16), (12, 18), (18, 12)])
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": crop})))["image"].shape
        (4, 12, 18, 3)
    """

    sizes: tuple[tuple[int, int], ...]
    random: bool
    interpolation: Interpolation
    draws = 2
    resizes = True

    def __init__(
        self, sizes: Sequence[Sequence[int]], interpolation: Any = "bilinear", *, random: bool = False
    ) -> None:
        if np.asarray(sizes, object).shape[1:] != (2,):
            raise UsageError(f"sizes is a list of (height, width), not {sizes!r}")
        pairs = tuple(_pair(list(size)) for size in sizes)
        vars(self).update(sizes=pairs, random=random, interpolation=_filter(interpolation, antialias=True))

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        def distance(size: tuple[int, int]) -> tuple[float, int]:
            less, more = sorted((size[0] * width, size[1] * height))
            return more / less, abs(size[0] * size[1] - height * width)

        size = min(self.sizes, key=distance)
        scale = min(height / size[0], width / size[1])
        rows, columns = (max(1, round(side * scale)) for side in size)
        down, across = random if self.random else (0.5, 0.5)
        return CropResize(int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns, *size)


@dataclass(frozen=True)
class RandomFlip(Op):
    """Mirror some images left and right.

    Args:
        p: The probability that an image is mirrored.
        vertical: Mirror top and bottom instead.
        depth: Reverse a volume's slices, or a clip's frames, instead.

    Example:
        >>> batch = next(iter(anyrec.Loader(ds, 4, ops={"image": anyrec.ops.RandomFlip(p=1)})))
        >>> np.array_equal(batch["image"][1], ds[1]["image"][:, ::-1])
        True
    """

    p: float = 0.5
    vertical: bool = False
    depth: bool = field(default=False, repr=False)
    draws = 1

    def __post_init__(self) -> None:
        if not 0 <= self.p <= 1:
            raise UsageError(f"p is a probability from 0 to 1, not {self.p}")
        if self.depth and self.vertical:
            raise UsageError("RandomFlip mirrors along one axis; give an op for vertical and one for depth")
        if self.depth:
            vars(self).update(layout="volume")

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        flips = random[0] < self.p and not self.depth
        return CropResize(0, 0, height, width, height, width, flips and not self.vertical, flips and self.vertical)

    def along(self, depth: int, random: Sequence[float]) -> range | None:
        if self.depth and random[0] < self.p:
            return range(depth)[::-1]
        return None


@dataclass(frozen=True, init=False)
class RandomResize(Op):
    """Resize an image to a random shorter side.

    Args:
        min_size: The least shorter side.
        max_size: One more than the greatest.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest", or torchvision's or Pillow's constant for one.
        antialias: As in torchvision, but False is refused.

    Example:
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": anyrec.ops.RandomResize(12, 13)})))["image"].shape
        (4, 12, 16, 3)
    """

    min_size: int
    max_size: int
    interpolation: Interpolation = "bilinear"
    draws = 1
    resizes = True

    def __init__(
        self, min_size: int, max_size: int, interpolation: Any = "bilinear", antialias: bool | None = True
    ) -> None:
        if _sides(min_size) >= _sides(max_size):
            raise UsageError(f"min_size is less than max_size, unlike {min_size} and {max_size}")
        vars(self).update(min_size=min_size, max_size=max_size, interpolation=_filter(interpolation, antialias))

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        return Resize(self.min_size + int(random[0] * (self.max_size - self.min_size))).step(height, width, ())


@dataclass(frozen=True, init=False)
class Pad(Op):
    """Put a border around an image.

    Args:
        padding: The pixels on all sides, or (left and right, top and bottom), or (left, top, right, bottom).
        fill: The border's value: a number, one for each channel, or a dict of those by field.
        padding_mode: "constant" for `fill`, or "edge", "reflect" or "symmetric". Boxes and points are not repeated.

    Example:
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": anyrec.ops.Pad((1, 2))})))["image"].shape
        (4, 28, 34, 3)
    """

    padding: tuple[int, ...]
    fill: Fill = field(default=0, hash=False)
    padding_mode: PaddingMode = "constant"

    def __init__(self, padding: Border, fill: Fill | None = 0, padding_mode: PaddingMode = "constant") -> None:
        vars(self).update(padding=_borders(padding), **_outside(fill, padding_mode))

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        left, top, right, bottom = self.padding
        size = top + height + bottom, left + width + right
        return CropResize(-top, -left, *size, *size)


@dataclass(frozen=True, init=False)
class RandomCrop(Op):
    """Cut out a box of one size at a random place of an image or a volume.

    Args:
        size: The side of a square, (height, width), or (depth, height, width).
        padding: A border to put around the image first, as in `Pad`.
        pad_if_needed: Pad an image that is too small, which is otherwise an error.
        fill: The padding's value: a number, one for each channel, or a dict of those by field.
        padding_mode: As in `Pad`.

    Example:
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": anyrec.ops.RandomCrop(32, padding=4)})))["image"].shape
        (4, 32, 32, 3)
    """

    size: tuple[int, ...]
    padding: tuple[int, ...]
    pad_if_needed: bool
    fill: Fill = field(default=0, hash=False)
    padding_mode: PaddingMode = "constant"
    draws = 2

    def __init__(
        self,
        size: int | Sequence[int],
        padding: Border | None = None,
        pad_if_needed: bool = False,
        fill: Fill | None = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        vars(self).update(_crop_size(size), padding=_borders(padding or 0), pad_if_needed=pad_if_needed)
        vars(self).update(_outside(fill, padding_mode), draws=len(self.size))
        if self.layout and any(self.padding):
            raise UsageError("padding is for images; pad_if_needed=True pads a volume that is too small")

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        left, top, right, bottom = self.padding
        rows, columns = self.size[-2:]
        spare = top + height + bottom - rows, left + width + right - columns
        if min(spare) < 0 and not self.pad_if_needed:
            raise UsageError(f"an image of {height}x{width} is too small for {self}; pass pad_if_needed=True")
        down, across = map(_random_start, spare, random)
        return CropResize(down - top, across - left, rows, columns, rows, columns)

    def along(self, depth: int, random: Sequence[float]) -> range | None:
        if not self.layout:
            return None
        if depth < self.size[0] and not self.pad_if_needed:
            raise UsageError(f"a volume of {depth} slices is too small for {self}; pass pad_if_needed=True")
        first = _random_start(depth - self.size[0], random[2])
        return range(first, first + self.size[0])


@dataclass(frozen=True, init=False)
class Frames(Op):
    """Take a clip from a video file, or from an array whose first axis is time. The image ops then take all its frames.

    Where a video is too short, its last frame repeats. The other fields of its group need a row for each frame.

    Args:
        count: The number of frames.
        stride: The distance from one to the next, in frames.
        at: "random"; "center" for the clip in the middle; "spread" for the middles of `count` equal parts of the video.

    Example:
        >>> anyrec.ops.Frames(4, stride=2, at="center").along(11, [])
        [2, 4, 6, 8]
    """

    count: int
    stride: int
    at: str
    layout = "video"

    def __init__(self, count: int, stride: int = 1, *, at: Literal["random", "center", "spread"] = "random") -> None:
        if not all(isinstance(number, numbers.Integral) and number > 0 for number in (count, stride)):
            raise UsageError(f"count and stride are positive ints, not {count!r} and {stride!r}")
        if at not in ("random", "center", "spread"):
            raise UsageError(f"at is 'random', 'center' or 'spread', not {at!r}")
        if at == "spread" and stride != 1:
            raise UsageError("at='spread' finds its own stride; leave stride out")
        vars(self).update(count=int(count), stride=int(stride), at=at, draws=int(at == "random"))

    def step(self, height: int, width: int, random: Sequence[float]) -> CropResize:
        return CropResize(0, 0, height, width, height, width)

    def along(self, depth: int, random: Sequence[float]) -> list[int]:
        if self.at == "spread":
            return [(2 * part + 1) * depth // (2 * self.count) for part in range(self.count)]
        spare = max(0, depth - 1 - (self.count - 1) * self.stride)
        first = spare // 2
        if self.at == "random":
            first = _random_start(spare, random[0])
        return [min(first + frame * self.stride, depth - 1) for frame in range(self.count)]


@dataclass(frozen=True)
class Resample:
    """Decode a WAV, FLAC, MP3 or Ogg file to float32 [C, T] at one sample rate.

    Args:
        rate: The samples in a second.
        mono: Give the mean of the channels, as [T].

    Example:
        >>> anyrec.ops.Resample(16000, mono=True)
        Resample(rate=16000, mono=True)
    """

    rate: int
    mono: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.rate, numbers.Integral) or int(self.rate) not in RATES:
            raise UsageError(f"rate is an int from {RATES[0]:,} to {RATES[-1]:,}, in Hz, not {self.rate!r}")
        vars(self).update(rate=int(self.rate))


@dataclass(frozen=True)
class RandomSpan:
    """Decode only a random span of a sound file, to float32 [C, T], or cut one from an array's last axis.

    Zeros follow a sound that is too short. The fields of a group need one length, and get the same span.

    Args:
        samples: The span's length, at the rate that the sound has before this op.

    Example:
        >>> waves = ds.map(lambda sample: {"audio": np.ones(1000, "float32")})
        >>> next(iter(anyrec.Loader(waves, 4, ops={"audio": anyrec.ops.RandomSpan(160)})))["audio"].shape
        (4, 160)
    """

    samples: int

    def __post_init__(self) -> None:
        if not isinstance(self.samples, numbers.Integral) or self.samples < 1:
            raise UsageError(f"samples is a positive int, as in 2 * 16000, not {self.samples!r}")


SoundOp: TypeAlias = Resample | RandomSpan


@dataclass(frozen=True, init=False)
class Normalize:
    """Give an image as floats [C, H, W], as torchvision's `ToTensor` and `Normalize` do. Masks and boxes pass.

    A clip becomes [T, C, H, W], and a volume [C, D, H, W].
    Whole numbers are first scaled to run from 0 to 1. As a field's last op, it runs on `anyrec.torch.Loader`'s GPU.

    Args:
        mean: What is subtracted: a number, or one for each channel.
        std: What is then divided by.
        dtype: The result's type, from numpy or torch or by name. bfloat16 needs `anyrec.torch.Loader`.
        inplace: torchvision's option, which changes nothing here. It may also stand in the place of `dtype`.

    Example:
        >>> images = next(iter(anyrec.Loader(ds, 4, ops={"image": anyrec.ops.Normalize(0.5, 0.5)})))["image"]
        >>> images.shape, images.dtype
        ((4, 3, 24, 32), dtype('float32'))
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: str

    def __init__(self, mean: Colour, std: Colour, dtype: Any = "float32", *, inplace: bool = False) -> None:
        if isinstance(dtype, bool):
            dtype = "float32"
        means, stds = (tuple(np.ravel(values).astype(float).tolist()) for values in (mean, std))
        name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if name not in FLOAT_TYPES:
            raise UsageError(f"dtype is one of {', '.join(FLOAT_TYPES)}, not {dtype!r}")
        if not means or not stds or 0 in stds:
            raise UsageError(f"mean and std are numbers, and std is not zero, unlike {mean!r} and {std!r}")
        vars(self).update(mean=means, std=stds, dtype=name)


@dataclass(frozen=True)
class Apply:
    """Run any transform of one argument, by default in worker processes.

    Python's, numpy's and torch's generators, global or its own, are seeded before each call, so the results repeat.
    A torchvision v2 transform or an Albumentations pipeline gets the types that it needs, and may serve a group.

    Args:
        fn: Takes an array [H, W, C] or a Pillow image, and returns an array, a tensor [C, H, W] or a Pillow image.
        pil: Give it a Pillow image.

    Example:
        >>> grey = anyrec.ops.Apply(lambda image: image.convert("L"), pil=True)
        >>> next(iter(anyrec.Loader(ds, 4, ops={"image": grey})))["image"].shape
        (4, 24, 32)
    """

    fn: Callable[[Any], Any]
    pil: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.fn, type) or not callable(self.fn):
            raise UsageError(f"Apply takes a function of one argument, or a transform's instance, not {self.fn!r}")


@dataclass(frozen=True, init=False)
class Views:
    """Decode a field once, and give it as a list with a batch for each view. It is the field's last op.

    As the only op of a sound or a video, it decodes each view's own part.

    Args:
        *views: For each view, an op or a list of ops. Each draws random numbers of its own.

    Example:
        >>> large, small = anyrec.ops.RandomResizedCrop(16), anyrec.ops.RandomResizedCrop(8)
        >>> batch = next(iter(anyrec.Loader(ds, 4, ops={"image": anyrec.ops.Views([large], [small])})))
        >>> [view.shape for view in batch["image"]]
        [(4, 16, 16, 3), (4, 8, 8, 3)]
    """

    views: tuple[Any, ...]

    def __init__(self, *views: Any) -> None:
        if not views:
            raise UsageError("Views takes a list of ops for each view, as in Views([...], [...])")
        vars(self).update(views=views)


def _filter(interpolation: Any, antialias: bool | None) -> str:
    """Return the name of an interpolation, which may be torchvision's or Pillow's constant."""
    if antialias not in (True, None):
        raise UsageError("the ops always antialias, as Pillow does; leave antialias out, or Apply torchvision's own op")
    name = getattr(interpolation, "value", interpolation)
    if type(name) is int and name in range(len(PILLOW_FILTERS)):
        name = PILLOW_FILTERS[name]
    if name not in (*get_args(Interpolation), "nearest-exact"):
        raise UsageError(f"interpolation is one of {get_args(Interpolation)}, not {interpolation!r}")
    return str(name).removesuffix("-exact")


def _outside(fill: Fill | None, mode: PaddingMode) -> dict[str, Any]:
    """Return the options that say what lies outside an image."""
    if mode not in get_args(PaddingMode):
        raise UsageError(f"padding_mode is one of {get_args(PaddingMode)}, not {mode!r}")
    return {"fill": 0 if fill is None else fill, "padding_mode": mode}


def _borders(padding: Border) -> tuple[int, ...]:
    """Return left, top, right and bottom."""
    sides = list(padding) if isinstance(padding, Sequence) else [padding]
    if len(sides) not in (1, 2, 4) or not all(isinstance(side, numbers.Integral) and side >= 0 for side in sides):
        raise UsageError(f"padding is one, two or four ints from 0 up, not {padding!r}")
    return tuple(map(int, sides * (4 // len(sides))))


def _margin(spare: int) -> int:
    """Return where a central crop starts. torchvision rounds differently when it crops and when it pads."""
    if spare >= 0:
        return round(spare / 2)
    return math.ceil(spare / 2)


def _random_start(spare: int, draw: float) -> int:
    """Return where a crop starts. What is lacking is added on both sides, so the image may lie anywhere in it."""
    return min(0, spare) + int(draw * (abs(spare) + 1))


def _crop_size(size: int | Sequence[int]) -> dict[str, Any]:
    """Return the options that say how large a crop is. Three sides make it a volume's."""
    if isinstance(size, Sequence) and len(size) == 3:
        return {"size": (*_sides(size[0]), *_sides(size[1:])), "layout": "volume"}
    return {"size": _pair(size)}


def _sides(size: Any) -> tuple[int, ...]:
    sides = list(size) if isinstance(size, Sequence) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, numbers.Integral) and int(side) > 0 for side in sides):
        raise UsageError(f"a size is a positive int or (height, width), not {size!r}")
    return tuple(int(side) for side in sides)


def _pair(size: int | Sequence[int]) -> tuple[int, int]:
    sides = _sides(size)
    return sides[0], sides[-1]
