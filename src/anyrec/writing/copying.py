"""Reads a source's samples in order to write them elsewhere, or to add to them."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from anyrec.codecs.recordings import DECODERS, ONLY_A_PATH, file_in
from anyrec.errors import DataError, UsageError
from anyrec.layouts.names import MAIN_LABEL
from anyrec.metadata import Manifest
from anyrec.roles import joined
from anyrec.schema import Absent, Array, Field, Key, Kind, Lazy, roles_of
from anyrec.sources.base import Source, each_or_error, in_steps, windows
from anyrec.sources.joins import classes_agree
from anyrec.sources.options import declared_recordings
from anyrec.sources.views import Extended
from anyrec.storage.naming import Naming
from anyrec.threads import SERIAL, Pool
from anyrec.writing.draft import DatasetInfo, batch_size
from anyrec.writing.samples import Samples, with_ints
from anyrec.writing.values import is_hugging_face, storable


def stored_kinds(source: Source) -> dict[str, Kind]:
    """Return the kinds that a writer could not tell from a field's first value."""
    return {name: field.kind for name, field in source.schema.items() if field.kind == "object"}


def with_gaps_as_objects(source: Source) -> tuple[Source, list[str]]:
    """Return the fields that some samples lack too. Only a field of objects can store that, and images are none."""
    gaps = [name for name, field in source.schema.items() if field.optional and _has_gap(source, name)]
    roles = {name: field.role for name, field in source.schema.items() if field.role in DECODERS}
    # With a role, the Hub's dicts are stored as the files that they hold, as its images are.
    fields = {name: Field("bytes", role=roles[name]) for name in declared_recordings(source) if name in roles}
    fields |= {name: Field("object", role=roles.get(name)) for name in gaps if source.schema[name].kind != "picture"}
    if fields:
        source = Extended(source, {}, fields, source.info)
    return source, gaps


def _has_gap(source: Source, name: str) -> bool:
    for part in in_steps(range(len(source)), batch_size(source.cost.sample_bytes)):
        values = each_or_error(lambda some: list(source.fetch(some, [name], SERIAL)[name]), part)
        if any(value is Absent.FIELD for value in values):
            return True
    return False


def stored_window(source: Source, positions: Array, pool: Pool) -> Samples:
    """Return these samples as they are stored, with their keys if the source has any."""
    columns = source.fetch(positions, None, pool)
    for name, column in columns.items():
        if isinstance(column, list) and dict in set(map(type, column)):
            columns[name] = _without_file_dicts(source, name, column)
        elif name in source.schema and source.schema[name].kind != "number":
            columns[name] = with_ints(column)
    keys: list[Key | None] = [None] * len(positions)
    if source.info.keyed:
        keys = list(map(source.key, positions.tolist()))
    return Samples(columns, keys, [None] * len(positions))


def _without_file_dicts(source: Source, name: str, column: list[Any]) -> list[Any]:
    """Refuse a dict that names a file, which the writer would read. A dataset must not make it read local files."""
    if name in stored_kinds(source) or not any(map(is_hugging_face, column)):
        return column
    if name not in declared_recordings(source):
        raise DataError(
            f"{source.info.name}: the field {name!r} holds a dict in only some samples; choose with --fields"
        )
    if any(isinstance(file_in(value), Lazy) for value in column):
        raise DataError(f"{source.info.name}: {ONLY_A_PATH}")
    return list(map(file_in, column))


def stored_batches(source: Source, start: int, index_keys: Iterator[int | None]) -> Iterator[Samples]:
    """Yield the samples of one file that anyrec wrote, with their numbers where it has an index."""
    size = batch_size(source.cost.sample_bytes)
    numbers = islice(index_keys, start, None)
    with Pool() as pool:
        for window in windows(source, start):
            samples = replace(stored_window(source, window, pool), numbers=[next(numbers) for _ in window])
            yield from (samples[at : at + size] for at in range(0, len(samples), size))


def link_target(path: Path, naming: Naming) -> Path:
    """Return the dataset that a link leads to. A database's folder may be real while its data file is a link."""
    for name in naming.folder_data:
        data = path / name
        if data.is_symlink():
            target = Path(os.path.realpath(data))
            if target.name != name:
                raise UsageError(f"{data} leads to {target}, which is no {name}; convert it, and append to that")
            return target.parent
    if path.is_symlink():
        return Path(os.path.realpath(path))
    return path


def appendable_manifest(old: Source, path: Path, dialect: str | None) -> Manifest:
    """Return the manifest of the dataset at `path`, or raise if samples in this dialect cannot be added to it."""
    manifest = old.info.manifest
    if manifest is None or manifest.shard:
        raise UsageError(f"{path} is no single dataset that anyrec wrote; use `anyrec convert OLD NEW DEST` instead")
    if dialect not in (None, manifest.dialect):
        raise UsageError(f"{path} is in the dialect {manifest.dialect}, not {dialect}")
    return manifest


def joined_info(old: Source, path: Path, new: DatasetInfo) -> DatasetInfo:
    """Return what describes the old and the new samples together, or raise if their classes disagree."""
    old_classes = old.info.classes or []
    new_classes = new.classes or []
    if new_classes and old_classes and not classes_agree(new_classes, old_classes):
        raise DataError(f"{path} numbers its classes differently: {old_classes[:10]}, not {new_classes[:10]}")
    if new_classes and not old_classes and MAIN_LABEL in old.schema:
        raise DataError(f"{path} has labels without class names, to which the new names would be applied")
    for name in (new.features.keys() & old.info.features.keys()) - {MAIN_LABEL}:
        if new.features[name] != old.info.features[name]:
            raise DataError(f"{path} declares {name!r} differently, as with other class names; convert both anew")
    roles = roles_of(old.schema)
    roles |= {name: joined(name, [role, roles.get(name)]) or role for name, role in new.roles.items()}
    return replace(
        new,
        classes=max(new_classes, old_classes, key=len) or None,
        roles=roles,
        kinds=stored_kinds(old),
        features={**new.features, **old.info.features},
        copied=len(old),
    )


def check_label(label: object, class_count: int) -> None:
    """Refuse a label that lies beyond the dataset's classes."""
    try:
        label = storable(label)
    except Exception:
        return  # the draft refuses it, and says why
    if isinstance(label, int | np.integer) and label >= class_count:
        raise DataError(f"the label {label} is none of the {class_count} classes of the dataset that it is added to")
