"""What formats of records, such as LMDB and RecordIO, have in common: records by row and by key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from anyrec.errors import DataError
from anyrec.formats.dialect import Container
from anyrec.keys import Keys, NumberKeys, as_bytes, byte_keys
from anyrec.lazy import cached_property
from anyrec.schema import Array, Key, evenly_spaced
from anyrec.storage.cache import CacheEntry, is_built_in
from anyrec.storage.file import File

PROBES = 8
MIN_CACHED_RECORDS = 256


class Records(Container, ABC):
    """An opened file that is a sequence of records, each of which is bytes with a key.

    A row is a record's place: in key order for LMDB, and in the index for RecordIO. A new format's subclass sets
    `format`, and defines `__len__` and `read`. It defines `list_keys` too, unless the keys are the rows.

    Args:
        file: The data file.

    Example:
        >>> class Blocks(anyrec.Records):
        ...     format = "blocks"
        ...     def __len__(self):
        ...         return self.file.size // 16
        ...     def read(self, rows):
        ...         return self.file.read_many((16 * rows).tolist(), [16] * len(rows))
    """

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of records."""

    @abstractmethod
    def read(self, rows: Array) -> list[bytes]:
        """Return the records in these rows, or raise a DataError if one is damaged. Threads may call it at once.

        Args:
            rows: An array of integers, which are in range, and may repeat and come in any order.
        """

    def list_keys(self) -> Iterable[Key] | None:
        """Return the key of each row, as integers, text or bytes. With None, the keys are the rows."""
        return None

    @cached_property
    def keys(self) -> Keys:
        """The keys: `keys[row]` gives a row's key, and `keys.find(key)` the rows that have it."""
        listed = self.list_keys()
        if listed is None:
            return NumberKeys(np.arange(len(self)))
        keys = list(listed)
        if len(keys) != len(self):
            raise DataError(f"{self.file.name} has {len(self)} records, but {len(keys)} keys")
        if all(isinstance(key, int | np.integer) for key in keys):
            return NumberKeys(np.array(keys, np.int64))
        return byte_keys(list(map(as_bytes, keys)))

    def get(self, key: Key) -> bytes | None:
        """Return the record with this `key`, or None. Of several, it is the last."""
        rows = self.keys.find(key)
        if not rows:
            return None
        return self.read(np.array(rows[-1:]))[0]

    def __contains__(self, key: Key) -> bool:
        return bool(self.keys.find(key))

    def location(self, row: int) -> str:
        """Say where the record in this `row` is stored, for messages."""
        return f"{self.file.name}, key {self.keys[row]!r}"

    @cached_property
    def probes(self) -> dict[int, bytes]:
        """A few records from all over the file, by row, to recognise a dialect by. Damaged ones are left out."""
        return self.probe(evenly_spaced(len(self), PROBES))

    def probe(self, rows: Array) -> dict[int, bytes]:
        """Return the readable records among these `rows`, by row. Raise a DataError only if all are damaged."""
        with suppress(DataError):
            return dict(zip(rows.tolist(), self.read(rows) if len(rows) else (), strict=True))
        found = {}
        failure = None
        for row in rows.tolist():
            try:
                found[row] = self.read(np.array([row]))[0]
            except DataError as error:
                failure = error
        if failure and not found:
            raise failure
        return found

    def remember(self, name: str, build: Callable[[], Array], *sidecars: File, version: object = None) -> Array:
        """Return an array that takes long to work out, and cache it until the files or the `version` change.

        Args:
            name: Tells it from other arrays of the same file, also from those of other dialects.
            build: Works it out.
            sidecars: The further files that it depends on.
            version: The dialect's version. Without one, the array is worked out at each call.
        """
        if version is None and not is_built_in(build):
            return build()
        return self.remember_all(name, lambda: {"rows": build()}, *sidecars, version=version)["rows"]

    def remember_all(
        self, name: str, build: Callable[[], dict[str, Array]], *sidecars: File, version: object = None
    ) -> dict[str, Array]:
        """Do as `remember` does with a `name`, `sidecars` and a `version`, for several arrays that `build` gives."""
        if version is None and not is_built_in(build):
            return build()
        known = (name, version, *(file.version for file in sidecars))
        if known not in self._remembered:
            entry = CacheEntry("rows", [*self.files, *sidecars], name, code=version)
            self._remembered[known] = entry.arrays(build) if self.is_worth_caching() else build()
        return self._remembered[known]

    def is_worth_caching(self) -> bool:
        """Tell whether `remember` uses the cache. For a few records, working things out anew is quicker."""
        return len(self) >= MIN_CACHED_RECORDS or self.file.remote

    @cached_property
    def _remembered(self) -> dict[tuple[object, ...], dict[str, Array]]:
        return {}
