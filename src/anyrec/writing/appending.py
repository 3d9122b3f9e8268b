"""The checks before new samples are added to a dataset."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from anyrec.errors import DataError, UsageError
from anyrec.metadata.manifest import Manifest
from anyrec.roles import joined
from anyrec.schema import roles_of
from anyrec.sources.base import Source
from anyrec.sources.joins import classes_agree
from anyrec.storage.naming import Naming
from anyrec.writing.copying import stored_kinds
from anyrec.writing.draft import DatasetInfo
from anyrec.writing.values import storable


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
    if new_classes and not old_classes and "label" in old.schema:
        raise DataError(f"{path} has labels without class names, to which the new names would be applied")
    for name in (new.features.keys() & old.info.features.keys()) - {"label"}:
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
