"""Judges by the variables' shapes and names which axis may count the samples, to refuse and to order advice."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from anyrec.errors import DataError
from anyrec.schema import Shape

AnyVariable: TypeAlias = Any  # one of `formats.variables`, which lies above this layer
Named = Mapping[str, AnyVariable]

MIN_SIDE = 6  # of an image
MAX_CHANNELS = 4
MAX_ASPECT = 8  # a first axis that is this many times longer than the others counts samples
MAX_LONE_ASPECT = 4  # less, as no mask bears it out
MAX_COORDINATES = 1 << 16


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


_IMAGE = _words("image|img|im|slice|rgb|depth|density|mask|picture|photo|frame")
_VOLUME = _words("volume|vol|ct|mri|rgb")
_IMAGE_FILE = re.compile(r"(?<![a-z])(?:slice|image|img|frame|tile|patch)[-_]?\d+\.\w+$", re.IGNORECASE)
_MASK = re.compile(r"mask|label|seg|scribble|annot|truth|(?<![a-z])gt(?![a-z])", re.IGNORECASE)
_TOKENS = _words("ids|tokens?|attention|input_mask|seqs?|sequences?|text")
_LABEL = _words("y|labels?|targets?|class|gnd|ids?|index|idx")
_COORDINATE = _words("time|times|lat|latitude|lon|longitude|coords?|coordinates?|grid|wavelengths?|freqs?")
_SIDE = _words("mean|std|stddev|var|mu|sigma|min|max|scale|norm|spacing|origin|affine|names|classes|vocab")


def weight(variable: AnyVariable) -> float:
    """Return about how many numbers or characters a variable holds. A cell is judged by its first element."""
    count: int = math.prod(variable.shape)
    if variable.kind != "cell" or not count:
        return count
    try:
        first = variable[(0,) * variable.ndim]
    except DataError:
        return count
    if isinstance(first, str | bytes):
        return count * max(1, len(first))
    return count * max(1, math.prod(getattr(first, "shape", ())))


def is_side(name: str) -> bool:
    """Tell whether a name is that of a statistic or a list of names, which describe all samples."""
    return bool(_SIDE.search(name))


def largest(variables: Named) -> str:
    """Return the name of the variable that holds the most data."""
    return max(variables, key=lambda name: (not is_side(name), weight(variables[name])))


def may_be_one_sample(variables: Named, file_name: str) -> bool:
    """Tell whether the variables may well be one image, slice or volume, and not a stack of samples."""
    arrays = {
        name: variable
        for name, variable in variables.items()
        if variable.kind == "numeric" and variable.ndim > 1 and not is_side(name)
    }
    if not arrays or any(map(_TOKENS.search, arrays)):
        return False
    name = largest(arrays)
    image = arrays.pop(name)
    if not _has_image_shape(image.shape) or _has_labels(variables, image):
        return False
    if any(_lines_up(image, other_name, other) for other_name, other in arrays.items()):
        return True
    shares_rows_only = any(len(other) == len(image) and other.shape[1] != image.shape[1] for other in arrays.values())
    return not shares_rows_only and _is_image(name, image, file_name)


def _has_image_shape(shape: Shape) -> bool:
    long_sides = [side for side in shape if side >= MIN_SIDE]
    return len(long_sides) >= 2 and 1 < shape[0] <= MAX_ASPECT * max(shape[1:])


def _has_labels(variables: Named, image: AnyVariable) -> bool:
    """A number or text for each step along the first axis shows that the steps are samples."""
    return any(
        _is_vector(variable) and math.prod(variable.shape) == len(image) and not is_side(name)
        for name, variable in variables.items()
    )


def _lines_up(image: AnyVariable, name: str, other: AnyVariable) -> bool:
    """Tell whether the other variable is a mask or map of the image, which may have channels first or last."""
    if len(image) <= MAX_CHANNELS and other.shape in (image.shape[1:], (1, *image.shape[1:])):
        return True
    grids = {_without_channels(array.shape) for array in (image, other)}
    may_be_volume = other.ndim == 3 and len(other) <= min(other.shape[1:])  # patches are far more than their sides
    is_mask = bool(_MASK.search(name) and (other.dtype.kind in "biu" or may_be_volume))
    is_mask = is_mask or other.dtype in (np.uint8, np.bool_) or bool(re.search("mask|seg", name, re.IGNORECASE))
    if len(grids) > 1:
        return is_mask and image.ndim == 3 and other.shape == image.shape[:2]  # one image of many bands
    grid = grids.pop()
    if len(grid) == 2:
        return (is_mask or bool(_MASK.search(name))) and min(grid) >= MIN_SIDE
    is_stack_of_color_images = image.ndim == 4 and image.shape[-1] == 3
    return is_mask and len(grid) == 3 and min(grid[1:]) >= MIN_SIDE and not is_stack_of_color_images


def _without_channels(shape: Shape) -> Shape:
    if len(shape) > 2 and shape[-1] <= MAX_CHANNELS:
        return shape[:-1]
    return shape


def _is_image(name: str, array: AnyVariable, file_name: str) -> bool:
    """Judge one array by itself."""
    is_named = bool(_IMAGE.search(name) or _IMAGE_FILE.search(file_name))
    grid = _without_channels(array.shape)
    if len(grid) == 2:
        is_color = array.ndim == 3 and array.dtype == np.uint8
        return (is_named or is_color) and max(grid) <= MAX_LONE_ASPECT * min(grid)
    if len(grid) != 3:
        return False
    has_bands_last = grid[0] == grid[1] > grid[2]
    has_channels_first = array.ndim == 3 and grid[0] == 3 and bool(_IMAGE_FILE.search(file_name))
    return (is_named and has_bands_last) or has_channels_first or (array.ndim == 3 and bool(_VOLUME.search(name)))


def likely_axes(variables: Named, *, matlab: bool) -> list[dict[str, int]]:
    """Return the plausible readings, the likeliest first. Each gives the sample axis of the variables that it keeps.

    The count is an end of the largest variable. Coordinates and side variables have no vote.
    """
    variables = {name: variable for name, variable in variables.items() if variable.shape and variable.kind != "object"}
    if not variables:
        return []
    weights = {name: weight(variable) for name, variable in variables.items()}
    main = largest(variables)
    shape = variables[main].shape
    coordinates = {name for name in variables if name != main and _is_coordinate(name, variables)}
    without_vote = coordinates | {name for name in variables if name != main and is_side(name)}

    def reading(end: int) -> dict[str, int]:
        other_sides = np.delete(shape, end).tolist()
        axes = {}
        for name, variable in variables.items():
            axis = _axis_of_length(variable.shape, shape[end], end, anywhere=matlab or end != 0)
            if axis is not None and not (name in without_vote and shape[end] in other_sides):
                axes[name] = axis
        return axes

    def merit(end: int) -> tuple[Any, ...]:
        voters = reading(end).keys() - without_vote
        has_labels = any(_LABEL.search(name) and _is_vector(variables[name]) for name in voters)
        is_usual = not matlab and end == 0
        has_coordinates = any(math.prod(variables[name].shape) == shape[end] for name in coordinates)
        votes = sum(weights[name] for name in voters)
        return shape[end] > 1, has_labels, votes, is_usual, not has_coordinates, _plausibility(shape, end)

    readings = [reading(end) for end in sorted((0, -1)[: len(shape)], key=merit, reverse=True)]
    taken = without_vote.union(*readings)
    rest = {name: variable for name, variable in variables.items() if name not in taken}
    if rest:  # a second table, of another length
        count = len(rest[largest(rest)])
        readings.append({name: 0 for name, variable in rest.items() if len(variable) == count})
    return readings


def _plausibility(shape: Shape, end: int) -> tuple[bool, int]:
    """Rank an end of a shape as the count. The side of a square is none, and a matrix has a row for each sample."""
    inward = shape
    if end:
        inward = shape[::-1]
    is_side_of_square = len(shape) > 2 and inward[0] == inward[1]
    if len(shape) == 2 and end == 0:
        return True, MAX_ASPECT * shape[0]
    return not is_side_of_square, shape[end]


def _axis_of_length(shape: Shape, length: int, preferred: int, *, anywhere: bool) -> int | None:
    if shape[preferred] == length:
        return preferred
    if not anywhere or length not in shape:
        return None
    if shape[-1] == length:
        return -1
    return shape.index(length)


def _is_vector(variable: AnyVariable) -> bool:
    return bool(variable.shape) and math.prod(variable.shape) == max(variable.shape)


def _is_coordinate(name: str, variables: Named) -> bool:
    """Tell whether a variable gives the places along an axis, by its marks, its name or its steadily rising values."""
    variable = variables[name]
    if variable.is_coordinate:
        return True
    if variable.kind != "numeric" or variable.dtype.kind not in "iuf" or not _is_vector(variable):
        return False
    if _COORDINATE.search(name):
        return True
    is_beside_x = name == "y" and "x" in variables and _is_vector(variables["x"])
    if (_LABEL.search(name) and not is_beside_x) or not 2 < max(variable.shape) <= MAX_COORDINATES:
        return False
    try:
        steps = np.diff(variable[...].ravel().astype(float))
    except DataError:
        return False
    return bool((steps > 0).all() or (steps < 0).all())
