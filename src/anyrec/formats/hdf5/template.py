"""Reads HDF5 files that have a dataset for each sample, or for each field of each."""

import posixpath
from collections.abc import Sequence

import h5py
import numpy as np

from anyrec.errors import DataError, FormatError, UsageError
from anyrec.formats.array_source import ArraySource, Sliced
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.hdf5.handles import open_id
from anyrec.formats.hdf5.path_source import PROBES, PathSource
from anyrec.formats.hdf5.reader import HIDDEN, Hdf5
from anyrec.formats.shared.attributes import attributes_of, with_attributes
from anyrec.formats.template_source import WithLabels
from anyrec.formats.variables import Variable
from anyrec.keys import ByteKeys, as_bytes
from anyrec.layouts.decide import ChoiceError
from anyrec.layouts.key_splits import Splits, labels_of, largest_split, meant_splits, names_in, splits_among
from anyrec.layouts.keys import Sorter, Stored, array_sorter
from anyrec.layouts.templates import TEMPLATE_DIALECT, Template, apply_pattern, names_of, text_of, texts_of
from anyrec.schema import Array, Columns, Key, Options, evenly_spaced
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import SourceInfo
from anyrec.sources.joins import ConcatSource
from anyrec.storage.cache import CacheEntry
from anyrec.threads import Pool

MIN_CACHED_MEMBERS = 24
MIN_CACHED_BYTES = 1 << 20
MAX_NAMED = 100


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
        source: Source = _TemplateSource(container, template, paths, options)
        sizes = [1] * len(source)
        if options.sample_axis is not None:
            source = _rows_of(source, options)
            sizes = list(map(len, source.parts))
        source.info = SourceInfo(
            keyed=options.sample_axis is None,
            left_out=[name for name in _other_paths(template) if name not in source.schema],
            inferred=[f"pattern={template.pattern.text!r}"],
            split=options.split if splits else None,
        )
        above = posixpath.dirname(template.pattern.text.partition("{")[0])
        source = with_attributes(source, attributes_of(container, {}, [above] * (not splits)), options)
        if not template.pattern.has_label:
            return source
        labels, classes = labels_of(template, splits, paths, options.classes)
        return WithLabels(source, labels.repeat(sizes), classes, where)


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
        with root.opened() as file:
            file.id.links.visit(lambda path, link: found.append((path, link.type)), info=True)
            shown = [(path.decode(errors="surrogateescape"), kind) for path, kind in found]
            shown = [(path, kind) for path, kind in shown if path.partition("/")[0] not in HIDDEN]
            parents = {posixpath.dirname(path) for path, _ in shown}
            hard = [path for path, kind in shown if kind == h5py.h5l.TYPE_HARD and path not in parents]
            direct = names_of([path for path in hard if isinstance(open_id(file.id, path), h5py.h5d.DatasetID)])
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
        self._beside = self._numbered_alike(options)
        if self._beside:
            self.schema |= self._beside.schema

    def _describe(self, options: Options) -> None:
        # A copy must not miss an attribute that only some samples have.
        probed = set(evenly_spaced(len(self), len(self) if options.as_stored else PROBES).tolist())
        probed |= {int(at) for rows in self._template.fields.values() for at in (rows.argmax(), rows.argmin())}
        self.describe(((position, self.variables(position)) for position in sorted(probed)), options)

    def _numbered_alike(self, options: Options) -> ArraySource | None:
        """Return the arrays with a row for each sample, such as labels, if the samples are numbered like rows."""
        numbers, is_number = self._template.keys.as_numbers()
        if options.sample_axis is not None or not is_number.all() or (numbers != np.arange(len(self))).any():
            return None
        rows = {str(self._template.names[row]): row for row in _other_rows(self._template)[:MAX_NAMED]}
        others = {name: self.root.member(text_of(self._paths.at(rows[name]))) for name in rows}
        fields = {
            name: Sliced(variable, 0)
            for name, variable in others.items()
            if name not in self.schema and isinstance(variable, Variable) and variable.shape[:1] == (len(self),)
        }
        if not fields:
            return None
        return ArraySource(self.root.file, fields, allow=options.allow)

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

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if self._beside is None:
            return super().fetch(positions, fields, pool)
        if fields is None:
            fields = list(self.schema)
        beside = [name for name in fields if name in self._beside.schema]
        columns = super().fetch(positions, [name for name in fields if name not in beside], pool)
        columns |= self._beside.fetch(positions, beside, pool)
        return {name: columns[name] for name in fields}

    def key(self, position: int) -> Key:
        return self._template.keys[position]

    def find(self, key: Key) -> list[int]:
        return self._template.keys.find(key)

    def location(self, position: int) -> str:
        return f"{self.root.file.name}, key {self.key(position)!r}"


def _rows_of(source: Source, options: Options) -> ConcatSource:
    """Return the rows of each sample's arrays as the samples."""
    assert isinstance(source, _TemplateSource)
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
