"""Defines `Source`, the contract between the formats and everything above them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from anyrec.keys import as_number
from anyrec.lazy import cached_property
from anyrec.schema import Array, Column, Columns, Field, Key, Tile, array_bytes
from anyrec.sources.decoding import to_samples
from anyrec.sources.facts import ReadCost, SourceInfo
from anyrec.sources.scan import read_column
from anyrec.threads import Pool

Fields = Sequence[str] | None  # None is every field, also one that only some records have

SMALL_SAMPLE_BYTES = 64
BLOCK_BYTES = 4 << 20
MIN_BLOCKS = 16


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

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        """Return decoded samples.

        Args:
            positions: The samples to read.
            pool: Threads for work that can be shared out.
        """
        return to_samples(self, self.fetch(positions, None, pool), positions, pool)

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
    """A source that is another in all that it does not override."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.info = inner.info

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
        return self.inner.identity()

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
