"""Says which files of a folder or glob are the data, and whether they are the shards of one thing."""

import glob
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from anyrec.errors import DataError, FormatError, wrap_parse_errors
from anyrec.layouts.decide import AmbiguousError, Choice, Mixing, listed, several_splits
from anyrec.layouts.doubts import against_one_split
from anyrec.layouts.names import (
    ALL_SPLITS,
    DOCUMENT_SUFFIXES,
    HUB_TABLE,
    is_image,
    is_json_lines,
    is_note,
    is_only_a_split,
    sounds_like_a_counter,
    sounds_like_a_variant,
    splits_of,
)
from anyrec.layouts.splits import is_meant, no_such_split, places_of, training_first
from anyrec.layouts.stems import archive_folder, mains_of, stem_of, top_folder
from anyrec.schema import Options
from anyrec.storage.naming import Naming

ID_DIGITS = 7  # as fastMRI's scans have

_PARTITION = r"(?<==)[^/]*(?=/)"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_HASH = r"[0-9a-f]{16,}|(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{8}"
_UNORDERED = re.compile(rf"{_PARTITION}|(?<![a-z0-9])(?:{_UUID}|{_HASH})(?![a-z0-9])")
_NUMBER = re.compile(r"(?<!\.h)(?<!\.hdf)(\d+)")
_ID = re.compile(rf"(?<!\d)[1-9]\d{{{ID_DIGITS - 1},}}(?=\.\w+$)")
_COUNTED = re.compile(r"-\d{5}-of-\d{5}")

FEW_IMAGES = 8  # beside archives, these illustrate them
MAX_OFFERED = 3  # so that the advice has room for the call that joins them

FilesBySplit = Mapping[str, list[str]]  # the files of each

_STORES = {
    "a Delta table, whose log says which files count; export it with deltalake": r"/_delta_log/",
    "a Zarr store, which anyrec does not read; open it with zarr": r"/(\.zarray|\.zgroup|zarr\.json)$",
}
_COMPANION = (".mat", ".h5", ".hdf5", ".parquet")
_CLASS_ARCHIVE = re.compile(r"(.*/)?n\d{8}\.\w+")  # WordNet's ids, as in ImageNet


class _Counter(NamedTuple):
    """A place in the names at which their numbers differ."""

    before: str  # of the first name
    after: str
    numbers: list[int]  # sorted
    width: int  # to which they are padded


def shape_of(name: str) -> str:
    """Return a path with `@` for its hashes and the values of its partitions, and `#` for its numbers."""
    return _NUMBER.sub("#", _UNORDERED.sub("@", name))


def against_shards(names: Sequence[str]) -> str:
    """Say why these files are not plainly all the shards of one thing."""
    if len(names) < 2 or _are_recordings(names):
        return ""
    shape = shape_of(names[0])
    for name in names:
        if shape_of(name) != shape:
            return f"{names[0]} and {name} are not named like shards of one dataset"
    for counter in _counters(names):
        if not _may_count(counter):
            return f"{names[0]} and {names[-1]} may be versions or sizes of the same samples, and no shards"
    return gap_in(names)


def _are_recordings(names: Sequence[str]) -> bool:
    """Tell whether the files lie in one folder, and each ends in a long number of its own."""
    ids = {found[0] for found in map(_ID.search, names) if found}
    return len(ids) == len(names) and len({name.rpartition("/")[0] for name in names}) == 1


def _counters(names: Sequence[str]) -> Iterator[_Counter]:
    pieces = [_NUMBER.split(_UNORDERED.sub("@", name)) for name in names]
    for at in range(1, len(pieces[0]), 2):
        numbers = sorted({int(own[at]) for own in pieces})
        if len(numbers) > 1:
            width = min(len(own[at]) for own in pieces)
            yield _Counter("".join(pieces[0][:at]), "".join(pieces[0][at + 1 :]), numbers, width)


def _may_count(counter: _Counter) -> bool:
    if sounds_like_a_variant(counter.before, counter.after):
        return False
    return _is_a_run(counter) or counter.width >= ID_DIGITS or sounds_like_a_counter(counter.before)


def _is_a_run(counter: _Counter) -> bool:
    """Tell whether numbers count from the start, or leave room for counting as `00100` does. `n01440764` is an id."""
    return counter.numbers[0] <= 1 or (counter.width > len(str(counter.numbers[-1])) and counter.numbers[-1] < 10**6)


def gap_in(names: Sequence[str], is_wanted: Callable[[str], bool] = bool) -> str:
    """Say which wanted shard is missing between others. Spark leaves gaps, and `-of-` is checked by the total."""
    by_shape = defaultdict(list)
    for name in names:
        if not _UNORDERED.search(name.rpartition("/")[2]) and not _COUNTED.search(name):
            by_shape[shape_of(name)].append(name)
    for counter in (counter for own in by_shape.values() for counter in _counters(own)):
        if not (_is_a_run(counter) and _may_count(counter)):
            continue
        for number in sorted({number + 1 for number in counter.numbers[:-1]}.difference(counter.numbers)):
            name = f"{counter.before}{number:0{counter.width}}{counter.after}"
            if is_wanted(name):
                return f"{name} is missing between the numbered files; fetch it, or list those that are there"
    return ""


class Shelf(NamedTuple):
    """A folder, and the relative paths of all its files."""

    folder: str
    names: Sequence[str]

    def source(self, wanted: Sequence[str]) -> Choice:
        """Return the choice that opens just these files: one by its path, and several by a glob or a list."""
        if len(wanted) == 1:
            return {"source": f"{self.folder}/{wanted[0]}"}
        shapes = {re.sub(r"[#@][-_#@]*", "*", shape_of(glob.escape(name))) for name in wanted}
        suffix = posixpath.splitext(wanted[0])[1]
        top = glob.escape(top_folder(wanted))
        for pattern in (min(shapes), f"{top}*{suffix}", f"{top}**/*{suffix}"):
            if set(matching(self.names, pattern)) == set(wanted):
                return {"source": f"{glob.escape(self.folder)}/{pattern}"}
        return {"source": [f"{self.folder}/{name}" for name in wanted]}

    def refusal(self, doubt: str, data: Sequence[str], *, offers_parts: bool) -> AmbiguousError:
        """Return the refusal to join these files, with a choice for each set among them and one for all."""
        sets = _grouped(data, map(shape_of, data))
        if len(sets) == 1:
            top = top_folder(data)
            sets = _grouped(data, (name.removeprefix(top).split("/")[0] for name in data))
        largest = sorted(sets.values(), key=len, reverse=True)[: MAX_OFFERED * offers_parts]
        return AmbiguousError(f"{self.folder}: {doubt}", [*map(self.source, largest), self.source(data)])


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """Return the paths that a glob matches."""
    if "**" in pattern:
        return [name for name in names if fnmatchcase(name, pattern.replace("**/", "*"))]
    return [name for name in names if name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)]


def _grouped(names: Iterable[str], keys: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, key in zip(names, keys, strict=True):
        groups[key].append(name)
    return groups


def refuse_stores(where: str, names: Sequence[str]) -> None:
    """Raise if the files belong to a store whose own metadata says what they mean."""
    lines = "/" + "\n/".join(names)
    for problem, marker in _STORES.items():
        if re.search(marker, lines, re.MULTILINE):
            raise FormatError(f"{where} is or holds {problem}, and write the samples with anyrec.Writer")


def data_among(shelf: Shelf, data: list[str], naming: Naming, options: Options) -> list[str]:
    """Return those of the files named like data that are the dataset, or none if the folder is a tree of files."""
    if not data:
        return []
    mains = mains_of(dict(enumerate(shelf.names)))
    media = list(mains.paths.values()) * bool(mains.kind)
    if media:  # on the Hub, this describes them
        data = [name for name in data if posixpath.basename(name) != "metadata.parquet"]
    unzipped = [name for name in data if not name.lower().endswith(".zip")]  # a zip beside them is their download
    packed = [name for name in data if not naming.archive_kind(name)]
    if not unzipped:
        class_folders = set(map(posixpath.dirname, media)) - {""}
        if len(media) > FEW_IMAGES or not class_folders.isdisjoint(map(posixpath.dirname, data)):
            return []
    elif options.sample_axis is None and _go_with_pictures(packed or unzipped, media, shelf.names, options):
        return []
    if packed:
        return packed
    data = unzipped or data
    tars = {archive_folder(name) for name in data if archive_folder(name) != name}
    data = [name for name in data if name.removesuffix(".parquet") not in tars]  # img2dataset's log of each shard
    if sum(map(is_image, media)) > FEW_IMAGES:
        problem = f"{shelf.folder} holds {data[0]} and {len(media):,} images, which may be the same samples or others"
        tables: list[Choice] = [{"table": name} for name in data[:MAX_OFFERED] if name.endswith(".parquet")]
        if options.pattern or options.table:
            return []
        raise AmbiguousError(problem, [*tables, shelf.source(data), *as_tree(shelf, data)])
    if _are_folders(shelf, data, naming):
        return []
    return data


def lone_json_lines(names: Sequence[str]) -> list[str]:
    """Return the JSON Lines of a folder that has no other samples: beside them lie only documents, one of a kind."""
    lines = list(filter(is_json_lines, names))
    if not lines or any(posixpath.basename(name) == f"{HUB_TABLE}.jsonl" for name in lines):
        return []
    suffixes = [posixpath.splitext(name)[1].lower() for name in set(names).difference(lines) if not is_note(name)]
    return lines * (len(set(suffixes).intersection(DOCUMENT_SUFFIXES)) == len(suffixes))


def listed_in_state(state: bytes, where: str, place: str, names: set[str]) -> set[str]:
    """Return the paths of the files that a `state.json` lists, all of which must be among `names`."""
    with wrap_parse_errors(where):
        stated = json.loads(state)
        own = {place + entry["filename"] for entry in stated["_data_files"]}
    if stated.get("_indices_data_files"):
        raise FormatError(f"{where} chooses rows by a file of indices; load it with `datasets`, and save it again")
    if not own <= names:
        raise DataError(f"{where} lists {min(own - names)}, which is missing; fetch or save it again")
    return own


def saved_splits(listing: bytes, where: str, data: Sequence[str]) -> FilesBySplit:
    """Return the files of each split that a `dataset_dict.json` lists."""
    with wrap_parse_errors(where):
        splits = json.loads(listing)["splits"]
        return {split: [name for name in data if name.startswith(f"{split}/")] for split in splits}


def as_tree(shelf: Shelf, data: Sequence[str]) -> list[Choice]:
    """Return the choice that reads the pictures and not the data files, if they are many."""
    pictures = list(filter(is_image, shelf.names))
    if len(pictures) <= max(FEW_IMAGES, len(data) - 1):
        return []
    if places_of(pictures, None):
        return [Mixing(pattern="{key}")]
    return [{"pattern": "{key}"}]


def _go_with_pictures(data: Sequence[str], media: Sequence[str], names: Sequence[str], options: Options) -> bool:
    """Tell whether the files are only companions of the pictures, or are passed over at the caller's word."""
    if len(media) < max(2, len(data)) or not all(name.lower().endswith(_COMPANION) for name in data):
        return False
    if options.table or options.pattern:
        return True
    are_aside = len(media) > FEW_IMAGES and all("/" in name and "train" not in splits_of(name) for name in data)
    if are_aside and (places_of(media, None) or against_one_split(matching(names, "**/*.txt"))):
        return True  # a tree with several splits is refused, so nothing opens unasked
    stems = {posixpath.basename(stem_of(name)) for name in media}
    return all(posixpath.basename(stem_of(name)) in stems and is_image(media[0]) for name in data)


def _are_folders(shelf: Shelf, data: Sequence[str], naming: Naming) -> bool:
    """Tell whether these are archives that stand for the folders of one tree, and are no shards."""
    if len(data) < 2 or any(archive_folder(name) == name for name in data):
        return False
    if not set(shelf.names).isdisjoint(naming.sidecars_of(data[0])):  # anyrec wrote it
        return False
    if all(map(_CLASS_ARCHIVE.fullmatch, data)):
        return True
    return any(len(set(map(shape_of, own))) > 1 for own in by_split(shelf.folder, data).values())


def by_split(folder: str, names: Sequence[str]) -> dict[str, list[str]]:
    """Sort files by the splits that tell their paths apart."""
    splits = [splits_of(name) for name in names]
    shared = [split for split in splits[0] if all(split in found for found in splits)]
    owns = [" ".join(dict.fromkeys(split for split in found if split not in shared)) for found in splits]
    default = _default_split(folder, shared, set(owns))
    return _grouped(names, (own or default for own in owns))


def _default_split(folder: str, shared: Sequence[str], named: set[str]) -> str:
    """Return the split of files that name none: that of all files or of the folder, else training beside others."""
    if shared:
        return " ".join(dict.fromkeys(shared))
    folder_name = posixpath.basename(folder.rstrip("/"))
    if is_only_a_split(folder_name) and "train" not in named:
        return splits_of(folder_name)[-1]
    if named == {""}:
        return ""
    if "trainval" in named and "train" not in named:
        return "trainval"
    return "train"


def chosen_split(splits: FilesBySplit, split: str | None) -> list[str]:
    """Return the files that `split=` means. A path that speaks of two splits is meant only by both words."""
    if split is None:
        return []
    if split in splits:
        return splits[split]
    meant = [own for own in splits if " " not in own and is_meant(split, own)]
    return [name for own in meant for name in splits[own]]


def one_of(where: str, splits: FilesBySplit, split: str | None, names: Sequence[str]) -> list[str]:
    """Return the files of the chosen split: by the name of the split, or of a folder or file among `names`."""
    if split == ALL_SPLITS:
        return list(names)
    if split is None and len(splits) > 1:
        raise several_splits(where, training_first(splits))
    chosen = chosen_split(splits, split) or [name for name in names if split in stem_of(name).split("/")]
    if split and not chosen and len(splits) > 1:
        raise no_such_split(where, split, splits)
    return chosen or list(names)


def configs_in(card: object, data: Sequence[str]) -> dict[str, FilesBySplit]:
    """Return the files of each split of each config, as the header of a README on the Hub declares them."""
    configs: dict[str, FilesBySplit] = {}
    for config in _entries(card, "configs"):
        splits: dict[str, list[str]] = {}
        for entry in _entries(config, "data_files"):
            if not isinstance(entry, Mapping):
                entry = {"split": "train", "path": entry}
            paths = [posixpath.join(config.get("data_dir") or "", path) for path in _entries(entry, "path")]
            found = {name for path in paths for name in matching(data, posixpath.normpath(path))}
            found.update(splits.get(str(entry.get("split")), ()))
            splits[str(entry.get("split"))] = [name for name in data if name in found]
        if any(splits.values()):
            configs[str(config.get("config_name"))] = {split: own for split, own in splits.items() if own}
    return configs


def _entries(parent: object, key: str) -> list[Any]:
    if not isinstance(parent, Mapping) or not parent.get(key):
        return []
    if isinstance(parent[key], list):
        return list(parent[key])
    return [parent[key]]


def only_config(shelf: Shelf, configs: Mapping[str, FilesBySplit], split: str | None) -> FilesBySplit:
    """Return the splits of the one config. Several are alternatives."""
    if len(configs) == 1:
        return next(iter(configs.values()))
    wanted = [chosen_split(splits, split or training_first(splits)[0]) for splits in configs.values()]
    problem = f"{shelf.folder} holds several configs ({listed(configs)}), which are alternatives"
    raise AmbiguousError(problem, [shelf.source(own) for own in wanted[: 2 * MAX_OFFERED] if own])


def doubt_about(splits: FilesBySplit, chosen: Sequence[str]) -> str:
    """Say why the chosen files of some split are not plainly shards of one thing."""
    kept = set(chosen)
    doubts = (against_shards([name for name in own if name in kept]) for own in splits.values())
    return next(filter(None, doubts), "")
