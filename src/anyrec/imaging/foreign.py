"""Gives a torchvision v2 transform or an Albumentations pipeline the types that it needs, by the fields' roles."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

from anyrec.codecs.images import owned
from anyrec.errors import UsageError
from anyrec.imaging import moving
from anyrec.imaging.moving import Mover, Sample
from anyrec.imaging.shapes import has_pixels, size_of, taken_as
from anyrec.imaging.values import as_pillow, as_pixels, without_pillow
from anyrec.roles import Boxes, Points, Role
from anyrec.schema import Absent, Array

# These corners around the image's centre travel with the points. A mirror reverses their order.
TRIANGLE = np.array([[0, 0], [4, 0], [0, 4]])


@dataclass
class Scene:
    """A sample as both libraries can take it, and as they leave it."""

    pixels: dict[str, Any] = field(default_factory=dict)  # the image comes first
    roles: dict[str, Role] = field(default_factory=dict)  # of the pixels
    corners: Array | None = None  # [N, 4], xyxy in pixels
    rows: Array | None = None  # which of the given boxes those are
    places: Array | None = None  # [M, 2]


class Foreign:
    """Such a transform as a function of a sample's fields in `group`, which `mover` was made for."""

    def __init__(self, transform: Any, group: Sequence[str], mover: Mover, *, pil: bool = False) -> None:
        self._mover = mover
        self._names = list(dict.fromkeys([mover.image, *group]))
        points = [name for name in group if isinstance(mover.roles[name], Points)]
        boxes = [name for name in group if isinstance(mover.roles[name], Boxes)]
        if not mover.image or len(points) > 1 or len(boxes) > 1:
            raise UsageError(
                f"{type(transform).__name__} takes an image, with one field of boxes and one of points at most, "
                f"unlike {tuple(group)}. Give the image its role in ds.with_roles(...), and others the role 'fixed'"
            )
        self._points = next(iter(points), None)
        self._run: Callable[[Scene], None]
        if hasattr(transform, "modules"):
            self._run = _Torchvision(transform, pil)
        else:
            self._run = _Albumentations(transform, len(self._names), bool(boxes), bool(points))

    def __call__(self, sample: Sample) -> dict[str, Any]:
        mover = self._mover
        given = {name: sample[name] for name in self._names if name in sample}
        given = {name: value for name, value in given.items() if value is not None and value is not Absent.FIELD}
        if mover.image not in given:
            return dict(sample)
        scene = Scene()
        for name, value in given.items():
            role = mover.roles[name]
            if role is None or role not in moving.PIXELS:
                if name in mover.followers:
                    continue
                role = "image" if name == mover.image else taken_as(name, role, as_pixels(value))
            scene.pixels[name] = value
            scene.roles[name] = role
        size = size_of(as_pixels(given[mover.image]))
        boxes = mover.boxes if mover.boxes in given else None
        points = self._points if self._points in given else None
        if boxes:
            corners, form = moving.corners_of(boxes, given[boxes], mover.roles[boxes], size)  # type: ignore[arg-type]
            scene.corners = corners.reshape(-1, 4)
            scene.rows = np.arange(len(corners))
        if points:
            kind: Any = mover.roles[points]
            places = moving.places_of(points, given[points], kind, size)
            scene.places = np.concatenate([places, TRIANGLE + np.divide(size[::-1], 2)])
        self._run(scene)
        result = {**sample, **scene.pixels}
        size = size_of(as_pixels(result[mover.image]))
        if points and scene.places is not None:
            is_mirrored = np.linalg.det(scene.places[-2:] - scene.places[-3]) < 0
            result[points] = moving.points_from(scene.places[:-3], kind, size, given[points], is_mirrored=is_mirrored)
        if boxes and scene.corners is not None and scene.rows is not None:
            result[boxes] = moving.boxes_from(scene.corners.reshape(-1, 2, 2), form, size, given[boxes])
            for name in given.keys() & mover.per_box:
                if len(result[name]) == len(given[name]):  # torchvision drops instances itself
                    result[name] = moving.rows_of(name, result[name], scene.rows, len(corners))
        return result

    def alone(self, value: Any) -> Any:
        """Transform a field that has no companions."""
        return without_pillow(self({self._mover.image: value})[self._mover.image])


def moves(transform: Any) -> bool:
    """Tell whether a transform has a part that its library counts as geometric."""
    if hasattr(transform, "modules"):
        homes = {kind.__module__ for part in _parts(transform) for kind in type(part).__mro__}
        return "torchvision.transforms.v2._geometry" in homes
    return any(isinstance(part, import_module("albumentations").DualTransform) for part in _parts(transform))


def _parts(transform: Any) -> list[Any]:
    """Return a transform with all that are inside it. Both libraries' containers keep them in `transforms`."""
    return [transform, *(part for inner in getattr(transform, "transforms", ()) for part in _parts(inner))]


class _Torchvision:
    """Calls a transform with an image and a target, as torchvision's references do.

    An array comes back as an array, unless the transform makes a tensor of it or changes its type.
    """

    def __init__(self, transform: Any, pil: bool) -> None:
        self._transform = transform
        kinds = {type(part).__name__ for part in _parts(transform)}
        self._converts = bool(kinds & {"ToImage", "ToTensor", "PILToTensor", "ToPureTensor"})
        self._pil = pil or bool(kinds & {"ToTensor", "PILToTensor"})  # which pass over tensors

    def __call__(self, scene: Scene) -> None:
        import torch

        tv_tensors = import_module("torchvision.tv_tensors")
        first, *others = scene.pixels
        size = size_of(as_pixels(scene.pixels[first]))
        image = self._wrapped(scene.pixels[first], scene.roles[first])
        target = {f"field {name}": self._wrapped(scene.pixels[name], scene.roles[name]) for name in others}
        if scene.corners is not None:
            corners = scene.corners.astype(np.float32)
            target["boxes"] = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)
            target["labels"] = torch.arange(len(corners))
        if scene.places is not None:
            target["keypoints"] = tv_tensors.KeyPoints(scene.places.astype(np.float32), canvas_size=size)
        if target:
            image, target = self._transform(image, target)
        else:
            image = self._transform(image)
        for name, value in scene.pixels.items():
            scene.pixels[name] = self._unwrapped(target.get(f"field {name}", image), value, scene.roles[name])
        if scene.corners is not None:
            boxes = target["boxes"]
            if len(boxes) != len(target["labels"]) or getattr(getattr(boxes, "format", None), "name", "XYXY") != "XYXY":
                raise UsageError("the boxes keep their format and their labels; leave labels_getter and format alone")
            scene.corners = boxes.numpy()
            scene.rows = target["labels"].numpy()
        if scene.places is not None:
            if len(target["keypoints"]) != len(scene.places):
                raise UsageError("points that leave the image become invisible; leave SanitizeKeyPoints out")
            scene.places = target["keypoints"].numpy()

    def _wrapped(self, value: Any, role: Role) -> Any:
        tv_tensors = import_module("torchvision.tv_tensors")
        if role != "image":
            return tv_tensors.Mask(np.array(_planes(without_pillow(value), role)))
        if without_pillow(value) is not value:
            return value
        if self._pil and has_pixels(value) and value.dtype == np.uint8:
            return as_pillow(value)
        if isinstance(value, np.ndarray):
            value = _planes(owned(value), role)
        return tv_tensors.Image(value)

    def _unwrapped(self, result: Any, given: Any, role: Role) -> Any:
        import torch

        if not isinstance(result, torch.Tensor):
            return without_pillow(result)
        result = result.as_subclass(torch.Tensor)
        if not isinstance(given, np.ndarray) or (role == "image" and self._converts):
            return result
        if role == "image" and str(result.dtype) != f"torch.{given.dtype}":
            return result
        array = result.numpy()
        if role == "instances" or not has_pixels(given) or array.ndim != 3:
            return array
        if given.ndim == 2 and len(array) == 1:
            return array[0]
        return array.transpose(1, 2, 0)


def _planes(value: Any, role: Role) -> Any:
    """Return pixels with their channels first."""
    if role != "instances" and has_pixels(value) and value.ndim == 3:
        return value.transpose(2, 0, 1)
    return value


class _Albumentations:
    """Calls a copy of a pipeline, which takes its boxes and points in one format and keeps their numbers."""

    def __init__(self, transform: Any, fields: int, has_boxes: bool, has_points: bool) -> None:
        albumentations = import_module("albumentations")
        pipeline = copy.deepcopy(transform)
        if not isinstance(pipeline, albumentations.Compose):
            pipeline = albumentations.Compose([pipeline])
        boxes = albumentations.BboxParams("pascal_voc")
        if "bboxes" in pipeline.processors:
            boxes = pipeline.processors["bboxes"].params  # with the user's limits for what stays
        boxes.format = "pascal_voc"
        boxes.label_fields = None
        self._pipeline = albumentations.Compose(
            pipeline.transforms,
            bbox_params=boxes if has_boxes else None,
            keypoint_params={"format": "xy", "remove_invisible": False} if has_points else None,
            additional_targets={f"{kind}{at}": kind for kind in ("image", "mask", "masks") for at in range(fields)},
            p=pipeline.p,
            is_check_shapes=pipeline.is_check_shapes,
        )

    def __call__(self, scene: Scene) -> None:
        kinds = {"image": "image", "mask": "mask", "instances": "masks"}
        keys = {name: f"{kinds[str(role)]}{at}" for at, (name, role) in enumerate(scene.roles.items())}
        given = {name: _for_opencv(value, scene.roles[name]) for name, value in scene.pixels.items()}
        first = next(iter(keys))
        data = {keys[name]: value for name, value in given.items()}
        if scene.roles[first] == "image":
            keys[first] = "image"
        data["image"] = given[first]
        data.pop("image0", None)
        height, width = given[first].shape[:2]
        if scene.corners is not None:
            boxes = np.c_[scene.corners.clip(0, (width, height) * 2), np.arange(len(scene.corners))]
            data["bboxes"] = boxes[(boxes[:, :2] < boxes[:, 2:4]).all(axis=1)]  # it refuses those without an area
        if scene.places is not None:
            data["keypoints"] = np.c_[scene.places, np.arange(len(scene.places))]
        result = self._pipeline(**data)
        for name, value in scene.pixels.items():
            made = result[keys[name]]
            if scene.roles[name] == "instances":
                made = made[: len(value)]
            if scene.roles[name] != "image" and isinstance(made, np.ndarray):
                made = made.astype(np.asarray(value).dtype)
            scene.pixels[name] = made
        if scene.corners is not None:
            boxes = np.reshape(result["bboxes"], (-1, 5))
            scene.corners = boxes[:, :4]
            scene.rows = boxes[:, 4].astype(int)
        if scene.places is not None:
            points = np.reshape(result["keypoints"], (-1, 3))
            if not np.array_equal(points[:, 2], np.arange(len(scene.places))):
                raise UsageError("the pipeline drops or repeats points; pad with a constant, and not with a mirror")
            scene.places = points[:, :2]


def _for_opencv(value: Any, role: Role) -> Array:
    """Return pixels in a type that OpenCV has. It takes no stack without masks, so that gets a blank one."""
    if role == "image":
        return np.asarray(owned(as_pixels(value)))
    masks = np.array(value)
    if not len(masks):
        masks = np.zeros((1, *masks.shape[1:]), masks.dtype)
    narrower = {"bool": "uint8", "int64": "int32"}
    return masks.astype(narrower.get(masks.dtype.name, masks.dtype), copy=False)
