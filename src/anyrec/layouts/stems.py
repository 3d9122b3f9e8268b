"""Groups files that share a stem, as WebDataset does, and names their fields by their suffixes."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from anyrec.layouts.names import DOCUMENT_SUFFIXES, SOUND_SUFFIXES, VIDEO_SUFFIXES, is_image
from anyrec.schema import IMAGE_SUFFIXES

Paths = Mapping[int, str]  # by row
FieldRows = dict[str, int]  # a row for each field

ARCHIVES = (".zip", ".tar", ".tgz")
MAX_NAMED = 100  # of the files that are no samples
FEW_IN_A_FOLDER = 12  # more are named by their folder

_DIGIT = re.compile(r"\d")
_ARCHIVE = re.compile(r"\.(?:zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
_JPEG = ("jpg", "jpeg", "jpe", "jfif")
_MEDIA = {"image": IMAGE_SUFFIXES, "video": VIDEO_SUFFIXES, "audio": SOUND_SUFFIXES}


class Mains(NamedTuple):
    """The files that make samples. Any other file belongs to one of them, or to none."""

    kind: str | None  # "image", "video" or "audio"
    paths: dict[int, str]


class ByStem(NamedTuple):
    """Samples of files, in the order of their first rows."""

    stems: list[str]
    samples: list[FieldRows]
    doubt: str = ""
    has_twins: bool = False  # whether a sample has two pictures that differ only in their suffixes


def mains_of(paths: Paths) -> Mains:
    """Return the pictures, as ImageFolder does; else the recordings; else all but documents; else all."""
    for kind, suffixes in _MEDIA.items():
        found = {row: path for row, path in paths.items() if path.lower().endswith(suffixes)}
        if found:
            return Mains(kind, found)
    others = {row: path for row, path in paths.items() if not path.lower().endswith(DOCUMENT_SUFFIXES)}
    return Mains(None, others or dict(paths))


def archives_among(paths: Sequence[str]) -> list[int]:
    """Return the rows of the archives that hold the samples. Beside more pictures, or as their fields, they do not."""
    rows = [row for row, path in enumerate(paths) if _ARCHIVE.search(path)]
    if not rows:
        return []
    mains = mains_of(dict(enumerate(paths)))
    return rows * (mains.kind is None or len(mains.paths) < len(rows))


def archive_folder(path: str) -> str:
    """Return the folder that an archive stands for."""
    return _ARCHIVE.sub("", path)


def top_folder(paths: Iterable[str]) -> str:
    """Return the deepest folder that holds all these paths. It is "", or ends in a slash."""
    common = posixpath.commonprefix(list(paths))
    return common[: common.rfind("/") + 1]


def summarised(paths: list[str], top: str = "") -> Iterator[str]:
    """Name a few files themselves, and many by their folder."""
    by_folder = defaultdict(list)
    for path in paths:
        folder, slash, _ = path.removeprefix(top).partition("/")
        by_folder[top + folder + slash if slash else top].append(path)
    for folder, own in sorted(by_folder.items()):
        if len(own) <= FEW_IN_A_FOLDER:
            yield from own
        elif folder != top and len(by_folder) == 1:
            yield from summarised(own, folder)
        else:
            yield f"{len(own):,} files such as {own[0]}"


def stem_of(path: str) -> str:
    """Return a path without its suffix. `.nii.gz` is one, and so is the `.jpg.json` of a picture's notes."""
    stem, dot, suffix = path.rpartition(".")
    if not dot or "/" in suffix:
        return path
    if suffix == "gz" or ("." in stem and is_image(stem) and not is_image(path)):
        return stem_of(stem)
    return stem


def stems_of(paths: Paths) -> dict[int, str]:
    """Return the stem of each row."""
    return dict(zip(paths, map(stem_of, paths.values()), strict=True))


def _first_stem(path: str) -> str:
    dot = path.find(".", path.rfind("/") + 1)
    if dot < 0:
        return path
    return path[:dot]


def grouped(paths: Paths, stems: Paths, mains: Mains, *, cuts_at_last_dot: bool = False) -> ByStem:
    """Return the samples that these files make. A file that shares its stem with no main file is in none."""
    doubt = ""
    if not cuts_at_last_dot:
        stems, doubt = _by_first_dot(paths, stems, mains)
    plain = _one_picture_each(paths, stems, mains)
    if plain:
        return ByStem(list(plain), list(plain.values()), doubt)
    files: dict[str, list[tuple[str, int]]] = defaultdict(list)
    for row, path in paths.items():
        files[stems[row]].append((path[len(stems[row]) + 1 :].lower(), row))
    kept = _with_orphans(files, {stems[row] for row in mains.paths})
    if mains.kind is None:
        return ByStem(list(kept), list(map(dict, kept.values())), doubt)
    return _with_media_named(kept, mains, doubt, may_pair=not cuts_at_last_dot)


def _one_picture_each(paths: Paths, stems: Paths, mains: Mains) -> dict[str, FieldRows]:
    """Return the samples by stem in the usual case, in which each has one picture and its fields need no thought."""
    samples = {stems[row]: {"image": row} for row in mains.paths}
    if mains.kind != "image" or len(samples) < len(mains.paths):
        return {}
    if len(samples) == len(paths):
        return samples
    for row, stem in stems.items():
        suffix = paths[row][len(stem) + 1 :]
        if row in mains.paths:
            if "." in suffix:
                return {}
        elif stem in samples:
            samples[stem][suffix.lower()] = row
        elif _DIGIT.search(stem.rpartition("/")[2]):  # it may have lost its picture
            return {}
    return {stem: samples[stem] for stem in stems.values() if stem in samples}


def _by_first_dot(paths: Paths, stems: Paths, mains: Mains) -> tuple[Paths, str]:
    """Cut names at their first dot where the rest names a field, as in `7.seg.png`, and not in `cat.7.jpg`."""
    firsts = {row: _first_stem(stem) for row, stem in stems.items() if "." in stem and "." in stem.rpartition("/")[2]}
    if not firsts:
        return stems, ""
    owners = Counter(firsts.get(row, stem) for row, stem in stems.items())
    by_suffix = defaultdict(list)
    for row, first in firsts.items():
        by_suffix[paths[row][len(first) + 1 :]].append(row)
    has_companion = {
        stem for row, stem in stems.items() if row not in firsts and not (mains.kind and row in mains.paths)
    }
    stems = dict(stems)
    doubt = ""
    for suffix, rows in by_suffix.items():
        if not any(owners[firsts[row]] > 1 for row in rows) and (len(rows) < len(owners) or is_image(suffix)):
            continue
        is_sure = all(firsts[row] in has_companion or row not in mains.paths for row in rows)
        is_word = suffix[0].isalpha() and " " not in suffix
        if not is_sure and (len(rows) < min(2, len(owners)) or not _may_be_field(rows, firsts, is_word, owners)):
            continue
        if not is_sure and not (is_word and len(rows) == len(owners)):
            doubt = f"{paths[rows[0]]} may be a sample, or the field {suffix!r} of one"
        stems |= {row: firsts[row] for row in rows}
    return stems, doubt


def _may_be_field(rows: list[int], firsts: dict[int, str], is_word: bool, owners: Counter[str]) -> bool:
    """A number after a dot counts the samples of a word or of a class, as in `cat.7.jpg` and `ant/a1.0.jpg`."""
    names = [firsts[row].rpartition("/") for row in rows]
    if is_word:
        return len(owners) > 1 or bool(_DIGIT.search(names[0][2]))
    is_in_classes = len({owner.rpartition("/")[0] for owner in owners}) > 1
    return not is_in_classes and all(_DIGIT.search(name) for _, _, name in names)


def _with_orphans(files: Mapping[str, list[tuple[str, int]]], stems: set[str]) -> dict[str, list[tuple[str, int]]]:
    """Keep the groups of these stems, and numbered ones beside them that have lost their main file."""
    suffixes = {(stem.rpartition("/")[0], suffix) for stem in stems for suffix, _ in files[stem]}

    def is_sample(stem: str) -> bool:
        folder, _, name = stem.rpartition("/")
        return bool(_DIGIT.search(name)) and all((folder, suffix) in suffixes for suffix, _ in files[stem])

    return {stem: own for stem, own in files.items() if stem in stems or is_sample(stem)}


def _with_media_named(
    files: Mapping[str, list[tuple[str, int]]], mains: Mains, doubt: str, *, may_pair: bool
) -> ByStem:
    """Give each sample's picture or recording one name, whatever its format."""
    plain = {stem: [(s, row) for s, row in own if row in mains.paths and "." not in s] for stem, own in files.items()}
    twins = [own for own in plain.values() if len(own) > 1]
    suffixes = {suffix for own in plain.values() for suffix, _ in own}
    if may_pair and twins and all(len(own) > 1 for own in files.values()):
        renamed = dict.fromkeys(suffixes.intersection(_JPEG), "image")
        samples = [{renamed.get(suffix, suffix): row for suffix, row in own} for own in files.values()]
        if sum(map(len, samples)) == sum(map(len, files.values())):
            return ByStem(list(files), samples, doubt, has_twins=True)
    if may_pair and 2 * len(twins) > len(files):
        doubt = doubt or f"{' and '.join(mains.paths[row] for _, row in twins[0])} may be one sample, or two"
    name = str(mains.kind)
    if name != "image" and len(suffixes) == 1:
        name = suffixes.pop()
    stems = []
    samples = []
    for stem, own in files.items():
        others = {suffix: row for suffix, row in own if (suffix, row) not in plain[stem]}
        for sample in [{name: row} | others for _, row in plain[stem]] or [others]:
            stems.append(stem)
            samples.append(sample)
    return ByStem(stems, samples, doubt)
