"""Makes samples of a table's rows, which name the files of a tree or the keys of any other dataset."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from anyrec.codecs import field_values
from anyrec.errors import wrap_parse_errors
from anyrec.formats.listing.lists import ListData
from anyrec.formats.listing.sheets import Names, Rows, lists_samples
from anyrec.formats.members import Members
from anyrec.formats.record_sources import RecordsBase
from anyrec.formats.trees.source import TreeSource, parts_of
from anyrec.keys import ByteKeys, byte_keys, printable
from anyrec.layouts.decide import several_splits
from anyrec.layouts.names import ALL_SPLITS, DOCUMENT_SUFFIXES, HUB_COLUMN, HUB_TABLE, unlike_classes
from anyrec.layouts.splits import is_meant, no_such_split, places_of, split_names, subfolders, training_first
from anyrec.layouts.stems import archive_folder, mains_of, stem_of
from anyrec.schema import Absent, Array, Column, Columns, Field, Options, field_of
from anyrec.sources.base import Fields, Source, digest_of, fingerprint
from anyrec.sources.facts import SourceInfo
from anyrec.sources.views import Selected
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File
from anyrec.storage.workarounds import stopped
from anyrec.threads import Pool

OpenTree = Callable[[Members, Options, Collection[int] | None], Source]


def by_keys(source: Source, files: Sequence[File], options: Options) -> Source:
    """Return the samples whose keys the tables name."""
    tables = [ListData(file.name, file.read()) for file in files]
    digest = _digest(tables, options)

    @stopped()
    def build() -> dict[str, Array]:
        keys = {position: str(printable(source.key(position))) for position in range(len(source))}
        rows = Rows(tables, Names(keys, keys))
        rows.keep_split(options.split)
        positions = [rows.only(row, found, keys.__getitem__) for row, found in enumerate(rows.found)]
        columns = rows.values | rows.paths
        return _as_arrays(
            rows, positions, {name: columns[name] for name in options.fields or columns if name in columns}, []
        )

    if any(origin.has_user_code for origin in source.info.origins):
        return Tabled(source, build(), digest)
    arrays = CacheEntry("rows", source.info.files, ("table", repr(options)), code=(digest, fingerprint(source)))
    return Tabled(source, arrays.arrays(build), digest)


def names_in(members: Members, paths: Mapping[int, str], *, by_stem: bool = True) -> Names:
    """Return the finder of these files. A list may name the opened folder too, and those above it."""
    root = archive_folder(members.file.name).rstrip("/")
    return Names({row: f"{root}/{path}" for row, path in paths.items()}, no_documents(paths) if by_stem else ())


def no_documents(paths: Mapping[int, str]) -> Mapping[int, str]:
    """Return the files that a table may mean by a stem. A logo beside recordings must not hide those."""
    return {row: path for row, path in paths.items() if not path.lower().endswith(DOCUMENT_SUFFIXES)} or paths


def by_files(members: Members, tables: Sequence[ListData], options: Options, open_tree: OpenTree) -> Source:
    """Return the samples of a tree whose files the tables name."""
    digest = _digest(tables, options)

    def tree_of(files: Collection[int]) -> Source:
        return open_tree(members, replace(options, split=None), files)

    @stopped()  # the collector would walk the growing lists again and again
    def build() -> dict[str, Array]:
        paths = {row: path for path, row in dict(zip(members.paths(), range(len(members)), strict=True)).items()}
        rows = _rows_in_split(members, paths, tables, options.split)
        files = _with_companions({file for found in rows.found for file in found}, paths)
        tree = tree_of(files)
        assert isinstance(tree, RecordsBase)
        fields = [own.tolist() for own in tree.rows_by_field().values() if own is not None]
        owners = {file: position for own in fields for position, file in enumerate(own)}
        positions = [
            rows.only(row, (owners[file] for file in found if file in owners), tree.location)
            for row, found in enumerate(rows.found)
        ]
        if "{label" in (options.pattern or "") and "label" in rows.values:  # the caller has said which one counts
            rows.values["label_"] = rows.values.pop("label")
        classes = _number_label(rows, tree, members, options) or _folders_agreeing(rows, tree, positions)
        more = [[_file(rows, row, cell) for row, cell in enumerate(cells)] for cells in rows.paths.values()]
        return _as_arrays(rows, positions, rows.values, classes) | {"files": np.array(files), "more": np.array(more)}

    arrays = members.remember_all(f"table {digest} {options.pattern!a} {options.classes!a}", build)
    tree = tree_of(arrays["files"].tolist())
    files = None
    if len(arrays["more"]):
        about = json.loads(arrays["about"].item())
        names = [name + "_" * (name in tree.schema and not about["names_all_files"]) for name in about["paths"]]
        parts = parts_of(members, dict(zip(names, arrays["more"], strict=True)), options)
        files = TreeSource(members, parts, members.keys, np.empty(0), [])
    hints = replace(tree.info.hints, digest=digest + (tree.info.hints.digest or members.file.digest()))
    used = [table.name.removeprefix(f"{members.file.name}/") for table in tables]
    beside = [path for path in (*tree.info.beside, *tree.info.left_out) if path not in used]
    info = replace(tree.info, left_out=(), beside=beside, metadata=[*used, *tree.info.metadata])
    return Tabled(tree, arrays, digest, files, replace(info, hints=hints, split=options.split))


class NotHeldOut(Selected):
    """The samples of a tree that none of the held-out tables names."""

    def __init__(self, tree: Source, members: Members, tables: Sequence[ListData], split: str | None) -> None:
        assert isinstance(tree, RecordsBase)
        names = names_in(members, dict(enumerate(members.paths())))
        held_out = [file for table in tables for file in Rows([table], names).all_files()]
        is_held_out = np.isin([own for own in tree.rows_by_field().values() if own is not None], held_out).any(axis=0)
        super().__init__(tree, np.flatnonzero(~is_held_out))
        digest = digest_of([self.indices]) + (tree.info.hints.digest or members.file.digest())
        self.info = replace(tree.info, hints=replace(tree.info.hints, digest=digest), split=split)


def _digest(tables: Sequence[ListData], options: Options) -> str:
    parts = [(table.name.rpartition("/")[2], table.folder, xxhash.xxh3_128_hexdigest(table.data)) for table in tables]
    return xxhash.xxh3_128_hexdigest(ascii((parts, options.split)).encode())


def _rows_in_split(members: Members, paths: Mapping[int, str], tables: Sequence[ListData], split: str | None) -> Rows:
    """Return the rows of the split, by their column or by their files' folders."""
    rows = Rows(tables, names_in(members, _in_reach(members, paths, tables[0])))
    rows.keep_split(split)
    files = rows.all_files()
    places = places_of([paths[file] for file in files], split)
    splits = {file: place.name for file, place in zip(files, places or (), strict=False) if place}
    has_twins = any(len(set(map(splits.get, found))) > 1 for found in rows.found)
    name = tables[0].name.rpartition("/")[2]
    if split is None and splits and "split" not in rows.values:
        known = split_names(splits.values())
        choices = [{"split": own} for own in known if has_twins and is_meant(own, name)]
        raise several_splits(tables[0].name, known, choices)
    if split in (None, ALL_SPLITS):
        return rows
    meant = {own for own in set(splits.values()) if is_meant(split, own)}
    inside = [[file for file in found if splits.get(file) in meant] for found in rows.found]
    if has_twins and meant:
        rows.found = list(inside)  # a lost file must not pass for one of another split
    elif meant and "split" not in rows.values:
        rows.keep([row for row, found in enumerate(inside) if found])
    elif "split" not in rows.values and not is_meant(split, name):
        raise no_such_split(tables[0].name, split, splits.values())
    return rows


def _in_reach(members: Members, paths: Mapping[int, str], table: ListData) -> Mapping[int, str]:
    """Return the files below the table's folder if it spells out their names, and else all."""
    if not table.folder:
        return paths
    near = {row: path for row, path in paths.items() if path.startswith(table.folder)}
    if stem_of(table.name).endswith(f"/{HUB_TABLE}") and len(near) > 1:
        return near
    if lists_samples(table, names_in(members, near, by_stem=False)):
        return near
    return paths


def _with_companions(named: set[int], paths: Mapping[int, str]) -> list[int]:
    """Add the files that may be further fields of these: `a.xml` in any folder, and `a.seg.png` beside them."""
    stems = {stem_of(paths[row]) for row in named}
    names = {stem.rpartition("/")[2] for stem in stems}
    mains = mains_of(paths).paths

    def belongs(row: int, stem: str) -> bool:
        if row not in mains and stem.rpartition("/")[2] in names:
            return True
        return stem not in stems and stem_of(stem) in stems

    return [row for row, path in paths.items() if row in named or belongs(row, stem_of(path))]


def _file(rows: Rows, row: int, cell: object) -> int:
    """Return the further file that a cell names, or -1 if it is empty."""
    if cell in (None, ""):
        return -1
    return rows.only(row, rows.names.find(cell), rows.names.paths.__getitem__, cell)


def _number_label(rows: Rows, tree: Source, members: Members, options: Options) -> list[str]:
    """Make a label of texts that are class folders, and return the classes."""
    cells = rows.values.get(rows.maybe_label, [None])
    if not all(isinstance(cell, str) for cell in cells):
        return []
    texts = {cell.strip() for cell in cells}
    folders: Mapping[str, Iterable[str]] = members.folders_beside("") | subfolders(members.paths())
    known = [options.classes, tree.info.classes or (), *(sorted(folders[name]) for name in training_first(folders))]
    for classes in known:
        if texts <= set(classes) and not unlike_classes(classes):
            numbers = {name: number for number, name in enumerate(classes)}
            del rows.values[rows.maybe_label]
            rows.values["label"] = [numbers[cell.strip()] for cell in cells]
            return list(classes)
    return []


def _folders_agreeing(rows: Rows, tree: Source, positions: list[int]) -> list[str]:
    """Return the class folders if the table's labels are their numbers, as in Caffe's lists of ImageNet."""
    with Pool() as pool:
        if tree.info.classes and np.asarray(tree.column("label", pool))[positions].tolist() == rows.values.get("label"):
            return tree.info.classes
    return []


def _as_arrays(
    rows: Rows, positions: list[int], columns: Mapping[str, list[Any]], classes: list[str]
) -> dict[str, Array]:
    arrays = {"positions": np.array(positions, np.int64)}
    fields = {}
    for number, (name, values) in enumerate(columns.items()):
        field = field_of([value for value in values if value is not None])
        fields[name] = field.kind, field.dtype, any(value is None for value in values)
        if field.kind == "number" and field.dtype != "object" and not fields[name][2]:
            arrays[f"values{number}"] = np.array(values)
            continue
        with wrap_parse_errors(f"the table's column {name!r}"):
            stored = byte_keys([field_values.encode("object", value) for value in values])
        arrays |= {f"values{number}": stored.blob, f"bounds{number}": stored.bounds}
    about: dict[str, Any] = {"fields": fields, "paths": list(rows.paths), "classes": classes}
    about["names_all_files"] = rows.key.endswith(f"_{HUB_COLUMN}")
    return arrays | {"about": np.array(json.dumps(about))}


class Tabled(Selected):
    """The samples that a table names, in its order and with its columns. Its `label` replaces theirs."""

    def __init__(
        self,
        inner: Source,
        arrays: Mapping[str, Array],
        digest: str,
        files: Source | None = None,
        info: SourceInfo | None = None,
    ) -> None:
        """`files` has the further files of each row, and `info` replaces that of `inner`."""
        super().__init__(inner, arrays["positions"])
        about = json.loads(arrays["about"].item())
        self._arrays = arrays
        self._digest = digest
        self._files = files
        self.schema = dict(inner.schema)
        self._columns = {}
        for number, (name, (kind, dtype, optional)) in enumerate(about["fields"].items()):
            field = name + "_" * (name in inner.schema and name != "label")
            self._columns[field] = number
            self.schema[field] = Field(kind, dtype, optional=optional)
        info = info or inner.info
        hints = replace(info.hints, follows_table=True, table_fields=tuple(self._columns), find_version=self._version)
        if files is not None:  # turning a picture would part it from its mask
            if about["names_all_files"]:
                del self.schema[next(iter(inner.schema))]
            self.schema |= files.schema
            info = replace(info, features={**info.features, **files.info.features})
            decoding = {**hints.decoding, **files.info.hints.decoding}
            decoding = {name: style._replace(exif=False) for name, style in decoding.items()}
            hints = replace(hints, decoding=decoding)
        if "label" in self._columns:
            hints = replace(hints, numbers_classes=bool(about["classes"]))
            info = replace(info, find_classes=lambda: about["classes"] or None)
        self.info = replace(info, hints=hints, manifest=None)

    def parts(self) -> tuple[Any, ...]:
        return self.inner, self._arrays, self._digest, self._files

    def _version(self) -> str:
        return self._digest + self.inner.info.hints.find_version()

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        wanted = list(self.schema) if fields is None else fields
        columns = {name: self._cells(self._columns[name], positions) for name in wanted if name in self._columns}
        if self._files is not None:
            columns |= self._files.fetch(positions, [name for name in wanted if name in self._files.schema], pool)
        if fields is None and self._files is None:
            return super().fetch(positions, None, pool) | columns
        rest = [name for name in wanted if name not in columns]
        if rest:
            columns |= super().fetch(positions, rest, pool)
        return {name: columns[name] for name in wanted}

    def _cells(self, number: int, positions: Array) -> Column:
        values = self._arrays[f"values{number}"]
        if f"bounds{number}" not in self._arrays:
            return np.asarray(values[positions])
        stored = map(ByteKeys(values, self._arrays[f"bounds{number}"]).at, positions.tolist())
        found = (field_values.decode("object", data) for data in stored)
        return [Absent.FIELD if value is None else value for value in found]

    samples = Source.samples
    column = Source.column

    def identity(self) -> object:
        return self.inner.identity(), self._digest
