"""Defines `Dataset`, the one class through which users read any samples, and the joins of several."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from anyrec import subsets
from anyrec.errors import DataError, MissingKeyError, UsageError
from anyrec.layouts.names import MAIN_LABEL, main_label
from anyrec.lazy import cached_property
from anyrec.roles import Role, checked
from anyrec.schema import Array, Column, Columns, Field, Key
from anyrec.sources.base import Source, in_steps, read_batch, window_size, windows
from anyrec.sources.episodes import Episodes, Steps
from anyrec.sources.joins import ConcatSource, Side, Zipped
from anyrec.sources.mapped import Mapped, Numbered
from anyrec.sources.patches import Patches
from anyrec.sources.positions import Indices, KeyList, as_position, as_positions
from anyrec.sources.views import Selected, Tupled, WithColumns, with_roles
from anyrec.sources.windowed import Windowed, checked_offsets
from anyrec.threads import SERIAL, Pool, keep_freed_buffers

if TYPE_CHECKING:
    import torch

    class _Base(torch.utils.data.Dataset[Any]):
        """torch's DataLoader takes anything with `__getitem__`, but its annotation asks for this class."""

        __add__: None  # type: ignore[assignment]

else:
    _Base = object

SAMPLES_PER_REQUEST = 64  # when iterating
ITERATED_BYTES = 256 << 10  # as stored, at a time

_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,3}(\.gz)?$")


class Dataset(_Base):
    """A sequence of samples, read by position or key. `anyrec.open` makes one.

    A sample is a dict that belongs to the caller: it is writable, and stays valid after `close`. A dataset is safe in
    threads and worker processes, and pickles to its paths and options. A slice of it is a view, as from `select`.

    Args:
        source: Where the samples come from. Pass a `Source` of your own to load data that is in no file.

    Example:
        >>> ds = anyrec.open("train.lmdb")
        >>> len(ds), ds[7]["label"], ds[7]["image"].shape
        (12, 1, (24, 32, 3))
    """

    def __init__(self, source: Source) -> None:
        if not isinstance(source, Source):
            raise UsageError(f"Dataset takes a Source, not a {type(source).__name__}; anyrec.open() opens files")
        self.source = source
        keep_freed_buffers()

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.source,)

    @staticmethod
    def from_sequence(samples: Any) -> "Dataset":
        """Return a dataset of anything with `len` and `[position]`, such as torch's. It behaves as one from `map`.

        Args:
            samples: Gives dicts, tuples or other values. It may be read on threads. Its `classes` are kept.

        Example:
            >>> squares = anyrec.Dataset.from_sequence([{"square": n * n} for n in range(5)])
            >>> next(iter(anyrec.Loader(squares, 4)))["square"].tolist()
            [0, 1, 4, 9]
        """
        return Dataset(Mapped(Numbered(samples), samples.__getitem__))

    @property
    def format(self) -> str:
        """The file format, such as "lmdb". Those of joined files are joined by "+"."""
        return "+".join(dict.fromkeys(origin.format for origin in self.source.info.origins))

    @property
    def dialect(self) -> str:
        """The convention by which the file is read, such as "im2rec". Those of joined files are joined by "+"."""
        return "+".join(dict.fromkeys(origin.dialect for origin in self.source.info.origins))

    @property
    def schema(self) -> dict[str, Field]:
        """What each field holds, by its name."""
        return dict(self.source.schema)

    @property
    def keys(self) -> KeyList:
        """The keys in sample order, as a sequence that reads them on demand. Without keys, the positions."""
        return KeyList(self.source)

    @property
    def classes(self) -> list[str] | None:
        """The class names by label, where the file has them."""
        return self.source.info.classes and list(self.source.info.classes)

    @cached_property
    def num_classes(self) -> int | None:
        """The number of class names, or else the largest label plus one. None without whole-number labels."""
        if self.source.info.classes:
            return len(self.source.info.classes)
        name = main_label(self.source.schema) or MAIN_LABEL
        field = self.source.schema.get(name)
        if field is None or field.kind != "number" or not len(self):
            return None
        labels = self._column(name)
        if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu":
            return None
        return int(labels.max()) + 1

    @cached_property
    def _count(self) -> int:
        return len(self.source)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.select(index)
        return self.source.samples(np.array([as_position(index, self._count)]), SERIAL)[0]

    def __getitems__(self, indices: Indices) -> list[Any]:
        """Return several samples at once, as torch's DataLoader asks for them."""
        positions = as_positions(indices, len(self))
        if not len(positions):
            return []
        return self.source.samples(positions, SERIAL)

    def __iter__(self) -> Iterator[Any]:
        cost = self.source.cost
        if cost.samples_per_chunk:
            parts = windows(self.source)
        elif cost.remote:
            parts = (part for window in windows(self.source) for part in in_steps(window, SAMPLES_PER_REQUEST))
        elif self.source.info.is_mapped:  # its function runs only for the samples that are asked for
            return (self[position] for position in range(len(self)))
        else:
            parts = in_steps(range(len(self)), window_size(cost.sample_bytes, ITERATED_BYTES, SAMPLES_PER_REQUEST))
        return chain.from_iterable(map(self._up_to_first_error, parts))

    def _up_to_first_error(self, positions: Array) -> Iterable[Any]:
        try:
            return self.source.samples(positions, SERIAL)
        except DataError:
            return map(self.__getitem__, positions.tolist())

    def by_key(self, key: Key) -> Any:
        """Return the sample with this key. Raise MissingKeyError if there is none, or if several files hold it.

        Args:
            key: One of `keys`.

        Example:
            >>> ds.by_key("dog/1.png")["label"]
            1
        """
        found = self.source.find(key)
        if not found:
            message = f"{self.source.info.name} has no sample with the key {key!r}"
            if len(self):
                message += f"; keys look like {self.keys[0]!r}"
            raise MissingKeyError(message)
        if len(found) > 1:
            places = " and ".join(self.source.location(position) for position in found[:3])
            raise MissingKeyError(f"several files hold the key {key!r}: {places}. Open one of them, or use a position")
        return self[found[0]]

    def read(self, indices: Indices, fields: Sequence[str] | None = None) -> Columns:
        """Read a batch on all cores. It maps each field to a stacked array, or to a list where shapes differ.

        Args:
            indices: Positions in any order, a slice, or a bool for each sample.
            fields: The fields to read. By default, all.

        Example:
            >>> ds.read([9, 2, 9], fields=["image"])["image"].shape
            (3, 24, 32, 3)
        """
        positions = as_positions(indices, len(self))
        if fields is not None:
            fields = self._known(fields)
        if len(positions):
            with Pool() as pool:
                return read_batch(self.source, positions, fields, pool)
        if fields is None:
            fields = list(self.source.schema)
        return {name: [] for name in fields}

    def column(self, field: str) -> Column:
        """Return one field of every sample, decoding no other. Numbers are kept in the cache for the next time.

        Args:
            field: The field's name.

        Example:
            >>> ds.column("label").tolist()
            [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2]
        """
        column = self._column(field)
        if isinstance(column, np.ndarray) and column.ndim == 1:
            return column.copy()  # the source's own may be mapped from the cache
        return column

    def _column(self, field: str) -> Column:
        with Pool() as pool:
            return self.source.column(self._known([field])[0], pool)

    def select(self, indices: Indices) -> "Dataset":
        """Return a view of some samples.

        Args:
            indices: Positions in any order, a slice, or a bool for each sample.

        Example:
            >>> ds.select([0, 5]).keys
            ['cat/0.jpg', 'dog/1.png']
        """
        return Dataset(Selected(self.source, as_positions(indices, len(self))))

    def filter(self, test: Callable[[Any], Any] | None = None, /, **conditions: Any) -> "Dataset":
        """Return a view of the samples that meet every condition. Only the columns that they name are read.

        Args:
            test: A function that gets the columns by name, and returns a bool for each sample.
            **conditions: For a field, the value to keep, several values, or a function of its whole column.

        Example:
            >>> len(ds.filter(label=[0, 2])), len(ds.filter(lambda columns: columns["label"] < 1))
            (8, 4)
        """
        kept = [subsets.meeting(self._column(name), condition) for name, condition in conditions.items()]
        if test:
            kept.append(test(_Columns(self)))
        if not kept or not all(np.asarray(part).dtype == bool and np.size(part) == len(self) for part in kept):
            raise UsageError("filter takes conditions on whole columns, such as label=lambda labels: labels < 10")
        return self.select(np.all([np.ravel(part) for part in kept], axis=0))

    def split(
        self, shares: Sequence[float], *, seed: int = 0, stratify: str | None = None, groups: str | Array | None = None
    ) -> list["Dataset"]:
        """Divide the samples at random among views, which keep their order.

        Args:
            shares: Each view's share of the samples. They add up to 1.
            seed: Decides the split.
            stratify: A field whose values each view gets in proportion.
            groups: A field, or a value for each sample. Samples with equal values go to the same view.

        Example:
            >>> train, val = ds.split([0.75, 0.25], stratify="label")
            >>> len(train), val.column("label").tolist()
            (9, [0, 1, 2])
        """
        strata = self._codes(stratify, "stratify")
        group_codes = self._codes(groups, "groups")
        return list(map(self.select, subsets.split(len(self), shares, seed, strata, group_codes)))

    def _codes(self, by: str | Array | None, option: str) -> Array | None:
        if by is None:
            return None
        if isinstance(by, str):
            return subsets.codes_of(self._column(by), option)
        if len(by) != len(self):
            raise UsageError(f"{option} has {len(by)} values for {len(self)} samples")
        return subsets.codes_of(np.asarray(by), option)

    def windows(self, offsets: Mapping[str, Iterable[int]], within: str | Array | None = None) -> "Dataset":
        """Return a view in which these fields hold the values of the steps around each step.

        A window never leaves its episode: the edge step repeats, and `FIELD_padding` is True there.

        Args:
            offsets: For a field, the steps to take, counted from the sample's own. Other fields come as they are.
            within: A field, or a value for each sample, that tells the episodes apart. By default that is LeRobot's
                `episode_index`, or else the file. A sample that is an HDF5 group, a whole file or a trajectory of
                the Well is then an episode, and is taken apart as by `steps`.

        Example:
            >>> last = ds.windows({"label": [0, 1], "image": [-1, 0]}, within="label")[3]
            >>> last["image"].shape, last["label_padding"].tolist()
            ((2, 24, 32, 3), [False, True])
        """
        steps = checked_offsets(offsets)
        names = self._known(list(steps))
        if self.source.info.tuple_fields is not None:
            raise UsageError("the samples are tuples; call windows() before as_tuple()")
        if within is None and self.source.info.holds_episodes:
            return self.steps(*names).windows(steps)
        return Dataset(Windowed(self.source, steps.items(), self._episode_codes(within)))

    def steps(self, field: str, *others: str, whole: Sequence[str] | None = None) -> "Dataset":
        """Return a view that takes each sample for an episode, and its rows for the new samples.

        Args:
            field: A field with a row for each step. Those that are as long in every sample are cut too.
            *others: Fields that must be as long.
            whole: Fields that are never cut. It must be given, even if empty, where the shapes leave a doubt.

        Example:
            >>> runs = anyrec.Dataset.from_sequence([{"x": np.arange(n), "run": n} for n in (1, 2)])
            >>> list(runs.steps("x"))
            [{'x': 0, 'run': 1}, {'x': 0, 'run': 2}, {'x': 1, 'run': 2}]
        """
        counted = self._known([field, *others])
        if whole is not None:
            if isinstance(whole, str) or set(whole) & set(counted):
                raise UsageError(f"whole is a list of fields other than {counted}, not {whole!r}")
            whole = tuple(self._known(sorted(whole)))
        return Dataset(Steps(self.source, counted, whole))

    def episodes(self, within: str | Array | None = None) -> Array:
        """Return the number of each step's episode, as `split` takes it for `groups`.

        Args:
            within: As for `windows`.

        Example:
            >>> ds.episodes("label").tolist()
            [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2]
        """
        if within is None and self.source.info.holds_episodes:
            return np.arange(len(self))
        return Episodes(self.source, self._episode_codes(within)).numbers(np.arange(len(self)))

    def _episode_codes(self, within: str | Array | None) -> Array | None:
        if within is None and "episode_index" in self.source.schema:
            within = "episode_index"
        return self._codes(within, "within")

    def map(self, function: Callable[[Any], Any]) -> "Dataset":
        """Return a view whose samples pass through a function each time that they are read.

        Args:
            function: Takes a decoded sample, and returns a dict, a tuple or any other value. It may run on threads.

        Example:
            >>> halved = ds.map(lambda sample: sample | {"image": sample["image"][::2, ::2]})
            >>> halved[0]["image"].shape
            (12, 16, 3)
        """
        return Dataset(Mapped(self.source, function))

    def with_columns(self, **columns: Any) -> "Dataset":
        """Return a view with further fields, or with other values for some. No file is written.

        Args:
            **columns: For a field, an array or a list with a value for each sample.

        Example:
            >>> ds.with_columns(weight=np.arange(12) / 10)[3]["weight"]
            0.3
        """
        return Dataset(WithColumns(self.source, columns))

    def patches(
        self,
        size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        *,
        axes: Mapping[str, Sequence[int | None]] | None = None,
    ) -> "Dataset":
        """Return a view in which each block of a sample's arrays is a sample, with its place in the field "corner".

        The last patch along a side is moved back to end at the edge. The sides lie on an array's first axes, which at
        most four channels may follow, or where its role puts them. Numbers, text, vectors and fields with the role
        "fixed" come whole, and any other shape needs `axes`.

        Args:
            size: The patch's sides. One number is a square.
            stride: The step from one patch to the next, for all sides or for each. By default, the size.
            axes: For a field, its axis for each side, or None for a side that it lacks.

        Example:
            >>> tiles = ds.patches(16, 8)
            >>> len(tiles), tiles[5]["image"].shape, tiles[5]["corner"].tolist()
            (72, (16, 16, 3), [8, 16])
        """
        if not isinstance(axes, Mapping | None):
            raise UsageError(f"axes is given by field, as in {{'image': (1, 2)}}, not as {axes!r}")
        self._known(list(axes or {}))
        return Dataset(Patches(self.source, size, stride, axes or {}))

    def with_roles(self, **roles: Role) -> "Dataset":
        """Return a view in which these fields have these roles.

        Args:
            **roles: For a field, one of the roles that `anyrec.roles` lists, such as "mask" or `roles.Boxes()`.

        Example:
            >>> ds.with_roles(label="fixed").schema["label"].role
            'fixed'
        """
        return Dataset(with_roles(self.source, {name: checked(name, roles[name]) for name in self._known(list(roles))}))

    def as_tuple(self, *fields: str) -> "Dataset":
        """Return a view whose samples are tuples. A `Loader` then gives tuples too.

        Args:
            *fields: The fields, in the tuple's order. By default, all.

        Example:
            >>> image, label = ds.as_tuple("image", "label")[0]
        """
        return Dataset(Tupled(self.source, tuple(self._known(fields or list(self.source.schema)))))

    def close(self) -> None:
        """Give back file descriptors. Samples stay valid, and a later read opens the files again."""
        for file in self.source.info.files:
            file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        origin = self.source.info.name
        if self.dialect:
            origin += f" ({self.dialect})"
        return f"<anyrec.Dataset of {len(self):,} samples from {origin}>"

    def _repr_png_(self) -> bytes:
        """Return a contact sheet, for notebooks."""
        from anyrec.display.drawing import sheet

        return sheet(self.source, count=16, columns=8, side=96)

    def _known(self, fields: Sequence[str]) -> list[str]:
        """Return the names as a list, and refuse one that the schema lacks."""
        if isinstance(fields, str):
            fields = [fields]
        names = list(fields)
        schema = self.source.schema
        for name in names:
            if schema and name not in schema:
                raise UsageError(f"{self.source.info.name} has no field {name!r}, only {list(schema)}")
        return names


class _Columns(dict[str, Column]):
    """Reads a column when it is asked for."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __missing__(self, name: str) -> Column:
        return self.setdefault(name, self._dataset.column(name))


def concat(datasets: Sequence[Dataset]) -> Dataset:
    """Join datasets end to end, as a view.

    Args:
        datasets: Datasets with the same fields, whose class names agree.

    Example:
        >>> len(anyrec.concat([ds, anyrec.open("test.rec")]))
        24
    """
    if not datasets:
        raise UsageError("the list of datasets is empty")
    return Dataset(ConcatSource([dataset.source for dataset in datasets]))


def zip(*datasets: Dataset, **named_datasets: Dataset) -> Dataset:
    """Join datasets side by side, as a view in the first one's order.

    Samples pair by key, be it without a file's suffix, or by position where a dataset has no keys. The class
    names are those of the dataset that gives the labels.

    Args:
        *datasets: Datasets whose fields keep their names. One that is taken becomes `FIELD_2`, `FIELD_3` and so on.
        **named_datasets: Datasets whose only field becomes `NAME`, or whose several become `NAME_FIELD`. The images
            of one named `mask` are masks.

    Example:
        >>> targets = anyrec.open("test.rec", fields=["image"])
        >>> list(anyrec.zip(ds, target=targets).schema)
        ['image', 'label', 'target']
    """
    given = [Side(None, dataset.source) for dataset in datasets]
    given += [Side(name, dataset.source) for name, dataset in named_datasets.items()]
    if len(given) < 2:
        raise UsageError("zip pairs two or more datasets")
    sides = given[:1]
    leader = given[0].source
    for name, source in given[1:]:
        sides.append(Side(name, _in_order_of(leader, source)))
        if not leader.info.keyed:  # the sides that have keys must still pair by them
            leader = source
    return Dataset(Zipped(sides))


def _in_order_of(first: Source, other: Source) -> Source:
    """Return `other`, reordered so that each sample stands where its key stands in `first`."""
    one = first.info.data_name
    two = other.info.data_name
    if len(first) != len(other):
        raise DataError(f"{one} has {len(first)} samples, but {two} has {len(other)}, so they do not pair")
    if not (first.info.keyed and other.info.keyed):
        return other
    partners: Array = np.empty(len(first), np.int64)
    by_stem: dict[str, list[int]] = {}
    for position in range(len(first)):
        key = first.key(position)
        found = other.find(key)
        if not found:
            by_stem = by_stem or _by_stem(other)
            found = by_stem.get(_stem(key), [])
        if len(found) != 1:
            raise DataError(f"the key {key!r} of {one} names {len(found)} samples in {two}, so they do not pair")
        partners[position] = found[0]
    if len(np.unique(partners)) < len(partners):
        raise DataError(f"{one} repeats keys, so it does not pair with {two}")
    if (partners == np.arange(len(first))).all():
        return other
    return Selected(other, partners)


def _by_stem(source: Source) -> dict[str, list[int]]:
    positions = defaultdict(list)
    for position in range(len(source)):
        positions[_stem(source.key(position))].append(position)
    return positions


def _stem(key: Key) -> str:
    """The `.7` of `cat.7` is no suffix."""
    return _SUFFIX.sub("", str(key))
