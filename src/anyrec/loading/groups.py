"""Groups the loader's ops by the fields that share them, and refuses those that part an image from its labels."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from anyrec.codecs.image_files import GREY_MODES, header
from anyrec.errors import DataError, UsageError
from anyrec.imaging.decoder import AnyOp, SeededOp
from anyrec.imaging.moving import PIXELS, PROBES, Mover, Plan, Sample, are_relative, settled_roles
from anyrec.imaging.shapes import are_alike, could_be_geometry, pixel_role, role_call, size_of, sizes_of, taken_as
from anyrec.imaging.stacks import is_stack_of_images, leading_axes, plane_of
from anyrec.imaging.user_functions import UserFunction
from anyrec.imaging.values import as_pixels
from anyrec.layouts.names import TARGET_FIELDS
from anyrec.lazy import cached_property
from anyrec.ops import Apply, Frames, Normalize, Op, Resize, SoundOp, Views
from anyrec.order import uniform
from anyrec.roles import STACKS, Boxes, Points, Role
from anyrec.schema import Absent, Array, Picture, Region, evenly_spaced
from anyrec.sources.base import Source, each_or_error
from anyrec.threads import SERIAL, Pool

Ops = Mapping[Any, AnyOp | Views | Sequence[AnyOp | Views]]

IMAGES = ("image", *STACKS)
STREAM = 1  # keeps the ops' random numbers apart from others
LIBRARIES = ("torchvision.transforms.v2", "albumentations")  # whose transforms are adapted
_FOREIGN_STACK = "{!r} is a clip or a volume, to which other libraries' transforms are not adapted; use a lambda"


class OpGroups:
    """`Loader`'s `ops`, checked against a source."""

    def __init__(self, ops: Ops, source: Source) -> None:
        self._source = source
        self._schema = source.schema
        self._entries: list[tuple[tuple[str, ...], AnyOp]] = []  # each op, after the fields that share its draws
        self._left_alone: set[str] = set()
        self._views: dict[tuple[str, ...], list[range]] = {}  # the numbers of each view's entries
        for names, given in ops.items():
            fields = self._known(names)
            if not self._add(fields, given) and fields not in self._views:
                self._left_alone.update(fields)
        self.has_transforms = any(isinstance(op, Apply) for _, op in self._entries)
        self.has_callables = not all(isinstance(op, Op | SoundOp | Normalize | Apply) for _, op in self._entries)
        self.functions = {  # by the op's number
            number: UserFunction(op.fn if isinstance(op, Apply) else op)
            for number, (_, op) in enumerate(self._entries)
            if not isinstance(op, Op | SoundOp | Normalize)
        }
        self.lazy = [name for name in self._schema if isinstance(next(iter(self._ops_of(name)), None), Op | SoundOp)]
        self.sounds = {name for fields, op in self._entries if isinstance(op, SoundOp) for name in fields}
        self.sounds |= {name for name, field in self._schema.items() if field.role == "audio"}
        self.layouts = self._layouts()
        viewed = {name for group in self._views for name in group}
        begun = {name for number in self.shared() for name in self._entries[number][0]}
        self.parted = (self.sounds | self.layouts.keys()) & (viewed - begun)  # each view decodes its own part of a file
        self._movers: dict[tuple[str, ...], Mover] = {}
        self._left_behind: tuple[str, ...] = ()  # by an Apply that changes the size
        self._moving: set[int] = set()  # the numbers of other libraries' geometric transforms
        self.together: set[int] = set()  # and of their transforms that take several fields at once
        if len(source) and not all(callable(op) for _, op in self._entries):
            self._settle()

    def _add(self, fields: tuple[str, ...], given: Any, *, is_view: bool = False) -> range:
        """Add an op or a list of them, and return their numbers."""
        start = len(self._entries)
        for op in given if isinstance(given, Sequence) else [given]:
            if any(set(group) & set(fields) for group in self._views) or (is_view and isinstance(op, Views)):
                raise UsageError(f"Views is the last op of {fields}, and holds no other; put {op} into each view")
            if isinstance(op, Views):
                self._views[fields] = [self._add(fields, view, is_view=True) for view in op.views]
                continue
            if is_view and isinstance(op, Normalize) and op.dtype == "bfloat16":
                raise UsageError("Views gives arrays, which cannot be bfloat16; cast afterwards")
            if isinstance(op, Op) and isinstance(op.fill, Mapping):
                self._known(op.fill)
            self._entries.append((fields, _checked(op, fields)))
        return range(start, len(self._entries))

    def first_op(self, name: str) -> AnyOp | None:
        """Return the op that gets a field's values as they are fetched."""
        return next(iter(self._ops_of(name)), None)

    def _layouts(self) -> dict[str, Role]:
        """Return the fields that are clips or volumes by their role or by an op, and those grouped with one."""
        layouts: dict[str, Role] = {}
        for name, field in self._schema.items():
            stated = [field.role, *(getattr(op, "layout", None) for op in self._ops_of(name) if isinstance(op, Op))]
            layouts.update((name, layout) for layout in reversed(stated) if layout in STACKS and layout)
        for fields, op in self._entries:
            leader = next((name for name in fields if name in layouts), None)
            if leader is None:
                continue
            layouts = dict.fromkeys(fields, layouts[leader]) | layouts
            for name in fields:
                if isinstance(op, Op) and isinstance(self._schema[name].role, Boxes | Points):
                    raise UsageError(f"{name!r} cannot follow a clip or a volume; move both in transform=")
            if isinstance(op, Apply) and _is_foreign(op.fn):
                raise UsageError(_FOREIGN_STACK.format(leader))
        return layouts

    @cached_property
    def _samples(self) -> list[Sample]:
        return _probed(self._source, SERIAL.lazily(self.lazy))

    @cached_property
    def _roles(self) -> dict[str, Role | None]:
        fixed: dict[str, Role] = {name: "fixed" for name in self._left_alone if not self._ops_of(name)}
        sounds: dict[str, Role] = dict.fromkeys(self.sounds, "audio")
        return settled_roles(self._schema, self._samples) | sounds | fixed

    def _settle(self) -> None:
        """Decide what each op does to each field, and refuse ops that would part an image from its labels."""
        for name, role in self._roles.items():
            if role in (None, "image", "mask") and self._geometry(name):  # ops take Pillow images and tensors too
                self._samples = [{**sample, name: as_pixels(sample.get(name))} for sample in self._samples]
        for number, (fields, op) in enumerate(self._entries):
            if isinstance(op, Op):
                self._entries[number] = (self._with_followers(fields), op)
            elif isinstance(op, Apply) and _is_foreign(op.fn):
                self._adapt(number, self._with_followers(fields), op)
            elif isinstance(op, Normalize) and len(fields) > 1:
                self._entries[number] = (tuple(filter(self._is_normalised, fields)) or fields, op)
        moved = [name for name in self._roles if self._geometry(name)]
        moved = [name for name in moved if self._roles[name] == "instances" or not self._is_follower(name)]
        for name in moved:
            with suppress(DataError):  # which is reported when the sample is loaded
                self._check_takes_ops(name)
        labels = [name for name in self._roles if name not in self._left_alone and self._is_label(name)]
        self._left_behind = tuple(name for name in labels if name not in self.with_functions())
        images = [name for name, role in self._roles.items() if role in IMAGES or (role is None and name in moved)]
        for name in labels:
            others = [image for image in images if image != name]
            owners = [image for image in others if image in moved] or others
            if owners and not any(self._follows(name, owner) for owner in owners):
                raise UsageError(self._explain(name, owners[0]))

    def _adapt(self, number: int, fields: tuple[str, ...], op: Apply) -> None:
        from anyrec.imaging.foreign import Foreign, moves

        adapted = Foreign(op.fn, fields, self._movers[fields], pil=op.pil)
        if moves(op.fn):
            self._moving.add(number)
        self.functions[number] = UserFunction(adapted.alone)
        if len(fields) > 1:
            self.functions[number] = UserFunction(adapted)
            self.together.add(number)
        self._entries[number] = (fields, op)

    def adapted(self, transform: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return `Loader`'s `transform` as a function of the dataset's samples."""
        if self._views:
            raise UsageError("transform cannot follow Views; put it into each view, as ops.Apply(transform)")
        if not _is_foreign(transform):
            return transform
        from anyrec.imaging.foreign import Foreign, moves

        for name in self.layouts:
            raise UsageError(_FOREIGN_STACK.format(name))
        roles = self._roles
        group = [name for name, role in roles.items() if role in PIXELS or isinstance(role, Boxes | Points)]
        if "image" not in roles.values():
            group += [name for name in roles if not roles[name] and any(map(pixel_role, self._values(name)))][:1]
        fields = self._with_followers(tuple(group))
        mover = self._movers[fields]
        adapted = Foreign(transform, fields, mover)
        for name in roles:
            if name not in (*fields, *self._left_alone) and self._is_label(name) and moves(transform):
                raise UsageError(self._explain(name, mover.image))
        if self._source.info.tuple_fields is None:
            return adapted
        return partial(_on_tuple, adapted, self._source.info.tuple_fields)

    def _with_followers(self, group: tuple[str, ...]) -> tuple[str, ...]:
        """Put a group's boxes and their rows behind its images, which choose the steps."""
        group = tuple(name for name in group if self._roles[name] != "fixed")
        mover = Mover(group, self._roles, self._samples)
        ordered = (*(name for name in group if name not in mover.followers), *mover.followers)
        self._movers[ordered] = mover
        return ordered

    def _is_follower(self, name: str) -> bool:
        return any(name in mover.followers for mover in self._movers.values())

    def _values(self, name: str) -> list[Any]:
        return [sample[name] for sample in self._samples if sample.get(name) is not None]

    def _is_normalised(self, name: str) -> bool:
        """A group's `Normalize` is meant for its images, and not for its masks and boxes."""
        if self._roles[name] or self._is_follower(name):
            return self._roles[name] in IMAGES
        for value in self._values(name):
            if pixel_role(self._plane(name, value)) == "mask":
                raise UsageError(
                    f"Normalize cannot tell whether {name!r} is a grey image or class ids. "
                    f"Say which, as in {role_call(name, value)}, or with 'image'"
                )
        return True

    def _plane(self, name: str, value: Any) -> Any:
        """Return what the image ops see of a value: one frame or slice, or else all of it."""
        leading = leading_axes(value, self.layouts.get(name), self._roles[name])
        if not leading:
            return value
        return plane_of(name, value, leading)

    def _check_takes_ops(self, name: str) -> None:
        """Refuse a field that its first op cannot take, or would take for an image though it may be none."""
        role = self._roles[name]
        if not isinstance(self._ops_of(name)[0], Op) or self._only_picks(name):
            return
        mover = next(mover for group, mover in self._movers.items() if name in group)
        for sample in [sample for sample in self._samples if sample.get(name) is not None][:1]:
            value = sample[name]
            size = size_of(sample.get(mover.image))
            if role == "instances":
                if len(size) == 2 and (np.ndim(value) != 3 or not are_alike(np.shape(value)[1:], size)):
                    raise UsageError(f"instances are [N, H, W] as their image is, but {name!r} is {np.shape(value)}")
                continue
            if name in self.layouts and not isinstance(value, np.ndarray | Picture):
                continue  # a file, which only decoding can judge
            if Frames in map(type, self._ops_of(name)) and np.ndim(value) == 1:
                raise UsageError(
                    f"{name!r} can follow a clip's frames, but has no pixels. Give Frames to the whole group, and "
                    f"the image ops to the others, as in ops={{(VIDEO, {name!r}): Frames(...), VIDEO: [...]}}"
                )
            value = self._plane(name, value)
            taken = taken_as(name, role, value)
            blends = any(
                op.resizes and op.interpolation != "nearest" for op in self._ops_of(name) if isinstance(op, Op)
            )
            if blends and self._schema[name].role is None and (taken == "mask" or _is_grey(value)):
                raise UsageError(
                    f"a resize cannot tell whether {name!r} is a grey image or class ids. "
                    f"Say which, as in ds.with_roles(**{{{name!r}: 'mask'}}), or with 'image'"
                )
            if role or name in self.layouts or len(size) != 2 or np.ndim(value) != 3:
                continue
            is_stack = mover.boxes in sample and value.shape[2] == len(sample[mover.boxes or ""])
            if is_stack or (taken == "image" and not are_alike(size_of(value), size)):
                raise UsageError(f"{name!r} may be no image. Say what it is, as in {role_call(name, value)}")

    def _is_label(self, name: str) -> bool:
        """Tell whether a field lies on an image, or has no role and could."""
        role = self._roles[name]
        if role in (*IMAGES, "audio", "fixed"):
            return role in IMAGES and name in TARGET_FIELDS
        if role not in (None, "label"):
            return True
        if self._geometry(name):
            if self._only_picks(name):
                return self._example(name) is not None and not any(map(is_stack_of_images, self._values(name)))
            planes = [self._plane(name, value) for value in self._values(name)]
            return name in TARGET_FIELDS or any(pixel_role(plane) == "mask" for plane in planes)
        return self._example(name) is not None

    def _example(self, name: str) -> Any:
        """Return a value of the field that could be geometry, or None."""
        for sample in self._samples:
            others = {other: value for other, value in sample.items() if other != name}
            if could_be_geometry(name, sample.get(name), sizes_of(others)):
                return sample[name]
        return None

    def with_functions(self) -> set[str]:
        """Return the fields that a user's function takes by themselves."""
        return {name for number in self.functions.keys() - self.together for name in self._entries[number][0]}

    def last_ops(self) -> dict[str, AnyOp]:
        """Return the last op of each field that has no views."""
        viewed = {name for fields, _ in self.views() for name in fields}
        return {name: op for fields, op in self._entries for name in fields if name not in viewed}

    def shared(self) -> list[int]:
        """Return the numbers of the ops that are in no view."""
        viewed = {number for _, numbers in self.views() for number in numbers}
        return [number for number in range(len(self._entries)) if number not in viewed]

    def views(self) -> Iterable[tuple[set[str], range]]:
        """Yield each view's fields, with those that follow their boxes, and the numbers of its ops."""
        for group, views in self._views.items():
            fields = set(group).union(*(self._entries[number][0] for view in views for number in view))
            yield from ((fields, view) for view in views)

    def replace_last(self, name: str, op: AnyOp) -> None:
        """Have a field take another op in place of its last, which draws no random numbers."""
        number = max(number for number, (fields, _) in enumerate(self._entries) if name in fields)
        fields, old = self._entries[number]
        self._entries[number] = (tuple(other for other in fields if other != name), old)
        self._entries.append(((name,), op))

    def draw(
        self, seed: int, epoch: int, slots: Array, numbers: Sequence[int], *, seeds_globals: bool = False
    ) -> dict[str, list[SeededOp]]:
        """Return each field's ops for a batch. Fields come in the order of their group, whose first plans for all."""
        drawn: dict[str, list[SeededOp]] = {}
        entries = {number: self._entries[number] for number in numbers}
        for fields, op in entries.values():
            if isinstance(op, Op) and len(fields) > 1:
                drawn.update((name, []) for name in fields)
        for number, (fields, op) in entries.items():
            draws = op.draws if isinstance(op, Op) else 1  # a function's one number seeds its generators
            random = uniform(STREAM, seed, epoch, number, slots[:, None], np.arange(draws)).tolist()
            plans: dict[int, Plan] | None = None
            depths: dict[int, int] | None = None
            if len(fields) > 1:
                plans = {}  # where the first field leaves its steps for the others
                depths = {}
            seeded = SeededOp(op, random, self.functions.get(number), plans, is_alone=seeds_globals, depths=depths)
            mover = self._movers.get(fields) if isinstance(op, Op) else None
            taken: dict[int, Plan] = {}
            kept: dict[int, Array | None] = {}
            for name in fields:
                own = seeded
                if mover and name in mover.followers:
                    own = seeded._replace(follow=partial(_follow, mover, name, taken, kept))
                elif mover and mover.followers and name == mover.image:
                    own = seeded._replace(taken=taken)
                elif isinstance(op, Apply) and self._schema[name].role in (None, "image"):
                    own = seeded._replace(labels=tuple(label for label in self._left_behind if label != name))
                if name in self.layouts:
                    own = own._replace(layout=self.layouts[name])
                drawn.setdefault(name, []).append(own)
        return drawn

    def _known(self, names: Any) -> tuple[str, ...]:
        if isinstance(names, str):
            names = [names]
        fields = tuple(dict.fromkeys(names))
        for name in fields:
            if name not in self._schema:
                raise UsageError(f"ops names {name!r}, but the fields are {list(self._schema)}")
        return fields

    def _follows(self, label: str, image: str) -> bool:
        role = self._roles[label]
        own = self._geometry(label)
        other = self._geometry(image)
        if _random(own) != _random(other):
            return False
        if role in IMAGES or (own and role is None and label in TARGET_FIELDS):
            return True  # a target may be cut to a size of its own
        if self._is_follower(label):
            return own == other
        if role not in PIXELS and not own:
            if self._ops_of(label):
                return True  # a callable can do to boxes what fixed ops need
            if not getattr(role, "relative", are_relative(self._values(label))):
                return not other
        return _crops(own) == _crops(other) or _up_to_last_crop(own) == _up_to_last_crop(other)

    def _ops_of(self, name: str) -> list[AnyOp]:
        return [op for fields, op in self._entries if name in fields]

    def _geometry(self, name: str) -> dict[int, AnyOp]:
        """Return a field's ops that are known to move pixels, by their numbers."""
        own = {number: op for number, (fields, op) in enumerate(self._entries) if name in fields}
        return {number: op for number, op in own.items() if isinstance(op, Op) or number in self._moving}

    def _only_picks(self, name: str) -> bool:
        """Tell whether a field's geometric ops only choose frames, which any kind of value can take."""
        return all(isinstance(op, Frames) for op in self._geometry(name).values())

    def _explain(self, label: str, image: str) -> str:
        others = [name for name in self._schema if name != label]
        way_out = (
            f"If you do not need it, leave it out with open(..., fields={others}); "
            f"to get it unchanged, add {label!r}: [] to ops"
        )
        group = next((fields for fields, _ in self._entries if image in fields), (image,))
        ops = list((self._geometry(image) or self._geometry(label)).values())
        call = f"ops={{{tuple(dict.fromkeys([*group, label]))}: {ops}}}"
        if self._roles[label] in (None, "label") and not self._geometry(label):
            given = role_call(label, self._example(label))
            return (
                f"the ops move {image!r}, and {label!r} could be boxes, points or a map of it. "
                f"Say what it is, as in {given}, and add it to the image's group. 'fixed' keeps it as it is; what "
                f"lies inside dicts can follow once ds.map(...) has made it a field. {way_out}"
            )
        return f"the ops would part {image!r} from {label!r}. Name them in one group: {call}. {way_out}"


def _probed(source: Source, pool: Pool) -> list[Sample]:
    """Return some samples, with their images not decoded. Reading far apart is dear, so only boxes ask for it."""

    def read(positions: Array) -> list[Sample]:
        columns = source.fetch(positions, None, pool).items()
        samples = [{name: _unread(column[at]) for name, column in columns} for at in range(len(positions))]
        return [{name: value for name, value in sample.items() if value is not Absent.FIELD} for sample in samples]

    fields = source.schema.values()
    positions = np.array([0])
    if any(isinstance(field.role, Boxes) for field in fields):
        positions = evenly_spaced(len(source), PROBES)
    elif any(field.kind in ("array", "object") and field.role not in PIXELS and not field.shape for field in fields):
        positions = np.arange(min(len(source), PROBES))  # the first may have an empty list
    found = each_or_error(read, positions)
    if all(isinstance(sample, DataError) for sample in found):
        found = each_or_error(read, evenly_spaced(len(source), PROBES))
    return [sample for sample in found if isinstance(sample, dict)]


def _unread(value: Any) -> Any:
    if isinstance(value, Region):
        return value.blank()
    return value


def _follow(mover: Mover, name: str, taken: dict[int, Plan], kept: dict[int, Array | None], at: int, value: Any) -> Any:
    if at in taken:  # or else the sample has no image
        value, kept[at] = mover.follow(name, value, taken[at], kept.get(at))
    return value


def _is_grey(value: Any) -> bool:
    return isinstance(value, Picture) and isinstance(value.data, bytes) and header(value.data).mode in GREY_MODES


def _is_foreign(function: object) -> bool:
    return any(kind.__module__.startswith(LIBRARIES) for kind in type(function).__mro__)


def _on_tuple(function: Callable[[Sample], Sample], fields: tuple[str, ...], sample: tuple[Any, ...]) -> Any:
    result = function(dict(zip(fields, sample, strict=True)))
    return tuple(result[name] for name in fields)


def _random(ops: dict[int, AnyOp]) -> list[int]:
    return [number for number, op in ops.items() if not isinstance(op, Op) or op.draws]


def _crops(ops: dict[int, AnyOp]) -> list[int]:
    """Return the numbers of the fixed crops. A resize keeps the whole image in view, so a mask may go without it."""
    return [number for number, op in ops.items() if number not in _random(ops) and not isinstance(op, Resize)]


def _up_to_last_crop(ops: dict[int, AnyOp]) -> list[str]:
    """Describe the ops that decide what a field's fixed crops show."""
    last = max(_crops(ops), default=-1)
    looks = dict.fromkeys(["fill", "padding_mode", "interpolation"])  # in which fields may differ
    return [f"{type(op)} {vars(op) | looks}" for number, op in ops.items() if number <= last]


def _checked(op: Any, fields: tuple[str, ...]) -> AnyOp:
    if isinstance(op, Apply) and len(fields) > 1 and not _is_foreign(op.fn):
        raise UsageError(
            f"Apply takes one value, so it cannot keep the fields {fields} together. If it moves no pixels, "
            f"give it to an image alone, as in ops={{{fields}: [...], {fields[0]!r}: [Apply(...)]}}. "
            "If it does, use torchvision v2 or Albumentations, or pass a function of the whole sample as transform="
        )
    if isinstance(op, Op | SoundOp | Apply | Normalize):
        return op
    if isinstance(op, type) or not callable(op):
        raise UsageError(f"an op is one of anyrec.ops, called with its size, or a callable fn(value, rng), not {op!r}")
    try:
        inspect.signature(getattr(op, "forward", op)).bind("value", "rng")  # a torch module's call takes anything
    except ValueError:
        pass  # compiled functions may have no signature
    except TypeError:
        raise UsageError(
            f"an op is called as fn(value, rng), which {op!r} does not take. "
            "Wrap it, as in anyrec.ops.Apply(transform) or lambda value, rng: transform(value)"
        ) from None
    return op  # type: ignore[no-any-return]
