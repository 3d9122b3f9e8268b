"""Options that several commands share, declared once as groups, and how their text becomes keywords."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from anyrec.errors import UsageError
from anyrec.schema import SampleAxis
from anyrec.storage.urls import local_path

_PAIR = re.compile(r"(?![^=]*://)[^=]+=.+")  # the = in a URL's query makes no pair
_ON_ERROR = "Stop at a bad sample, or leave it out and list it."
_STORAGE = "An fsspec option for the sources, such as anon=true. VALUE may be JSON."
_OVERWRITE = "Replace an existing destination."

SourceList = Annotated[list[str], Argument(metavar="SRC", help="A file, folder, glob or URL; several are joined.")]
OneSource = Annotated[str, Argument(metavar="SRC")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help=_OVERWRITE)]
OnErrorFlag = Annotated[Literal["raise", "skip"], Option(help=_ON_ERROR)]
DialectFlag = Annotated[str | None, Option(help="Read in this dialect instead of detecting one.")]
Words = list[str] | None
Command = Callable[..., None]


def _in_panel(panel: str) -> Callable[..., Any]:
    return functools.partial(Option, rich_help_panel=panel, show_default=False)


_reading = _in_panel("Reading")
_writing = _in_panel("Writing")
_images = _in_panel("Re-encoding")
_shards = _in_panel("Shards")


def listed(values: Words) -> tuple[str, ...]:
    """Return the values of an option that is repeated, or lists them with commas."""
    parts = ",".join(values or ()).split(",")
    return tuple(part.strip() for part in parts if part.strip())


def pairs(values: Sequence[str], flag: str, form: str) -> dict[str, str]:
    """Return values of the form NAME=VALUE by their names."""
    found = dict(value.split("=", 1) for value in values if _PAIR.fullmatch(value))
    if len(found) < len(values):
        raise UsageError(f"{flag} takes {form}, each name once, not {' '.join(values)!r}")
    return found


@dataclass
class FileFlags:
    """The options of `anyrec.open` that `pack` has too."""

    fields: Annotated[Words, _reading(help="Only these fields, with commas between.")] = None
    masks: Annotated[Words, _reading(help="Image fields that hold class ids; in a list, columns of paths.")] = None
    roles: Annotated[Words, _reading(help="What fields are, such as gt=mask,rects=xywh,joints=points.")] = None
    pattern: Annotated[str | None, _reading(help="How keys name samples and fields, such as {field}/{index}.")] = None
    split: Annotated[Words, _reading(help="The split to read. To write some: train=0.9,val=0.1.")] = None
    table: Annotated[Words, _reading(help="A list whose rows are the samples; several join.")] = None


@dataclass
class OpenFlags(FileFlags):
    """The options of `anyrec.open`."""

    mode: Annotated[Literal["RGB", "L", "stored", "encoded"] | None, _reading(help="How images are read.")] = None
    exif: Annotated[bool | None, _reading(help="Apply EXIF orientation.")] = None
    sample_axis: Annotated[Words, _reading(help="AXIS, or FIELD=AXIS for each field, or file.")] = None
    allow: Annotated[Words, _reading(help="Further pickle globals, by dotted name.")] = None
    index: Annotated[str | None, _reading(help="A RecordIO index to use, which may name only some records.")] = None
    storage_options: Annotated[Words, _reading("--storage-option", metavar="NAME=VALUE", help=_STORAGE)] = None


def _sample_axis(values: Words) -> SampleAxis | None:
    words = listed(values)
    if not words:
        return None
    if list(words) == ["file"]:
        return "file"
    try:
        if len(words) == 1 and "=" not in words[0]:
            return int(words[0])
        return {name: int(axis) for name, axis in pairs(words, "--sample-axis", "FIELD=AXIS").items()}
    except ValueError:
        raise UsageError(f"--sample-axis takes AXIS or FIELD=AXIS,... or file, not {','.join(words)!r}") from None


def _storage_option(word: str) -> tuple[str, Any]:
    name, equals, text = word.partition("=")
    if not equals or not name.isidentifier():
        raise UsageError("--storage-option takes NAME=VALUE, such as anon=true")  # the word may be a secret
    if text.lower() in ("true", "false"):
        return name, text.lower() == "true"
    if re.fullmatch(r"[0-9]{1,5}", text) and not re.search("key|secret|token|password|user", name):
        return name, int(text)
    if not text.startswith(("{", "[", '"')):
        return name, text
    try:
        return name, json.loads(text)
    except ValueError:
        return name, text


@dataclass
class ShardFlags:
    """The options that divide a job."""

    shards: Annotated[int | None, _shards(help="Split the work into this many shards.")] = None
    shard: Annotated[str | None, _shards(metavar="I/N", help="Do only shard I of N, counted from 0.")] = None
    scheduler: Annotated[str | None, _shards(metavar="ADDRESS", help="Run the shards on this Dask cluster.")] = None


@dataclass
class WriteFlags(ShardFlags):
    """The options of `pack` and `convert`."""

    dialect: Annotated[str | None, _writing(help="insightface, scene_text, folder, basicsr or caffe.")] = None
    overwrite: Annotated[bool, _writing("--overwrite", help=_OVERWRITE)] = False
    append: Annotated[bool, _writing("--append", help="Add to a dataset that anyrec wrote.")] = False
    on_error: Annotated[Literal["raise", "skip"], _writing(help=_ON_ERROR)] = "raise"
    shuffle: Annotated[bool, _writing("--shuffle", help="Write in a random order.")] = False
    seed: Annotated[int, _writing(help="For --shuffle, and --split with shares.")] = 0
    renumber: Annotated[bool, _writing("--renumber", help="Drop the keys, and number the samples.")] = False
    threads: Annotated[int | None, _writing(help="By default, all usable cores.")] = None
    resize: Annotated[int | None, _images(help="The shorter side, in pixels.")] = None
    center_crop: Annotated[bool, _images("--center-crop", help="Keep the central square.")] = False
    quality: Annotated[int | None, _images(help="From 1 to 100, for JPEG and WebP; 95 by default.")] = None
    encoding: Annotated[str | None, _images(help="jpg, png or webp.")] = None
    color: Annotated[Literal["RGB", "L"] | None, _images(help="Store three channels, or one.")] = None
    independent: Annotated[Words, _images(help="Fields that do not line up with the image, so may stay behind.")] = None


def _split(values: Words) -> str | dict[str, float] | None:
    """Return the split to read, or the shares to write."""
    words = listed(values)
    if len(words) == 1 and "=" not in words[0]:
        return words[0]
    found = pairs(words, "--split", "one NAME, or NAME=SHARE,...")
    try:
        return {name: float(share) for name, share in found.items()} or None
    except ValueError:
        raise UsageError(f"--split takes plain names with shares that add up to 1, not {found}") from None


# How the text of an option becomes the value of its keyword.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("masks", "allow", "independent", "exts", "text"), listed),
    **dict.fromkeys(("index", "classes_from"), lambda text: text or None),
    "fields": lambda values: listed(values) or None,
    "roles": lambda values: pairs(listed(values), "--roles", "FIELD=ROLE"),
    "with_": lambda values: pairs(values or (), "--with", "FIELD=DIR"),
    "sample_axis": _sample_axis,
    "split": _split,
    "storage_options": lambda values: dict(map(_storage_option, values or ())) or None,
}


def with_flags(*groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Show Typer the groups' fields in place of a command's `**options`. A `Path` has to be local."""

    def decorate(command: Command) -> Command:
        declared = [own for part in (command, *groups) for own in inspect.signature(part).parameters.values()]
        flat = [own.replace(kind=own.KEYWORD_ONLY) for own in declared if own.kind is not own.VAR_KEYWORD]

        @functools.wraps(command)
        def run(**values: Any) -> None:
            values |= {name: local_path(value) for name, value in values.items() if isinstance(value, Path)}
            values |= {name: parse(values[name]) for name, parse in _PARSERS.items() if name in values}
            command(**values)

        run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
        return run

    return decorate
