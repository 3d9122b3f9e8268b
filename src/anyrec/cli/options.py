"""Options that several commands share, declared once as groups that turn their text into keywords."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import anyrec
from anyrec.errors import UsageError
from anyrec.schema import SampleAxis
from anyrec.storage.urls import local_path

_PAIR = re.compile(r"(?![^=]*://)[^=]+=.+")  # the = in a URL's query makes no pair
_ON_ERROR = "Stop at a bad sample, or leave it out and list it."
_OVERWRITE = "Replace an existing destination."

Sources = Annotated[list[str], Argument(metavar="SRC", help="A file, folder, glob or URL; several are joined.")]
OneSource = Annotated[str, Argument(metavar="SRC")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help=_OVERWRITE)]
OnError = Annotated[Literal["raise", "skip"], Option(help=_ON_ERROR)]
Dialect = Annotated[str | None, Option(help="Read in this dialect instead of detecting one.")]


def _in_panel(panel: str) -> Callable[..., Any]:
    return functools.partial(Option, rich_help_panel=panel, show_default=False)


_reading = _in_panel("Reading")
_writing = _in_panel("Writing")
_images = _in_panel("Re-encoding")
_shards = _in_panel("Shards")


def listed(values: list[str] | None) -> tuple[str, ...]:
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
class Reading:
    """The options of `anyrec.open`."""

    fields: Annotated[list[str] | None, _reading(help="Only these fields, with commas between.")] = None
    mode: Annotated[Literal["RGB", "L", "stored", "encoded"] | None, _reading(help="How images are read.")] = None
    masks: Annotated[list[str] | None, _reading(help="Image fields that hold class ids.")] = None
    roles: Annotated[list[str] | None, _reading(help="What fields are, such as gt=mask,rects=xywh,joints=points.")] = (
        None
    )
    exif: Annotated[bool | None, _reading(help="Apply EXIF orientation.")] = None
    sample_axis: Annotated[list[str] | None, _reading(help="AXIS, or FIELD=AXIS for each field, or file.")] = None
    pattern: Annotated[str | None, _reading(help="How keys name samples and fields, such as {field}/{index}.")] = None
    split: Annotated[list[str] | None, _reading(help="The split to read. To write some: train=0.9,val=0.1.")] = None
    table: Annotated[list[str] | None, _reading(help="A list whose rows are the samples; several join.")] = None
    allow: Annotated[list[str] | None, _reading(help="Further pickle globals, by dotted name.")] = None
    index: Annotated[str | None, _reading(help="A RecordIO index to use, which may name only some records.")] = None
    storage_option: Annotated[
        list[str] | None,
        _reading(metavar="NAME=VALUE", help="An fsspec option for the sources, such as anon=true. VALUE may be JSON."),
    ] = dataclasses.field(default=None, repr=False)

    def keywords(self) -> dict[str, Any]:
        """Return the options as the functions take them."""
        keywords = dataclasses.asdict(self) | {name: listed(getattr(self, name)) for name in ("masks", "allow")}
        storage_options = dict(map(_storage_option, keywords.pop("storage_option") or ()))
        return keywords | {
            "fields": listed(self.fields) or None,
            "roles": pairs(listed(self.roles), "--roles", "FIELD=ROLE"),
            "sample_axis": _sample_axis(listed(self.sample_axis)),
            "split": split_of(listed(self.split)),
            "index": self.index or None,
            "storage_options": storage_options or None,
        }

    def open(self, sources: list[str], dialect: str | None) -> anyrec.Dataset:
        """Open the sources with these options."""
        return anyrec.open(sources, dialect=dialect, **self.keywords())


def _sample_axis(words: Sequence[str]) -> SampleAxis | None:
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
class Sharding:
    """The options that divide a job."""

    shards: Annotated[int | None, _shards(help="Split the work into this many shards.")] = None
    shard: Annotated[str | None, _shards(metavar="I/N", help="Do only shard I of N, counted from 0.")] = None
    scheduler: Annotated[str | None, _shards(metavar="ADDRESS", help="Run the shards on this Dask cluster.")] = None

    def keywords(self) -> dict[str, Any]:
        """Return the options as the functions take them."""
        return dataclasses.asdict(self)


@dataclass
class Writing:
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
    independent: Annotated[
        list[str] | None, _images(help="Fields that do not line up with the image, so may be left behind.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """Return the options as the functions take them."""
        return dataclasses.asdict(self) | {"independent": listed(self.independent)}


def split_of(words: Sequence[str]) -> str | dict[str, float] | None:
    """Return the split to read, or the shares to write."""
    if len(words) == 1 and "=" not in words[0]:
        return words[0]
    found = pairs(words, "--split", "one NAME, or NAME=SHARE,...")
    try:
        return {name: float(share) for name, share in found.items()} or None
    except ValueError:
        raise UsageError(f"--split takes plain names with shares that add up to 1, not {found}") from None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each dataclass parameter as the options that are its fields. A `Path` has to be local."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        parameter.name: parameter.annotation
        for parameter in parameters
        if dataclasses.is_dataclass(parameter.annotation)
    }
    flat = [parameter for parameter in parameters if parameter.name not in groups]
    for group in groups.values():
        flat += inspect.signature(group).parameters.values()
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        values |= {name: local_path(value) for name, value in values.items() if isinstance(value, Path)}
        for name, group in groups.items():
            members = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            values[name] = group(**members)
        command(**values)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run
