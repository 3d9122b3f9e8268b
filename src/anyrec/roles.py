"""What a field is to geometry and to class names.

A role is "image", "mask", "instances" (masks of [N, H, W]), "video" (a file, or frames of [T, H, W, C]), "volume"
([D, H, W] or [D, H, W, C]), "volumes" ([C, D, H, W]), "audio", "label", "fixed" (no op concerns it), `Boxes` or
`Points`.
`open` takes them as `roles=`, and `Dataset.with_roles` as keywords. As text, boxes and points are "xywh",
"cxcywh:relative", "xyxy:auto" (for `relative=None`), "points" or "points:relative:1-2:3-4" (with pairs to flip).
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from anyrec.errors import DataError, UsageError

__all__ = ["Boxes", "Points"]

BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh"]
Plain: TypeAlias = Literal["image", "mask", "instances", "video", "volume", "volumes", "audio", "label", "fixed"]

STACKS = ("video", "volume", "volumes")  # whose planes all take an image's ops


@dataclass(frozen=True)
class Boxes:
    """Rows of four numbers, which follow their image and keep their format.

    Args:
        format: "xyxy" for two corners, "xywh" for a corner and the size, or "cxcywh" for the centre and the size.
        relative: Whether they are shares of the image, from 0 to 1, and not pixels. With None, they are shares if
            they are floats of at most 2 in some samples from all over the dataset.

    Example:
        >>> anyrec.open("voc.lmdb", roles={"boxes": anyrec.roles.Boxes("xywh")}).schema["boxes"].role
        Boxes(format='xywh', relative=False)
    """

    format: BoxFormat = "xyxy"
    relative: bool | None = False

    def __post_init__(self) -> None:
        if self.format not in get_args(BoxFormat):
            raise UsageError(f"the format of boxes is one of {get_args(BoxFormat)}, not {self.format!r}")


@dataclass(frozen=True)
class Points:
    """Rows of x, y and perhaps a visibility, as [K, 2 or 3], or [N, K, 2 or 3] for each of N boxes.

    Args:
        flip_pairs: The points that change places in a mirror, such as the left and the right eye.
        relative: Whether they are shares of the image, from 0 to 1, and not pixels.

    Example:
        >>> anyrec.roles.Points(flip_pairs=[(1, 2)]).flip_pairs
        ((1, 2),)
    """

    flip_pairs: Sequence[tuple[int, int]] = ()
    relative: bool = False

    def __post_init__(self) -> None:
        pairs = tuple((int(left), int(right)) for left, right in self.flip_pairs)
        if len({point for pair in pairs for point in pair if point >= 0}) < 2 * len(pairs):
            raise UsageError(f"flip_pairs names each point once, by its place from 0, unlike {self.flip_pairs!r}")
        object.__setattr__(self, "flip_pairs", pairs)


Role: TypeAlias = Plain | Boxes | Points

_UNITS = {False: "", True: ":relative", None: ":auto"}
_BY_TEXT: dict[str, Role] = {role: role for role in get_args(Plain)}
_BY_TEXT |= {form + unit: Boxes(form, relative) for form in get_args(BoxFormat) for relative, unit in _UNITS.items()}


def checked(name: str, role: Any) -> Role:
    """Return the role that a caller or a file gave for a field, perhaps as text."""
    if isinstance(role, Boxes | Points):
        return role
    if re.fullmatch(r"points(:relative)?(:\d+-\d+)*", str(role)):
        return Points(re.findall(r"(\d+)-(\d+)", role), ":relative" in role)
    if str(role) not in _BY_TEXT:
        words = (*get_args(Plain), *get_args(BoxFormat), "points")
        raise UsageError(f"the role of {name!r} is one of {words}, anyrec.roles.Boxes() or Points(), not {role!r}")
    return _BY_TEXT[role]


def spelled(role: Role | None) -> str | None:
    """Return a role as the text that `checked` reads."""
    if isinstance(role, Points):
        return "points" + _UNITS[role.relative] + "".join(f":{left}-{right}" for left, right in role.flip_pairs)
    if isinstance(role, Boxes):
        return role.format + _UNITS[role.relative]
    return role


def joined(name: str, roles: Iterable[Role | None]) -> Role | None:
    """Return a field's role in datasets that are joined. A mask in one is a mask in all."""
    found = set(roles) - {None}
    if "mask" in found:
        found -= {"image", "label"}
    if len(found) > 1:
        raise DataError(
            f"the datasets give {name!r} different roles: {sorted(map(str, map(spelled, found)))}. "
            "If its values are alike, name the right one in roles= (--roles); otherwise open them apart"
        )
    return next(iter(found), None)
