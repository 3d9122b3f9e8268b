"""Moves an image's boxes, points and instances with it, by their roles, for the loader and for `convert`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from anyrec.errors import UsageError
from anyrec.imaging.canvas import Canvas
from anyrec.imaging.shapes import WIDEST_ROW, array_of, as_corners, could_be_geometry, pixel_role, sizes_of
from anyrec.layouts.names import MAIN_IMAGE, PER_BOX_FIELDS
from anyrec.ops import CropResize
from anyrec.roles import Boxes, Points, Role
from anyrec.schema import Array, Field

Sample: TypeAlias = Mapping[str, Any]

PROBES = 32
LARGEST_RELATIVE = 2  # boxes may overhang the image
PIXELS = ("image", "mask", "instances")


class Plan(NamedTuple):
    """A step, and the size of the image that it was chosen for."""

    step: CropResize
    height: int
    width: int

    def at_scale(self, height: int, width: int, *, resizes: bool) -> CropResize:
        """Return the step that shows the same region of an image of this size, to the nearest pixel."""
        step = self.step
        if (height, width) == (self.height, self.width):
            return step
        top, rows = _scaled(step.top, step.height, self.height, height)
        left, columns = _scaled(step.left, step.width, self.width, width)
        step = step._replace(top=top, left=left, height=rows, width=columns)
        if resizes:
            return step
        return step._replace(new_height=rows, new_width=columns)


def _scaled(start: int, length: int, old: int, new: int) -> tuple[int, int]:
    """Carry a stretch of a side of `old` pixels over to a side of `new` pixels."""
    new_length = max(1, round(length * new / old))
    middle = (start + length / 2) * new / old
    new_start = round(middle - new_length / 2)
    if start >= 0 and start + length <= old:  # rounding must not push it over the edge
        new_start = max(0, min(new_start, new - new_length))
    return new_start, new_length


def settled_roles(schema: Mapping[str, Field], samples: Sequence[Sample]) -> dict[str, Role | None]:
    """Return the fields' roles, with what the schema leaves open taken from some samples."""
    roles = {}
    for name, field in schema.items():
        role = field.role
        values = [sample[name] for sample in samples if name in sample]
        if isinstance(role, Boxes) and role.relative is None:
            role = replace(role, relative=are_relative(values))
        elif role == "label" and values and all(pixel_role(value) == "mask" for value in values):
            role = "mask"
        elif role is None and field.kind == "picture":
            role = "image"
        roles[name] = role
    return roles


class Mover:
    """Knows which fields follow the image of a group: its boxes and points, and all that has a row for each box.

    A field that plainly has such rows follows even from outside the group, since it would else label the wrong boxes.
    """

    def __init__(self, group: Sequence[str], roles: Mapping[str, Role | None], samples: Sequence[Sample]) -> None:
        self.roles = roles
        places = [name for name in group if isinstance(roles[name], Boxes | Points)]
        self.boxes = next((name for name in places if isinstance(roles[name], Boxes)), None)
        self._samples = [sample for sample in samples if sample.get(self.boxes or "") is not None]
        self.per_box = [name for name in roles if name != self.boxes and self._is_per_box(name, group)]
        self.followers = list(dict.fromkeys(filter(None, [self.boxes, *places, *self.per_box])))
        images = [name for role in ("image", None, "mask") for name in group if roles[name] == role]
        images = [name for name in images if name not in self.per_box]
        self.image = MAIN_IMAGE if MAIN_IMAGE in images else next(iter(images), "")
        if places and not self.image:
            raise UsageError(f"{places[0]!r} can only follow an image. Name both in one group, as in ('image', ...)")

    def _is_per_box(self, name: str, group: Collection[str]) -> bool:
        role = self.roles[name]
        samples = [sample for sample in self._samples if sample.get(name) is not None]
        if role in ("image", "mask", "fixed") or not self.boxes:
            return False
        if role == "instances":
            return name in group
        pairs = [(sample[name], sample[self.boxes]) for sample in samples]
        if isinstance(role, Points):
            return name in group and all(np.ndim(value) == 3 or not len(value) for value, _ in pairs)
        if not pairs:
            return False
        if all(isinstance(value, Mapping) for value, _ in pairs):
            _refuse_nested_rows(name, pairs)
        if not all(has_row_for_each(*pair) for pair in pairs):
            return False
        if role is None and any(could_be_geometry(name, sample[name], sizes_of(sample)) for sample in samples):
            return False
        if name in group or isinstance(role, Boxes):
            return name in group
        return role == "label" or name in PER_BOX_FIELDS or len({len(value) for value, _ in pairs}) > 1

    def follow(self, name: str, value: Any, plan: Plan, kept: Array | None) -> tuple[Any, Array | None]:
        """Return a follower's value after the image's step, and which boxes stay, as those come first."""
        role = self.roles[name]
        if value is None:
            return value, kept
        if isinstance(role, Points):
            places = _moved(places_of(name, value, role, plan[1:]), plan)
            is_mirrored = plan.step.flip != plan.step.flip_vertically
            value = points_from(places, role, plan.step[4:6], value, is_mirrored=is_mirrored)
        if isinstance(role, Boxes):
            value, stays = _moved_boxes(name, value, role, plan)
            if name == self.boxes:
                kept = stays
            if name not in self.per_box and value.ndim == 2:
                value = value[stays]
        if name in self.per_box and kept is not None:
            value = rows_of(name, value, np.flatnonzero(kept), len(kept))
        return value, kept


def _refuse_nested_rows(name: str, pairs: list[tuple[Any, Any]]) -> None:
    for key in pairs[0][0]:
        if all(has_row_for_each(value.get(key), boxes) for value, boxes in pairs):
            raise UsageError(
                f"{name}[{key!r}] has a row for each box, but cannot follow them inside a dict. Make it a field of "
                f"its own in ds.map(...); to get it unchanged, use ds.with_roles({name}='fixed')"
            )


def has_row_for_each(value: Any, boxes: Any) -> bool:
    """Tell whether a value is as long as a list of boxes."""
    return _has_rows(value) and _has_rows(boxes) and array_of(boxes).shape != (4,) and len(value) == len(boxes)


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple | Instances) or getattr(value, "ndim", 0) > 0


def rows_of(name: str, value: Any, rows: Array, count: int) -> Any:
    """Return a per-box field's rows for those of `count` boxes that stay."""
    if not _has_rows(value) or len(value) != count:
        raise UsageError(f"{name!r} goes with the boxes, but has no row for each of the {count}")
    if isinstance(value, list | tuple):
        return [value[row] for row in rows]
    return value[rows]


class Instances(Canvas):
    """Masks of [N, H, W]. Each is a plane of its own until the end, so none is made only to be dropped."""

    is_mask = True

    def __init__(self, name: str, masks: Any) -> None:
        masks = array_of(masks)
        if masks.ndim != 3:
            raise UsageError(f"instances are [N, H, W], also where N is 0, but {name!r} is {list(masks.shape)}")
        self._planes = list(map(Canvas, masks))
        self._dtype = masks.dtype
        self._plane_size: tuple[int, int] = masks.shape[1:]

    def __len__(self) -> int:
        return len(self._planes)

    def __getitem__(self, rows: Array) -> "Instances":
        self._planes = [self._planes[row] for row in rows]
        return self

    @property
    def size(self) -> tuple[int, int]:
        return self._plane_size

    def take(self, step: Any, *options: Any) -> None:
        self._plane_size = step.new_height, step.new_width
        for plane in self._planes:
            plane.take(step, *options)

    def pixels(self) -> Array:
        masks = np.zeros((len(self), *self.size), self._dtype)
        for at, plane in enumerate(map(Canvas.pixels, self._planes)):
            # Mirrored rows are slow to copy, and most are empty.
            as_stored = plane[:, ::-1] if plane.strides[1] < 0 else plane
            filled = np.flatnonzero(as_stored.max(axis=1) if plane.dtype.kind in "ub" else as_stored.any(axis=1))
            masks[at, filled] = plane[filled]
        return masks


def are_relative(values: Sequence[Any]) -> bool | None:
    """Tell whether some samples' boxes run from 0 to 1, or return None if they have none."""
    filled = [boxes for boxes in map(array_of, values) if boxes.size]
    if not filled:
        return None
    are_rows = all(boxes.dtype.kind == "f" and boxes.ndim and boxes.shape[-1] <= WIDEST_ROW for boxes in filled)
    return are_rows and all(boxes.max() <= LARGEST_RELATIVE for boxes in filled)


def corners_of(name: str, value: Any, role: Boxes, size: Sequence[int]) -> tuple[Array, Boxes]:
    """Return boxes as [N, 2, 2], their two corners in the pixels of an image of this size, and their settled role."""
    given = array_of(value)
    if given.dtype.kind not in "iuf" or (given.size and (given.ndim > 2 or given.shape[-1:] != (4,))):
        raise UsageError(f"{name!r} holds no boxes [N, 4]. Make them so in ds.map(...), or give it the role 'fixed'")
    if role.relative is None:
        role = replace(role, relative=are_relative([given]))
    if role.relative and (given > LARGEST_RELATIVE).any():
        raise UsageError(f"{name!r} is in pixels here, but from 0 to 1 by its role or in other samples")
    corners = as_corners(given, role.format)
    if (corners[:, 0] > corners[:, 1]).any():
        raise UsageError(
            f"{name!r} has a box that is no (xmin, ymin, xmax, ymax) when read as {role.format}. "
            f"Name its format, as in ds.with_roles({name}=anyrec.roles.Boxes('xywh'))"
        )
    return corners * _unit(role, size), role


def boxes_from(corners: Array, role: Boxes, size: Sequence[int], like: Any) -> Array:
    """Undo `corners_of`. The result has the type of `like`, and is a lone box if that is."""
    boxes = corners / _unit(role, size)
    if role.format != "xyxy":
        boxes[:, 1] -= boxes[:, 0]
    if role.format == "cxcywh":
        boxes[:, 0] += boxes[:, 1] / 2
    if np.shape(like) == (4,) and len(boxes):
        return _typed(boxes.reshape(4), like)
    return _typed(boxes.reshape(-1, 4), like)


def _moved_boxes(name: str, value: Any, role: Boxes, plan: Plan) -> tuple[Array, Array]:
    """Return the boxes after a step, clipped to the image, and which are still in it."""
    step = plan.step
    corners, role = corners_of(name, value, role, plan[1:])
    corners = _moved(corners, plan)
    corners.sort(axis=1)  # a mirror swaps the sides
    inside = corners.clip(0, (step.new_width, step.new_height))
    is_cut_away = (inside[:, 0] == inside[:, 1]) & (inside != corners).any(axis=1)
    return boxes_from(inside, role, step[4:6], value), ~is_cut_away.any(axis=1)


def places_of(name: str, value: Any, role: Points, size: Sequence[int]) -> Array:
    """Return the points' x and y as [M, 2], in the pixels of an image of this size."""
    given = array_of(value)
    if given.dtype.kind not in "iuf" or (given.size and given.shape[1:][-1:] not in ((2,), (3,))):
        raise UsageError(f"{name!r} holds no points, [K, 2 or 3] or [N, K, 2 or 3]. Make them so in ds.map(...)")
    if given.size and np.max(role.flip_pairs, initial=0) >= given.shape[-2]:
        raise UsageError(f"{name!r} has {given.shape[-2]} points, too few for flip_pairs={role.flip_pairs}")
    return np.asarray(given[..., :2].reshape(-1, 2) * _unit(role, size))


def points_from(places: Array, role: Points, size: Sequence[int], like: Any, *, is_mirrored: bool) -> Array:
    """Undo `places_of`. A point with a visibility becomes (0, 0, 0) outside the image, as COCO has unseen ones."""
    points = array_of(like).astype(np.float64)
    if not points.size:
        return _typed(points, like)
    places = places.reshape(*points.shape[:-1], 2)
    points[..., :2] = places / _unit(role, size)
    if points.shape[-1] == 3:
        is_inside = ((places >= 0) & (places <= size[::-1])).all(axis=-1)
        points[~is_inside | (points[..., 2] == 0)] = 0
    if is_mirrored and role.flip_pairs:
        pairs = np.array(role.flip_pairs)
        points[..., pairs, :] = points[..., pairs[:, ::-1], :]
    return _typed(points, like)


def _moved(places: Array, plan: Plan) -> Array:
    """Return where a step puts pairs of x and y."""
    step = plan.step
    size = np.array([step.width, step.height])
    places = places - (step.left, step.top)
    places = np.where((step.flip, step.flip_vertically), size - places, places)
    return np.asarray(places * (step.new_width, step.new_height) / size)


def _unit(role: Boxes | Points, size: Sequence[int]) -> Array:
    """Return how many pixels an x and a y of 1 are."""
    if role.relative:
        return np.array(size[::-1], np.float64)
    return np.ones(2)


def _typed(numbers: Array, like: Any) -> Array:
    if isinstance(like, np.ndarray) and like.dtype.kind == "f":
        return numbers.astype(like.dtype)
    return numbers.astype(np.float32)
