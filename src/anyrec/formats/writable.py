"""The contract of the formats that anyrec writes, and the one way into the files that it wrote."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import repeat

from anyrec.formats.base import Format, Opened
from anyrec.formats.dialect import named
from anyrec.metadata.manifest import Manifest
from anyrec.metadata.table import Metadata
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.sources.declared import Declared
from anyrec.sources.verified import VerifiedSource
from anyrec.storage.file import File
from anyrec.writing.sink import Sink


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
        from anyrec.formats.shared.dloc import DLoc, ForTraining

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
