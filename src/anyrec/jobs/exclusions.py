"""The lists of samples that `convert` leaves out."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import DataError, UsageError, wrap_os_errors, wrap_parse_errors
from anyrec.jobs.arguments import absolute_path, named
from anyrec.keys import printable
from anyrec.schema import Array, Key
from anyrec.sources.base import Source
from anyrec.sources.sameness import files_fingerprint

_GIVEN = "exclude="


class Exclusions(NamedTuple):
    """Samples to leave out, and what is known of the dataset that they were found in."""

    name: str  # the file's path, or else the keyword
    samples: list[tuple[Key, int | None]]  # each key, with its position if that is known
    total: int | None = None  # the number of samples in that dataset
    fingerprint: str | None = None


def _from_file(path: Path) -> Exclusions:
    """Read the JSON of `audit` or `verify`, or a file with one key per line."""
    with wrap_parse_errors(str(path)), wrap_os_errors(path):
        text = path.read_text("utf-8-sig")
        if text.lstrip().startswith("{"):
            return _from_report(str(path), json.loads(text))
    keys = list(filter(None, map(str.strip, text.splitlines())))
    if not keys:
        raise DataError(f"{path} is empty; write the list again, or leave out exclude= (--exclude)")
    return _from_report(str(path), {"exclude": keys})


def given_exclusions(exclude: object) -> Exclusions:
    """Return what a file, a report, its parsed JSON or a list of keys excludes."""
    if isinstance(exclude, str | os.PathLike):
        return _from_file(absolute_path(exclude, named("exclude")))
    if is_dataclass(exclude):
        exclude = vars(exclude)
    if isinstance(exclude, Iterable) and not isinstance(exclude, Mapping | bytes):
        exclude = {"exclude": exclude}
    if not isinstance(exclude, Mapping) or "exclude" not in exclude:
        raise UsageError(f"{_GIVEN} takes a path, the report of `audit` or `verify`, or a list of keys")
    return _from_report(_GIVEN, exclude)


def _from_report(name: str, report: Mapping[str, Any]) -> Exclusions:
    samples = [_sample(name, entry) for entry in report["exclude"]]
    total = report.get("count", report.get("checked"))
    return Exclusions(name, samples, total, report.get("fingerprint"))


def _sample(name: str, entry: Any) -> tuple[Key, int | None]:
    key = entry
    position = None
    if isinstance(entry, Mapping):
        key = entry.get("key")
        if "position" in entry:
            position = int(entry["position"])
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, bool) or not isinstance(key, int | str | bytes):
        raise UsageError(f"{name} lists {entry!r}, which is no key")
    return key, position


def not_excluded(source: Source, exclusions: Exclusions) -> Array:
    """Return the positions that remain."""
    _check_is_about(source, exclusions)
    kept = np.ones(len(source), bool)
    for key, position in exclusions.samples:
        if position is not None and 0 <= position < len(source) and printable(source.key(position)) == key:
            kept[position] = False
            continue
        found = source.find(key)
        if len(found) != 1:
            raise UsageError(
                f"{exclusions.name} excludes the key {key!r}, which names {len(found)} samples here; "
                "is it another dataset's list?"
            )
        kept[found] = False
    return np.flatnonzero(kept)


def _check_is_about(source: Source, exclusions: Exclusions) -> None:
    """In another dataset, or in this one after it was written anew, the same keys may name other samples."""
    name = exclusions.name
    advice = "run `anyrec verify` or `anyrec audit` on this dataset, or list the keys one per line"
    if exclusions.total not in (None, len(source)):
        raise UsageError(f"{name} is about {exclusions.total} samples, not these {len(source)}; {advice}")
    if exclusions.fingerprint not in (None, files_fingerprint(source)):
        raise UsageError(f"{name} is about another dataset, split or version than {source.info.name}; {advice}")
