"""Builds a RecordIO file's index, and checks one against its data."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from anyrec.codecs import irheader
from anyrec.errors import DataError, UsageError, wrap_os_errors
from anyrec.formats.base import IndexReport
from anyrec.formats.recordio.frames import HEAD, AllRecords, scan
from anyrec.formats.recordio.idx import format_index, parse_index
from anyrec.formats.recordio.insightface import are_unique, keys_from_ids
from anyrec.formats.recordio.reader import RecordIO, index_name
from anyrec.keys import Keys, NumberKeys
from anyrec.metadata import Metadata
from anyrec.schema import Array
from anyrec.storage.durable import replacing, sync
from anyrec.storage.file import File


def build_index(file: File, target: Path | None, keys: str | None) -> IndexReport:
    """Write the index to `target`, or beside the file.

    `keys` is "count", "id", or None to take ids only where counting would break an InsightFace file.
    """
    record = Path(file.location)
    target = target or record.with_name(index_name(record.name))
    if target.is_dir():
        raise UsageError(f"{target} cannot be the index; name a new file, such as {index_name(record.name)}")
    found = scan(file)
    sizes = np.diff(found.offsets, append=file.size)
    if keys == "id" and (not are_unique(found.ids) or (sizes < HEAD.size + irheader.HEADER.size).any()):
        raise DataError(f"{file.name}: not every record has an IRHeader with an id of its own; use --keys count")
    if keys is None and len(keys_from_ids(file, found)):
        keys = "id"
    numbers = found.ids if keys == "id" else np.arange(len(found.offsets))
    old_index = None
    with wrap_os_errors(target), replacing(target) as stream:
        stream.writelines(format_index(numbers, found.offsets))
        stream.flush()
        if target.exists() and not filecmp.cmp(stream.name, target, shallow=False):
            old_index = str(_keep_copy(target))
    return IndexReport(str(target), len(found.offsets), keys or "count", old_index)


def _keep_copy(index: Path) -> Path:
    """Copy an index to the first free name of `.old`, `.old2` and so on."""
    copy = Path(f"{index}.old")
    number = 1
    while os.path.lexists(copy):
        number += 1
        copy = Path(f"{index}.old{number}")
    shutil.copy2(index, copy)
    sync(copy)
    return copy


def index_against_data(records: RecordIO) -> Iterator[str]:
    """Describe each way in which the file's own index does not fit its records."""
    found = scan(records.file)
    metadata = Metadata.beside(records.file)
    if records.index is None:
        if metadata is not None:
            yield f"{records.file.name} has lost its index, which MXNet needs; rebuild it with `anyrec index --keys id`"
        return
    keys, offsets = parse_index(records.index)
    starts_record = np.isin(offsets, found.offsets)
    for row in np.flatnonzero(~starts_record).tolist():
        yield f"{records.index.name}, key {keys[row]!r}: no record starts at offset {offsets[row]}"
    if metadata is None or not metadata.manifest.is_native or not starts_record.all():
        return
    if len(offsets) != len(metadata) or not _lists_every_record(keys, offsets, found):
        yield f"{records.index.name} would mislead MXNet: it is stale or cut. Run `anyrec index --keys id`"


def _lists_every_record(keys: Keys, offsets: Array, found: AllRecords) -> bool:
    """Tell whether the index names the records in file order, by their ids or by counting."""
    if not isinstance(keys, NumberKeys) or not np.array_equal(offsets, found.offsets):
        return False
    are_ids = np.array_equal(keys.numbers, found.ids.astype(np.int64))
    return are_ids or np.array_equal(keys.numbers, np.arange(len(offsets)))
