"""Finds the tables in a tree: those that the options mean, and those that make it unclear what the samples are."""

import json
import posixpath
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from anyrec.errors import Error
from anyrec.formats.listing import extracted
from anyrec.formats.listing.lists import ListData
from anyrec.formats.listing.sheets import lists_samples
from anyrec.formats.members import Members
from anyrec.formats.trees.tables import OpenTree, by_files, names_in, no_documents
from anyrec.layouts import names
from anyrec.layouts.decide import AmbiguousError, Choice, ChoiceError, Mixing, SplitsError, listed
from anyrec.layouts.patterns import as_literal
from anyrec.layouts.splits import is_meant, one_split, places_of, subfolders, training_first
from anyrec.layouts.stems import mains_of, stem_of, top_folder
from anyrec.lazy import cached_property
from anyrec.redaction import url_name
from anyrec.schema import Options
from anyrec.storage.file import File
from anyrec.storage.paths import ImageFolder

MAX_READ = 100
FEW = 2  # tables may be named like a picture by chance, as one is like its dataset's logo
MAX_OFFERED = 3  # beside a held-out list, which leaves the advice room for a pattern

FindTable = Callable[[str, File, Options], File]  # by its name, the data and the options


class TreeLists:
    """The tables of one tree, as far as some options leave them open."""

    def __init__(self, members: Members, options: Options, outside: FindTable) -> None:
        self._outside = outside
        self._members = members
        self._options = options

    def chosen(self) -> list[ListData]:
        """Return the tables that `table=` names, or else the Hub's, or else the list that is named like the split."""
        options = self._options
        if options.table:
            return list(map(self.named, options.table))
        hub = [path for path in self._survey["tables"] if _name(path) == names.HUB_TABLE and not options.pattern]
        hub = [path for path in hub if names.HUB_COLUMN.encode() in self._read(path).data]
        if hub and (options.split or len(hub) > 1):
            in_split = one_split(hub, options.split, self._members.file.name)
            hub = [hub[at] for at in in_split or range(len(hub))]
        if len(hub) == 1:
            return [self._read(hub[0])]
        if not self._is_split_open():
            return []
        meant = [path for path in self._lists if is_meant(str(options.split), _name(path))]
        meant = [path for path in meant if names.is_only_a_split(_name(path))] or meant
        if len({self._read(path).data for path in meant}) > 1:
            problem = f"{self._members.file.name} has several lists of the split {options.split!r}"
            raise AmbiguousError(problem, [{"table": path} for path in meant])
        return list(map(self._read, meant[:1]))

    def held_out(self) -> list[ListData]:
        """Return the lists if nothing else names a split and all are held out, which leaves the rest for training."""
        about_splits = [*self._lists, *filter(names.split_of, self._survey["tables"])]
        if self._survey["has_splits"] or not all(_is_held_out(_name(path)) for path in about_splits):
            return []
        return list(map(self._read, self._lists))

    def check_numbered_alike(self, open_tree: OpenTree) -> None:
        """Refuse lists of which one has its own numbers and one leaves them to the class folders, as UCF101's do."""
        if not any(map(_is_held_out, self._survey["tables"])):  # which spares an index of all files
            return
        paths = [*self._lists[:1], *filter(_is_held_out, self._lists[1:])][:2]
        if len(paths) < 2:
            return
        sources = []
        with suppress(Error):  # which is for the call that opens that list to report
            sources = [by_files(self._members, [self._read(path)], Options(), open_tree) for path in paths]
        if sources and "label" in sources[0].schema and not sources[0].info.classes and sources[1].info.classes:
            problem = f"{self._members.file.name}: {paths[0]} and {paths[1]} number the classes differently"
            raise AmbiguousError(problem, [{"pattern": as_literal(self._survey["top"]) + "{label}/{key}"}])

    def leave_doubt(self) -> bool:
        """Tell whether files list the samples, and no option says what they are."""
        return (not self._options.chooses_samples or self._is_split_open()) and bool(self._lists)

    def _is_split_open(self) -> bool:
        return self._options.split not in (None, names.ALL_SPLITS) and not self._survey["has_splits"]

    def refusal(self, open_tree: OpenTree) -> ChoiceError:
        """Return the error with the calls that use the lists, and those that do without."""
        choices = self._choices()
        plain: Sequence[Choice] = [{"pattern": as_literal(self._survey["top"]) + "{key}"}]
        try:
            open_tree(self._members, self._options, None)
        except SplitsError as error:
            both = [*(choice for choice in choices if _split_in(choice)), *error.choices]
            order = [*training_first(set(map(_split_in, both)) - {None}), None]
            both.sort(key=lambda choice: (order.index(_split_in(choice)), self._repeats_a_folder(choice)))
            return SplitsError(error.problem, [*both, *choices])
        except ChoiceError as error:
            plain = error.choices[:2]
        if self.held_out() and self._survey["has_marked_folder"]:  # which all splits must leave out alike
            choices[:0] = [{**own, "pattern": as_literal(self._survey["top"]) + "{label:w}/{key}"} for own in choices]
        if len(set(map(_split_in, choices)) - {None}) > 1:
            plain = list(map(Mixing, plain))
        problem = f"{self._members.file.name} has files that list its samples ({listed(self._lists)})"
        return AmbiguousError(problem, [*choices, *plain])

    def _repeats_a_folder(self, choice: Choice) -> bool:
        """Tell a table such as `train_masks.csv`, whose folder `train_masks` has the same as pictures."""
        folder = stem_of(str(choice.get("table"))) + "/"
        return folder.endswith("masks/") and folder in map(_folder, self._members.paths())

    def _choices(self) -> list[Choice]:
        """Return the calls that use the lists, training first."""
        found = self._lists
        if self._members.is_folder and extracted.TABLE in found and not self._members.file.remote:
            return [{"source": f"{self._members.file.location}/{extracted.TABLE}"}]
        for path in self._survey["tables"]:
            if _name(path) in names.SPLIT_TABLES:
                joined = [[own, path] for own in found if own != path] or [path]
                training = [{"table": tables, "split": "train"} for tables in joined[:MAX_OFFERED]]
                return [*training, {"table": joined[0], "split": "test"}]
        held_out = list(filter(_is_held_out, found))
        offered = [path for path in found if path not in held_out][:MAX_OFFERED]
        offered += held_out[: MAX_OFFERED + 1 - len(offered)]
        choices: list[Choice] = [{"split": "train"}] if self.held_out() else []
        for path in offered:
            kind = Mixing if held_out and not names.split_of(path) else dict
            choices.append(kind(table=path))
        return sorted(choices, key=lambda choice: isinstance(choice, Mixing))

    def named(self, name: str) -> ListData:
        """Return the table of this name."""
        path, file = self.located(name)
        if file is None or path in self._members:
            return self._read(path)
        return ListData(file.name, file.read())

    def located(self, name: str) -> tuple[str, File | None]:
        """Find a table inside the tree or below its top folder, or else outside. One in an archive has no file."""
        root = self._members.file
        folders = self._members.path(len(self._members) - 1).split("/") if len(self._members) else []
        for depth in range(len(folders)):
            path = posixpath.normpath(posixpath.join(*folders[:depth], name.replace("\\", "/")))
            if path not in self._members:
                continue
            if isinstance(root, ImageFolder) and not any(path.startswith(f"{own}/") for own in self._members.archives):
                return path, self._members.file_at(self._members.keys.find(path)[-1])
            return path, None
        return url_name(name), self._outside(name, root, self._options)

    def _read(self, path: str) -> ListData:
        return ListData(f"{self._members.file.name}/{path}", self._members.get(path) or b"", _folder(path))

    @cached_property
    def _survey(self) -> dict[str, Any]:
        """What the paths alone show."""
        split = self._options.split
        found = self._members.remember(f"tables {split!a}", lambda: np.array([_survey(self._members, split)]))
        return dict(json.loads(found.item()))

    @cached_property
    def _lists(self) -> list[str]:
        """The tables that list samples, the likeliest first."""
        tables = {path: self._read(path) for path in self._survey["tables"]}
        if not tables:
            return []

        def build() -> Any:
            files = names_in(self._members, no_documents(dict(enumerate(self._members.paths()))))
            return np.array([path for path, table in tables.items() if lists_samples(table, files)], str)

        digests = "".join(xxhash.xxh3_64_hexdigest(table.data) for table in tables.values())
        found = self._members.remember(f"lists {digests}", build).tolist()
        return sorted(found, key=lambda path: (_rank(path), -len(tables[path].data)))


def _name(path: str) -> str:
    return stem_of(path).rpartition("/")[2]


def _is_held_out(path: str) -> bool:
    return names.split_of(path) not in (None, *names.TRAINING)


def _split_in(choice: Choice) -> Any:
    if isinstance(choice, Mixing):
        return None
    return names.split_of(str(choice.get("split") or choice.get("table")))


def _rank(path: str) -> tuple[bool, int]:
    """Order lists by their splits, and VOC's `train` before its `cat_train`."""
    return not names.is_only_a_split(_name(path)), [*names.SPLITS, None].index(names.split_of(path))


def _survey(members: Members, split: str | None) -> str:
    """Return the tables that may list samples. Those that each sample or each class has do not."""
    paths = members.paths_if(names.TABLE_SUFFIXES)
    tables = [path for path in paths if path.lower().endswith(names.TABLE_SUFFIXES) and not names.is_note(path)]
    if not tables or all(path.lower().endswith(".txt") for path in paths):
        return json.dumps({"tables": [], "has_splits": True})
    mains = list(mains_of(dict(enumerate(paths))).paths.values())
    stems = set(map(_name, no_documents(dict(enumerate(paths))).values()))
    holders = {*subfolders(mains), *map(_folder, mains)}
    top = top_folder(mains)
    of_samples = {path for path in tables if _name(path) in stems}
    of_classes = {path for path in tables if _folder(path) in holders and not top.startswith(_folder(path))}
    of_classes = {path for path in of_classes if not names.split_of(_name(posixpath.dirname(path)))}
    passed_over = set()
    if len(of_samples) > FEW:
        passed_over |= of_samples
    if len(set(map(_folder, of_classes))) > 1:
        passed_over |= of_classes
    tables = [path for path in set(tables) if path not in passed_over or _name(path) == names.HUB_TABLE]
    tables.sort(key=lambda path: (_rank(path), path.count("/"), path))
    has_splits = bool(split) and places_of(mains, split) is not None
    marked = {name[0] for name in subfolders(mains).get(top, ()) if not name.isalnum()} == {"_"}  # _background_noise_
    return json.dumps({"tables": tables[:MAX_READ], "has_splits": has_splits, "top": top, "has_marked_folder": marked})


def _folder(path: str) -> str:
    return path[: path.rfind("/") + 1]
