"""Reads the objects in pictures from COCO's JSON, YOLO's labels and VOC's XML."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from posixpath import basename, dirname
from typing import Any
from xml.etree import ElementTree

import msgpack
import numpy as np
import xxhash

from anyrec.codecs.image_files import orientation
from anyrec.errors import DataError, UsageError, wrap_parse_errors
from anyrec.formats.listing.lists import ListData
from anyrec.formats.members import Members
from anyrec.formats.objects import Annotated, corners, fit, size_of
from anyrec.formats.record_sources import PartsSource, with_info
from anyrec.formats.trees.source import TreeSource, parts_of
from anyrec.formats.trees.tables import names_in
from anyrec.keys import ByteKeys, as_bytes, byte_keys
from anyrec.layouts.decide import Choice, listed
from anyrec.layouts.names import SPLITS, split_of
from anyrec.layouts.patterns import Pattern
from anyrec.layouts.splits import is_meant
from anyrec.roles import Points
from anyrec.schema import Absent, Array, Field, Options, field_of
from anyrec.sources.base import Source
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File
from anyrec.storage.workarounds import stopped

MAX_SNIFFED = 24
MIN_POLYGON = 6  # pycocotools takes four numbers for a box
NO_SHAPE = msgpack.packb([])

YAML = (".yaml", ".yml")
MAX_SHARE = 2  # larger numbers are pixels
VOC_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_VOC = re.compile(rb"(?=.*<annotation)(?=.*<(?:size|bndbox)>)", re.DOTALL)


def offers(members: Members) -> list[Choice]:
    """Return a call for each split that has COCO's files, training first. Trying one parses it, so they are few."""
    found = [path for path in members.paths() if path.endswith(".json")]
    found.sort(key=lambda path: ("annotations" not in path, "instances" not in path))
    by_split: dict[str | None, Choice] = {}
    for path in found[:MAX_SNIFFED]:
        if split_of(path) not in by_split and b'"image_id"' in (members.get(path) or b""):
            by_split[split_of(path)] = {"table": path}
    return [by_split[split] for split in (*SPLITS, None) if split in by_split]


def open_coco(members: Members, tables: Mapping[str, File | None], options: Options) -> Source:
    """Return a sample for each picture of the first table. Those without a file of their own are members."""
    entry = CacheEntry("rows", [*members.files, *filter(None, tables.values())], (list(tables), options.pattern))
    arrays = entry.arrays(lambda: _as_arrays(members, tables, options.pattern))
    about = json.loads(arrays["about"].item())
    records = ByteKeys(arrays["records"], arrays["record_bounds"])
    numbers = {own["id"]: number for number, own in enumerate(about["categories"])}
    points: list[str] = next((own["keypoints"] for own in about["categories"] if own.get("keypoints")), [])
    twins = [(name, name.replace("left", "right")) for name in points if "left" in name]
    pairs = [(points.index(left), points.index(right)) for left, right in twins if right in points]

    def read(position: int, sample: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
        image = msgpack.unpackb(records.at(position))
        objects = image["objects"]
        size = [int(image.get("width") or 0), int(image.get("height") or 0)]
        fit(sample.get("image"), size, options.exif)
        found = {
            "boxes": corners([own["bbox"] for own in objects], "xywh"),
            "classes": np.array([numbers[own["category_id"]] for own in objects], np.int64),
            "category_id": np.array([own["category_id"] for own in objects], np.int64),
            "iscrowd": np.array([own.get("iscrowd", 0) for own in objects], np.int64),
            "area": np.array([own.get("area", own["bbox"][2] * own["bbox"][3]) for own in objects], np.float32),
        }
        if "masks" in wanted:
            found["masks"] = _masks([msgpack.unpackb(own.get("segmentation") or NO_SHAPE) for own in objects], *size)
        if "keypoints" in wanted:
            rows = [own.get("keypoints") or [0, 0, 0] * about["points"] for own in objects]
            found["keypoints"] = np.array(rows, np.float32).reshape(len(objects), about["points"], 3)
        return found | {"image_id": image["id"], "captions": image["captions"]}

    fields = {
        "masks": Field("array", "uint8", role="instances"),
        "keypoints": Field("array", "float32", role=Points(pairs)),
        "category_id": Field("array", "int64"),
        "iscrowd": Field("array", "int64"),
        "area": Field("array", "float32"),
        "captions": Field("object"),
        "image_id": field_of([msgpack.unpackb(records.at(0))["id"]]),
    }
    parts = parts_of(members, {"image": arrays["rows"][0]}, options)
    pictures = TreeSource(members, parts, ByteKeys(arrays["blob"], arrays["bounds"]), np.empty(0), [])
    hints = replace(pictures.info.hints, digest=about["digest"], find_version=members.content_version)
    pictures = with_info(pictures, hints=replace(hints, sidecars=members.files[1:]), metadata=list(tables))
    if options.split and is_meant(options.split, next(iter(tables))):
        pictures = with_info(pictures, split=options.split)
    names = [str(own["name"]) for own in about["categories"]]
    absent = [name for name in ("boxes", "classes", *fields) if not about["has"].get(name, bool(names))]
    return Annotated(pictures, options, read, [], {}, names, fields, exif=False, absent=absent)


def _masks(shapes: list[Any], width: int, height: int) -> Array:
    try:
        from pycocotools import mask  # type: ignore[import-untyped]
    except ImportError:
        raise UsageError("masks need pycocotools; pip install 'anyrec[coco]', or leave them out of fields=") from None
    masks = np.zeros((len(shapes), height, width), np.uint8)
    for at, shape in enumerate(shapes):
        if isinstance(shape, list):
            polygons = [polygon for polygon in shape if len(polygon) >= MIN_POLYGON]
            shape = polygons and mask.merge(mask.frPyObjects(polygons, height, width))
        elif shape["size"] != [height, width]:
            raise DataError(f"a mask's size is {shape['size']}, unlike its picture's; correct the JSON")
        elif isinstance(shape["counts"], list):
            if sum(shape["counts"]) != height * width:
                raise DataError("a mask's runs do not add up to its picture; correct the JSON")
            shape = mask.frPyObjects(shape, height, width)
        if shape:
            left, top, wide, high = mask.toBbox(shape).astype(int)
            box = np.s_[top : top + high, left : left + wide]  # it comes by columns, so copying all of it is slow
            masks[at][box] = mask.decode(shape)[box]
    return masks


@stopped()  # the collector would walk the growing lists again and again
def _as_arrays(members: Members, tables: Mapping[str, File | None], pattern: str | None) -> dict[str, Array]:
    images: list[dict[str, Any]] = []
    categories: dict[Any, dict[str, Any]] = {}
    pack = msgpack.Packer().pack

    def with_packed_shape(own: dict[str, Any]) -> dict[str, Any]:
        """Polygons are most of the file, take four times the memory as lists, and only masks need them."""
        if own.get("segmentation") and "image_id" in own:
            own["segmentation"] = pack(own["segmentation"])
        return own

    parse = partial(json.loads, object_hook=with_packed_shape)
    for path, file in tables.items():
        with wrap_parse_errors(f"{path}, if it is COCO's JSON,"):
            _join(parse(file.read() if file else members.get(path) or b""), images, categories, path)
    with wrap_parse_errors(listed(tables)):
        objects = [own for image in images for own in image["objects"]]
        points = max((len(own.get("keypoints") or ()) // 3 for own in objects), default=0)
        has = {"image": True, "image_id": True, "captions": any(image["captions"] for image in images)}
        has |= {"masks": any(own.get("segmentation") for own in objects), "keypoints": bool(points)}
        records = byte_keys(list(map(pack, images)))
        about = {"categories": [categories[id] for id in sorted(categories)], "points": points, "has": has}
    about["digest"] = xxhash.xxh3_128_hexdigest(records.blob.data)
    files = [image["file_name"] for image in images]
    keys = byte_keys(list(map(as_bytes, files)))
    rows = np.array([_rows(members, files, next(iter(tables)), pattern)])
    arrays = {"rows": rows, "blob": keys.blob, "bounds": keys.bounds, "about": np.array(json.dumps(about))}
    return arrays | {"records": records.blob, "record_bounds": records.bounds}


def _join(coco: Any, images: list[dict[str, Any]], categories: dict[Any, dict[str, Any]], where: str) -> None:
    """Add a file's captions and objects to the pictures. An object that an earlier file has gets further keys."""
    files = {image["id"]: image["file_name"] for image in coco["images"]}
    by_image: dict[Any, list[Any]] = {id: [] for id in files}
    for own in coco.get("annotations", ()):
        by_image.setdefault(own["image_id"], []).append(own)
    if not 0 < len(files) == len(coco["images"]) == len(by_image):
        raise DataError(f"{where} lists no pictures, two with one id, or not all that it annotates; correct it")
    if not images:
        images += [image | {"objects": [], "captions": []} for image in coco["images"]]
    for category in coco.get("categories", ()):
        if categories.setdefault(category["id"], category)["name"] != category["name"]:
            raise DataError(f"{where} has another name for category {category['id']}; open it by itself")
        categories[category["id"]] |= category
    for image in images:
        if files.get(image["id"]) != image["file_name"]:
            raise DataError(f"{where} lacks {image['file_name']}; name the shorter file first, or open each by itself")
        earlier = {(own.get("id"), *own["bbox"]): own for own in image["objects"]}
        for own in by_image[image["id"]]:
            if "caption" in own and "bbox" not in own:
                image["captions"].append(own["caption"])
            elif (own.get("id"), *own["bbox"]) in earlier:
                earlier[own.get("id"), *own["bbox"]].update(own)
            else:
                image["objects"].append(own)


def _rows(members: Members, files: list[str], table: str, pattern: str | None) -> list[int]:
    """Find the pictures beside the table, or else in its split, as other splits may have files of the same names."""
    paths = {path: row for row, path in enumerate(members.paths())}
    split = split_of(table if table in paths else basename(table))
    in_split = {folder for folder in set(map(dirname, paths)) if split_of(folder) == split}
    scopes: list[Any] = [lambda path: dirname(path) == dirname(table), lambda path: dirname(path) in in_split, bool]
    if pattern:
        matches = Pattern(pattern).match
        scopes = [lambda path: matches(as_bytes(path))]
    for scope in scopes:
        names = names_in(members, {row: path for path, row in paths.items() if scope(path)}, by_stem=False)
        found = list(map(names.find, files))
        if any(found):
            break
    for file, rows in zip(files, found, strict=True):
        if len(rows) != 1:
            meant = listed(map(members.path, rows)) or "no file"
            raise DataError(f"{table} names {file}, which matches {meant}; add it, or say where they lie by pattern=")
    return [rows[0] for rows in found]


def with_objects(source: Source, members: Members, options: Options, cards: list[ListData]) -> Source:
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


def _cards_in(members: Members) -> list[ListData]:
    """Return the YAML file that names the classes, if there is just one."""
    rows = members.remember("yaml", lambda: np.flatnonzero([path.endswith(YAML) for path in members.paths()]))
    files = dict(zip(members.read(rows), map(members.location, rows), strict=True))
    cards = [ListData(name, data) for data, name in files.items() if b"names:" in data]
    return cards * (len(cards) == 1)


def _yolo(source: Source, cards: list[ListData], options: Options, picture: str, labels: str) -> Source:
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
