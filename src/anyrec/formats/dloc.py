"""Reads DLoc's (WILD) wireless localisation sets."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anyrec.errors import DataError, UsageError
from anyrec.formats.array_source import ArraySource, Sliced, with_attributes
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.variables import Variable, Variables
from anyrec.layouts.axes import Named
from anyrec.schema import Array, Columns, Field, Options, Shape
from anyrec.sources.base import Fields, Source, View
from anyrec.sources.facts import SourceInfo
from anyrec.threads import Pool

HEATMAP = "labels_gaussian_2d"
POSITION = "labels"
FEATURE_AXES = 4  # samples (N), access points (A), height and width
SPELLINGS = {
    "features_wo_offset": ("features_wo_offset", "features_without_offset"),
    "features_w_offset": ("features_w_offset", "features_with_offset"),
    HEATMAP: (HEATMAP,),
}


class _AxisOrder(NamedTuple):
    access_points: int  # the axis that the heatmap lacks
    samples: int
    reverse: bool  # whether a sample is stored as [W,H,A]

    def sample_axis(self, shape: Shape) -> int:
        """Return the axis that counts the samples in any of the file's variables: its first or its last."""
        if self.samples == 0:
            return 0
        return len(shape) - 1


_NAHW = _AxisOrder(access_points=1, samples=0, reverse=False)
_WHAN = _AxisOrder(access_points=2, samples=3, reverse=True)
_AHWN = _AxisOrder(access_points=0, samples=3, reverse=False)
_NWHA = _AxisOrder(access_points=3, samples=0, reverse=True)


def stored_names(names: Collection[str]) -> dict[str, str]:
    """Return the name under which each of DLoc's fields is stored, for those that are."""
    stored = {}
    for field, spellings in SPELLINGS.items():
        found = [name for name in spellings if name in names]
        if found:
            stored[field] = found[0]
    return stored


class DLoc(Dialect):
    """Gives the features and heatmaps as float32 [A,H,W] and [1,H,W], however the file orders their axes."""

    name = "dloc"

    def detect(self, container: Variables) -> Evidence | None:
        names = stored_names(list(container))
        if len(names) < 2:
            return None
        return Evidence(Strength.MARKED, f"it has {', '.join(names.values())}")

    def open(self, container: Variables, options: Options) -> Source:
        if options.sample_axis == "file":
            raise UsageError(
                f"{container.file.name} is DLoc's; with dialect='arrays', the whole file can be one sample"
            )
        leaves = dict(container.leaves())
        names = stored_names(leaves)
        for field, spellings in SPELLINGS.items():
            if field not in names or not _is_real(leaves[names[field]]):
                raise DataError(
                    f"{container.file.name} has no real, numeric {' or '.join(spellings)}, which DLoc needs. "
                    "dialect='arrays' reads the variables that it has"
                )
        order = _axis_order(container, leaves, names, options)
        sliced = {
            name: Sliced(variable, order.sample_axis(variable.shape), reverse=order.reverse)
            for name, variable in leaves.items()
            if variable.shape and variable.kind != "object"
        }
        if options.as_stored:
            kept = {name: sliced[name] for name in names.values()}
            kept |= {name: other for name, other in sliced.items() if other.samples == sliced[HEATMAP].samples}
        else:
            kept = _for_training(sliced, names)
        left_out = [name for name in leaves if name not in kept and name not in names.values()]
        return with_attributes(ArraySource(container.file, kept), SourceInfo(left_out=left_out), {}, options)


def _is_real(variable: Variable) -> bool:
    return variable.kind == "numeric" and variable.ndim > 0 and variable.dtype.kind in "biuf"


def _for_training(variables: Mapping[str, Sliced], names: Mapping[str, str]) -> dict[str, Sliced]:
    """Cast the fields to float32, and give the heatmap an axis for its one channel."""
    cast = {field: replace(variables[name], dtype="float32") for field, name in names.items()}
    grid = cast["features_w_offset"].sample_shape[1:]
    cast[HEATMAP] = replace(cast[HEATMAP], shape=(1, *grid))
    if POSITION in variables:
        cast[POSITION] = replace(variables[POSITION], dtype="float32", optional=True)
    return cast


def _axis_order(container: Variables, leaves: Named, names: Mapping[str, str], options: Options) -> _AxisOrder:
    """Tell the order of the axes from the variables' shapes, and from `sample_axis` if it is given."""
    features = leaves[names["features_w_offset"]].shape
    found = [order for order in (_NAHW, _WHAN, _AHWN, _NWHA) if _fits(order, features, leaves[HEATMAP].shape)]
    if not found:
        shapes = ", ".join(f"{name} {list(leaves[name].shape)}" for name in names.values())
        raise DataError(
            f"{container.file.name}: unequal sample counts or grids, where DLoc has [N,A,H,W] and [N,H,W]: {shapes}"
        )
    axis = options.sample_axis
    if isinstance(axis, Mapping):
        axis = next(iter(axis.values()))
    if isinstance(axis, int):
        found = [order for order in found if order.samples == axis % FEATURE_AXES]
        if not found:
            raise UsageError(
                f"{container.file.name}: DLoc's samples do not lie on axis {axis} of {list(features)}; "
                "leave sample_axis out"
            )
    if POSITION in leaves and leaves[POSITION].shape:
        position = leaves[POSITION].shape
        agreeing = [order for order in found if position[order.sample_axis(position)] == features[order.samples]]
        found = agreeing or found
    if found[:2] == [_NAHW, _WHAN] and not container.matlab:
        raise UsageError(
            f"{container.file.name}: {list(features)} may be [N,A,H,W] or [W,H,A,N]; pass sample_axis=0 or -1"
        )
    return found[0]


def _fits(order: _AxisOrder, features: Shape, heatmap: Shape) -> bool:
    """Tell whether the heatmap has the features' shape, with one access point or without that axis."""
    before = features[: order.access_points]
    after = features[order.access_points + 1 :]
    return len(features) == FEATURE_AXES and heatmap in ((*before, *after), (*before, 1, *after))


class ForTraining(View):
    """Gives DLoc's fields from a converted copy, which keeps the variables as they were stored."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self._names = stored_names(inner.schema)
        if POSITION in inner.schema:
            self._names[POSITION] = POSITION
        self.schema = {field: self._field(field, inner.schema[name]) for field, name in self._names.items()}
        left_out = [name for name in inner.schema if name not in self._names.values()]
        self.info = replace(inner.info, left_out=left_out)

    @staticmethod
    def suits(source: Source) -> bool:
        """Tell whether the source has both features and the heatmap, each with the axes that DLoc gives it."""
        fields = [source.schema[name] for name in stored_names(source.schema).values()]
        return [len(field.shape or ()) for field in fields] in ([3, 3, 2], [3, 3, 3])

    def _field(self, name: str, stored: Field) -> Field:
        shape = stored.shape
        if name == HEATMAP and shape:
            shape = (1, *shape[-2:])
        return replace(stored, dtype="float32", shape=shape, optional=name == POSITION)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        stored = self.inner.fetch(positions, [self._names[field] for field in fields], pool)
        columns: Columns = {}
        for field in fields:
            column = np.asarray(stored[self._names[field]], np.float32)
            sample_shape = self.schema[field].shape or ()
            columns[field] = column.reshape(len(positions), *sample_shape)
        return columns
