"""Reads HDF5 files that have a group or a dataset for each sample."""

import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from anyrec.errors import DataError, FormatError, UsageError
from anyrec.formats.array_source import ArraySource, Sliced, WholeValues, has_regions, region_of, with_attributes
from anyrec.formats.arrays import attribute_name, attributes_of
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.hdf5.handles import open_id
from anyrec.formats.hdf5.reader import HIDDEN, Hdf5
from anyrec.formats.record_values import with_labels
from anyrec.formats.variables import Variable, Variables
from anyrec.keys import ByteKeys, as_bytes, as_key
from anyrec.layouts.decide import ChoiceError
from anyrec.layouts.keys import Sorter, Stored, are_sample_groups, array_sorter, may_be_fields_of_one
from anyrec.layouts.names import ALL_SPLITS, split_of
from anyrec.layouts.patterns import TEMPLATE_DIALECT, Template, apply_pattern, names_of, text_of, texts_of
from anyrec.layouts.splits import Splits, is_meant, labels_of, largest_split, meant_splits, names_in, splits_among
from anyrec.lazy import cached_property
from anyrec.schema import (
    Absent,
    Array,
    Columns,
    Key,
    Options,
    Shape,
    evenly_spaced,
    field_of,
    has_picture_fields,
)
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import ReadCost, SourceInfo
from anyrec.sources.joins import ConcatSource
from anyrec.sources.views import Selected
from anyrec.storage.cache import CacheEntry
from anyrec.threads import Pool

PROBES = 8
MAX_PROBED_VALUES = 4

MAX_SEARCHED_GROUPS = 16  # of the root's members, for the one that holds the samples

MIN_CACHED_MEMBERS = 24
MIN_CACHED_BYTES = 1 << 20
MAX_NAMED = 100
MAX_REMEMBERED = 1 << 14  # samples


class PathSource(Source):
    """Samples whose parts lie at paths of their own. A subclass says which."""

    def __init__(self, root: Hdf5) -> None:
        self.root = root
        self._values: dict[str, WholeValues] = {}
        self._attributes: dict[str, tuple[str, str]] = {}  # the part that has it, and its name there
        self._remembered: dict[tuple[str, int], Variable] = {}
        self._beside: dict[str, Source] = {}  # the arrays with a row for each sample

    @abstractmethod
    def path(self, part: str, position: int) -> str:
        """Return the path of a sample's field, or of its group for the part ""."""

    def check_may_lack(self, field: str, position: int) -> None:
        """Raise if it is a fault that a sample lacks this field."""

    def describe(self, probes: Iterable[tuple[int, Mapping[str, Variable]]], options: Options) -> None:
        """Set the schema by some samples' variables, and by their attributes."""
        variables: dict[str, list[Variable]] = {}
        attributes: dict[tuple[str, str], list[Any]] = {}
        present: list[set[str]] = []
        for position, own in probes:
            present.append(set(own))
            owners = {"": self.root.attrs_at(self.path("", position))} if self.path("", position) else {}
            for part, variable in own.items():
                _keep_few(variables.setdefault(part, []), variable)
                owners[part] = variable.attrs
            for part, attrs in owners.items():
                for name, value in attrs.items():
                    _keep_few(attributes.setdefault((part, name), []), value)
        self._values = {name: WholeValues(found, options.allow) for name, found in variables.items()}
        self.schema = {}
        for name, values in self._values.items():
            self.schema[name] = replace(values.field, optional=not all(name in own for own in present))
        for (part, name), found in attributes.items():
            is_only = len(variables) == 1 and ("", name) not in attributes
            field = attribute_name("" if is_only else part, name, variables)
            self._attributes[field] = part, name
            self.schema[field] = replace(field_of(found), shape=None, optional=True)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        places = positions.tolist()
        attrs: dict[str, list[Mapping[str, Any]]] = {}
        columns: Columns = {}
        for field in fields:
            if field in pool.lazy and self._may_stay_unread(field, pool):
                columns[field] = [self._unread(field, position, pool) for position in places]
            elif field in self._values:
                columns[field] = self._values[field].column(self, positions, self._stored(field, places))
            elif field in self._beside:
                columns |= self._beside[field].fetch(positions, [field], pool)
            else:
                part, name = self._attributes[field]
                if part not in attrs:
                    attrs[part] = [self.root.attrs_at(self.path(part, position)) for position in places]
                columns[field] = [found.get(name, Absent.FIELD) for found in attrs[part]]
        return columns

    def _may_stay_unread(self, field: str, pool: Pool) -> bool:
        """Finding a small array's bytes pays only if that is remembered, which takes memory for each."""
        if field not in self._values or self._values[field].field.kind != "array":
            return False
        return len(self) <= MAX_REMEMBERED or self._values[field].is_lazy(field, pool)

    def _unread(self, field: str, position: int, pool: Pool) -> Any:
        variable = self._remembered.get((field, position))
        if variable is None:
            member = self.root.member(self.path(field, position))
            if not isinstance(member, Variable) or not has_regions(member):
                return self._values[field].column(self, np.array([position]), self._stored(field, [position]))[0]
            variable = member
            if len(self) <= MAX_REMEMBERED:
                variable = self._remembered.setdefault((field, position), member)
        return region_of(variable, pool)

    def _stored(self, field: str, places: list[int]) -> list[Any]:
        values = self.root.values_at([self.path(field, position) for position in places])
        for position, value in zip(places, values, strict=True):
            if value is Absent.FIELD:
                self.check_may_lack(field, position)
        return values

    @cached_property
    def cost(self) -> ReadCost:
        size = 4 * sum(file.size for file in self.root.files) // max(1, len(self))
        return ReadCost(size, holds_gil=not has_picture_fields(self.schema))


def _keep_few(kept: list[Any], item: Any) -> None:
    if len(kept) < MAX_PROBED_VALUES:
        kept.append(item)


class GroupsDialect(Dialect):
    """Takes each numbered group for a sample, and the arrays in it for its fields."""

    name = "groups"

    def detect(self, container: Hdf5) -> Evidence | None:
        parent = _parent_of_samples(container)
        if parent is None:
            return None
        names = list(parent)
        names = [names[at] for at in evenly_spaced(len(names), 64)]
        if len(set(map(split_of, names)) - {None}) > 1 or not _is_one_sample(parent[names[0]]):
            return None
        if not are_sample_groups(names, _shapes(parent, names)):
            return None
        return Evidence(Strength.FITS, f"/{parent.path} holds numbered groups of one layout")

    def open(self, container: Hdf5, options: Options) -> Source:
        parent = _parent_of_samples(container)
        if parent is None:
            raise FormatError(f"{container.file.name} has no numbered groups; try without dialect=")
        left_out = [name for name in container if parent is not container and name != parent.path]
        info = SourceInfo(keyed=True, left_out=left_out, inferred=[f"each group in /{parent.path} is a sample"])
        info = replace(info, holds_episodes=True)
        source: Source = _GroupSource(container, parent, options)
        lists = container.get("mask")
        if options.split and is_meant(options.split, parent.path):
            info = replace(info, split=options.split)
        elif options.split not in (None, ALL_SPLITS) and isinstance(lists, Variables) and "split" not in source.schema:
            source = _listed_in(lists, source, str(options.split))
            info = replace(info, split=options.split)
        return with_attributes(source, info, attributes_of(container, {}, [parent.path]), options)


def _listed_in(lists: Variables, source: Source, split: str) -> Source:
    """Return the groups of a split, as robomimic lists them in /mask."""
    positions = set()
    for name in meant_splits(list(lists), split, lists.file.name):
        for key in np.ravel(np.asarray(lists[name])).tolist():
            if not isinstance(key, str) or not source.find(key):
                raise DataError(f"{lists.file.name}: mask/{name} names {key!r}, which is none of its groups")
            positions.update(source.find(key))
    return Selected(source, np.array(sorted(positions), np.int64))


def _shapes(parent: Hdf5, names: list[str]) -> Iterator[Shape]:
    for at in evenly_spaced(len(names), PROBES):
        group = parent.member(names[at])
        if isinstance(group, Variables):
            yield from (leaf.shape for _, leaf in group.leaves())


def _parent_of_samples(root: Hdf5) -> Any:
    """Return the root or its one group that holds the samples, or None."""
    is_wrapper = len(root) == 1 and _holds_samples(next(iter(root.values())))
    if _holds_samples(root) and not is_wrapper:
        return root
    members = [root[name] for name in list(root)[:MAX_SEARCHED_GROUPS]]
    found = [member for member in members if _holds_samples(member)]
    if len(found) != 1:
        return None
    return found[0]


def _holds_samples(group: Variable | Variables) -> bool:
    if not isinstance(group, Variables):
        return False
    names = list(group)
    if not names or not all(re.search(r"\d", name) for name in names):
        return False
    first = group[names[0]]
    last = group[names[-1]]
    return isinstance(first, Variables) and isinstance(last, Variables) and bool(first.keys() & last.keys())


def _is_one_sample(group: Variables) -> bool:
    """Tell a sample from a group of samples, such as a person's frames."""
    if not may_be_fields_of_one(list(group)):
        return False
    members = [group[name] for name in list(group)[:MAX_SEARCHED_GROUPS]]
    return all(_is_one_sample(member) for member in members if isinstance(member, Variables))


class _GroupSource(PathSource):
    def __init__(self, root: Hdf5, parent: Hdf5, options: Options) -> None:
        from natsort import natsorted

        super().__init__(root)
        self._parent = parent
        self._names = natsorted(parent)
        self._positions = {name: at for at, name in enumerate(self._names)}
        # A copy must not miss a field that only some samples have.
        probed = evenly_spaced(len(self), len(self) if options.as_stored else PROBES).tolist()
        self.describe(((position, self._leaves(position)) for position in probed), options)

    def _leaves(self, position: int) -> dict[str, Variable]:
        group = self._parent.member(self._names[position])
        if not isinstance(group, Variables):
            return {}
        return {name: leaf for name, leaf in group.leaves() if leaf.kind != "object" or leaf.shape}

    def __len__(self) -> int:
        return len(self._names)

    def path(self, part: str, position: int) -> str:
        return f"{self._parent.path}/{self._names[position]}/{part}".strip("/")

    def check_may_lack(self, field: str, position: int) -> None:
        if not isinstance(self._parent.member(self._names[position]), Variables):
            raise DataError(f"{self.location(position)}: it is no group, or a link to one that is missing")

    def key(self, position: int) -> Key:
        return self._names[position]

    def find(self, key: Key) -> list[int]:
        position = self._positions.get(str(as_key(as_bytes(key))))
        if position is None:
            return []
        return [position]

    def location(self, position: int) -> str:
        return f"{self._parent.file.name}, group {self._names[position]}"


class PathTemplate(Dialect):
    """Sorts the datasets into samples and fields by their paths."""

    name = TEMPLATE_DIALECT
    takes_pattern = True

    def detect(self, container: Hdf5) -> Evidence | None:
        paths = _paths(container)
        try:
            if _sorter(container, paths, splits_among(paths, None)) is None:
                return None
        except ChoiceError:  # which `open` raises again, unless a dialect with a marker reads the file
            pass
        return Evidence(Strength.LOOKS, "the datasets' paths follow a template")

    def open(self, container: Hdf5, options: Options) -> Source:
        where = container.file.name
        names = paths = _paths(container)
        splits: Splits = {}
        if options.split or not options.pattern:
            splits = splits_among(paths, options.split)
        if splits:
            names = names_in(splits, meant_splits(splits, options.split, where), paths, options.pattern)
        if options.pattern:
            template = apply_pattern(names, options.pattern, where)
        else:
            sort = _sorter(container, paths, splits)
            if sort is None:
                raise FormatError(f"{where}: its paths follow no template; give one with pattern=")
            template = sort(names)
        matches = _TemplateSource(container, template, paths, options)
        source: Source = matches
        sizes = [1] * len(source)
        if options.sample_axis is not None:
            source = _rows_of(matches, options)
            sizes = list(map(len, source.sources))
        info = SourceInfo(
            keyed=options.sample_axis is None,
            left_out=[name for name in _other_paths(template) if name not in source.schema],
            inferred=[f"pattern={template.pattern.text!r}"],
            split=options.split if splits else None,
        )
        above = posixpath.dirname(template.pattern.text.partition("{")[0])
        source = with_attributes(source, info, attributes_of(container, {}, [above] * (not splits)), options)
        if not template.pattern.has_label:
            return source
        labels, classes = labels_of(template, splits, paths, options.classes)
        return with_labels(source, labels.repeat(sizes), classes, where)


def _sorter(root: Hdf5, paths: ByteKeys, splits: Splits) -> Sorter | None:
    names = paths
    rows: Sequence[int] = range(len(paths))
    if splits:
        names, rows = largest_split(splits)

    def stored_at(at: int) -> Stored:
        variable = root.member(text_of(paths.at(rows[at])))
        if not isinstance(variable, Variable):
            return Stored(None)
        return Stored(variable.dtype.char, variable.shape)

    return array_sorter(names, root.file.name, stored_at)


def _other_rows(template: Template) -> list[int]:
    """Return the rows of the datasets that are in no sample, and in no other split."""
    rows: list[int] = template.others[np.diff(template.names.bounds)[template.others] > 0].tolist()
    return rows


def _other_paths(template: Template) -> list[str]:
    rows = _other_rows(template)
    names = [str(template.names[row]) for row in rows[:MAX_NAMED]]
    if len(rows) > MAX_NAMED:
        names.append(f"{len(rows) - MAX_NAMED:,} more datasets")
    return names


def _paths(root: Hdf5) -> ByteKeys:
    """Return the paths of all datasets, following links."""
    direct, links = _listing(root)
    if not len(links):
        return direct
    paths = texts_of(direct)
    for link in links.stored():
        member = root.member(link.decode(errors="surrogateescape"))
        if isinstance(member, Hdf5):
            paths += [variable.name for _, variable in member.leaves()]
        elif isinstance(member, Variable) and (member.shape or member.kind != "object"):
            paths.append(member.name)
    return names_of(paths)


def _listing(root: Hdf5) -> tuple[ByteKeys, ByteKeys]:
    """Return the paths of the datasets, and those of the soft and external links."""

    def build() -> dict[str, Array]:
        found: list[tuple[bytes, int]] = []
        with root.opened() as opened:
            opened.root.id.links.visit(lambda path, link: found.append((path, link.type)), info=True)
            shown = [(path.decode(errors="surrogateescape"), kind) for path, kind in found]
            shown = [(path, kind) for path, kind in shown if path.partition("/")[0] not in HIDDEN]
            parents = {posixpath.dirname(path) for path, _ in shown}
            hard = [path for path, kind in shown if kind == h5py.h5l.TYPE_HARD and path not in parents]
            direct = names_of([path for path in hard if isinstance(open_id(opened.root.id, path), h5py.h5d.DatasetID)])
        links = names_of([path for path, kind in shown if kind != h5py.h5l.TYPE_HARD])
        return {"blob": direct.blob, "bounds": direct.bounds, "link_blob": links.blob, "link_bounds": links.bounds}

    if len(root) < MIN_CACHED_MEMBERS and root.file.size < MIN_CACHED_BYTES:
        table = build()
    else:
        table = CacheEntry("paths", [root.file]).arrays(build)
    return ByteKeys(table["blob"], table["bounds"]), ByteKeys(table["link_blob"], table["link_bounds"])


class _TemplateSource(PathSource):
    def __init__(self, root: Hdf5, template: Template, paths: ByteKeys, options: Options) -> None:
        """`paths` are the template's names as they are stored, with their split."""
        super().__init__(root)
        self._paths = paths
        self._template = template
        self._stored_names = {name or "data": name for name in template.fields}
        self._describe(options)
        if "" in template.fields and "image" not in self.schema and self.schema["data"].kind == "picture":
            self._stored_names = {name or "image": name for name in template.fields}
            self._describe(options)
        numbers, is_number = template.keys.as_numbers()
        if options.sample_axis is None and is_number.all() and (numbers == np.arange(len(self))).all():
            self._add_rows(options)

    def _describe(self, options: Options) -> None:
        # A copy must not miss an attribute that only some samples have.
        probed = set(evenly_spaced(len(self), len(self) if options.as_stored else PROBES).tolist())
        probed |= {int(at) for rows in self._template.fields.values() for at in (rows.argmax(), rows.argmin())}
        self.describe(((position, self.variables(position)) for position in sorted(probed)), options)

    def _add_rows(self, options: Options) -> None:
        """Add the arrays with a row for each sample, such as labels, where the samples are numbered like rows."""
        for row in _other_rows(self._template)[:MAX_NAMED]:
            name = str(self._template.names[row])
            variable = self.root.member(text_of(self._paths.at(row)))
            if name not in self.schema and isinstance(variable, Variable) and variable.shape[:1] == (len(self),):
                self._beside[name] = ArraySource(self.root.file, {name: Sliced(variable, 0)}, options.allow)
                self.schema |= self._beside[name].schema

    def variables(self, position: int) -> dict[str, Variable]:
        members = {name: self.root.member(self.path(name, position)) for name in self._stored_names}
        return {name: member for name, member in members.items() if isinstance(member, Variable)}

    def __len__(self) -> int:
        return len(self._template)

    def path(self, part: str, position: int) -> str:
        if part:
            row = self._template.fields[self._stored_names[part]][position]
            if row >= 0:
                return text_of(self._paths.at(row))
            missing = text_of(as_bytes(self._template.name(self._stored_names[part], position)))
            if self._template.names is self._paths:
                return missing
            return f"{missing} of the split"  # the name alone may be that of a dataset outside it
        if not self._template.pattern.text.endswith(("}/{field}", "}/{field:name}", "}/{field:w}")):
            return ""
        name, stored = next(iter(self._stored_names.items()))
        return self.path(name, position).removesuffix(stored).rstrip("/")

    def check_may_lack(self, field: str, position: int) -> None:
        if not self._template.is_optional(self._stored_names[field]):
            raise DataError(f"{self.root.file.name}: the dataset {self.path(field, position)} is missing")

    def key(self, position: int) -> Key:
        return self._template.keys[position]

    def find(self, key: Key) -> list[int]:
        return self._template.keys.find(key)

    def location(self, position: int) -> str:
        return f"{self.root.file.name}, key {self.key(position)!r}"


def _rows_of(source: _TemplateSource, options: Options) -> ConcatSource:
    """Return the rows of each sample's arrays as the samples."""
    if options.sample_axis != 0:
        raise UsageError("with pattern=, sample_axis can only be 0, which makes each row of each match a sample")
    parts = []
    for position in range(len(source)):
        variables = source.variables(position)
        names = [name for name in variables if name in (options.fields or variables) and variables[name].shape]
        if not names:
            raise DataError(f"{source.location(position)}: it has no array to take rows from")
        fields = {name: Sliced(variables[name], 0) for name in names}
        parts.append(ArraySource(source.root.file, fields, allow=options.allow))
    return ConcatSource(parts)
