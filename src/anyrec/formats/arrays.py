"""Reads MATLAB and HDF5 files whose variables and attributes are the fields."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anyrec.errors import FormatError, UsageError
from anyrec.formats.array_source import SEPARATOR, ArraySource, FileSource, Sliced, with_attributes
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.variables import Picks, Variable, Variables
from anyrec.layouts.axes import Named, largest, likely_axes, may_be_one_sample
from anyrec.layouts.decide import AmbiguousError, Choice, UnequalCountsError, listed, several_splits
from anyrec.layouts.names import ALL_SPLITS, is_metadata_name, split_of
from anyrec.layouts.splits import field_names, meant_splits, training_first, variables_by_split
from anyrec.schema import Array, Options
from anyrec.sources.base import Source
from anyrec.sources.facts import DialectHints, SourceInfo, is_named_by
from anyrec.threads import Pool

_TABLE_COLUMNS = frozenset({"split", "source", "start", "stop"})

EACH_FILE: Choice = {"sample_axis": "file"}


def split_table(container: Variables, leaves: Mapping[str, Variable]) -> dict[str, dict[str, Variable]]:
    """Return each split's rows of the variables, where the file has Fuel's table of splits.

    A split that is a list of scattered rows has no variables here.
    """
    table = container.attrs.get("split")
    if not isinstance(table, np.ndarray) or not _TABLE_COLUMNS.issubset(table.dtype.names or ()):
        return {}
    splits: dict[str, dict[str, Variable]] = {}
    for row in table.ravel():
        variables = splits.setdefault(_text(row["split"]), {})
        name = _text(row["source"])
        if name in leaves and 0 <= row["start"] < row["stop"] <= len(leaves[name]):
            variables[name] = _Rows(leaves[name], int(row["start"]), int(row["stop"]))
    return splits


def _text(value: str | bytes) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


class _Rows(Variable):
    """A range of a variable's first axis."""

    def __init__(self, whole: Variable, start: int, stop: int) -> None:
        shape = (stop - start, *whole.shape[1:])
        super().__init__(whole.file, f"{whole.name}[{start}:{stop}]", whole.kind, shape, whole.dtype)
        self._whole = whole
        self._start = start

    def _block(self, picks: Picks) -> Any:
        rows = np.arange(len(self))[picks[0]] + self._start
        return self._whole[rows][:, *picks[1:]]

    def take(self, rows: Array, axis: int, dtype: np.dtype[Any], pool: Pool, *, reverse: bool = False) -> Array:
        if axis:
            return super().take(rows, axis, dtype, pool, reverse=reverse)
        return self._whole.take(rows + self._start, axis, dtype, pool, reverse=reverse)

    def samples_per_chunk(self, axis: int) -> int:
        return min(self._whole.samples_per_chunk(axis), self.shape[axis])


def attribute_name(owner: str, name: str, taken: Iterable[str]) -> str:
    """Return the field's name for an attribute. `owner` is empty for the sample's or the file's own."""
    if owner or name in taken:
        return f"{owner}{SEPARATOR}{name}"
    return name


def attributes_of(container: Variables, leaves: Mapping[str, Variable], groups: Iterable[str] = ()) -> dict[str, Any]:
    """Return the attributes of the file, of some variables and groups and of those above, by their fields' names."""
    if container.matlab:
        return {}
    paths = [above for path in (*leaves, *groups) for above in _groups_above(f"{path}/")]
    owners: dict[str, Variable | Variables] = {"": container}
    owners |= {path: container[path] for path in dict.fromkeys(paths) if path and path not in leaves}
    owners |= leaves
    return {
        attribute_name(path, name, owners): value
        for path, owner in owners.items()
        for name, value in owner.attrs.items()
    }


class Arrays(Dialect):
    """Takes each variable for a field, whose samples lie along `sample_axis`."""

    name = "arrays"

    def detect(self, container: Variables) -> Evidence:
        return Evidence(Strength.FALLBACK, "each variable is a field")

    def open(self, container: Variables, options: Options) -> Source:
        return _Reading(container, options).source()


class _Reading:
    """Decides which of one file's variables are fields, and where their samples lie."""

    def __init__(self, container: Variables, options: Options) -> None:
        self._container = container
        self._options = options
        self._name = container.file.name
        stored = dict(container.leaves())
        self._attributes = attributes_of(container, stored)
        self._leaves, self._group = _with_columns(stored)
        self._split: str | None = None
        if options.split != ALL_SPLITS:
            self._split = options.split
        if not self._follow_split_table() and not self._keep_to_split():
            self._split = None
        self._names = [name for name in options.fields or () if name not in self._attributes]  # the chosen variables
        self._with_axes = []
        if isinstance(options.sample_axis, Mapping):
            self._with_axes = list(options.sample_axis)
        if container.matlab and not self._names:
            self._names = self._with_axes

    def source(self) -> Source:
        """Return the samples, or raise if the caller must say what they are."""
        asked = self._asked_for()
        source: Source
        if self._options.sample_axis == "file":
            chosen = asked or {name: leaf for name, leaf in self._leaves.items() if leaf.kind != "object" or leaf.shape}
            self._check_chosen(chosen)
            source = FileSource(self._container.file, chosen, self._options.allow)
            inferred = []
        else:
            source = ArraySource(self._container.file, self._sliced(asked), allow=self._options.allow)
            inferred = [f"{name} holds {embedded.encoding}" for name, embedded in source.embedded.items()]
            if self._options.sample_axis is None:
                inferred.append("the first axis counts the samples")
        left_out = [name for name in self._leaves if name not in source.schema]
        hints = DialectHints(group=self._group)
        info = SourceInfo(left_out=left_out, split=self._split, inferred=inferred, hints=hints)
        is_the_wells = "n_trajectories" in self._attributes and not self._options.sample_axis
        info = replace(info, holds_episodes=is_the_wells or self._options.sample_axis == "file")
        return with_attributes(source, info, self._attributes, self._options)

    def _follow_split_table(self) -> bool:
        """Keep to a split of Fuel's table, which `fields` may name as a group. An explicit axis reads all rows."""
        splits = split_table(self._container, self._leaves)
        if splits and self._split:
            self._leaves = splits[meant_splits(splits, self._split, self._name)[0]]
            return True
        if any(name.partition("/")[0] in splits for name in self._options.fields or ()):
            self._leaves |= {f"{split}/{name}": rows for split in splits for name, rows in splits[split].items()}
        elif len(splits) > 1 and self._options.sample_axis is None:
            raise several_splits(self._name, training_first(splits))
        return False

    def _keep_to_split(self) -> bool:
        """Keep the chosen split's variables, and those of no split that are as long or are asked for."""
        if not self._split:
            return False
        own = [name for name in self._leaves if name.startswith(f"{self._split}/")]
        splits = _splits_of_data(self._leaves, self._leaves)
        if splits and (not own or self._split in splits):
            own = [name for split in meant_splits(splits, self._split, self._name) for name in splits[split]]
        if not own:
            return False
        in_splits = set(own).union(*splits.values())
        counts = {self._leaves[name].shape[:1] for name in own} - {(), (1,)}
        others = [name for name in self._leaves if name not in in_splits and splits]
        asked = self._options.fields or ()
        shared = [name for name in others if self._leaves[name].shape[:1] in counts or name in asked]
        variables = [self._leaves[name] for name in (*own, *shared)]
        self._leaves = dict(zip(field_names(own, shared), variables, strict=True))
        return True

    def _asked_for(self) -> dict[str, Variable]:
        """Return the variables that the options choose, in the options' order."""
        for name in (*self._names, *self._with_axes):
            if not self._named_by(name):
                known = listed([*_with_shapes(self._leaves), *self._attributes])
                raise UsageError(f"{self._name} has no variable {name!r}, only {known}")
        return {leaf: self._leaves[leaf] for name in self._names for leaf in self._named_by(name)}

    def _named_by(self, name: str) -> list[str]:
        return [leaf for leaf in self._leaves if is_named_by(leaf, name, self._group)]

    def _sliced(self, asked: Named) -> dict[str, Sliced]:
        axes = self._options.sample_axis
        chosen = asked or _likely_fields(self._leaves)
        self._check_chosen(chosen)
        if axes is None and self._container.matlab:
            problem = f"{self._name} does not say which axis counts the samples: {listed(_with_shapes(chosen))}"
            raise AmbiguousError(problem, self._choices(chosen))
        fields = {name: Sliced(variable, self._axis(name, variable)) for name, variable in chosen.items()}
        if not asked:
            fields = _without_metadata(fields)
        if len({sliced.samples for sliced in fields.values()}) > 1:
            counts = listed(f"{name} {list(chosen[name].shape)} has {fields[name].samples}" for name in fields)
            problem = f"{self._name}: the variables hold unequal sample counts: {counts}"
            raise UnequalCountsError(problem, self._choices(chosen))
        if axes is None:
            self._check_is_stack({name: chosen[name] for name in fields})
        return fields

    def _axis(self, name: str, variable: Variable) -> int:
        if variable.kind == "object":
            variable[...]  # raises, naming the class
        shown = f"{name} {list(variable.shape)}"
        axis: Any = self._options.sample_axis or 0
        if isinstance(self._options.sample_axis, Mapping):
            given = [axis[key] for key in self._with_axes if is_named_by(name, key, self._group)]
            if not given and self._container.matlab:
                raise UsageError(f"{self._name}: sample_axis gives no axis for {shown}")
            axis = next(reversed(given), 0)  # the last name that fits decides
        # MATLAB drops a last axis of length 1.
        if not -variable.ndim <= axis < variable.ndim + self._container.matlab:
            raise UsageError(f"{self._name}: {shown} has no axis {axis}; give one axis per field")
        if axis < 0:
            axis += variable.ndim
        return int(axis)

    def _check_chosen(self, chosen: Named) -> None:
        """Raise if there are no variables, or if a sample would hold parts of several splits unasked."""
        if not chosen:
            known = listed(_with_shapes(self._leaves))
            raise FormatError(f"{self._name} has no variable that holds samples; see anyrec.arrays(): {known}")
        on_purpose = {leaf for name in self._names if split_of(name) for leaf in self._named_by(name)}
        splits = _splits_of_data([name for name in chosen if name not in on_purpose], chosen)
        if len(splits) > 1:
            raise several_splits(self._name, training_first(splits))

    def _check_is_stack(self, fields: Named) -> None:
        """The variables that were not asked for bear witness too, so that `fields` does not change the verdict."""
        count = len(next(iter(fields.values())))
        beside = {name: leaf for name, leaf in self._leaves.items() if leaf.shape[:1] == (count,)}
        is_main_part = beside.keys() != fields.keys() and largest(self._leaves) in fields
        if may_be_one_sample(beside, self._name) or (is_main_part and may_be_one_sample(self._leaves, self._name)):
            problem = f"{self._name} may be one sample, or hold one in each row: {listed(_with_shapes(fields))}"
            raise AmbiguousError(problem, [EACH_FILE, {"sample_axis": 0}])

    def _choices(self, chosen: Named) -> list[Choice]:
        readings = [self._choice(axes, chosen) for axes in likely_axes(chosen, matlab=self._container.matlab)]
        if may_be_one_sample(chosen, self._name):
            return [EACH_FILE, *readings]
        return [*readings, EACH_FILE]

    def _choice(self, axes: dict[str, int], chosen: Named) -> Choice:
        """Put a reading as keywords. In a MATLAB file, `sample_axis` by itself can choose the variables."""
        distinct = set(axes.values())
        keeps_all = len(axes) == len(chosen)
        choice: dict[str, Any] = {}
        if not self._container.matlab or (self._options.fields and not keeps_all):
            attributes = [name for name in self._options.fields or () if name in self._attributes]
            choice["fields"] = self._shortest(axes) + attributes
        if len(distinct) == 1 and (keeps_all or choice):
            return choice | {"sample_axis": distinct.pop()}
        return choice | {"sample_axis": axes}

    def _shortest(self, names: Collection[str]) -> list[str]:
        """Name a group in place of all its variables."""
        with_others = {group for leaf in self._leaves if leaf not in names for group in _groups_above(leaf)}
        shortest = []
        for name in names:
            shortest.append(next((group for group in _groups_above(name) if group not in with_others), name))
        return list(dict.fromkeys(shortest))


def _splits_of_data(names: Collection[str], variables: Named) -> dict[str, list[str]]:
    """Return the variables in each split, unless they only describe the data, as `train_mask` and `test_mask` do."""
    splits = variables_by_split(names)
    if splits and any(largest(variables) in members for members in splits.values()):
        return splits
    return {}


def _groups_above(path: str) -> list[str]:
    return [path[: slash.start()] for slash in re.finditer("/", path)]


def _with_shapes(variables: Named) -> Iterable[str]:
    return (f"{name} {list(variable.shape)}" for name, variable in variables.items())


def _with_columns(leaves: Named) -> tuple[dict[str, Variable], str | None]:
    """Put its columns in place of each table. A file's only table or struct array lends them no prefix."""
    match list(leaves.items()):
        case [(name, only)] if only.members():
            return _columns(only.members()), name
    return _columns(leaves), None


def _columns(variables: Named, prefix: str = "") -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for name, variable in variables.items():
        if variable.kind != "struct" and variable.members():
            found |= _columns(variable.members(), f"{prefix}{name}/")
        else:
            found[prefix + name] = variable
    return found


def _likely_fields(leaves: Mapping[str, Variable]) -> dict[str, Variable]:
    """Single numbers and single lines of text describe the file, unless there is nothing else."""
    arrays = {name: variable for name, variable in leaves.items() if variable.shape}
    likely = {}
    for name, variable in arrays.items():
        is_one_value = set(variable.shape) == {1}
        is_one_line = variable.kind == "char" and variable.shape[0] <= 1
        if not (is_one_value or is_one_line) or _fits_one(arrays, variable):
            likely[name] = variable
    return likely or arrays


def _without_metadata(fields: dict[str, Sliced]) -> dict[str, Sliced]:
    """Leave out what is named as metadata, such as a policy's weights, as far as it is not as long as the data."""
    counts = {sliced.samples for name, sliced in fields.items() if not is_metadata_name(name)}
    if not counts:
        return fields
    return {name: sliced for name, sliced in fields.items() if sliced.samples in counts}


def _fits_one(arrays: Mapping[str, Variable], variable: Variable) -> bool:
    """In a file of one sample, a single number is that sample's."""
    return (
        variable.kind != "char"
        and all(other.shape[0] == 1 for other in arrays.values() if other.kind != "char")
        and (variable.matlab_class is None or any(other.ndim > 2 for other in arrays.values()))
    )
