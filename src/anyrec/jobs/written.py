"""Looks at datasets that anyrec wrote earlier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anyrec.containers.sniff import container_of
from anyrec.dialects.own import ledger_of
from anyrec.errors import DataError, FormatError, NotFoundError, UsageError
from anyrec.storage.places import data_files
from anyrec.writing.staging import Staging

SUFFIXES = (".lmdb", ".rec", ".h5", ".hdf5", ".mat")


def manifest_at(location: str) -> dict[str, Any] | None:
    """None where there is no sound dataset of anyrec's. Of a sharded one, the first shard's."""
    try:
        ledger = ledger_of(container_of(data_files(location)[0][0]))
    except (DataError, NotFoundError, UsageError):
        return None
    return None if ledger is None else ledger.manifest


def classes_to_extend(destination: str) -> tuple[str, ...]:
    Staging(Path(destination)).settle()
    return tuple((manifest_at(destination) or {}).get("classes") or ())


def classes_at(location: str) -> tuple[str, ...]:
    ledger = ledger_of(container_of(data_files(location)[0][0]))
    if ledger is None or not ledger.manifest["classes"]:
        raise FormatError(f"{location} has no class names to reuse; name a dataset that was packed from class folders")
    return tuple(ledger.manifest["classes"])


def check_neighbours(destination: Path, own: Sequence[str], classes: Sequence[str]) -> None:
    """A split that lacks a class would otherwise shift every later label."""
    numbers = {name: number for number, name in enumerate(classes)}
    for path in sorted(destination.parent.glob("[!.]*")):
        if path.suffix.lower() in SUFFIXES and path.name not in own and (manifest := manifest_at(str(path))):
            for number, name in enumerate(manifest["classes"] or ()):
                if numbers.get(name, number) != number:
                    raise DataError(
                        f"the class {name!r} would be {numbers[name]} in {destination.name}, but is {number} in "
                        f"{path}. "
                        f"Pass --classes-from {path} to number alike, or --own-classes to go on"
                    )
