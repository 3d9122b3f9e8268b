"""Works out from the names of an archive's members which of them make a sample."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from anyrec.errors import DataError, FormatError
from anyrec.formats.shared.archive_doubts import refuse_image_root, refuse_masks, refuse_splits
from anyrec.formats.shared.class_folders import labels_of
from anyrec.formats.template_inference import infer_pattern
from anyrec.layouts.decide import ChoiceError
from anyrec.layouts.templates import MAX_FIELDS, names_of
from anyrec.schema import Array
from anyrec.storage.folder_names import annotations_among, parent_of, subfolders
from anyrec.storage.folders import is_image
from anyrec.storage.splits import split_of

Layout = dict[str, Array]  # has a `pattern`, or `classes`, or else a template of the files that share a stem

_NOTE = re.compile(
    r"(?:.*/)?(?:readme|licen[cs]e|copying|citation|__\w+__|thumbs|desktop)(?:\.(?:txt|md|rst|html|pdf|cff|db|ini))?",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r".*\d.*\.")
_WORD_AND_NUMBER = re.compile(r"[a-z_]+\d+\.", re.IGNORECASE)
_RECORDING = re.compile(r"wav|flac|mp[34]|ogg|opus|m4a|webm|avi|mkv|mov")


def is_note(path: str) -> bool:
    """Tell whether a member is named like a README or a licence."""
    return bool(_NOTE.fullmatch(path))


def layout_of(names: Sequence[str], pattern: str | None, where: str, *, keeps_top_folder: bool) -> Layout:
    """Return the samples among all members, or among those in the folder that a pattern such as `a/{key}` names."""
    start = (pattern or "").removesuffix("{key}")
    paths = _without_notes({row: path for row, path in enumerate(names) if path.startswith(start)})
    if not paths:
        raise DataError(f"{where} holds no samples{start and ' in ' + start}")
    if pattern != "{key}":
        refuse_splits(paths.values(), where)
    top = _top_folder(_without_strays(list(paths.values())))
    below = {row: path.removeprefix(top) for row, path in paths.items() if path.startswith(top)}
    images = {row: path for row, path in below.items() if is_image(path)}
    stems = _stems(below)
    has_dotted_keys = _has_dotted_keys(stems.values())
    key = "{key:long}" if has_dotted_keys else "{key}"
    has_companions = len(set(stems.values())) < 0.75 * len(below)
    if not has_companions and pattern != "{key}":
        if _has_field_folders(list(below.values()), where):
            return {"pattern": np.array([f"{top}{{field}}/{key}.*"])}
        refuse_masks(list(images.values()), top, key, where)
    is_flat = not (has_dotted_keys or any("/" in path for path in images.values()) or _is_a_class(names, start, top))
    if has_companions or is_flat or 2 * len(images) < len(below):
        return _grouped(below, stems, top if keeps_top_folder else "", where)
    return _in_classes(names, sorted(images, key=images.__getitem__), pattern, where)


def _in_classes(names: Sequence[str], rows: list[int], pattern: str | None, where: str) -> Layout:
    """Return these images, with their first folders as classes."""
    top = _top_folder([names[row] for row in rows])
    start = (pattern or "").removesuffix("{key}")
    if _is_a_class(names, start, top):
        top = parent_of(top)
    training = _training_classes(names, start, top)
    keys = [names[row].removeprefix(top) for row in rows]
    if pattern != "{key}":
        refuse_image_root(keys, top, where)
    own = {key.partition("/")[0] for key in keys if "/" in key}
    classes = sorted(own)
    if not own.isdisjoint(training):
        classes = training + sorted(own.difference(training))
    table = names_of(keys)
    return {"rows": np.array(rows), "blob": table.blob, "bounds": table.bounds} | labels_of(keys, where, classes)


def _without_notes(paths: dict[int, str]) -> dict[int, str]:
    """`license.txt` is no note beside `license.jpg`."""
    notes = {row for row, path in paths.items() if is_note(path)}
    if not notes:
        return paths
    stems = {_first_stem(path) for row, path in paths.items() if row not in notes}
    return {row: path for row, path in paths.items() if row not in notes or _first_stem(path) in stems}


def _without_strays(paths: list[str]) -> list[str]:
    """Leave out the lists and documents that lie beside or above a set of images."""
    images = list(filter(is_image, paths))
    if 2 * len(images) < len(paths):
        return paths
    names = {_first_stem(posixpath.basename(path)) for path in images}
    others = [path for path in paths if not is_image(path) and _first_stem(posixpath.basename(path)) in names]
    if 4 * len(others) < len(images):
        return images
    return images + others


def _top_folder(paths: list[str]) -> str:
    common = posixpath.commonprefix(paths)
    return common[: common.rfind("/") + 1]


def _first_stem(path: str) -> str:
    dot = path.find(".", path.rfind("/") + 1)
    return path if dot < 0 else path[:dot]


def _stems(paths: dict[int, str]) -> dict[int, str]:
    """Cut each path at its name's first dot, as in `7.seg.png`, unless the dots are part of the name: `cat.7.jpg`."""
    stems = {row: _first_stem(path) for row, path in paths.items()}
    dotted = defaultdict(list)
    for row, path in paths.items():
        suffix = path[len(stems[row]) + 1 :]
        if "." in suffix:
            dotted[suffix].append(row)
    files = Counter(stems.values())
    numbered = {suffix: rows for suffix, rows in dotted.items() if _NUMBERED.match(suffix)}
    numbers_are_names = bool(numbered) and not _are_numbered_fields(numbered, stems, paths)
    for suffix, rows in dotted.items():
        is_on_all = len(rows) == len(files) and not is_image(suffix)
        is_field = is_on_all or any(files[stems[row]] > 1 for row in rows)
        if not is_field or " " in suffix or (numbers_are_names and suffix in numbered):
            stems |= {row: paths[row].rpartition(".")[0] for row in rows}
    return stems


def _are_numbered_fields(numbered: dict[str, list[int]], stems: dict[int, str], paths: dict[int, str]) -> bool:
    """Tell whether these suffixes are fields, as `cam0.jpg` and `cam1.jpg` are, or number the samples."""
    rows = [row for found in numbered.values() for row in found]
    owners = {stems[row] for row in rows}
    plain = {path.rpartition(".")[0] for path in paths.values() if not is_image(path)}
    if owners <= plain:  # each has a companion, such as its label
        return True
    if len(rows) == len(numbered):
        return False
    if all(_WORD_AND_NUMBER.match(suffix) and 2 * len(found) > len(owners) for suffix, found in numbered.items()):
        return True
    is_in_classes = all(map(is_image, paths.values())) and len({posixpath.dirname(owner) for owner in owners}) > 1
    return len(numbered) <= len(owners) and not is_in_classes


def _has_dotted_keys(stems: Iterable[str]) -> bool:
    return any("." in posixpath.basename(stem) for stem in stems)


def _has_field_folders(paths: list[str], where: str) -> bool:
    """Tell whether folders such as `images` and `masks` are fields. Single letters are classes."""
    by_folder = defaultdict(set)
    for folder, _, name in (path.partition("/") for path in paths if "/" in path):
        by_folder[folder].add(posixpath.splitext(name)[0])
    if len(by_folder) < 2 or min(map(len, by_folder)) < 2:
        return False
    with_images = {path.partition("/")[0] for path in paths if is_image(path)}
    if with_images and by_folder.keys() - with_images:
        most = max(by_folder.values(), key=len)
        # A few files that are named like no others are lists of them.
        paired = [names for names in by_folder.values() if names & most or 4 * len(names) >= len(most)]
        are_alike = len(paired) > 1 and all(names == most for names in paired)
        if are_alike or (annotations_among(by_folder) and all(names <= most for names in paired)):
            return True
    try:
        pattern = infer_pattern(names_of(paths), where)
    except ChoiceError:
        return False
    return bool(pattern and pattern.startswith("{field}/"))


def _is_a_class(names: Sequence[str], start: str, top: str) -> bool:
    """Tell whether the folder that holds a whole split is one of several that training has there."""
    classes = _training_classes(names, start, parent_of(top))
    return len(classes) > 1 and posixpath.basename(top[:-1]) in classes


def _training_classes(names: Sequence[str], start: str, top: str) -> list[str]:
    """Return the training split's folders at the place of `top`, so that the split in `start` numbers them alike."""
    split = posixpath.basename(start[:-1])
    if not split_of(split) or not top.startswith(start):
        return []
    parent = parent_of(start)
    folders = subfolders(filter(is_image, names))
    for sibling in sorted(folders.get(parent, ())):
        if split_of(sibling) == "train" and sibling != split:
            return sorted(folders.get(parent + top.removeprefix(parent).replace(split, sibling), ()))
    return []


def _grouped(paths: dict[int, str], stems: dict[int, str], top: str, where: str) -> Layout:
    """Return the template of the files that share a stem, in the archive's order. A sample's picture is `image`."""
    samples: dict[str, dict[str, int]] = {}
    for row, path in paths.items():
        sample = samples.setdefault(top + stems[row], {})
        suffix = path[len(stems[row]) + 1 :].lower()
        if suffix in sample:
            raise DataError(f"{where} holds {path} twice")
        sample[suffix] = row
    counts = Counter(suffix for sample in samples.values() for suffix in sample)
    pictures = sorted((suffix for suffix in counts if "." not in suffix and is_image(f".{suffix}")), key=_photo_first)
    for sample in samples.values():
        main = next((suffix for suffix in pictures if suffix in sample), None)
        if main:
            sample["image"] = sample.pop(main)
    counts = Counter(suffix for sample in samples.values() for suffix in sample)
    if len(counts) > MAX_FIELDS:
        raise FormatError(f"{where}: its files have over {MAX_FIELDS} suffixes; say what they mean with pattern=")
    common = {suffix for suffix, count in counts.items() if 4 * count >= max(counts.values())}
    if any(map(_RECORDING.fullmatch, common)):  # one in another format is a sample too
        common.update(filter(_RECORDING.fullmatch, counts))
    samples = {stem: sample for stem, sample in samples.items() if not common.isdisjoint(sample)}
    fields = sorted(
        {suffix for sample in samples.values() for suffix in sample}, key=lambda name: (name != "image", name)
    )
    keys = names_of(list(samples))
    return {
        "texts": np.array(["{key}.{field:name}", *fields]),
        "blob": keys.blob,
        "bounds": keys.bounds,
        "rows": np.array([[sample.get(suffix, -1) for sample in samples.values()] for suffix in fields], np.int64),
    }


def _photo_first(suffix: str) -> tuple[bool, str]:
    return not suffix.startswith("j"), suffix
