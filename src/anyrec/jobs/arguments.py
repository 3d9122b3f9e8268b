"""Checks the arguments that the commands' functions share, and gives each one form."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from anyrec.errors import ExistsError, UsageError
from anyrec.keywords import Tables
from anyrec.roles import Role
from anyrec.schema import SampleAxis
from anyrec.sources.base import Source
from anyrec.storage import local
from anyrec.storage.filesystems import StorageOptions
from anyrec.storage.paths import Location
from anyrec.storage.urls import is_url, local_path, restored_url

OnError = Literal["raise", "skip"]
Shard = tuple[int, int] | str

MAX_SHARDS = 99_999
SHARDS_ON_A_CLUSTER = 16
SHARE_TOLERANCE = 1e-6
_FLAGS = {"with_": "--with", "storage_options": "--storage-option"}


class FileOptions(TypedDict, total=False):
    """The keywords of `open` that `pack` takes too."""

    fields: Sequence[str] | None
    masks: Sequence[str]
    roles: Mapping[str, Role] | None
    exif: bool | None
    pattern: str | None
    table: Tables


class OpenOptions(FileOptions, total=False):
    """The keywords of `open` that the other commands take."""

    mode: str | None
    sample_axis: SampleAxis | None
    allow: Sequence[str]
    index: Location | None
    storage_options: StorageOptions


class WriteOptions(TypedDict, total=False):
    """The keywords that `pack` and `convert` share."""

    dialect: str | None
    overwrite: bool
    append: bool
    on_error: OnError
    shuffle: bool
    seed: int
    split: str | Mapping[str, float] | None
    renumber: bool
    threads: int | None
    resize: int | None
    center_crop: bool
    quality: int | None
    encoding: str | None
    color: Literal["RGB", "L"] | None
    independent: Sequence[str]
    shards: int | None
    shard: Shard | None
    scheduler: str | None


class PackOptions(FileOptions, WriteOptions):
    """The keywords of `pack` that it shares with other commands."""


class ConvertOptions(OpenOptions, WriteOptions):
    """The keywords of `convert` that it shares with other commands."""


def named(keyword: str) -> str:
    """Return a keyword with its flag, for a message that both callers and the command line get."""
    flag = _FLAGS.get(keyword, "--" + keyword.replace("_", "-"))
    return f"{keyword}= ({flag})"


def whole_number(keyword: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    """Return the value as an int, if it is one within these bounds."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    bounds = ""
    if math.isfinite(most):
        bounds = f" from {least} to {most}"
    elif math.isfinite(least):
        bounds = f" of at least {least}"
    raise UsageError(f"{named(keyword)} takes a whole number{bounds}, not {value!r}")


def count(keyword: str, value: Any, most: float = math.inf) -> int | None:
    """Return a positive int, or None where it was left out."""
    if value is None:
        return None
    return whole_number(keyword, value, 1, most)


def check_choice(keyword: str, value: Any, choices: Sequence[Any]) -> None:
    """Refuse a value that is none of the choices."""
    if value not in choices:
        spelled = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise UsageError(f"{named(keyword)} is one of {spelled}, not {value!r}")


def skips_errors(on_error: OnError) -> bool:
    """Tell whether bad samples are to be left out."""
    check_choice("on_error", on_error, ("raise", "skip"))
    return on_error == "skip"


def absolute(location: Location, what: str = "a location") -> str:
    """Return a path or URL that means the same to other machines and later runs, which may start in another folder."""
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"{what} is a path or a URL, not of the type {type(location).__name__}")
    if not is_url(location):
        return local.absolute(os.path.expanduser(location))
    url = restored_url(location)
    if "?" in url:  # a token may end in a slash
        return url
    return url.rstrip("/")


def absolute_path(location: Location, what: str) -> Path:
    """Return a location that has to be on this machine."""
    return local_path(absolute(location, what)).absolute()


def for_reading(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords without a `split=` that gives shares to write."""
    return {name: value for name, value in options.items() if name != "split" or isinstance(value, str)}


def shares(split: str | Mapping[str, float] | None) -> dict[str, float]:
    """Return each split's share by its name. A lone name is the split to read."""
    if isinstance(split, str | None):
        return {}
    if isinstance(split, Mapping) and all(map(_is_share, split, split.values())):
        found = {name: float(share) for name, share in split.items()}
        if abs(sum(found.values()) - 1) <= SHARE_TOLERANCE:
            return found
    raise UsageError(f"{named('split')} takes plain names with shares that add up to 1, not {split!r}")


def _is_share(name: object, share: object) -> bool:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        return False
    return isinstance(share, Real) and float(share) > 0


class Sharding(NamedTuple):
    """How a job is divided, and where it runs."""

    shards: int | None
    only_shard: int | None  # None does them all
    scheduler: str | None


def sharding(shards: int | None, shard: Shard | None, scheduler: str | None) -> Sharding:
    """Return what the three keywords say together."""
    shards = count("shards", shards, MAX_SHARDS)
    if not isinstance(scheduler, str | None):
        raise UsageError(f"{named('scheduler')} takes an address such as tcp://HOST:8786")
    if shard is None:
        if scheduler and shards is None:
            shards = SHARDS_ON_A_CLUSTER
        return Sharding(shards, None, scheduler)
    text = str(shard)
    if isinstance(shard, tuple | list):
        text = "/".join(map(str, shard))
    found = re.fullmatch(r"(\d{1,5})/(\d{1,5})", text)
    if found:
        number, total = map(int, found.groups())
        if number < total and shards in (None, total):
            return Sharding(total, number, scheduler)
    raise UsageError(f"{named('shard')} takes I/N with I from 0 to N-1, and N as in {named('shards')}, not {shard!r}")


def check_are_fields(schema: Collection[str], fields: Iterable[str], roles: Iterable[str]) -> None:
    """Refuse a name in `fields=` or `roles=` that is no field."""
    for keyword, given in (("fields", fields), ("roles", roles)):
        for name in given:
            if name not in schema:
                raise UsageError(f"{named(keyword)} names {name!r}, but the fields are {list(schema)}")


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse the path of a single file to write, if it is taken or its folder is missing."""
    if path.exists() and not overwrite:
        raise ExistsError(f"{path} exists; pass overwrite=True (--overwrite) to replace it")
    if not path.absolute().parent.is_dir():
        raise UsageError(f"{path.parent} is no folder")


def check_not_part_of(path: Path, source: Source) -> None:
    """Refuse to write a file that belongs to the dataset."""
    if not path.exists():
        return
    if any(not file.remote and path.samefile(file.location) for file in source.info.files):
        raise UsageError(f"{path} is part of the dataset; name another file to write")
