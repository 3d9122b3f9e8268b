"""What `pack` and `convert` hand to the writer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from anyrec.errors import DataError
from anyrec.schema import Array, Key, Kind
from anyrec.sources.facts import Origin
from anyrec.threads import Pool
from anyrec.writing.draft import KeyedSample


class Input(ABC):
    """Numbered samples that can be loaded in any order, so that a run can be split and resumed."""

    classes: list[str] | None = None
    masks: tuple[str, ...] = ()
    kinds: Mapping[str, Kind] = {}
    features: Mapping[str, object] = {}
    item_bytes: int = 64 << 10
    prefers_bulk_reads = False
    origins: Sequence[Origin] = ()  # the files of the datasets that are read

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def plan(self) -> object:
        """Return a value that changes with the list of samples, and with the options that shape one."""

    @abstractmethod
    def version(self, indices: Array) -> object:
        """Return a value that changes with the content of these samples."""

    @abstractmethod
    def key(self, index: int) -> Key | None:
        """Return a sample's key, or None where the samples are only numbered."""

    @abstractmethod
    def load(self, indices: Array, pool: Pool) -> list[KeyedSample | DataError]:
        """Return each sample, or an error that names it.

        Chunks are loaded one at a time, as threads would only fight over the GIL.
        """

    @abstractmethod
    def check(self, indices: Array, items: list[KeyedSample | DataError]) -> list[KeyedSample | DataError]:
        """Return a loaded chunk with errors in place of its bad samples. This heavy part runs on all cores."""
