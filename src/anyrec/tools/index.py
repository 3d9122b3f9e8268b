"""Builds the index that other tools need beside a data file."""

from pathlib import Path
from typing import Literal

from anyrec.errors import DataError, UsageError
from anyrec.formats.base import IndexReport
from anyrec.formats.registry import format_of, naming
from anyrec.metadata import SIDECAR_SUFFIX
from anyrec.storage.local import LocalFile


def index(data: Path, target: Path | None, keys: Literal["count", "id"] | None) -> IndexReport:
    """Write a file's index to `target`, or beside it. With `keys=None` the format chooses how to number."""
    file = LocalFile(data)
    file_format = format_of(file)
    if target is not None and _holds_data(target, data):
        raise UsageError(f"{target} cannot be the index; name a new file, or leave it out")
    return file_format.build_index(file, target, keys)


def _holds_data(target: Path, data: Path) -> bool:
    """Tell whether `target` is the data file, or another part of a dataset that is no index."""
    if not target.is_file():
        return False
    if target.samefile(data) or target.name.endswith(SIDECAR_SUFFIX) or target.name in naming().shared_sidecars:
        return True
    if naming().is_sidecar(target.name):
        return False
    try:
        format_of(LocalFile(target))
    except DataError:
        return False
    return True
