"""Checks the keywords with which data is read, and makes `Options` of them."""

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from anyrec.errors import UsageError
from anyrec.formats.registry import one_file
from anyrec.layouts.decide import Choice
from anyrec.roles import Role, checked
from anyrec.schema import MODES, Options, SampleAxis
from anyrec.storage.filesystems import StorageOptions
from anyrec.storage.paths import Location
from anyrec.storage.urls import restored_url

Tables = Location | Sequence[Location] | None


def open_options(
    *,
    fields: Sequence[str] | None = None,
    mode: str | None = None,
    masks: Sequence[str] = (),
    roles: Mapping[str, Role] | None = None,
    exif: bool | None = None,
    sample_axis: SampleAxis | None = None,
    pattern: str | None = None,
    split: str | None = None,
    table: Tables = None,
    allow: Sequence[str] = (),
    index: Location | None = None,
    checksums: bool = True,
    storage_options: StorageOptions = None,
) -> Options:
    """Check these keywords of `open`, and return them as one value."""
    if mode is not None and mode not in MODES:
        raise UsageError(f"mode is one of {MODES}, not {mode!r}")
    if fields is not None and not fields:
        raise UsageError("fields is empty; name at least one, or leave it out")
    if isinstance(sample_axis, str) and sample_axis != "file":
        raise UsageError(f'sample_axis is an int, a dict of ints by field, or "file", not {sample_axis!r}')
    if not isinstance(pattern, str | None) or pattern == "":
        raise UsageError(f'pattern is text such as "{{field}}/{{index}}", not {pattern!r}')
    if not isinstance(split, str | None) or split == "":
        raise UsageError(f'split is a name such as "train", not {split!r}')
    if index is not None:
        index = one_file(index, storage_options).location
    return Options(
        index=index,
        fields=names("fields=", fields) or None,
        mode=mode,
        roles=tuple(given_roles(roles, masks).items()),
        exif=exif,
        sample_axis=sample_axis,
        pattern=pattern,
        split=split,
        table=tuple(locations_of(table or ())),
        allow=names("allow=", allow),
        checksums=checksums,
        storage_options=storage_options and dict(storage_options),
    )


def reading_options(given: Mapping[str, Any]) -> Options:
    """Return the options of `open` among a function's arguments."""
    return open_options(**{name: given[name] for name in _KEYWORDS if name in given})


_KEYWORDS = list(inspect.signature(open_options).parameters)


def with_choice(options: Options, choice: Choice) -> Options:
    """Return the options with those that a choice states."""
    stated = reading_options(choice)
    return replace(options, **{name: getattr(stated, name) for name in choice if name != "source"})


def given_roles(roles: Mapping[str, Role] | None, masks: Sequence[str]) -> dict[str, Role]:
    """Return `roles=` and its short form `masks=` as one mapping."""
    if not isinstance(roles, Mapping | None):
        raise UsageError(f'roles is a dict such as {{"gt": "mask"}}, not {roles!r}')
    given = {**dict.fromkeys(names("masks=", masks), "mask"), **(roles or {})}
    return {name: checked(name, role) for name, role in given.items()}


def locations_of(source: Location | Sequence[Location]) -> list[str]:
    """Return one location or several as a list of texts."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    return list(map(restored_url, source))


def names(keyword: str, value: Any) -> tuple[str, ...]:
    """Return a list of names as a tuple. A lone str is one name."""
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    if isinstance(value, Iterable):
        found = tuple(value)
        if all(isinstance(name, str) for name in found):
            return found
    raise UsageError(f"{keyword} takes a name or a list of names, not {value!r}")
