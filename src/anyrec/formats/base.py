"""The contracts of file formats: reading, repairing and writing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

from anyrec.errors import DataError, FormatError, UsageError
from anyrec.formats.dialect import Container, Dialect, named
from anyrec.metadata import SIDECAR_SUFFIX, Manifest, Metadata, Row
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.sources.options import Declared
from anyrec.sources.verified import VerifiedSource
from anyrec.storage.file import File
from anyrec.storage.naming import Naming
from anyrec.writing.sink import Sink

# Gives the stored value of a row's field by its number, and the sample's number in an index if there is one.
FieldReader = Callable[[Row, int], tuple[bytes, int | None]]

START_BYTES = 128

Opened = TypeVar("Opened", bound=Container)


@dataclass
class RepairReport:
    """What `repair` saved, and what is lost.

    Attributes:
        dataset: The path of the repaired copy.
        saved: How many records or samples it holds.
        unit: "records" or "samples".
        lost: A description of each thing that could not be saved.
        notes: What else to know about the copy.

    Example:
        >>> report = anyrec.repair("test.rec", "saved.rec")
        >>> report.saved, report.lost
        (12, [])
    """

    dataset: str
    saved: int = 0
    unit: str = "records"
    lost: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class RepairRequest(NamedTuple):
    """One repair. The format adds what it finds lost to the report."""

    target: Path
    options: Options
    keep_doubtful: bool
    report: RepairReport


class SalvagedRecords(NamedTuple):
    """Records that the format copies unchanged."""

    sidecars: Sequence[str]  # the names of the files that it writes beside the copy
    write: Callable[[Path], None]


class SalvagedSamples(NamedTuple):
    """The samples of a file that anyrec wrote, each of which its metadata can verify."""

    metadata: Metadata
    read_field: FieldReader


class SalvagedContainer(NamedTuple):
    """A file of which each sample that can be read is saved."""

    container: Container


Salvage = SalvagedRecords | SalvagedSamples | SalvagedContainer


def surviving_metadata(file: File, report: RepairReport) -> Metadata | None:
    """Return the metadata in the file's sidecar, and note it in the report if that is damaged."""
    try:
        return Metadata.beside(file)
    except DataError:
        report.notes.append(f"{file.basename}{SIDECAR_SUFFIX} is damaged, so the keys and fields that it held are lost")
        return None


@dataclass
class IndexReport:
    """What `anyrec index` did.

    Attributes:
        index: The path of the new index.
        records: The number of its lines.
        keys: "count" if they count the records, or "id" if they are the ids in the records' headers.
        old_index: Where an earlier index that differs is kept.
    """

    index: str
    records: int
    keys: str
    old_index: str | None


class Format(ABC, Generic[Opened]):
    """A file format: how its files are recognised, opened, checked and repaired.

    A format knows where the bytes are, and its dialects know what they mean. A package adds one through the entry
    point group `anyrec.formats`, under a name that no built-in format has. It sets `name` and `naming`, and defines
    `has_signature`, `open` and `dialects`. The other members have defaults.

    Attributes:
        name: What `ds.format` says. Its container's `format` is the same.
        naming: How its files are named, by which they are found in folders.
        has_axes: Whether `sample_axis` can apply to its files.
        repair_suffixes: The suffixes that a repaired copy may have, if that must be of this format too.

    Example:
        >>> class Lines(anyrec.Records):
        ...     format = "lines"
        ...     def __init__(self, file):
        ...         super().__init__(file)
        ...         self.lines = file.read().splitlines()[1:]
        ...     def __len__(self):
        ...         return len(self.lines)
        ...     def read(self, rows):
        ...         return [self.lines[row] for row in rows]
        >>> class Texts(anyrec.Dialect):
        ...     name = "texts"
        ...     def detect(self, records):
        ...         return anyrec.Evidence(anyrec.Strength.FALLBACK, "each line is a text")
        ...     def open(self, records, options):
        ...         return anyrec.RecordSource(records, lambda line: {"text": line.decode()})
        >>> class LinesFormat(anyrec.Format):
        ...     name = "lines"
        ...     naming = anyrec.Naming(suffixes=("lines",))
        ...     def has_signature(self, start):
        ...         return start.startswith(b"#lines")
        ...     def open(self, file):
        ...         return Lines(file)
        ...     def dialects(self):
        ...         return [Texts()]
        >>> LinesFormat().has_signature(b"#lines")
        True
    """

    name: str
    naming: Naming
    has_axes = False
    repair_suffixes: tuple[str, ...] = ()

    @abstractmethod
    def has_signature(self, start: bytes) -> bool:
        """Tell whether `start`, a file's first 128 bytes, marks it as of this format."""

    def may_be(self, file: File, start: bytes) -> bool:
        """Tell by its name or by further reads whether `file`, whose `start` is no signature, is of this format."""
        return False

    @abstractmethod
    def open(self, file: File) -> Opened:
        """Return the container that the dialects read, or raise a DataError if `file` is too damaged for that."""

    def open_with_index(self, file: File, index: File) -> Opened:
        """Return the container of just those records of `file` that the caller's `index` names."""
        raise UsageError(f"{file.name} is {self.name}, which has no index. Leave index= out; select() chooses samples")

    @abstractmethod
    def dialects(self) -> Sequence[Dialect]:
        """Return the dialects that come with the format."""

    def dialects_for(self, container: Opened, options: Options) -> Sequence[Dialect]:
        """Return the dialects that detection chooses among, which the caller's `options` may narrow for `container`."""
        return self.dialects()

    def agree(self, containers: Sequence[Opened]) -> None:
        """Let the `containers` that make one dataset learn of each other, before any dialect reads them."""

    def check_detectable(self, container: Opened) -> None:
        """Raise if detection would take the file in `container` for something that it is not."""

    def check(self, container: Opened, options: Options) -> Iterator[str]:
        """Describe each fault in the file's structure. `verify` checks the samples itself.

        Args:
            container: The opened file.
            options: The options that the caller gave for opening it.
        """
        return iter(())

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        """Find what `repair` can save. By default, that is each sample that can be read.

        Args:
            file: The damaged file.
            request: The destination and options of the repair, and its report.
        """
        return SalvagedContainer(self.open(file))

    def build_index(self, file: File, target: Path | None, keys: Literal["count", "id"] | None) -> IndexReport:
        """Write the index that other tools need beside the file.

        Args:
            file: The data file.
            target: Where to write it, or None for its usual place.
            keys: Whether to count the records or to take their ids, or None to let the format choose.
        """
        raise FormatError(f"{file.name} is {self.name}, which has no index")


class TreeFormat(Format[Opened]):
    """A folder or an archive. It is given its dialects, since they open the files in it by any format."""

    def __init__(self, dialects: Callable[[], Sequence[Dialect]]) -> None:
        self._dialects = dialects

    def has_signature(self, start: bytes) -> bool:
        return False

    def dialects(self) -> Sequence[Dialect]:
        return self._dialects()

    def dialects_for(self, container: Opened, options: Options) -> Sequence[Dialect]:
        return self.dialects()[:1]


class WritableFormat(Format[Opened]):
    """A format that anyrec writes, with metadata by which it checks each value that it reads back.

    Attributes:
        write_suffixes: The suffixes by which a destination asks for this format.
    """

    write_suffixes: tuple[str, ...]

    @abstractmethod
    def sinks(self) -> Sequence[type[Sink]]:
        """Return a sink for each dialect that can be written."""

    @abstractmethod
    def read_metadata(self, container: Opened) -> Metadata | None:
        """Return anyrec's metadata, or None for a file that another tool wrote."""

    @abstractmethod
    def inline_fields(self, container: Opened, metadata: Metadata, options: Options) -> Source | None:
        """Open the fields that the format itself stores, unchecked. The metadata has the others."""

    def open_written(self, container: Opened, metadata: Metadata, options: Options) -> tuple[str, Source]:
        """Return the dialect's name and the checked samples of a file that anyrec wrote."""
        from anyrec.formats.dloc import DLoc, ForTraining

        manifest = metadata.manifest
        if manifest.is_native:
            inline = self.inline_fields(container, metadata, options)
        else:
            inline = named(manifest.dialect, container, self.dialects()).open(container, options)
        source = VerifiedSource(inline, metadata, container.file.name, checksums=options.checksums)
        if ForTraining.suits(source) and not options.as_stored:
            return DLoc.name, ForTraining(source)
        if manifest.features:
            return manifest.dialect, Declared(source, options)
        return manifest.dialect, source

    def index_keys(self, file: File, manifest: Manifest) -> Iterator[int | None]:
        """Yield each sample's number in the file's index, which a copy keeps, or None where it has none."""
        return repeat(None)
