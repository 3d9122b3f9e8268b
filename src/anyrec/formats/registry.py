"""The known formats, and which of them a file is in."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from anyrec.errors import DataError, FormatError, NotFoundError, UsageError, wrap_os_errors
from anyrec.formats.base import START_BYTES, Format, WritableFormat
from anyrec.formats.dialect import Container, Dialect, is_name_free, load_plugins
from anyrec.formats.finding import DataFiles, Finder
from anyrec.formats.record_sources import Raw
from anyrec.metadata import NATIVE_DIALECT, SIDECAR_SUFFIX, Manifest, Metadata
from anyrec.redaction import url_name
from anyrec.schema import Options
from anyrec.storage.file import File
from anyrec.storage.filesystems import StorageOptions
from anyrec.storage.inflated import compression_of, inflated
from anyrec.storage.naming import Naming
from anyrec.storage.paths import Location
from anyrec.system import shell_line
from anyrec.writing.sink import Sink

ENTRY_POINTS = "anyrec.formats"


class CompressedError(FormatError):
    """The file can be read only from its start."""


@cache
def formats() -> dict[str, Format[Any]]:
    """Return the built-in formats and then those of other packages, by name."""
    found = {file_format.name: file_format for file_format in _built_in()}
    for plugin in load_plugins(ENTRY_POINTS, "name", "naming"):
        if is_name_free(plugin, found):
            found[plugin.instance.name] = plugin.instance
    return found


def _built_in() -> list[Format[Any]]:
    """Return anyrec's own formats in the order in which they are asked. `import anyrec` loads none of them."""
    from anyrec.formats.arrow.format import ArrowFormat
    from anyrec.formats.folder.format import FolderFormat, ListFormat
    from anyrec.formats.hdf5.format import Hdf5Format, Mat73Format
    from anyrec.formats.jsonl import JsonLinesFormat
    from anyrec.formats.lmdb.format import LmdbFormat
    from anyrec.formats.mat5.format import Mat5Format
    from anyrec.formats.npy import NumpyFormat
    from anyrec.formats.parquet.format import ParquetFormat
    from anyrec.formats.pickle import PickleFormat
    from anyrec.formats.recordio.format import RecordIOFormat
    from anyrec.formats.tar.format import TarFormat
    from anyrec.formats.tfrecord.format import TfRecordFormat
    from anyrec.formats.zip.format import ZipFormat

    packed: list[Format[Any]] = [RecordIOFormat(), LmdbFormat(), Mat73Format(), Hdf5Format(), Mat5Format()]
    archives: list[Format[Any]] = [TarFormat(_of_archives), ZipFormat(_of_archives), ParquetFormat(), TfRecordFormat()]
    small: list[Format[Any]] = [NumpyFormat(), ArrowFormat(), JsonLinesFormat()]
    return [FolderFormat(lambda: [_tree("images")]), *packed, PickleFormat(), *archives, ListFormat(), *small]


def _tree(name: str) -> Dialect:
    from anyrec.formats.trees.dialect import TreeDialect

    return TreeDialect(name, container_of, table_file, naming().is_data)


def _of_archives() -> list[Dialect]:
    return [_tree("archive"), Raw()]


@cache
def naming() -> Naming:
    """Return how the files of all formats are named."""
    own = Naming(other_files=(rf".*\{SIDECAR_SUFFIX}",))
    return Naming.of_all([own, *(file_format.naming for file_format in formats().values())])


def find_files(location: Location, options: Options) -> DataFiles:
    """Find the data files that the options choose at a location. A folder must hold no data that is passed over."""
    with wrap_os_errors(location):
        return Finder(location, naming(), options, _has_signature).found()


def data_files(location: Location, storage_options: StorageOptions = None) -> DataFiles:
    """Find the data files at a location by their names alone."""
    return Finder(location, naming(), Options(storage_options=storage_options), None).found()


def one_file(location: Location, storage_options: StorageOptions = None) -> File:
    """Return the only data file at a location. Several are a UsageError."""
    with wrap_os_errors(location):
        files = data_files(location, storage_options).files
    if len(files) > 1:
        raise UsageError(f"{files[0].name} is one of {len(files)} files there, and this takes one; name it")
    return files[0]


def table_file(name: str, data: File, options: Options) -> File:
    """Return the table of this name beside the data, or else at this path or URL."""
    folder = naming().dataset_path(data.location).rstrip("/").rpartition("/")[0]
    is_relative = "://" not in name and not Path(name).anchor
    for location in [f"{folder}/{name}"] * is_relative + [name]:
        with suppress(NotFoundError):
            return one_file(location, options.storage_options)
    raise NotFoundError(f"there is no table {url_name(name)} in {data.name} or beside it; check its path")


def _has_signature(file: File) -> bool:
    start = file.peek(0, START_BYTES)
    others = (file_format for file_format in formats().values() if not file_format.naming.archives)
    return any(file_format.has_signature(start) for file_format in others)


def _recognised(file: File, start: bytes) -> Format[Any] | None:
    if file.name.lower().endswith(".npz") and formats()["zip"].has_signature(start):  # only its name tells it apart
        return formats()["numpy"]
    for file_format in formats().values():
        if file_format.has_signature(start):
            return file_format
    for file_format in sorted(formats().values(), key=lambda file_format: not file_format.naming.archives):
        if file_format.may_be(file, start):  # archives first, as one may hold a file of another format
            return file_format
    return None


def uncompressed(file: File) -> File:
    """Return a compressed file's content. A file in a known format may start like one by chance, and stays as it is."""
    start = file.peek(0, START_BYTES)
    if compression_of(start) and not _recognised(file, start):
        return inflated(file)
    return file


def format_of(file: File) -> Format[Any]:
    """Tell a file's format from its content."""
    start = file.peek(0, START_BYTES)
    file_format = _recognised(file, start)
    if file_format:
        return file_format
    if compression_of(start):
        raise CompressedError(
            f"{file.name} is compressed as a whole, so its samples cannot be read in place. "
            f"anyrec.convert({file.name!r}, 'data.tar'), or `anyrec convert {shell_line([file.name])} data.tar`, "
            "reads it once, and writes what can"
        )
    if not start:
        raise DataError(f"{file.name} is empty (0 bytes); fetch or write it again")
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{file.name} is a Git LFS pointer; run `git lfs pull`")
    advice = "Name the data file itself, or the folder of files that are one sample each"
    if naming().is_data(file.name):
        advice = "Name the data file itself; if its start is damaged, try `anyrec repair`"
    raise FormatError(
        f"{file.name} is not in a format that anyrec reads ({', '.join(formats())}): it starts with {start[:16]!r}. "
        + advice
    )


def container_of(file: File, index: File | None = None) -> Container:
    """Open a file in its format, through the caller's index if there is one."""
    file_format: Format[Container] = format_of(file)
    if index is None:
        return file_format.open(file)
    return file_format.open_with_index(file, index)


def read_metadata(container: Container) -> Metadata | None:
    """Return anyrec's metadata, or None for a file that another tool wrote."""
    file_format = formats()[container.format]
    if isinstance(file_format, WritableFormat):
        return file_format.read_metadata(container)
    return None


def writable_formats() -> dict[str, WritableFormat[Any]]:
    """Return the formats that can be written, by a destination's suffix."""
    writable = [file_format for file_format in formats().values() if isinstance(file_format, WritableFormat)]
    return {suffix: file_format for file_format in writable for suffix in file_format.write_suffixes}


def sink_for(name: str, dialect: str | None) -> type[Sink]:
    """Return the sink that writes a destination of this name in this dialect."""
    suffix = name[name.rfind(".") :].lower()
    by_suffix = writable_formats()
    if suffix not in by_suffix:
        raise UsageError(f"the name {name} does not say which format to write; end it in one of {', '.join(by_suffix)}")
    by_dialect = {sink.dialect: sink for sink in by_suffix[suffix].sinks()}
    if dialect is not None and dialect not in by_dialect:
        raise UsageError(f"{suffix} is written in the dialects {list(by_dialect)}, not {dialect!r}")
    return by_dialect[dialect or NATIVE_DIALECT]


def is_named_as_written(name: str) -> bool:
    """Tell whether the name has a suffix of the formats that anyrec writes."""
    return name.lower().endswith(tuple(writable_formats()))


def read_manifest(location: str) -> Manifest | None:
    """Return a dataset's manifest, or its first shard's. It is None for what another tool wrote."""
    first = data_files(location).files[0]
    metadata = read_metadata(container_of(first))
    if metadata is None:
        return None
    return metadata.manifest


def manifest_at(location: str) -> Manifest | None:
    """Return the manifest, or None where there is no valid dataset of anyrec's."""
    try:
        return read_manifest(location)
    except (DataError, NotFoundError, UsageError):
        return None
