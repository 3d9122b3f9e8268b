"""Refuses archives in which splits or masks would pass for classes, and names the patterns that may be meant."""

import posixpath
from collections.abc import Iterable

from anyrec.layouts.decide import AmbiguousError, listed, several_splits
from anyrec.storage.folder_names import annotations_among, image_root, mixed_splits, parent_of, subfolders

_AS_CLASSES = {"pattern": "{key}"}


def refuse_splits(paths: Iterable[str], where: str) -> None:
    """Raise if the members lie in the folders of several splits."""
    folders = subfolders(paths)
    for folder, names in folders.items():
        splits = mixed_splits(names)
        if not splits:
            continue
        parent = parent_of(folder)
        alike = [name for name in folders[parent] if splits[0] in folders.get(f"{parent}{name}/", ())]
        patterns = [f"{folder}{split}/{{key}}" for split in splits]
        if folder and annotations_among(alike):  # as in images/train and labels/train
            patterns[:0] = [f"{parent}{{field}}/{split}/{{key:long}}.*" for split in splits]
        elif folder and len(alike) > 1:  # as in cat/train and dog/train
            patterns[:0] = [f"{parent}{{group}}/{split}/{{key}}" for split in splits]
        raise several_splits(where, splits, [{"pattern": pattern} for pattern in patterns])


def refuse_masks(images: list[str], top: str, key: str, where: str) -> None:
    """Raise if some of the images below `top` are named like the masks of others. `key` is a pattern's part."""
    stems = {posixpath.splitext(path)[0] for path in images}
    if 4 * sum(f"{stem}_mask" in stems for stem in stems) > len(stems):
        choices = [{"pattern": top + key + "{field:_mask|}.*"}, _AS_CLASSES]
        raise AmbiguousError(f"{where}: the images that end in _mask may be the others' masks", choices)
    for folder, names in subfolders(images).items():
        annotations = annotations_among(names)
        if not annotations:
            continue
        above = top + "{group}/" if folder else top
        share_names = len(set(map(posixpath.basename, stems))) < len(stems)
        fields = "{field:" + "|".join(sorted(names)) + "}/"
        patterns = [fields + (f"{key}.*" if share_names else "{key:d}*")]
        patterns += [f"{name}/{{key}}" for name in sorted(names) if name not in annotations][:1]
        raise AmbiguousError(
            f"{where}: {listed(sorted(names))} are named like images and their labels, and not like classes",
            [*({"pattern": above + pattern} for pattern in patterns), _AS_CLASSES],
        )


def refuse_image_root(images: list[str], top: str, where: str) -> None:
    """Raise if one of the folders below `top` seems to hold the classes."""
    folders = subfolders(images)
    inner = image_root(folders.get("", ()), lambda name: f"{name}/" in folders)
    if inner:
        choices = [{"pattern": f"{top}{inner}/{{key}}"}, _AS_CLASSES]
        raise AmbiguousError(f"{where}: {top}{inner} seems to hold the classes, but images lie beside it", choices)
