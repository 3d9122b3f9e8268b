"""Decodes a column of images and applies ops to it, on threads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anyrec.codecs.images import owned, pixels_of
from anyrec.errors import DataError, UsageError, with_location
from anyrec.imaging.canvas import Canvas
from anyrec.imaging.clips import Clip, is_file
from anyrec.imaging.jpeg import decode_alike, plain_jpeg
from anyrec.imaging.moving import Instances, Plan, rows_of
from anyrec.imaging.shapes import pixel_role, size_of, taken_as
from anyrec.imaging.spans import check_one_rate, with_sound_op
from anyrec.imaging.stacking import Slots
from anyrec.imaging.stacks import Stack, is_stack_of_images, leading_axes, plane_of
from anyrec.imaging.user_functions import call_seeded
from anyrec.imaging.values import AsPixels, Normalized, as_pillow, as_pixels, without_pillow
from anyrec.ops import Apply, CropResize, Frames, Normalize, Op, RandomSpan, Resample, SoundOp
from anyrec.roles import STACKS, Role
from anyrec.schema import UNDECODED, Absent, Column, DecodeOptions, Field, Lazy, MemberPath, Picture, Region
from anyrec.threads import SERIAL, Pool

SMALL_PIXELS = 1 << 14
KEEPING = Op | SoundOp  # the ops that only say which part they keep
MAX_IN_TASK = 128  # handing a task to a thread costs as much as decoding a small image
ONLY_A_PATH = "an image is only a path, and anyrec reads no other files for it; embed the images' bytes"

AnyOp: TypeAlias = Op | SoundOp | Apply | Normalize | Callable[[Any, np.random.Generator], Any]


class SeededOp(NamedTuple):
    """An op with its random numbers for each sample of a batch. The fields of a group share one."""

    op: AnyOp
    random: list[list[float]]
    function: Any = None  # the user's function of an Apply or a callable, as it is called
    plans: dict[int, Plan] | None = None  # by sample, where several fields take the op
    follow: Callable[[int, Any], Any] | None = None  # takes a sample's boxes or the like along with its image
    is_alone: bool = False  # for a callable: whether no other thread shares the global generators
    taken: dict[int, Plan] | None = None  # where an image leaves its own steps for its boxes
    labels: tuple[str, ...] = ()  # the fields that an Apply would leave behind if it changed the size
    layout: Role | None = None  # of the clip or volume that the field is, or is grouped with
    depths: dict[int, int] | None = None  # by sample, where several fields take the op

    def along(self, op: Op, at: int, depth: int, name: str) -> Sequence[int] | None:
        """Return the frames or slices that the op keeps, which are the same for all fields of a group."""
        if self.depths is not None and self.depths.setdefault(at, depth) != depth:
            raise UsageError(f"{name!r} has {depth} frames or slices, but its group has {self.depths[at]}")
        if not depth:
            raise DataError(f"{name!r} has no frames or slices")
        return op.along(depth, self.random[at])

    def length(self, at: int, own: int) -> int:
        """Return the length of the first sound in the group."""
        if self.depths is None:
            return own
        return self.depths.setdefault(at, own)

    def step(self, op: Op, at: int, height: int, width: int) -> CropResize:
        """Return a geometric op's step. The first field to ask plans it, and the others follow at their own scale."""
        if self.plans is None:
            return op.step(height, width, self.random[at])
        if at not in self.plans:
            self.plans[at] = Plan(op.step(height, width, self.random[at]), height, width)
        step = self.plans[at].at_scale(height, width, resizes=op.resizes)
        if self.taken is not None:
            self.taken[at] = Plan(step, height, width)
        return step


@dataclass
class ColumnDecoder:
    """Makes one field of a batch from its fetched values."""

    values: Column
    location: Callable[[int], str]
    ops: Sequence[SeededOp]
    name: str
    field: Field

    def run(self, pool: Pool) -> Column:
        """Return one array where the results have one shape, and else a list."""
        self._slots = Slots(len(self.values), pool)
        self._role = self.field.role
        self._roles: dict[object, Role] = {}
        self._rates: dict[int, int] = {}
        if self._is_light():
            self._decode_slice(range(len(self.values)))
        else:
            pool.map(self._decode_slice, pool.slices(len(self.values), MAX_IN_TASK))
        kinds = {type(seeded.op) for seeded in self.ops}
        if (self._role == "audio" or RandomSpan in kinds) and Resample not in kinds:
            check_one_rate(self.name, self.values, self._rates, self.location)
        return self._slots.column()

    def _is_light(self) -> bool:
        """Tell whether the work is small copies, for which threads would only fight over the GIL."""
        first = self.values[0]
        if type(first) is Picture:
            first = first.data
        if self.ops and self._role != "instances" and all(seeded.follow for seeded in self.ops):
            return True
        is_small = isinstance(first, np.ndarray) and first.size < SMALL_PIXELS
        return is_small and all(isinstance(seeded.op, Op) and not seeded.op.resizes for seeded in self.ops)

    def _decode_slice(self, span: range) -> None:
        if not self.ops:
            span = span[self._decode_jpegs_in_place(span) :]
        for at in span:
            self._slots.put(at, self._value(at))

    def _decode_jpegs_in_place(self, span: range) -> int:
        """Decode the leading JPEGs of one size straight into the batch, and return how many those are."""
        first = self.values[span.start]
        jpeg = type(first) is Picture and plain_jpeg(first)
        if not jpeg:
            return 0
        block = self._slots.block_for(jpeg.shape, np.dtype(np.uint8))
        if block is None:
            return 0
        part = slice(span.start, span.stop)
        return decode_alike(jpeg, self.values[part], list(block[part]))  # type: ignore[arg-type]

    def _value(self, at: int) -> Any:
        value = self.values[at]
        if not self.ops or value is Absent.FIELD:
            return _finished(value, self.location, at)
        if value is None and self.field.kind == "picture" and isinstance(self.ops[0].op, Op | Normalize | Apply):
            raise DataError(
                f"{self.location(at)}: {self.name!r} is null, but its ops need an image; "
                "on_error='skip' replaces such samples"
            )
        for seeded in self.ops:
            op = seeded.op
            if isinstance(op, KEEPING):
                try:
                    value = self._moved(at, value, seeded, op)
                except DataError as error:
                    raise _located(error, self.location(at)) from None
                except UsageError as error:
                    raise with_location(error, self.location(at)) from None
            elif isinstance(op, Normalize):
                value = self._normalized(as_pixels(_finished(value, self.location, at)), seeded, op)
            elif isinstance(op, Apply):
                value = self._apply(at, value, seeded, op)
            else:
                value = self._call(at, value, seeded)
        if type(value) is Normalized:
            return value
        if type(value) is Canvas:
            return _finished(value, self.location, at)
        return without_pillow(_finished(value, self.location, at))

    def _moved(self, at: int, value: Any, seeded: SeededOp, op: Op | SoundOp) -> Any:
        """Note which part an op keeps. No pixel or sample is read for it yet."""
        if not isinstance(op, Op):
            value = with_sound_op(self.name, value, op, seeded.random[at][0], partial(seeded.length, at))
            self._rates[at] = getattr(value, "rate", 0)
            return value
        if type(value) is Region and self._has_no_pixels(value, seeded):
            value = value.read()
        if self._role == "instances" and value is not None:
            if type(value) is not Instances:
                value = Instances(self.name, _finished(value, self.location, at))
            self._take(at, value, seeded, op)
        elif not seeded.follow:
            if seeded.layout == "video" and is_file(value):
                value = Clip(value, lambda count: seeded.along(op, at, count, self.name))
                value.is_mask = self._role == "mask"
            if not isinstance(value, Canvas):
                if type(value) not in (Picture, Region):
                    value = as_pixels(_finished(value, self.location, at))
                if isinstance(op, Frames) and self._has_only_rows(value, seeded):
                    rows = seeded.along(op, at, len(value), self.name)
                    return rows_of(self.name, value, np.array(rows), len(value))
                value = self._canvas(value, seeded)
            self._take(at, value, seeded, op)
        if seeded.follow:
            return seeded.follow(at, value)
        return value

    def _has_no_pixels(self, value: Region, seeded: SeededOp) -> bool:
        if isinstance(seeded.op, Frames) and self._has_only_rows(value.blank(), seeded):
            return True
        return bool(seeded.follow) and self._role != "instances"

    def _has_only_rows(self, value: Any, seeded: SeededOp) -> bool:
        """Tell whether a field goes with a clip's frames without having pixels, as a label for each does."""
        has_rows = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
        return has_rows and self._role not in ("image", "mask", *STACKS) and not is_stack_of_images(value)

    def _canvas(self, value: Any, seeded: SeededOp) -> Canvas:
        leading = leading_axes(value, seeded.layout, self._role)
        if leading:
            canvas: Canvas = Stack(value, leading)
            canvas.is_mask = self._is_mask(plane_of(self.name, value, leading))
            return canvas
        is_mask = self._is_mask(value)
        canvas = Canvas(value)
        canvas.is_mask = is_mask
        return canvas

    def _normalized(self, value: Any, seeded: SeededOp, op: Normalize) -> Any:
        leading = leading_axes(value, seeded.layout, self._role)
        if leading:
            plane_of(self.name, value, leading)
            return Normalized.of_stack(value, op, self.name, seeded.layout)
        normalized = Normalized.of(value, op, self.name)
        if isinstance(op, AsPixels):
            return normalized.planes.transpose(1, 2, 0)
        return normalized

    def _take(self, at: int, canvas: Canvas, seeded: SeededOp, op: Op) -> None:
        is_mask = canvas.is_mask
        step = seeded.step(op, at, *canvas.size)
        fill = op.fill
        if type(fill) is not int and isinstance(fill, Mapping):
            fill = fill.get(self.name, 0)
        if is_mask and np.ndim(fill):
            raise UsageError(f"a colour cannot fill the mask {self.name!r}; give fill by field, as a dict")
        if isinstance(canvas, Stack):
            kept = seeded.along(op, at, len(canvas), self.name)
            if kept is not None:
                canvas.pick(kept, fill, op.padding_mode)
        elif op.layout and not (isinstance(op, Frames) and seeded.plans is not None):  # a still may go with a clip
            raise UsageError(f"{op} takes a {op.layout}, but {self.name!r} is an image of {list(canvas.size)}")
        canvas.take(step, "nearest" if is_mask else op.interpolation, fill, op.padding_mode)

    def _is_mask(self, value: Any) -> bool:
        """Arrays of one shape and type share a role, and small ones take less time to flip than to judge."""
        if type(value) is Picture:
            return value.style.mode == "mask" or self._role == "mask"
        kind: object = type(value)
        if kind is Region or isinstance(value, np.ndarray):
            kind = (value.shape, value.dtype)
        if kind not in self._roles:
            if type(value) is Region:
                value = value.blank()
            self._roles[kind] = taken_as(self.name, self._role, value)
        return self._roles[kind] == "mask"

    def _apply(self, at: int, value: Any, seeded: SeededOp, op: Apply) -> Any:
        given = _finished(value, self.location, at)
        if op.pil:
            given = as_pillow(given)
        else:
            given = without_pillow(given)
        if isinstance(given, np.ndarray):
            given = owned(given)
        result = call_seeded(seeded.function, given, seeded.random[at][0], lambda: self.location(at))
        labels = seeded.labels
        if not labels or not (self._role or pixel_role(as_pixels(given))):
            return result
        old, new = (size_of(as_pixels(image)) for image in (given, result))
        if len(new) == 2 and new != old:
            raise UsageError(
                f"Apply changes the size of {self.name!r} from {old} to {new}, and leaves {labels[0]!r} behind. Give "
                f"built-in ops, or a torchvision v2 or Albumentations transform, to the group {(self.name, *labels)}; "
                f"to get it unchanged, add {labels[0]!r}: [] to ops"
            )
        return result

    def _call(self, at: int, value: Any, seeded: SeededOp) -> Any:
        given = _finished(value, self.location, at)
        if isinstance(value, Lazy | Picture) and isinstance(given, np.ndarray):
            given = owned(given)  # the function may change it
        (draw,) = seeded.random[at]
        rng = np.random.default_rng(int(draw * 2**53))
        location = partial(self.location, at)
        result = call_seeded(lambda one: seeded.function(one, rng), given, draw, location, is_alone=seeded.is_alone)
        items = list(result.values()) if isinstance(result, Mapping) else result
        if isinstance(items, tuple | list) and any(item is rng for item in items):
            raise UsageError(
                f"the op for {self.name!r} is called as fn(value, rng), and took rng for a second input. "
                "Wrap it, as in lambda value, rng: transform(value)"
            )
        return result


def _finished(value: Any, location: Callable[[int], str], at: int) -> Any:
    """Do what is left to do to an image. The result may be a view, or read-only."""
    try:
        if type(value) is Picture:
            jpeg = plain_jpeg(value)
            pixels = jpeg and jpeg.decode(jpeg.header.height)
            return pixels_of(value) if pixels is None else pixels
        if type(value) is Normalized:
            return value.pixels()
        if type(value) in UNDECODED:
            if isinstance(value, Lazy):
                return value.read()
            return _decoded_inside(value, value.styles)
    except DataError as error:
        raise _located(error, location(at)) from None
    return value


def decoded_apart(values: Column, location: Callable[[int], str], pool: Pool) -> list[Any]:
    """Return the values with each image decoded into an array of its own."""

    def decode_at(at: int) -> Any:
        value = _finished(values[at], location, at)
        if value is not values[at] and isinstance(value, np.ndarray):
            return owned(value)
        return value

    if pool is SERIAL or len(values) == 1:
        return list(map(decode_at, range(len(values))))
    parts = pool.map(lambda span: list(map(decode_at, span)), pool.slices(len(values)))
    return [value for part in parts for value in part]


def _decoded_inside(value: Any, styles: Mapping[MemberPath, DecodeOptions], path: MemberPath = ()) -> Any:
    """Return lists and dicts with the images at these paths decoded."""
    if isinstance(value, list):
        return [_decoded_inside(item, styles, path) for item in value]
    if not isinstance(value, dict):
        return value
    if path not in styles:
        return {name: _decoded_inside(item, styles, (*path, name)) for name, item in value.items()}
    if not isinstance(value.get("bytes"), bytes):
        raise DataError(ONLY_A_PATH)
    if styles[path].mode == "encoded":
        return value["bytes"]
    return owned(pixels_of(Picture(value["bytes"], style=styles[path])))


def _located(error: DataError, location: str) -> DataError:
    """Return an image's error with its place, and with the next step."""
    return DataError(f"{with_location(error, location)}. `anyrec verify` lists all bad samples")
