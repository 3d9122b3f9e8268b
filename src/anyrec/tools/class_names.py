"""Keeps the class numbers of a new dataset in line with those of earlier ones."""

import logging
import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from anyrec.errors import DataError, FormatError
from anyrec.formats.manifests import is_named_as_written, manifest_at, read_manifest
from anyrec.formats.registry import naming
from anyrec.metadata.manifest import Manifest
from anyrec.redaction import url_name
from anyrec.storage.filesystems import file_system, with_retries
from anyrec.storage.urls import is_url
from anyrec.writing.staging import Staging

log = logging.getLogger("anyrec")


def classes_to_extend(destination: str) -> tuple[str, ...]:
    """Return the class names of the dataset that is appended to."""
    Staging(Path(destination), naming()).settle()
    return _classes_in(manifest_at(destination))


def classes_at(location: str) -> tuple[str, ...]:
    """Return the class names of a dataset that must have some."""
    classes = _classes_in(read_manifest(location))
    if not classes:
        raise FormatError(
            f"{url_name(location)} has no class names to reuse; name a dataset that was packed from class folders"
        )
    return classes


def check_neighbours(destination: str, own: Sequence[str], classes: Sequence[str]) -> None:
    """Refuse classes that a dataset beside the destination numbers differently, unless it is among `own`.

    A split that lacks a class would otherwise shift every later label.
    """
    numbers = {name: number for number, name in enumerate(classes)}
    folder, own_name = os.path.split(destination)
    for neighbour in sorted(_names_in(folder)):
        if neighbour in own or neighbour.startswith(".") or not is_named_as_written(neighbour):
            continue
        location = os.path.join(folder, neighbour)
        shown = url_name(location)
        for number, name in enumerate(_classes_of_neighbour(location)):
            if name in numbers and name not in classes[number : number + 1]:  # two classes may have one name
                raise DataError(
                    f"the class {name!r} would be {numbers[name]} in {own_name}, but is {number} in {shown}. "
                    f"Pass classes_from= (--classes-from {shown}) to number alike, "
                    "or own_classes=True (--own-classes) to go on"
                )


def _classes_in(manifest: Manifest | None) -> tuple[str, ...]:
    if manifest is None:
        return ()
    return tuple(manifest.classes or ())


def _names_in(folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):  # the folder is yet to be made
        if not is_url(folder):
            return os.listdir(folder)
        system, path = file_system(folder)
        found = with_retries(folder, lambda: system.ls(path, detail=False))
        return [posixpath.basename(name.rstrip("/")) for name in found]
    return []


def _classes_of_neighbour(location: str) -> tuple[str, ...]:
    try:
        return _classes_in(manifest_at(location))
    except PermissionError:
        log.warning("the classes of %s cannot be compared, as access to it is denied", url_name(location))
        return ()
