"""Groups the loader's ops by the fields that share them, and refuses those that part an image from its labels."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import DataError, UsageError
from anyrec.imaging.decoder import needs_picture
from anyrec.imaging.roles import (
    BOX_WORDS,
    COORDINATES,
    IMAGE_WORDS,
    MASK_WORDS,
    POINT_WORDS,
    Role,
    check_takes_ops,
    role_of,
    words_of,
)
from anyrec.imaging.seeded import AnyOp, Plan, Rows, SeededOp
from anyrec.imaging.user_functions import UserFunction, seeded_by
from anyrec.loading.following import Boxes, boxes_of, probed_samples
from anyrec.ops import Apply, Normalize, Op, Resize
from anyrec.order import uniform
from anyrec.schema import Absent, Array, Column, Columns
from anyrec.sources.base import Source
from anyrec.threads import SERIAL

Ops = Mapping[Any, AnyOp | Sequence[AnyOp]]

STREAM = 1  # keeps the ops' random numbers apart from others
# Images with these in their names are another image's label.
TARGET_WORDS = {"gt", "hr", "hq", "depth", "disparity", "heatmap", "density", "label", "annotation"}
ROLE_WORDS = IMAGE_WORDS | MASK_WORDS | BOX_WORDS | POINT_WORDS | TARGET_WORDS


class Entry(NamedTuple):
    """One op, and the fields that share its random numbers."""

    fields: tuple[str, ...]
    op: AnyOp


class Groups:
    """`Loader`'s `ops`, checked against a source."""

    def __init__(self, ops: Ops, source: Source) -> None:
        self._source = source
        self._schema = source.schema
        self._entries: list[Entry] = []
        self._left_alone: set[str] = set()
        for names, given in ops.items():
            fields = self._known(names)
            if not isinstance(given, Sequence):
                given = [given]
            self._entries += [Entry(fields, _checked(op, fields)) for op in given]
            for op in given:
                if isinstance(op, Op) and isinstance(op.fill, Mapping):
                    self._known(op.fill)
            if not given:
                self._left_alone.update(fields)
        self._has_geometry = any(isinstance(op, Op) for _, op in self._entries)
        self.has_transforms = any(isinstance(op, Apply) for _, op in self._entries)
        self.has_callables = not all(isinstance(op, Op | Normalize | Apply) for _, op in self._entries)
        self.functions = {  # by the op's id
            id(op): UserFunction(op.fn if isinstance(op, Apply) else op)
            for _, op in self._entries
            if not isinstance(op, Op | Normalize)
        }
        self.pictures = [  # the fields in which a null is a bad sample
            name for name, field in self._schema.items() if needs_picture(field, next(iter(self._ops_of(name)), None))
        ]
        self._boxes: dict[tuple[str, ...], Boxes] = {}
        if len(source) and not all(map(callable, (op for _, op in self._entries))):
            self._follow_boxes()
            self._keep_labels_from_normalising()
            self._check_first_sample()

    def _follow_boxes(self) -> None:
        """Put each group's boxes and their rows behind its images, which choose the steps."""
        groups = dict.fromkeys(fields for fields, op in self._entries if isinstance(op, Op))
        for group in groups:
            found = boxes_of(group, self._source, self._left_alone)
            if found is None:
                continue
            followers = (found.field, *found.per_box)
            ordered = (*(name for name in group if name not in followers), *followers)
            self._boxes[ordered] = found
            self._entries = [
                Entry(ordered, op) if fields == group and isinstance(op, Op) else Entry(fields, op)
                for fields, op in self._entries
            ]

    @property
    def _followers(self) -> set[str]:
        return {name for found in self._boxes.values() for name in (found.field, *found.per_box)}

    def _keep_labels_from_normalising(self) -> None:
        """A group's `Normalize` is meant for its images, and not for its masks and boxes."""
        if not any(isinstance(op, Normalize) and len(fields) > 1 for fields, op in self._entries):
            return
        labels = self._followers | {name for name, field in self._schema.items() if field.mask}
        for sample in probed_samples(self._source):
            roles = {name: role_of(name, self._schema.get(name), value) for name, value in sample.items()}
            labels |= {name for name, role in roles.items() if role is Role.MASK or role in COORDINATES}
        for number, (fields, op) in enumerate(self._entries):
            images = tuple(name for name in fields if name not in labels)
            if images and isinstance(op, Normalize):
                self._entries[number] = Entry(images, op)

    def last_ops(self) -> dict[str, AnyOp]:
        """Return each field's last op."""
        return {name: op for fields, op in self._entries for name in fields}

    def replace_last(self, name: str, op: AnyOp) -> None:
        """Have a field take another op in place of its last, which draws no random numbers."""
        number = max(number for number, (fields, _) in enumerate(self._entries) if name in fields)
        fields, old = self._entries[number]
        self._entries[number] = Entry(tuple(other for other in fields if other != name), old)
        self._entries.append(Entry((name,), op))

    def draw(self, seed: int, epoch: int, slots: Array, *, seeds_globals: bool = False) -> dict[str, list[SeededOp]]:
        """Return each field's ops for a batch. Fields come in the order of their group, whose first plans for all."""
        drawn: dict[str, list[SeededOp]] = {}
        for fields, op in self._entries:
            if isinstance(op, Op) and len(fields) > 1:
                drawn.update((name, []) for name in fields)
        for number, (fields, op) in enumerate(self._entries):
            draws = op.draws if isinstance(op, Op) else 1  # a function's one number seeds its generators
            random = uniform(STREAM, seed, epoch, number, slots[:, None], np.arange(draws)).tolist()
            plans: dict[int, Plan] | None = None
            if len(fields) > 1:
                plans = {}  # where the first field leaves its steps for the others
            seeded = dict.fromkeys(
                fields, SeededOp(self._wrapped(op, seeds_globals), random, plans, None, seeds_globals)
            )
            found = self._boxes.get(fields)
            if found:
                image = seeded[found.image] = SeededOp(op, random, plans, taken={})
                rows = Rows({}, are_boxes=False)
                boxes = Rows(rows.kept, are_boxes=True, relative=found.relative)
                seeded |= dict.fromkeys(found.per_box, SeededOp(op, random, image.taken, rows))
                seeded[found.field] = SeededOp(op, random, image.taken, boxes)
            for name in fields:
                drawn.setdefault(name, []).append(seeded[name])
        return drawn

    def _wrapped(self, op: AnyOp, is_alone: bool) -> AnyOp:
        function = self.functions.get(id(op))
        if function is None:
            return op
        if isinstance(op, Apply):
            return Apply(function, op.pil)
        return partial(_call_op, function, is_alone)

    def check(self, columns: Columns) -> None:
        """Refuse fetched columns in which the ops would leave a mask, boxes or points behind."""
        if not self._has_geometry:
            return
        roles = {name: self._role(name, column) for name, column in columns.items()}
        images = [name for name, role in roles.items() if role is Role.IMAGE]
        # What a callable makes into an image for the built-in ops is one too.
        images += [name for name, role in roles.items() if role is Role.OTHER and self._geometry(name)]
        for name, role in roles.items():
            is_target = role is Role.IMAGE and words_of(name) & TARGET_WORDS
            if name in self._left_alone or not (is_target or role is Role.MASK or role in COORDINATES):
                continue
            owners = self._owners(name, [image for image in images if image != name])
            if owners and not any(self._follows(name, role, owner) for owner in owners):
                raise UsageError(self._explain(name, role, owners[0]))

    def _known(self, names: Any) -> tuple[str, ...]:
        if isinstance(names, str):
            names = [names]
        fields = tuple(dict.fromkeys(names))
        for name in fields:
            if name not in self._schema:
                raise UsageError(f"ops names {name!r}, but the fields are {list(self._schema)}")
        return fields

    def _check_first_sample(self) -> None:
        """Report a mistake where the loader is made. Each batch is checked too, as samples may differ."""
        try:
            columns = self._source.fetch(np.array([0]), None, SERIAL)
        except DataError:
            return
        for name, (value,) in columns.items():
            if value is None and name in self.pictures:
                continue
            ops = self._ops_of(name)
            if ops and isinstance(ops[0], Op) and value is not Absent.FIELD and name not in self._followers:
                check_takes_ops(name, role_of(name, self._schema.get(name), value), value)
        self.check(columns)

    def _role(self, name: str, column: Column) -> Role:
        """Look past the samples that say little: those without the field, and those with no box or a tiny one."""
        field = self._schema.get(name)
        found = Role.OTHER
        for value in column:
            role = role_of(name, field, value)
            if role is Role.RELATIVE_COORDINATES:
                found = role
            elif role is not Role.OTHER:
                return role
            elif not (value is None or value is Absent.FIELD or isinstance(value, list | Mapping)):
                break
        return found

    def _owners(self, label: str, images: list[str]) -> list[str]:
        """Return the images that a label may belong to: its namesakes, or else those that the ops move."""
        sources = [image for image in images if not words_of(image) & TARGET_WORDS] or images
        namesakes = [image for image in sources if _stem(image) == _stem(label)]
        moved = [image for image in images if self._geometry(image)]
        return namesakes or moved or images

    def _follows(self, label: str, role: Role, image: str) -> bool:
        own = self._geometry(label)
        other = self._geometry(image)
        if _random(own) != _random(other):
            return False
        if role is Role.IMAGE:
            return True  # a target may be cut to a size of its own
        if any(label == found.field for found in self._boxes.values()):
            return own == other
        if role in COORDINATES and self._ops_of(label):
            return True  # a callable can do to boxes what fixed ops need
        if role is Role.PIXEL_COORDINATES:
            return not other
        return _crops(own) == _crops(other) or _up_to_last_crop(own) == _up_to_last_crop(other)

    def _ops_of(self, name: str) -> list[AnyOp]:
        return [op for fields, op in self._entries if name in fields]

    def _geometry(self, name: str) -> dict[int, Op]:
        """Return a field's built-in ops by their numbers."""
        return {
            number: op for number, (fields, op) in enumerate(self._entries) if name in fields and isinstance(op, Op)
        }

    def _explain(self, label: str, role: Role, image: str) -> str:
        others = [name for name in self._schema if name != label]
        way_out = (
            f"If you do not need it, leave it out with open(..., fields={others}); "
            f"to get it unchanged, add {label!r}: [] to ops"
        )
        if role in COORDINATES and "box" not in words_of(label):
            return (
                f"the ops move {image!r}, but would leave the boxes or points in {label!r} where they were. Move both "
                f"in ds.map(...), or name (xmin, ymin, xmax, ymax) `boxes` and group them with the image. {way_out}"
            )
        group = next((fields for fields, _ in self._entries if image in fields), (image,))
        ops = list((self._geometry(image) or self._geometry(label)).values())
        call = f"ops={{{tuple(dict.fromkeys([*group, label]))}: {ops}}}"
        return f"the ops would part {image!r} from {label!r}. Name them in one group: {call}. {way_out}"


def _call_op(function: UserFunction, is_alone: bool, value: Any, rng: np.random.Generator) -> Any:
    """Seed the op's own generators by the state of `rng`, since a draw from it would shift the op's numbers."""
    draw = rng.bit_generator.state["state"]["state"] % 2**53 / 2**53
    with seeded_by(draw, is_alone=is_alone):
        return function(value, rng)


def _random(ops: dict[int, Op]) -> list[int]:
    return [number for number, op in ops.items() if op.draws]


def _crops(ops: dict[int, Op]) -> list[int]:
    """Return the numbers of the fixed crops. A resize keeps the whole image in view, so a mask may go without it."""
    return [number for number, op in ops.items() if not op.draws and not isinstance(op, Resize)]


def _up_to_last_crop(ops: dict[int, Op]) -> list[str]:
    """Describe the ops that decide what a field's fixed crops show."""
    last = max(_crops(ops), default=-1)
    return [re.sub(r", (fill|interpolation)=.*", "", repr(op)) for number, op in ops.items() if number <= last]


def _stem(name: str) -> set[str]:
    """Return what tells a field from others of its role: "left" of "left_mask", and "2" of "image_2"."""
    words = re.findall(r"[a-z]+|\d+", name.lower())
    return {word for word in words if not words_of(word) & ROLE_WORDS}


def _checked(op: Any, fields: tuple[str, ...]) -> AnyOp:
    if isinstance(op, Apply) and len(fields) > 1:
        raise UsageError(
            f"Apply takes one value, so it cannot keep the fields {fields} together. If it moves no pixels, "
            f"give it to an image alone, as in ops={{{fields}: [...], {fields[0]!r}: [Apply(...)]}}. "
            "If it does, pass a function of the whole sample as transform="
        )
    if isinstance(op, Op | Apply | Normalize):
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
