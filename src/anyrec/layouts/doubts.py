"""Finds what speaks against the usual reading of a tree of files, and the patterns that may be meant instead."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from anyrec.keys import as_bytes
from anyrec.layouts.decide import listed
from anyrec.layouts.names import TRAINING, is_input_name, is_only_a_split, sounds_like_a_field, split_of, unlike_classes
from anyrec.layouts.patterns import SEPARATORS, Pairing, Pattern, as_literal, pairing, probed_rows
from anyrec.layouts.splits import subfolders
from anyrec.layouts.stems import stem_of

MAX_ENDINGS = 8
FEW_FOLDERS = 4  # are offered one by one
_ENDING = re.compile(r"(?:[-_ ][A-Za-z][A-Za-z0-9]*)+$")
_WORD = re.compile("[A-Za-z]{2}")
_CITYSCAPES = "_leftImg8bit"


def against_classes(paths: Sequence[str], others: Collection[str]) -> str:
    """Say why the first folders of these paths are not plainly their classes. `others` hold only other files."""
    folders = subfolders(paths)
    classes = folders[""]
    loose = next((path for path in paths if "/" not in path), None)
    if loose:
        return f"{loose} lies beside the folders, so they may be no classes"
    odd = unlike_classes(classes) or sorted(classes) * all(map(split_of, classes))
    if odd:
        return f"{listed(odd)} may be named for a field, a part or a split, and not for a class"
    inner = [name for name in sorted(classes) if f"{name}/" in folders]
    are_initials = len(inner) == len(classes) and max(map(len, classes)) == 1
    branches = [folder for folder, names in folders.items() if folder and len(names) > 1]
    if branches or are_initials:
        return f"the classes may be folders such as {inner[0]}, or those inside them"
    if others and min(others) < max(classes):
        return f"{min(others)} holds no samples, and would shift the labels if it counted as a class"
    if _only_sort(classes, paths):
        return f"{listed(sorted(classes))} may only sort the files, and be no classes"
    return ""


def _only_sort(folders: Collection[str], paths: Sequence[str]) -> bool:
    """Tell Cityscapes' cities, and folders that are named after their first file, as FFHQ's `01000/01000.png` is."""
    if stem_of(paths[0]).endswith(_CITYSCAPES):
        return True
    if not all(name.isdigit() and len(name) > 2 for name in folders):
        return False
    return set(map(stem_of, paths)) >= {f"{name}/{name}" for name in folders}


def against_one_split(others: Iterable[str]) -> str:
    """Say which of the files that are no samples seem to list several splits."""
    by_split = {split_of(name): name for name in (path.rpartition("/")[2] for path in others)}
    by_split.pop(None, None)
    if len(by_split) < 2:
        return ""
    return f"{listed(by_split.values())} may say which of its files are for training, and which are held out"


def holds_out(paths: Sequence[str]) -> bool:
    """Tell whether one of the first folders is named like a held-out split."""
    return any(is_only_a_split(name) and split_of(name) not in TRAINING for name in subfolders(paths).get("", ()))


def pairings(paths: Sequence[str]) -> list[Pairing]:
    """Return the patterns by which most of these files would be fields of the same samples."""
    probes = [paths[row] for row in probed_rows(len(paths)).tolist()]
    present = set(paths)

    def count_present(names: list[bytes]) -> int:
        return sum(name.decode(errors="surrogateescape") in present for name in names)

    stored = list(map(as_bytes, probes))
    found = (pairing(Pattern(text), stored, count_present) for text in _field_patterns(probes))
    return list(filter(None, found))


def _field_patterns(probes: Sequence[str]) -> Iterator[str]:
    matches = (_ENDING.search(stem_of(path).rpartition("/")[2]) for path in probes)
    endings = Counter(found[0] if found else "" for found in matches)
    common = sorted((ending for ending, count in endings.items() if count > 1), reverse=True)
    if 1 < len(common) <= MAX_ENDINGS:
        by_ending = "{key}{field:" + "|".join(common) + "}.*"
        yield from (by_ending, "*/" + by_ending)
    yield "{field:name}/{key:long}.*"
    yield "{field}/{key:name}.*"
    yield "{field}/{key:d}*"
    yield "{group:long}/{field:name}/{key:name}.*"
    yield "{key:long}/{field:name}.*"
    yield from ("{field:w}" + mark + "{key:name}.*" for mark in "_-")


def against_lone_files(found: Sequence[Pairing]) -> str:
    """Say which parts of the names seem to be fields. Classes such as `a` and `b` may have files of equal names."""
    for pairs in found:
        names = [name.strip(SEPARATORS) for name in pairs.fields]
        is_ending = "{key}{field" in pairs.pattern.text
        if not is_ending and not all(_WORD.search(name.rpartition("/")[2]) for name in names):
            continue
        originals = [name for name in names if name.rpartition("_")[0] not in names]  # no `blur_gamma` beside `blur`
        have_field_names = all(map(sounds_like_a_field, originals if len(originals) > 1 else names))
        if have_field_names or (is_ending and "" in names) or _differ_in_format(pairs.examples):
            return f"{listed(filter(None, names))} in its names may stand for the fields of one sample, or not"
    return ""


def _differ_in_format(examples: Mapping[bytes, Sequence[re.Match[bytes]]]) -> bool:
    """Tell whether each field has one suffix, and not all the same, as photos and their masks do."""
    suffixes = [{found.string.rpartition(b".")[2] for found in matches} for matches in examples.values()]
    return all(len(own) == 1 for own in suffixes) and len(set.union(*suffixes)) > 1


def class_patterns(paths: Sequence[str]) -> list[str]:
    """Return the patterns that take the folders for classes or for nothing, the likeliest first."""
    folders = subfolders(paths)
    names = folders.get("", set())
    without_labels = ["{key:long}.*"]
    if not names:
        return without_labels
    with_labels = ["{label}/{key}"]
    inner = {name for folder, own in folders.items() if folder and len(own) > 1 for name in own}
    if inner or max(map(len, names)) == 1:
        # Of two levels of ids, such as a speaker's and a recording's, the outer one is the likelier class.
        with_labels.insert(all(map(str.isdigit, names | inner)), "{label:long}/{key}")
    sizes = Counter(path.partition("/")[0] for path in paths if "/" in path)
    apart = [f"{as_literal(name)}/{{key}}" for name, _ in sizes.most_common(2)]
    inputs = [f"{{key}}/{name}/*" for name in sorted(inner) if is_input_name(name)]
    odd = unlike_classes(names)
    if len(odd) == len(names) or all(map(split_of, names)) or _only_sort(names, paths):
        return without_labels + apart + with_labels
    if odd and len(names) <= FEW_FOLDERS:
        return apart + with_labels + without_labels
    return inputs + with_labels + without_labels
