"""Finds the data files that paths, folders, globs and URLs mean, and what their paths say of their samples."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from anyrec.errors import FormatError, NotFoundError, StorageError
from anyrec.keys import as_bytes, byte_keys
from anyrec.layouts import files
from anyrec.layouts.decide import AmbiguousError, Choice
from anyrec.layouts.doubts import against_classes
from anyrec.layouts.files import Shelf, gap_in
from anyrec.layouts.names import ALL_SPLITS, is_image, is_litter, is_only_a_split, is_plain_file, without_litter
from anyrec.layouts.splits import numbered_alike
from anyrec.layouts.stems import MAX_NAMED, summarised, top_folder
from anyrec.redaction import url_name
from anyrec.schema import Array, Column, Key, Options
from anyrec.sources.base import Source, View
from anyrec.sources.views import WithColumns
from anyrec.storage.file import File
from anyrec.storage.filesystems import StorageOptions, file_system, with_retries
from anyrec.storage.local import visible_entries
from anyrec.storage.naming import Naming
from anyrec.storage.paths import Location, is_plain_tree, lister_for, mark_as_mixed, natural_order
from anyrec.storage.urls import expanded, is_url
from anyrec.threads import Pool

SPLIT_DEPTH = 2  # a split's folder is the one that is opened, or the one above, as in val/images
MAX_CARD_BYTES = 1 << 20

_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_BACKUP_SUFFIX = re.compile(r"(\.[^./]*|~)$")
_CARD = re.compile(rb"\s*---\r?\n(.*?)\n---", re.DOTALL)

_PARTITION = re.compile(r"(?<=/)(\w+)=([^/]*)(?=/)")
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}")
_FRACTION = re.compile(r"-?\d{1,15}(\.\d+)?")


class DataFiles(NamedTuple):
    """The data files at a location."""

    files: list[File]  # in natural order
    pattern: str = ""  # the folder or glob that chose them, unless the user did one by one
    doubt: AmbiguousError | None = None  # about joining them, which what they hold may lift
    is_split: bool = False  # whether `split=` chose them among others
    training: Sequence[str] = ()  # the locations of the training split beside them
    beside: Sequence[str] = ()
    offers: Sequence[Choice] = ()  # other readings, for a refusal of these files


class Finder:
    """The rules for folders and globs, which are the same on a disk and on a server."""

    def __init__(
        self, location: Location, naming: Naming, options: Options, holds_data: Callable[[File], bool] | None
    ) -> None:
        """With `holds_data`, which judges by content, it is an error if a folder holds data that is passed over."""
        self._naming = naming
        self._options = options
        self._holds_data = holds_data
        self._lister, self._location = lister_for(location, options.storage_options, is_litter, self._may_be_data)

    def found(self) -> DataFiles:
        """Return the data files that the file, folder or glob stands for."""
        names = [self._location] if os.path.exists(self._location) else expanded(self._location)
        if names == [self._location]:
            return self._find(self._location)
        return _together(list(map(self._find, names)))

    def _find(self, location: str) -> DataFiles:
        if not self._lister.is_glob(location):
            return self._at(location)
        matches = [match for match in self._lister.matches(location) if not self._naming.is_sidecar(match)]
        top = top_folder([*matches, location])
        matches = natural_order([match for match in matches if not _is_unasked_litter(match, location)])
        if not matches:
            raise NotFoundError(f"no data file matches {url_name(location)}; check the pattern")
        if all(map(is_image, matches)):
            problem = f"{url_name(location)} matches pictures, which are opened by their folder"
            raise AmbiguousError(problem, [{"source": top.rstrip("/") or "."}])
        found = _together(list(map(self._at, matches)))
        names = [match.removeprefix(top) for match in matches]
        gap = gap_in(names, lambda name: fnmatchcase(top + name, location.replace("**/", "*")))
        if gap:
            found = found._replace(doubt=AmbiguousError(f"{url_name(location)}: {gap}", [{"source": matches}]))
        return found._replace(files=self._lister.distinct(found.files), pattern=url_name(location))

    def _at(self, location: str) -> DataFiles:
        file = self._lister.file_at(location, self._naming.folder_data)
        if file is None:
            return self._in_folder(self._lister.folder(location))
        if self._holds_data and self._lister.lists_around(file, location):
            self._refuse_further_datasets(self._lister.folder(location), file)
        return DataFiles([file])

    def _in_folder(self, folder: str) -> DataFiles:
        if is_plain_tree(folder):
            return DataFiles([self._lister.tree(folder)])
        walked = self._lister.walk(folder)  # what a loop leads to is either found anyway, or lies outside
        files.refuse_stores(url_name(folder), walked.names)
        shelf = Shelf(url_name(folder), without_litter(list(filter(None, walked.names))))
        if not shelf.names:
            raise FormatError(f"{shelf.folder} holds no data file that anyrec reads, and no other files")
        others = [name for name in shelf.names if not is_image(name)]
        named = natural_order(list(filter(self._naming.is_data, others)))
        data = self._as_saved(folder, shelf, files.data_among(shelf, named, self._naming, self._options))
        if not named and len(others) == len(shelf.names):
            named = natural_order(files.lone_json_lines(others))
            data = named * (not self._options.pattern and not self._options.table)
        self._refuse_passing_over(folder, shelf, data, others)
        if data:
            return self._chosen(folder, shelf, data)
        if not all(name.lower().endswith(".zip") for name in named):  # other options may choose those
            mark_as_mixed(folder)
        return DataFiles([self._lister.tree(folder, walked)])

    def _as_saved(self, folder: str, shelf: Shelf, data: list[str]) -> list[str]:
        """Keep the files that `save_to_disk` has listed. `map` and `filter` leave their caches beside them."""
        names = {name for name in shelf.names if name.endswith(("state.json", "dataset_info.json", ".arrow"))}
        places = [name.removesuffix("state.json") for name in names if posixpath.basename(name) == "state.json"]
        places = [place for place in places if f"{place}dataset_info.json" in names]
        for place in places:
            state = self._lister.file(folder, f"{place}state.json")
            own = files.listed_in_state(state.read(), state.name, place, names)
            data = [name for name in data if name in own or name[: name.rfind("/") + 1] != place]
        if places and not any(name.endswith(".arrow") for name in names):
            raise FormatError(f"{shelf.folder} is a dataset that was saved without any rows")
        return data

    def _chosen(self, folder: str, shelf: Shelf, data: list[str]) -> DataFiles:
        split = self._options.split
        configs = files.configs_in(self._card(folder, shelf), data)
        if "dataset_dict.json" in shelf.names:
            listing = self._lister.file(folder, "dataset_dict.json")
            configs = {"default": files.saved_splits(listing.read(), listing.name, data)}
        splits: files.FilesBySplit = files.by_split(shelf.folder, data)
        if configs:
            splits = files.only_config(shelf, configs, split)
            data = natural_order(list({name for own in splits.values() for name in own}))
        chosen = files.one_of(shelf.folder, splits, split, data)
        is_split = len(chosen) < len(data) or bool(configs and files.chosen_split(splits, split))
        by_name = {self._lister.file(folder, name): name for name in chosen}
        distinct = self._lister.distinct(by_name)
        kept = [by_name[file] for file in distinct]
        found = DataFiles(distinct, shelf.folder, is_split=is_split, beside=self._beside(shelf, data))
        found = found._replace(offers=files.as_tree(shelf, data))
        if is_split and chosen != splits.get("train"):
            found = found._replace(training=[self._lister.location(folder, name) for name in splits.get("train", ())])
        doubt = not configs and files.doubt_about(splits, kept)
        if doubt:
            offers_parts = split != ALL_SPLITS and not gap_in(kept)
            found = found._replace(doubt=shelf.refusal(doubt, kept, offers_parts=offers_parts))
        return found

    def _card(self, folder: str, shelf: Shelf) -> object:
        """Return the header of a README, in which the Hub declares a repository's configs."""
        if "README.md" not in shelf.names:
            return None
        readme = self._lister.file(folder, "README.md")
        header = _CARD.match(readme.peek(0, MAX_CARD_BYTES))
        if not header or b"configs" not in header[1]:
            return None
        import yaml

        try:
            return yaml.safe_load(header[1])
        except yaml.YAMLError as error:
            raise FormatError(f"{readme.name}: its header is no valid YAML; open the files by a glob") from error

    def _beside(self, shelf: Shelf, data: Sequence[str]) -> list[str]:
        """Name the files that are neither data nor sidecars."""
        own = {*data, *(sidecar for name in data for sidecar in self._naming.sidecars_of(name))}
        others = [name for name in sorted(set(shelf.names) - own) if not self._naming.is_sidecar(name)]
        return list(summarised(others))[:MAX_NAMED]

    def _refuse_further_datasets(self, folder: str, data: File) -> None:
        names = []
        with suppress(OSError):  # reading a database takes no right to list its folder
            names = without_litter(self._lister.walk(folder).names)
        named = [name for name in names if self._naming.is_data(name) and name != data.basename]
        others = self._further(folder, [data.basename], named)
        if others:
            shelf = Shelf(url_name(folder), names)
            problem = f"{shelf.folder} is a database, but also holds {others[0]}"
            raise AmbiguousError(problem, [shelf.source([data.basename]), shelf.source([data.basename, *others])])

    def _refuse_passing_over(self, folder: str, shelf: Shelf, data: Sequence[str], names: Sequence[str]) -> None:
        """Only the content can explain some names. `a.rec.bak` beside `a.rec` is a backup."""
        unknown = [name for name in names if self._may_be_data(name) and not self._naming.is_data(name)]
        known = set(names).difference(unknown)
        unknown = sorted(name for name in unknown if _BACKUP_SUFFIX.sub("", name) not in known)
        if not data and not self._further(folder, [], _last_of_each_suffix(unknown)):  # a tree may have millions
            return
        missed = self._further(folder, data, natural_order(unknown))
        if missed:
            problem = f"{shelf.folder} holds data in {missed[0]}, whose suffix anyrec does not know"
            raise AmbiguousError(problem, [shelf.source(own) for own in ([*data, *missed], data) if own])

    def _further(self, folder: str, data: Sequence[str], names: Sequence[str]) -> list[str]:
        """Return the names that hold data, unless all are only links to the data files."""
        further = [name for name in names if self._is_data(folder, name)]
        if not further:
            return []
        both = [self._lister.file(folder, name) for name in (*data, *further)]
        return further * (len(self._lister.distinct(both)) > len(self._lister.distinct(both[: len(data)])))

    def _is_data(self, folder: str, name: str) -> bool:
        try:
            return self._holds_data is not None and self._holds_data(self._lister.file(folder, name))
        except (StorageError, FormatError):  # such as a private note or a pipe, which no name marks as data
            return False

    def _may_be_data(self, name: str) -> bool:
        return not is_plain_file(name) and not self._naming.is_sidecar(name)


def _last_of_each_suffix(names: Sequence[str]) -> list[str]:
    """Take sorted names. Those with their digits in the same places are in natural order, which is slow to make."""
    lasts = {(as_bytes(name).translate(_ZEROS), name.rpartition(".")[2]): name for name in names}
    return list({posixpath.splitext(name)[1]: name for name in natural_order(list(lasts.values()))}.values())


def _is_unasked_litter(match: str, pattern: str) -> bool:
    """The lister has left out the hidden names that the pattern does not ask for."""
    return any(is_litter(part) and not part.startswith(".") for part in set(match.split("/")) - set(pattern.split("/")))


def _together(parts: Sequence[DataFiles]) -> DataFiles:
    return DataFiles(
        [file for part in parts for file in part.files],
        doubt=next((part.doubt for part in parts if part.doubt), None),
        is_split=any(part.is_split for part in parts),
        training=[location for part in parts for location in part.training],
        beside=[name for part in parts for name in part.beside],
    )


def in_split(found: Sequence[DataFiles], split: str | None, naming: Naming) -> tuple[list[DataFiles], bool]:
    """Keep the files that `split=` means among those of globs and lists. Also tell whether their names say so."""
    undecided = [file for own in found if not own.is_split for file in own.files]
    if split in (None, ALL_SPLITS) or not undecided:
        return list(found), not undecided
    paths = [naming.dataset_path(file.name) for file in undecided]
    top = top_folder(paths)
    names = [path.removeprefix(top) for path in paths]
    splits = files.by_split(top, names)
    chosen = set(files.one_of(top, splits, split, names))
    if len(chosen) == len(set(names)):
        return list(found), bool(files.chosen_split(splits, split))
    by_name = dict(zip(names, undecided, strict=True))
    dropped = {file for name, file in zip(names, undecided, strict=True) if name not in chosen}
    training = [by_name[name].location for name in splits.get("train", ()) if name not in chosen]
    kept = [own._replace(files=[file for file in own.files if file not in dropped]) for own in found]
    return [own._replace(is_split=True, training=own.training or training) for own in kept if own.files], True


def with_paths(whole: Source, options: Options) -> Source:
    """Key samples that are whole files by their paths, and label them where the folders plainly are classes."""
    names = [origin.name for origin in whole.info.origins]
    top = top_folder(names)
    paths = [name.removeprefix(top) for name in names]
    if options.fields or "label" in whole.schema or not all("/" in path for path in paths):
        return _Keyed(whole, paths, whole.info.classes)
    if against_classes(paths, ()):
        return _Keyed(whole, paths, None)
    folders = [path.partition("/")[0] for path in paths]
    root = top_folder(origin.data.location for origin in whole.info.origins)
    classes = numbered_alike(sorted(set(folders)), folders_beside(root, "", options.storage_options))
    numbers = {name: number for number, name in enumerate(classes)}
    return _Keyed(WithColumns(whole, {"label": [numbers[name] for name in folders]}), paths, classes)


def folders_beside(folder: str, top: str, options: StorageOptions) -> dict[str, list[str]]:
    """Where `folder` is one split's, return the folders that each split has at the place of `top` in it."""
    parts = folder.rstrip("/").split("/")
    for at in range(len(parts) - 1, len(parts) - 1 - SPLIT_DEPTH, -1):
        if at > 0 and is_only_a_split(parts[at]):
            above = "/".join(parts[:at])
            below = "".join(f"{part}/" for part in parts[at + 1 :]) + top
            splits = filter(is_only_a_split, _folders_in(above, options))
            return {split: sorted(_folders_in(f"{above}/{split}/{below}", options)) for split in splits}
    return {}


def _folders_in(folder: str, options: StorageOptions) -> Iterator[str]:
    with suppress(OSError, StorageError):  # which shows no classes
        if is_url(folder):
            system, path = file_system(folder, options)
            found = with_retries(folder, lambda: system.ls(path, detail=True), options)
            names = [info["name"].rstrip("/").rpartition("/")[2] for info in found if info["type"] == "directory"]
        else:
            names = [entry.name for entry in visible_entries(f"{folder}/") if entry.is_dir()]
        yield from (name for name in names if not is_litter(name))


class _Keyed(View):
    def __init__(self, inner: Source, paths: Sequence[str], classes: list[str] | None) -> None:
        super().__init__(inner)
        self._paths = paths
        self._keys = byte_keys(list(map(as_bytes, paths)))
        self.info = replace(inner.info, keyed=True, find_classes=lambda: classes)

    def key(self, position: int) -> Key:
        return self._paths[position]

    def find(self, key: Key) -> list[int]:
        return self._keys.find(key)

    def column(self, field: str, pool: Pool) -> Column:
        return self.inner.column(field, pool)


def with_numbered_partitions(parts: Sequence[Source]) -> Sequence[Source]:
    """Give a field that folders such as `label=3` name as numbers, if it is one in all files."""
    texts = [_partitions_of(part) for part in parts]
    for name in texts[0]:
        values = [own.get(name, "") for own in texts]
        numbers: Array
        if all(map(_WHOLE_NUMBER.fullmatch, values)):
            numbers = np.array(list(map(int, values)), np.int64)
        elif all(map(_FRACTION.fullmatch, values)):
            numbers = np.array(list(map(float, values)))
        else:
            continue
        pairs = zip(parts, numbers, strict=True)
        parts = [WithColumns(part, {name: np.broadcast_to(number, len(part))}) for part, number in pairs]
    return parts


def _partitions_of(part: Source) -> dict[str, str]:
    named = dict(_PARTITION.findall(part.info.data_name))
    if not named or part.info.origins[0].dialect != "columns":
        return {}
    return {name: text for name, text in named.items() if name in part.schema and part.schema[name].kind == "text"}
