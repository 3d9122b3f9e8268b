"""Defines `Source`, the contract between the formats and everything above them, and the passes over one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, SupportsIndex, TypeVar

import numpy as np
import xxhash

from anyrec.codecs.recordings import DECODERS, as_recording
from anyrec.errors import DataError, RefusedError
from anyrec.imaging.decoder import ColumnDecoder, SeededOp, decoded_apart
from anyrec.imaging.series import sharing
from anyrec.imaging.stacking import common_dtype, stack
from anyrec.keys import as_number
from anyrec.lazy import cached_property
from anyrec.progress import progress
from anyrec.schema import UNDECODED, Absent, Array, Column, Columns, Field, Key, Tile, array_bytes, has_picture_fields
from anyrec.sources.facts import ReadCost, SourceInfo
from anyrec.storage.cache import is_built_in
from anyrec.threads import SERIAL, Pool

_ABSENT = Absent.FIELD  # looking up an enum's member is slow
_UNLISTED = Field("object")  # a field that only some records have

Result = TypeVar("Result")

# A window is what all threads work on together, and a slice is one thread's task.
WINDOW_BYTES = 256 << 20
MAX_IN_WINDOW = 4096
SLICE_BYTES = 2 << 20  # as stored; decoded they are some ten times as many
LIGHT_SAMPLE = 32 << 10  # in bytes; fetching smaller ones mostly holds the GIL
MAX_IN_SLICE = 256

Fields = Sequence[str] | None  # None is every field, also one that only some records have

SMALL_SAMPLE_BYTES = 64
BLOCK_BYTES = 4 << 20
MIN_BLOCKS = 16


def joined(parts: Sequence[Column]) -> Column:
    """Put columns end to end. Values that no single type holds exactly become a list."""
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) == len(parts) and len({array.shape[1:] for array in arrays}) == 1:
        dtype = common_dtype(arrays)
        if dtype is not None:
            return np.concatenate(arrays, dtype=dtype, casting="unsafe")
    return [value for part in parts for value in part]


def picked(column: Column, index: Array) -> Column:
    """Return the values at these places."""
    if isinstance(column, np.ndarray):
        return column[index]
    return [column[at] for at in index.tolist()]


def rows_of(columns: Columns, index: Array) -> Columns:
    """Return the samples at these places."""
    return {name: picked(column, index) for name, column in columns.items()}


def end_to_end(parts: Sequence[tuple[Columns, int]], join: Callable[[list[Column]], Column]) -> Columns:
    """Join batches, each given with its length. A field that one lacks is absent from its samples."""
    if len(parts) == 1:
        return parts[0][0]
    names = dict.fromkeys(name for columns, _ in parts for name in columns)
    return {name: join([columns.get(name, [_ABSENT] * count) for columns, count in parts]) for name in names}


def as_dict(sample: Any) -> Mapping[str, Any]:
    """Return a sample by its fields. A tuple's items are "0", "1", ..., and any other value is "value"."""
    if isinstance(sample, tuple):
        return {str(at): value for at, value in enumerate(sample)}
    if isinstance(sample, Mapping):
        return sample
    return {"value": sample}


def has_images(column: Column) -> bool:
    """Tell whether the column holds images that are not decoded yet."""
    return isinstance(column, list) and not UNDECODED.isdisjoint(map(type, column))


def with_recordings(column: Column, field: Field) -> Column:
    """Have files decoded if the role says so. Sources give them as they are stored, so that copies keep them."""
    if field.role in DECODERS and isinstance(column, list):
        return [as_recording(value, field.role) for value in column]
    return column


def read_batch(source: "Source", positions: Array, fields: "Fields", pool: Pool) -> Columns:
    """Fetch and decode these samples as a batch."""
    return decode_batch(source, source.fetch(positions, fields, pool), positions, pool)


def decode_batch(
    source: "Source", columns: Columns, positions: Array, pool: Pool, ops: Mapping[str, Sequence[SeededOp]] = {}
) -> Columns:
    """Make a batch of fetched columns. The fields with ops are made first, in the order of `ops`."""
    batch = {}
    for name in dict.fromkeys([*ops, *columns]):
        if name not in columns:
            continue
        field = source.schema.get(name, _UNLISTED)
        column = with_recordings(columns[name], field)
        if name in ops or has_images(column):
            column = sharing(column)
            decoder = ColumnDecoder(column, lambda at: source.location(positions[at]), ops.get(name, ()), name, field)
            # An image's type is its range, so 8 bits are not widened to stand beside 16.
            batch[name] = stack(decoder.run(pool), promote=False)
        else:
            batch[name] = stack(column, field.dtype, promote=field.kind != "picture")
    return {name: batch[name] for name in columns}


def to_samples(source: "Source", columns: Columns, positions: Array, pool: Pool) -> list[dict[str, Any]]:
    """Make a dict for each sample of the fetched columns."""
    samples: list[dict[str, Any]] = [{} for _ in range(len(positions))]
    for name, column in columns.items():
        if not isinstance(column, list):
            column = as_python_numbers(column)
        elif source.schema.get(name, _UNLISTED).role in DECODERS or not UNDECODED.isdisjoint(map(type, column)):
            column = with_recordings(column, source.schema.get(name, _UNLISTED))
            column = decoded_apart(sharing(column), lambda at: source.location(positions[at]), pool)
        for at, sample in enumerate(samples):
            value = column[at]
            if value is not _ABSENT:
                sample[name] = value
    return samples


def as_python_numbers(column: Column) -> Column:
    """Return a column of numbers as Python's. Narrower floats stay numpy's, whose type says how exact they are."""
    if isinstance(column, np.ndarray) and column.ndim == 1 and (column.dtype.kind in "biu" or column.dtype == float):
        numbers: list[Any] = column.tolist()
        return numbers
    return column


def window_size(sample_bytes: int, budget: int = WINDOW_BYTES, most: int | None = MAX_IN_WINDOW) -> int:
    """Return how many samples to read at once: as many as fit the budget, from one up to `most`."""
    count = max(1, budget // max(1, sample_bytes))
    if most is None:
        return count
    return min(count, most)


def in_steps(positions: Array | range, step: int) -> Iterator[Array]:
    """Yield the positions in order, `step` at a time."""
    for start in range(0, len(positions), step):
        part = positions[start : start + step]
        if isinstance(part, range):
            part = np.arange(part.start, part.stop, part.step)
        yield part


def windows(source: "Source", first: int = 0) -> Iterator[Array]:
    """Yield the positions in order, as many at a time as are worth holding in memory."""
    budget = WINDOW_BYTES // 2  # a window is still held while the next is read
    return in_steps(range(first, len(source)), window_size(source.cost.sample_bytes, budget))


def read_column(source: "Source", field: str, pool: Pool) -> Column:
    """Read one field of every sample."""
    parts = []
    with progress(f"reading {field}", len(source)) as advance:
        for window in windows(source):
            parts.append(read_batch(source, window, [field], pool)[field])
            advance(len(window))
    if not parts:
        return np.empty(0, source.schema[field].dtype)
    return joined(parts)


def in_slices(source: "Source", positions: Array, job: Callable[[Array, Pool], Result], label: str) -> Iterator[Result]:
    """Run `job` on each slice, in order. Where samples share chunks, the threads share one window instead."""
    cost = source.cost
    with progress(label, len(positions)) as advance, Pool() as pool:
        results: Iterator[Result]
        if cost.samples_per_chunk:
            step = window_size(cost.sample_bytes, most=None)
            results = (job(part, pool) for part in in_steps(positions, step))
        else:
            step = window_size(cost.sample_bytes, SLICE_BYTES, MAX_IN_SLICE)
            if (
                has_picture_fields(source.schema)
                or cost.remote
                or cost.sample_bytes >= LIGHT_SAMPLE
                or source.info.is_mapped
            ):
                results = pool.prefetch(lambda part: job(part, SERIAL), in_steps(positions, step))
            else:
                results = (job(part, SERIAL) for part in in_steps(positions, step))
        for result in results:
            advance(step)
            yield result


def each_or_error(read: Callable[[Array], list[Result]], positions: Array) -> list[Result | DataError]:
    """Return a result for each position, or the error that it alone gives. Halving finds the bad ones in few reads."""
    try:
        return list(read(positions))
    except RefusedError:
        raise
    except DataError as error:
        if len(positions) == 1:
            return [DataError(str(error))]  # without the traceback, which holds the whole read
    first, second = np.array_split(positions, 2)
    return each_or_error(read, first) + each_or_error(read, second)


def bad_samples(source: "Source", positions: Array) -> Iterator[tuple[int, DataError]]:
    """Decode these samples on all cores, and yield the position and error of each that fails."""

    def check(some: Array, pool: Pool) -> list[tuple[int, DataError]]:
        def read(part: Array) -> list[None]:
            read_batch(source, part, None, pool)
            return [None] * len(part)

        errors = each_or_error(read, some)
        return [(position, error) for position, error in zip(some.tolist(), errors, strict=True) if error]

    return chain.from_iterable(in_slices(source, positions, check, "checking"))


class Source(ABC):
    """Samples by position, fetched as columns. A dialect returns one, and views and joins are sources too.

    A source is immutable, and safe in threads and after a fork. A subclass sets `schema`, and defines `__len__`
    and `fetch`. The other members have defaults.

    Attributes:
        schema: What each field holds, by its name.
        info: What else is known of the dataset.

    Example:
        >>> class Squares(anyrec.Source):
        ...     schema = {"square": anyrec.Field("number", "int64")}
        ...     def __len__(self):
        ...         return 10
        ...     def fetch(self, positions, fields, pool):
        ...         return {"square": positions**2}
        >>> anyrec.Dataset(Squares())[3]
        {'square': 9}
    """

    schema: dict[str, Field]
    info: SourceInfo = SourceInfo()

    @cached_property
    def cost(self) -> ReadCost:
        """What reading a sample costs. By default, the size of its arrays."""
        return ReadCost(array_bytes(self.schema) or SMALL_SAMPLE_BYTES)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        """Return an array or a list for each field. The values belong to the caller, and images are not decoded yet.

        Args:
            positions: The samples to read. They are in range, and may repeat and come in any order.
            fields: The fields to read, or None for all.
            pool: Threads for work that can be shared out.
        """

    def key(self, position: int) -> Key:
        """Return a sample's key.

        Args:
            position: The sample's position, which is its key by default.
        """
        return position

    def find(self, key: Key) -> list[int]:
        """Return a key's position, once for each file that has it.

        Args:
            key: The key to look for. A source that overrides `key` overrides this too.
        """
        position = as_number(key)
        if position is None or not 0 <= position < len(self):
            return []
        return [position]

    def location(self, position: int) -> str:
        """Say where a sample is stored, for messages.

        Args:
            position: The sample's position.
        """
        return f"sample {position}"

    def identity(self) -> object:
        """Return a value that is equal for copies of the same data in the same order.

        A loader refuses a state or a sampler of another identity. Without files the default knows only the class, the
        length and the fields, so override it where those do not decide the data. Its `repr` must not vary by run.
        """
        if not self.info.origins:
            return type(self).__qualname__, len(self), list(self.schema)
        return [(origin.dialect, origin.samples, origin.data.digest()) for origin in self.info.origins]

    def parts(self) -> tuple[Any, ...]:
        """Return the arguments that made one of anyrec's views or joins. Any other source has none."""
        return ()

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        """Return decoded samples.

        Args:
            positions: The samples to read.
            pool: Threads for work that can be shared out.
        """
        return to_samples(self, self.fetch(positions, None, pool), positions, pool)

    def before_maps(self) -> "Source":
        """Return what the last calls of `map` are applied to, which can be read far ahead. Or else this source."""
        return self

    def samples_from(self, columns: Columns, positions: Array, pool: Pool) -> list[Any]:
        """Do as `samples` does, without reading.

        Args:
            columns: What the source of `before_maps` has fetched for these positions.
            positions: The samples to make.
            pool: Threads for work that can be shared out.
        """
        samples = to_samples(self, columns, positions, pool)
        fields = self.info.tuple_fields
        if fields is None:
            return samples
        return [tuple(map(sample.get, fields)) for sample in samples]

    def column(self, field: str, pool: Pool) -> Column:
        """Return one field of every sample. An array may be shared and read-only.

        Args:
            field: The field's name.
            pool: Threads for work that can be shared out.
        """
        return read_column(self, field, pool)

    def tiles(self, field: str, pool: Pool) -> Iterator[Tile] | None:
        """Return a whole field in blocks that follow the file's chunks, or None if it has none.

        Args:
            field: The field's name.
            pool: Threads for work that can be shared out.
        """
        return None

    def blocks(self) -> Array | None:
        """Return where each run of samples that are stored together starts, and the end. None if all runs are alike."""
        return None


class View(Source):
    """A source that is another in all that it does not override.

    It says what it is by `parts`, with `inner` first, and by `rearranges`. Its pickle, its identity and a job's digest
    follow from those.
    """

    rearranges = False  # whether a position stands for anything but the inner source's sample there

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.info = inner.info

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.parts():
            return type(self), self.parts()
        return super().__reduce_ex__(protocol)

    # These two wait until they are asked for, since a mapped source must run its function to know them.
    @cached_property
    def schema(self) -> dict[str, Field]:  # type: ignore[override]
        return self.inner.schema

    @cached_property
    def cost(self) -> ReadCost:
        return self.inner.cost

    def __len__(self) -> int:
        return len(self.inner)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        return self.inner.fetch(positions, fields, pool)

    def key(self, position: int) -> Key:
        return self.inner.key(position)

    def find(self, key: Key) -> list[int]:
        return self.inner.find(key)

    def location(self, position: int) -> str:
        return self.inner.location(position)

    def identity(self) -> object:
        if not self.rearranges:
            return self.inner.identity()
        arguments = chain.from_iterable(map(taken_apart, self.parts()[1:]))
        return self.inner.identity(), digest_of(arguments)

    def blocks(self) -> Array | None:
        return self.inner.blocks()


def blocks_of(source: Source) -> Array:
    """Return the bounds of the runs of samples that are best read together."""
    bounds = source.blocks()
    if bounds is not None:
        return bounds
    cost = source.cost
    usual = min(BLOCK_BYTES // max(1, cost.order_bytes), len(source) // MIN_BLOCKS)
    size = max(cost.samples_per_chunk.values(), default=max(1, usual))
    return np.append(np.arange(0, len(source), size), len(source))


def fingerprint(source: Source) -> str:
    """Return a digest of the source's identity."""
    return xxhash.xxh3_64_hexdigest(repr(source.identity()).encode())


def taken_apart(value: object) -> Iterator[object]:
    """Take views apart, down to the opened files and to the arguments that made each view."""
    if isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from taken_apart(item)
    elif isinstance(value, Source) and is_built_in(type(value)) and value.parts():
        yield type(value).__name__
        yield from taken_apart(value.parts())
    else:
        yield value


def digest_of(values: Iterable[object]) -> str:
    """Return a digest of arrays and plain values. Saved states hold it, so it may never change."""
    digest = xxhash.xxh3_64()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(value.tobytes())
        else:
            digest.update(f"{value!a},".encode())
    return digest.hexdigest()
