"""Makes a card of each field on a sample's page. A card's `kind` tells the template how to draw it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from anyrec.codecs.recordings import recording_type
from anyrec.display import drawing
from anyrec.display.labels import (
    Mask,
    Outline,
    as_css,
    boxes_of,
    centres,
    class_name,
    named_schema,
    overlay,
    single_label,
)
from anyrec.display.text import shown, summary
from anyrec.schema import Array, Field, MemberPath, kind_of
from anyrec.sources.base import Source

Card = dict[str, Any]

CARD_WIDTH = 360  # in the page's pixels
PLOT_HEIGHT = 240
MAX_IMAGE_SIDE = 1600
MAX_ZOOM = 16
MAX_ASPECT_RATIO = 4  # so that a long strip can still be seen
MAX_HEATMAPS = 16
MAX_LEGEND_ENTRIES = 100
MAX_NAME_LENGTH = 40
MAX_LINE_POINTS = 1000
MAX_CHILDREN = 50  # of one node in a tree
MAX_NODES = 2000
MAX_TABLE_ROWS = 100
MAX_TABLE_COLUMNS = 6
MAX_TEXT_LENGTH = 10_000
MAX_BYTES = 512
FEW_NUMBERS = 64  # these are written out, and more are plotted


def cards(source: Source, sample: Mapping[str, Any]) -> list[Card]:
    """Return a card for each field of the sample."""
    schema = named_schema(source.schema)
    masks = drawing.masks_of(sample, schema)
    main = drawing.main_image(sample, schema, masks)
    found = []
    for name, value in sample.items():
        card = {"name": shown(name), "about": ""}
        if kind_of(value) in ("array", "bytes"):
            card["about"] = summary(value)
        if name in masks:
            card |= _image(overlay(masks[name], next(iter(main.values()), None)))
            card |= _regions(masks[name], schema[name].classes if value.dtype != bool else None)
        elif name in main:
            card |= _image(main[name]) | _boxes(boxes_of(sample, schema, main[name].size))
        else:
            card |= _content(schema.get(name, Field("object")), value)
        found.append(card)
    return found


def _content(field: Field, value: Any) -> Card:
    _, media_type = recording_type(value)
    if media_type:
        return {"kind": media_type.partition("/")[0], "about": summary(value)}
    pixels = drawing.pixels_of(value, field)
    if pixels is not None:
        return _image(drawing.photograph(pixels))
    if kind_of(value) == "array" and value.size > FEW_NUMBERS and not _is_table(value):
        return _plot(drawing.channels_of(value))
    label = single_label(value)
    if field.role == "label" and kind_of(label) == "number":
        about = f"class {class_name(label, None)}" if field.classes else ""
        return {"kind": "text", "text": shown(class_name(label, field.classes)), "about": about}
    if _is_nested(value) or (field.classes and np.ndim(value) == 1):
        return {"kind": "tree", "nodes": _TreeBuilder(field).children(value, ())}
    if kind_of(value) in ("text", "number"):
        return {"kind": "text", "text": _as_text(value)}
    return {"kind": "code", "text": _as_text(value)}


def _image(image: Image.Image) -> Card:
    small = image.copy()
    small.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    zoom = min(max(1, CARD_WIDTH // max(small.size)), MAX_ZOOM)
    url = drawing.data_url(small, exact=True)
    return {"kind": "image", "url": url, "width": small.width * zoom, "height": small.height * zoom}


def _regions(mask: Mask, classes: Sequence[str] | None) -> Card:
    """Name the regions of the largest classes, and give each one's share in the legend."""
    counts = np.bincount(mask.indices.ravel())
    legend = []
    names = []
    for index in np.sort(np.argsort(-counts)[:MAX_LEGEND_ENTRIES]).tolist():
        name = shown(mask.name(index, classes), MAX_NAME_LENGTH)
        legend.append((as_css(mask.colours[index]), name, f"{counts[index] / mask.indices.size:.1%}"))
        if mask.ids[index]:
            names += [(x, y, name) for x, y in centres(mask, index)]
    return {"regions": names, "legend": legend, "more": _more(len(counts) - len(legend), "smaller classes")}


def _boxes(boxes: list[Outline]) -> Card:
    drawn = [(box.corners, as_css(box.colour), shown(box.name, MAX_NAME_LENGTH)) for box in boxes[: drawing.MAX_BOXES]]
    named = Counter((name, colour) for _, colour, name in drawn if name)
    return {
        "boxes": drawn,
        "legend": [(colour, name, f"{count:,}") for (name, colour), count in named.most_common()],
        "more": _more(len(boxes) - len(drawn), "boxes that are not drawn"),
    }


def _more(count: int, what: str) -> str:
    return f"and {count:,} {what}" if count else ""


def _is_table(array: Array) -> bool:
    """Tell whether an array reads best as numbers, as boxes and atoms' positions do."""
    return array.ndim == 2 and 1 < array.shape[1] <= MAX_TABLE_COLUMNS and len(array) <= MAX_TABLE_ROWS


def _plot(planes: Array) -> Card:
    low, high = drawing.value_range(planes)
    scale = {"low": f"{low:.4g}", "high": f"{high:.4g}", "not_finite": np.count_nonzero(~np.isfinite(planes))}
    if planes.shape[:2] == (1, 1):
        return _line(planes[0, 0], low, high) | scale
    return _heatmaps(planes, low, high) | scale


def _line(values: Array, low: float, high: float) -> Card:
    step = math.ceil(len(values) / MAX_LINE_POINTS)
    shares = np.nan_to_num(drawing.scaled(values[::step], low, high)).clip(0, 1)
    points = zip(np.linspace(0, 1, len(shares)), 1 - shares, strict=True)
    return {"kind": "line", "points": " ".join(f"{x:.4f},{y:.4f}" for x, y in points)}


def _heatmaps(planes: Array, low: float, high: float) -> Card:
    images = [drawing.heatmap(plane, low, high) for plane in planes[:MAX_HEATMAPS]]
    ratio = np.clip(images[0].width / images[0].height, 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO)
    colour_bar = drawing.heatmap(np.linspace(0, 1, 64)[None], 0, 1)
    return {
        "kind": "heatmaps",
        "urls": [drawing.data_url(image, exact=True) for image in images],
        "hidden": len(planes) - len(images),
        "bar": drawing.data_url(colour_bar),
        "width": round(min(CARD_WIDTH, PLOT_HEIGHT * ratio)),
        "height": round(min(PLOT_HEIGHT, CARD_WIDTH / ratio)),
    }


def _as_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = np.array2string(value, precision=4, threshold=600, suppress_small=True)
    elif isinstance(value, bytes) and len(value) > MAX_BYTES:
        value = f"{value[:MAX_BYTES]!r}…"
    elif isinstance(value, bytes):
        value = repr(value)
    return shown(value, MAX_TEXT_LENGTH)


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)


class _TreeBuilder:
    """Turns a nested value into about MAX_NODES nodes at most."""

    def __init__(self, field: Field) -> None:
        self._classes = {"": field.classes, **(field.member_classes or {})}
        self._nodes_left = MAX_NODES

    def children(self, value: Any, path: MemberPath) -> list[Card]:
        """Return the nodes of a value's first items, and one that counts the rest."""
        if isinstance(value, np.ndarray):
            value = np.ravel(value)
        items: Iterable[tuple[Any, Any]] = enumerate(value)
        if isinstance(value, Mapping):
            items = value.items()
        count = max(0, min(MAX_CHILDREN, self._nodes_left))
        nodes = [self._node(name, item, path) for name, item in islice(items, count)]
        left_out = len(value) - len(nodes)
        if left_out:
            nodes.append({"name": "…", "text": f"{left_out:,} more"})
        return nodes

    def _node(self, name: Any, value: Any, path: MemberPath) -> Card:
        self._nodes_left -= 1
        if isinstance(name, str):
            path = (*path, name)
        classes = self._classes.get(".".join(path))
        if classes and kind_of(value) == "number":
            value = class_name(value, classes)
        if _is_nested(value) or (classes and np.ndim(value) == 1):
            return {"name": shown(name), "about": summary(value), "nodes": self.children(value, path)}
        if isinstance(value, np.ndarray | bytes):  # a node with a summary starts folded
            return {"name": shown(name), "about": summary(value), "text": _as_text(value)}
        return {"name": shown(name), "text": _as_text(value)}
