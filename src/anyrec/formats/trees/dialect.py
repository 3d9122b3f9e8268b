"""The dialect of folders, tars and zips, which asks `layouts` what their files are and keeps the answer."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from anyrec.errors import FormatError
from anyrec.formats.dialect import Container, Dialect, Evidence, Strength
from anyrec.formats.members import Members
from anyrec.formats.record_sources import with_info
from anyrec.formats.record_values import value_source
from anyrec.formats.trees import annotations
from anyrec.formats.trees.annotations import YAML, with_objects
from anyrec.formats.trees.lists import FindTable, TreeLists
from anyrec.formats.trees.source import Nested, TreeSource, parts_of
from anyrec.formats.trees.tables import NotHeldOut, by_files
from anyrec.keys import ByteKeys
from anyrec.layouts.decide import ChoiceError
from anyrec.layouts.names import SPLITS, is_note, unlike_classes
from anyrec.layouts.patterns import Pattern, are_unused, names_of
from anyrec.layouts.splits import classes_by_split, numbered
from anyrec.layouts.stems import ARCHIVES, MAX_NAMED, archives_among, summarised
from anyrec.layouts.trees import IN_EMPTY_FOLDER, TreeRequest, read_tree
from anyrec.schema import Array, Options
from anyrec.sources.base import Source
from anyrec.storage.file import File


@dataclass(eq=False)
class TreeDialect(Dialect):
    """Reads files as ImageFolder and WebDataset do, or folders as fields."""

    name: str  # "images" for a folder and "archive" for the others, as saved states hold
    container_of: Callable[[File], Container]
    find_table: FindTable
    is_dataset: Callable[[str], bool]  # by its name
    takes_pattern = True

    def detect(self, container: Members) -> Evidence:
        return Evidence(Strength.FALLBACK, "files that share a stem are a sample, and folders are classes or fields")

    def open(self, container: Members, options: Options) -> Source:
        members = container.with_replaced()
        archives = members.remember("archives", lambda: np.array(archives_among(members.paths_if(ARCHIVES)), int))
        if len(archives):
            members = Nested(members, archives, self._open_archive)
        if options.pattern and "\\" in options.pattern and ord("\\") not in members.keys.blob:
            options = replace(options, pattern=options.pattern.replace("\\", "/"))
        lists = TreeLists(members, options, self.find_table)
        if options.table and all(name.lower().endswith(".json") for name in options.table):
            return annotations.open_coco(members, dict(map(lists.located, options.table)), options)
        cards = [name for name in options.table if name.endswith(YAML)]
        try:
            source = self._samples(members, replace(options, table=tuple(n for n in options.table if n not in cards)))
        except ChoiceError as error:
            if not options.chooses_samples:
                error.choices = [*annotations.offers(members), *error.choices]
            raise
        return with_objects(source, members, options, list(map(lists.named, cards)))

    def _open_archive(self, file: File) -> Members:
        container = self.container_of(file)
        if not isinstance(container, Members):
            raise FormatError(f"{file.name} is {container.format}, and no archive; open it by itself")
        return container

    def _samples(self, members: Members, options: Options) -> Source:
        lists = TreeLists(members, options, self.find_table)
        tables = lists.chosen()
        if tables:
            source = by_files(members, tables, options, self._open_tree)
            if "label" in source.schema and not options.pattern:
                lists.check_numbered_alike(self._open_tree)
            return source
        if options.split in SPLITS["train"] and lists.held_out():
            return NotHeldOut(self._open_tree(members, options), members, lists.held_out(), options.split)
        if lists.leave_doubt():
            raise lists.refusal(self._open_tree)
        return self._open_tree(members, options)

    def _open_tree(self, members: Members, options: Options, rows: Collection[int] | None = None) -> Source:
        """Return the samples of a tree, or of those of its `rows` that a table names."""
        request = TreeRequest(
            members.file.name,
            options.pattern,
            options.split,
            is_folder=members.is_folder,
            keeps_top=members.format == "tar" and not members.archives,
            rows=rows,
            archives=frozenset(members.archives),
            is_dataset=self.is_dataset,
        )
        table = _laid_out(members, request)
        about = json.loads(table["about"].item())
        by_split = members.folders_beside(about["label_pattern"].partition("{")[0]) | about["by_split"]
        if _is_a_class(about["lone_folder"], [options.classes, *by_split.values()]):
            table = _laid_out(members, replace(request, lone_folder_is_class=True))
            about = json.loads(table["about"].item())
        labels, classes = numbered(table["labels"], about["classes"], by_split, options.classes)
        if not about["classes"]:
            classes = []
        by_field = dict(zip(about["fields"], table["rows"], strict=True))
        if list(by_field) == [""] and about["by"] == "pattern":
            source = value_source(members, by_field[""], options)
        else:
            parts = parts_of(members, by_field, options, about["by"], has_label=bool(classes))
            source = TreeSource(members, parts, ByteKeys(table["blob"], table["bounds"]), labels, classes)
        hints = replace(
            source.info.hints,
            sidecars=members.files[1:],
            digest=about["digest"],
            find_version=members.content_version,
            numbers_classes=True,
        )
        others = {"beside": about["others"]} if members.is_folder else {"left_out": [*about["others"], *members.links]}
        return with_info(source, hints=hints, split=about["split"], metadata=about["notes"], **others)


def _is_a_class(folder: str, known: list[Collection[str]]) -> bool:
    """Tell whether the folder that holds all samples is one of the classes of other splits or shards."""
    return any(folder in classes and len(classes) > 1 and not unlike_classes(classes) for classes in known)


def _laid_out(members: Members, request: TreeRequest) -> dict[str, Array]:
    def build() -> dict[str, Array]:
        paths = members.paths()
        return _as_arrays(members, paths, request)

    rows = request.rows and xxhash.xxh3_64_hexdigest(np.array(sorted(request.rows)).tobytes())
    asked = request.pattern, request.split, request.lone_folder_is_class, rows, len(members)
    return members.remember_all(f"layout {asked!a}", build)


def _as_arrays(members: Members, paths: list[str], request: TreeRequest) -> dict[str, Array]:
    layout = read_tree(paths, members.empty_folders, request)
    fields = layout.fields
    rows = np.array([[sample.get(name, -1) for sample in layout.samples] for name in fields], np.int64)
    unused = np.flatnonzero(are_unused(len(paths), rows)).tolist()
    used = {paths[row] for row in rows[rows >= 0].tolist()} if unused else set()
    others = [paths[row] for row in unused if paths[row] not in used]
    by_split = {}
    if layout.label_pattern and (request.split or request.pattern or request.rows):  # else splits were refused
        everything = [*paths, *(f"{folder}/{IN_EMPTY_FOLDER}" for folder in members.empty_folders)]
        by_split = classes_by_split(Pattern(layout.label_pattern), everything)
    about = {
        "fields": fields,
        "by": layout.by,
        "classes": layout.classes,
        "label_pattern": layout.label_pattern,
        "lone_folder": layout.lone_folder,
        "by_split": by_split,
        "split": layout.split,
        "notes": list(filter(is_note, others))[:MAX_NAMED],
        "others": list(summarised([path for path in others if not is_note(path)]))[:MAX_NAMED],
        "digest": None,
    }
    if members.is_folder:  # saved states know a folder by its pictures' paths
        about["digest"] = xxhash.xxh3_64_hexdigest(names_of([paths[row] for row in rows[0].tolist()]).blob.data)
    numbers = {name: number for number, name in enumerate(layout.classes)}
    keys = names_of(layout.keys)
    return {
        "about": np.array(json.dumps(about)),
        "blob": keys.blob,
        "bounds": keys.bounds,
        "rows": rows,
        "labels": np.array([numbers[label] for label in layout.labels], np.int64),
    }
