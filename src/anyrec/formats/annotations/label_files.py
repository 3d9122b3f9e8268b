"""Reads the annotations that have a file for each picture: YOLO's rows and VOC's XML."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

import numpy as np

from anyrec.codecs.image_files import orientation
from anyrec.errors import DataError, UsageError, wrap_parse_errors
from anyrec.formats.annotations.objects import Annotated, corners, fit, size_of
from anyrec.formats.listing.lists import Content
from anyrec.formats.members import Members
from anyrec.formats.record_sources import PartsSource
from anyrec.schema import Absent, Array, Field, Options
from anyrec.sources.base import Source
from anyrec.storage.cache import CacheEntry

YAML = (".yaml", ".yml")
MAX_SHARE = 2  # larger numbers are pixels
VOC_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_VOC = re.compile(rb"(?=.*<annotation)(?=.*<(?:size|bndbox)>)", re.DOTALL)


def with_objects(source: Source, members: Members, options: Options, cards: list[Content]) -> Source:
    """Return a tree's samples, with their objects if they have YOLO's or VOC's files. `cards` are the named YAML."""
    tree = getattr(source, "inner", source)
    picture = next((name for name, field in source.schema.items() if field.kind == "picture"), None)
    if not picture or not isinstance(tree, PartsSource):
        return source
    is_asked = bool(cards) or ("boxes" in (options.fields or ()) and "boxes" not in source.schema)
    for name, rows in tree.rows_by_field().items():
        assert name is not None and rows is not None
        path = "/" + members.path(rows.max())
        # Beside class folders, as in ImageNet, the dataset is one for classification.
        is_open = path.endswith(".xml") and (is_asked or not source.info.classes)
        if is_open and any(map(_VOC.match, members.some_files(rows))):
            return _voc(source, members, options, picture, name)
        if path.endswith(".txt") and (is_asked or "/labels/" in path):
            cards = cards or _cards_in(members)
            if cards or is_asked:
                return _yolo(source, cards, options, picture, name)
    return source


def _cards_in(members: Members) -> list[Content]:
    """Return the YAML file that names the classes, if there is just one."""
    rows = members.remember("yaml", lambda: np.flatnonzero([path.endswith(YAML) for path in members.paths()]))
    files = dict(zip(members.read(rows), map(members.location, rows), strict=True))
    cards = [Content(name, data) for data, name in files.items() if b"names:" in data]
    return cards * (len(cards) == 1)


def _yolo(source: Source, cards: list[Content], options: Options, picture: str, labels: str) -> Source:
    import yaml

    card, names = {}, []
    if cards:
        with wrap_parse_errors(cards[0].name):
            card = yaml.safe_load(cards[0].data)
            names = [str(card["names"][number]) for number in range(len(card["names"]))]

    def read(position: int, sample: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Array]:
        # Ultralytics turns each picture upright, so its labels are shares of that.
        if options.exif is False and orientation(sample[picture].data) != 1:
            raise UsageError("exif=False would part the picture from them; leave it out")
        width, height = size_of(sample[picture], exif=True)
        rows = [list(map(float, line.split())) for line in _text(sample[labels]).splitlines() if line.strip()]
        boxes = corners([_yolo_box(row, card, width, height) for row in rows])
        return {"boxes": boxes, "classes": np.array([row[0] for row in rows], np.int64)}

    return Annotated(source, options, read, [picture, labels], {picture: "image", labels: ""}, names, {}, exif=True)


def _yolo_box(row: list[float], card: Mapping[str, Any], width: int, height: int) -> list[float]:
    """A row has a class and then a box, a polygon, or a box with points. Only the card tells the last two apart."""
    number, *values = row
    if not number.is_integer() or number < 0 or (card and number >= len(card["names"])):
        raise DataError(f"{number:g} is not the number of a class; correct the label file, or `names` in the YAML")
    if len(values) == 4 or "kpt_shape" in card:
        x, y, across, down = values[:4]
        values = [x - across / 2, y - down / 2, x + across / 2, y + down / 2]
    elif not card or len(values) < 6 or len(values) % 2:
        raise DataError(f"a row of {len(row)} numbers is no box; correct it, or name the dataset's YAML in table=")
    if not all(abs(value) <= MAX_SHARE for value in values):
        raise DataError("a row's numbers are no shares of the picture; divide them by its width and height")
    xs, ys = values[::2], values[1::2]
    return [min(xs) * width, min(ys) * height, max(xs) * width, max(ys) * height]


def _voc(source: Source, members: Members, options: Options, picture: str, xml: str) -> Source:
    def all_names() -> dict[str, Array]:
        """The classes of all splits, which so number them alike."""
        names: set[str] = set()
        for row in np.flatnonzero([path.endswith(".xml") for path in members.paths()]):
            with suppress(DataError):  # reading its sample reports it
                objects = _parsed(members.read(np.array([row]))[0]).findall("object")
                names.update(own.findtext("name", "").strip() for own in objects)
        return {"names": np.array(sorted(names), str)}

    entry = CacheEntry("rows", members.files, "classes in XML", code=members.content_version())
    names = options.classes or entry.arrays(all_names)["names"].tolist()
    numbers = {name: number for number, name in enumerate(names)}

    def read(position: int, sample: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Array]:
        root = _parsed(sample[xml])
        size = [round(float(root.findtext(f"size/{side}") or 0)) for side in ("width", "height")]
        fit(sample.get(picture), size, options.exif)
        objects = root.findall("object")
        boxes = corners([[float(own.findtext(f"bndbox/{side}", "")) for side in VOC_CORNERS] for own in objects])
        # VOC numbers the pixels from 1, and includes both ends. Some tools write a 0 all the same.
        boxes[:, :2] = np.maximum(boxes[:, :2] - 1, 0)
        classes = np.array([numbers[own.findtext("name", "").strip()] for own in objects], np.int64)
        difficult = np.array([own.findtext("difficult", "").strip().lower() in ("1", "true") for own in objects], bool)
        return {"boxes": boxes, "classes": classes, "difficult": difficult}

    renamed = {picture: "image", "SegmentationClass": "mask", xml: ""}
    return Annotated(source, options, read, [xml], renamed, names, {"difficult": Field("array", "bool")}, exif=False)


def _text(value: str | bytes | Absent) -> str:
    if isinstance(value, Absent):  # a picture without objects often has no file
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value.lstrip("\ufeff").strip()


def _parsed(value: str | bytes | Absent) -> ElementTree.Element:
    text = _text(value) or "<annotation/>"
    if "<!ENTITY" in text.replace("\0", ""):
        raise DataError("the XML declares entities, which are not expanded; remove them")
    with wrap_parse_errors("the XML"):
        return ElementTree.fromstring(text)
