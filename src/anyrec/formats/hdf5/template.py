"""Reads HDF5 files that have a dataset for each sample, or for each field of each."""

import posixpath
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

import h5py
import numpy as np

from anyrec.errors import DataError, FormatError, UsageError
from anyrec.formats.array_source import ArraySource, Sliced
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.hdf5.handles import open_id
from anyrec.formats.hdf5.path_source import PROBES, PathSource
from anyrec.formats.hdf5.reader import HIDDEN, Hdf5
from anyrec.formats.shared.arrays import METADATA_GROUP
from anyrec.formats.shared.attributes import attributes_of, with_attributes
from anyrec.formats.template_inference import has_number, infer_pattern, is_sample_name, shape_of
from anyrec.formats.variables import Variable
from anyrec.keys import ByteKeys, as_bytes
from anyrec.layouts.decide import AmbiguousError, Choice, ChoiceError, SplitsError, listed
from anyrec.layouts.templates import MAX_FIELDS, TEMPLATE_DIALECT, Template, apply_pattern, names_of
from anyrec.schema import Array, Columns, Key, Options, evenly_spaced
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import SourceInfo
from anyrec.sources.joins import ConcatSource
from anyrec.storage.cache import CacheEntry
from anyrec.threads import Pool

# Fewer names than these are fields, such as x1 to x4, or the sensors of a robot.
MIN_NUMBERED = 5
MIN_SURELY_NUMBERED = 16
MIN_NAMED = 8
MIN_SURELY_NAMED = 24
MIN_CACHED_BYTES = 1 << 20
MAX_NAMED = 100

_COLUMN = re.compile(
    rb"(?:.*[_/ -])?(?:feat(?:ure)?s?|field|col(?:umn)?|var|layer|ch(?:an(?:nel)?)?|band"
    rb"|dim|attr|sensor|level|[fvxy])[_ -]?0",
    re.IGNORECASE,
)
_BLOCK = re.compile(rb"(?:.*[_/ -])?(?:batch|chunk|part|shard|block)[_ -]?0", re.IGNORECASE)


class PathTemplate(Dialect):
    """Sorts the datasets into samples and fields by their paths."""

    name = TEMPLATE_DIALECT
    takes_pattern = True

    def detect(self, container: Hdf5) -> Evidence | None:
        try:
            if _inferred(container) is None:
                return None
        except ChoiceError:
            pass
        return Evidence(Strength.LOOKS, "the datasets' paths follow a template")

    def open(self, container: Hdf5, options: Options) -> Source:
        template: Template | None
        if options.pattern:
            template = apply_pattern(_paths(container), options.pattern, container.file.name)
        else:
            template = _inferred(container)
        if template is None:
            raise FormatError(f"{container.file.name}: its paths follow no template; give one with pattern=")
        source: Source = _TemplateSource(container, template, options)
        if options.sample_axis is not None:
            source = _rows_of(source, options)
        others = [name for name in _other_paths(template) if name not in source.schema]
        inferred = [f"pattern={template.pattern.text!r}"]
        source.info = SourceInfo(keyed=options.sample_axis is None, left_out=others, inferred=inferred)
        above = posixpath.dirname(template.pattern.text.partition("{")[0])
        return with_attributes(source, attributes_of(container, {}, [above]), options)


def _other_paths(template: Template) -> list[str]:
    names = [str(template.names[row]) for row in template.others[:MAX_NAMED].tolist()]
    if len(template.others) > MAX_NAMED:
        names.append(f"{len(template.others) - MAX_NAMED:,} more datasets")
    return names


def _paths(root: Hdf5) -> ByteKeys:
    """Return the paths of all datasets, following links."""
    direct, links = _listing(root)
    if not len(links):
        return direct
    paths = [path.decode(errors="surrogateescape") for path in direct.stored()]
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

    if len(root) < MIN_SURELY_NAMED and root.file.size < MIN_CACHED_BYTES:
        table = build()
    else:
        table = CacheEntry("paths", [root.file]).arrays(build)
    return ByteKeys(table["blob"], table["bounds"]), ByteKeys(table["link_blob"], table["link_bounds"])


def _inferred(root: Hdf5) -> Template | None:
    """Return the template that the paths follow, or None if the datasets are rather the fields."""
    paths = _paths(root)
    probes = [paths.at(row) for row in evenly_spaced(len(paths), 128).tolist()]
    is_numbered = 4 * sum(map(has_number, probes)) >= 3 * len(probes)
    if len(paths) < 2 or (not is_numbered and len(paths) < MIN_NAMED) or _are_columns(root, probes, len(paths)):
        return None

    def kind_of(row: int) -> Hashable:
        variable = root.member(str(paths[row]))
        return isinstance(variable, Variable) and (variable.dtype, variable.ndim)

    try:
        pattern = infer_pattern(paths, root.file.name, kind_of)
    except ChoiceError as error:
        if len(paths) < 2 * MIN_NUMBERED or (not is_numbered and len(paths) < MIN_SURELY_NAMED):
            return None
        if isinstance(error, SplitsError):
            raise
        raise AmbiguousError(str(error), [*error.choices, {"sample_axis": 0}]) from None
    if not is_numbered and any(METADATA_GROUP.match(path.decode(errors="replace")) for path in probes):
        return None
    template = apply_pattern(paths, pattern or _folder_of_most(probes) + "{key}", root.file.name)
    if is_numbered and not pattern:
        numbered = [at for at, key in enumerate(template.keys.stored()) if has_number(key)]
        if len(template) - len(numbered) <= MIN_SURELY_NUMBERED:  # more are names that happen to lack a digit
            template = template.select(np.array(numbered, np.int64))
    if 4 * len(template.others) > len(paths) or not _are_samples(root, template):
        return None
    return template


def _are_columns(root: Hdf5, probes: list[bytes], count: int) -> bool:
    """Tell whether the datasets are a table's columns: vectors of one length, which is more than their number."""
    if any(is_sample_name(part) for path in probes for part in shape_of(path).split(b"/")):
        return False
    members = (root.member(probes[at].decode(errors="surrogateescape")) for at in evenly_spaced(len(probes), PROBES))
    shapes = {member.shape for member in members if isinstance(member, Variable)}
    return count < MAX_FIELDS and len(shapes) == 1 and all(len(shape) == 1 and shape[0] > count for shape in shapes)


def _folder_of_most(paths: list[bytes]) -> str:
    """Return the deepest group that holds most of the paths, as the start of a pattern."""
    groups = Counter(path[: slash.end()] for path in paths for slash in re.finditer(b"/", path))
    large = [group for group, count in groups.items() if 4 * count >= 3 * len(paths) and _is_plain(group)]
    return max(large, key=len, default=b"").decode(errors="surrogateescape")


def _is_plain(group: bytes) -> bool:
    """A numbered group is one of several, of which the others hold samples too."""
    return not re.search(rb"[{}*\d]", group)


def _are_samples(root: Hdf5, template: Template) -> bool:
    """Tell samples from fields that are numbered or many. Raise where they may be either."""
    probed = evenly_spaced(len(template), PROBES).tolist()
    shapes = {shape_of(template.keys.at(position)) for position in probed}
    names = {shape.rpartition(b"/")[2] for shape in shapes}
    if len(template) < 2 or not shapes:
        return False
    if all(is_sample_name(name) and (name.startswith(b"0") or b"." in name) for name in names):
        return True
    is_numbered = all(b"0" in shape for shape in shapes)
    pattern: Choice = {"pattern": template.pattern.text}
    examples = listed(str(template.keys[position]) for position in probed[:3])
    if all(map(_BLOCK.fullmatch, shapes)):
        problem = f"{root.file.name}: {examples} and the like may each be one sample, or hold one in each row"
        raise AmbiguousError(problem, [{**pattern, "sample_axis": 0}, pattern])
    if len(template) < (MIN_NUMBERED if is_numbered else MIN_NAMED):
        return False
    by_field = [_variables(root, template, rows[probed]) for rows in template.fields.values()]
    if any(len({(variable.dtype, variable.ndim) for variable in found}) > 1 for found in by_field):
        return is_numbered and len(template) >= MIN_SURELY_NUMBERED
    lengths = {variable.shape[:1] for found in by_field for variable in found}
    if is_numbered and (len(lengths) > 1 or lengths == {()}):
        return True
    if any(len({variable.shape[:1] for variable in found}) > PROBES // 2 for found in by_field):
        return True
    others = {variable.shape[:1] for variable in _variables(root, template, template.others[:MAX_NAMED])}
    has_twin = lengths & others - {(len(template),)}
    is_few = not is_numbered and not template.pattern.has_field and len(template) < MIN_SURELY_NAMED
    if has_twin or is_few or all(map(_COLUMN.fullmatch, shapes)):
        return False
    if is_numbered and (len(template) >= MIN_SURELY_NUMBERED or all(map(is_sample_name, names))):
        return True
    if len(lengths) > 1 and template.pattern.has_field:
        return True
    choices = [pattern, {"sample_axis": 0}]
    if not is_numbered and not template.pattern.has_field and len(template) < MAX_FIELDS:
        choices.reverse()
    if len(lengths) > 1:  # the fields' own refusal says which of them go together
        return False
    raise AmbiguousError(f"{root.file.name}: {examples} and the like may be samples, or fields", choices)


def _variables(root: Hdf5, template: Template, rows: Array) -> list[Variable]:
    members = (root.member(str(template.names[row])) for row in rows[rows >= 0].tolist())
    return [member for member in members if isinstance(member, Variable)]


class _TemplateSource(PathSource):
    def __init__(self, root: Hdf5, template: Template, options: Options) -> None:
        super().__init__(root)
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
        probed |= {int(rows.argmax()) for rows in self._template.fields.values()}
        self.describe(((position, self.variables(position)) for position in sorted(probed)), options)

    def _numbered_alike(self, options: Options) -> ArraySource | None:
        """Return the arrays with a row for each sample, such as labels, if the samples are numbered like rows."""
        numbers, is_number = self._template.keys.as_numbers()
        if options.sample_axis is not None or not is_number.all() or (numbers != np.arange(len(self))).any():
            return None
        others = {name: self.root.member(name) for name in _other_paths(self._template) if name not in self.schema}
        fields = {
            name: Sliced(variable, 0)
            for name, variable in others.items()
            if isinstance(variable, Variable) and variable.shape[:1] == (len(self),)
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
            return as_bytes(self._template.name(self._stored_names[part], position)).decode(errors="surrogateescape")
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


def _rows_of(source: Source, options: Options) -> Source:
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
    rows = ConcatSource(parts)
    rows.info = replace(rows.info, keyed=False)
    return rows
