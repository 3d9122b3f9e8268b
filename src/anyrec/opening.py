"""Opens files as a dataset or as variables."""

import functools
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyrec.advice import advises, python_call, spelled, tried
from anyrec.dataset import Dataset
from anyrec.errors import FormatError, UsageError
from anyrec.formats import shards
from anyrec.formats.base import Format, WritableFormat
from anyrec.formats.dialect import Container, Dialect, detect, named
from anyrec.formats.finding import DataFiles, in_split, with_numbered_partitions, with_paths
from anyrec.formats.objects import hub_objects
from anyrec.formats.record_sources import Raw
from anyrec.formats.registry import (
    CompressedError,
    container_of,
    find_files,
    format_of,
    formats,
    naming,
    one_file,
    read_metadata,
    uncompressed,
)
from anyrec.formats.variables import Variables
from anyrec.keywords import Tables, locations_of, reading_options, with_choice
from anyrec.layouts.decide import Choice, ChoiceError, SplitsError
from anyrec.layouts.files import shape_of
from anyrec.layouts.names import ALL_SPLITS
from anyrec.layouts.splits import numbered_alike
from anyrec.metadata import NATIVE_DIALECT, VERSION, Metadata
from anyrec.roles import Role
from anyrec.schema import Options, SampleAxis
from anyrec.sources.base import Source, digest_of
from anyrec.sources.cache import cached
from anyrec.sources.facts import Origin
from anyrec.sources.joins import ConcatSource
from anyrec.sources.options import WithOptions
from anyrec.sources.views import Reopenable, Selected, reopen
from anyrec.storage.cache import is_built_in
from anyrec.storage.cache_folder import cache_folder
from anyrec.storage.file import File
from anyrec.storage.filesystems import StorageOptions, pinned
from anyrec.storage.paths import Location

MAX_TRIED_BYTES = 1 << 30


@advises
def open(
    source: Location | Sequence[Location],
    *,
    dialect: str | Dialect | None = None,
    fields: Sequence[str] | None = None,
    mode: str | None = None,
    masks: Sequence[str] = (),
    roles: Mapping[str, Role] | None = None,
    exif: bool | None = None,
    sample_axis: SampleAxis | None = None,
    pattern: str | None = None,
    split: str | None = None,
    table: Tables = None,
    cache: bool | Location = False,
    allow: Sequence[str] = (),
    index: Location | None = None,
    checksums: bool = True,
    storage_options: StorageOptions = None,
) -> Dataset:
    """Open a dataset in place. The format is told from the content, and the dialect from a few records.

    Nothing is written beside the data, and no code in it is run.

    Args:
        source: A file, folder, glob or URL, or a list of them, which are joined in that order.
        dialect: The convention to read by, in place of the detected one. "raw" gives each record's bytes.
        fields: The fields to read. By default, all.
        mode: How images come: "RGB", "L", "stored" (their own channels and depth) or "encoded" (the file's bytes).
            The default depends on the dialect.
        masks: Image fields that hold class ids, as one named "mask" always does. They come as [H, W], and are
            resized by nearest neighbour.
        roles: What fields are to the ops, such as {"gt": "mask"}; see `anyrec.roles`.
        exif: Apply EXIF orientation. By default, only to plain pictures, Parquet and what anyrec packed.
        sample_axis: The axis that counts the samples, for all arrays or by field. It is 0 by default for HDF5, and
            must be given for a MATLAB file that anyrec did not write. "file" makes each file one sample.
        pattern: Which parts of the keys or paths name the sample, the `{field}` and the `{label}`, such as
            "train/{label}.{key}.jpg". Names that it does not match are left out.
        split: The split to read, by the name of its folder, file, keys or group, or by a column `split`. "val" also
            means `validation` and `val2017`, and "all" joins all splits.
        table: A text, CSV, TSV, JSON Lines or Parquet file inside the dataset or beside it, or several that join.
            One column names the files. The rows are the samples, and the other columns are fields.
        cache: Decode every sample once, and read from that. True uses anyrec's cache folder, and a path another.
        allow: Further globals that pickled records may use, by dotted name. Their code will run.
        index: The RecordIO index to use. The records that it names are the samples, in its order.
        checksums: Check each value that anyrec wrote as it is read, and read a zip's recordings whole to check them.
        storage_options: fsspec's options for URLs, such as {"anon": True} for a public bucket.

    Raises:
        NotFoundError: Nothing is at the path.
        FormatError: The format is unknown, or the dialect cannot be told.

    Example:
        >>> anyrec.open("train.lmdb", mode="L")[0]["image"].shape
        (24, 32)
        >>> len(anyrec.open("svhn.mat", sample_axis={"X": 3, "y": 0}))
        5
    """
    options = reading_options(locals())
    try:
        return Dataset(open_source(source, options, dialect, _cache_root(cache)))
    except CompressedError:
        _try_converting(source, options, dialect)
        raise


def _try_converting(source: Location | Sequence[Location], options: Options, dialect: str | Dialect | None) -> None:
    """Raise with the calls of `convert`, if it would ask for a choice and finding that out is quick."""
    files = [file for location in locations_of(source) for file in files_of(location, options)]
    if sum(file.size for file in files) > MAX_TRIED_BYTES:
        return
    try:
        open_source(source, replace(options, as_stored=True), dialect)
    except ChoiceError as error:
        error.problem += ". It is also compressed as a whole, and must be converted"
        given = {"source": source, "dest": "data.tar"}
        raise FormatError(str(spelled(error, lambda choice: python_call("convert", {**given, **choice})))) from None


def _cache_root(cache: bool | Location) -> Path | None:
    if not cache:
        return None
    if isinstance(cache, bool):
        return cache_folder(None)
    return cache_folder(cache)


def open_source(
    source: Location | Sequence[Location],
    options: Options,
    dialect: str | Dialect | None = None,
    cache: Path | None = None,
    build_id: str | None = None,
) -> Source:
    """Open files as one source. `build_id` lets workers share a cache that cannot be trusted beyond this run."""
    locations = locations_of(source)
    if not locations:
        raise UsageError("the list of files is empty")
    options = replace(options, storage_options=pinned([*locations, options.index or ""], options.storage_options))

    def trial(choice: Choice) -> Source:
        return _open(locations_of(choice.get("source", locations)), with_choice(options, choice), dialect)

    try:
        return _open(locations, options, dialect, cache, build_id)
    except ChoiceError as error:
        error.sources = locations
        error.calls = tried(error.choices, trial)
        raise spelled(error, lambda choice: python_call("open", {"source": source, **choice})) from None


def _open(
    locations: Sequence[Location],
    options: Options,
    dialect: str | Dialect | None,
    cache: Path | None = None,
    build_id: str | None = None,
) -> Source:
    build_id = build_id or secrets.token_hex()
    found, is_named = in_split([find_files(location, options) for location in locations], options.split, naming())
    try:
        parts, options = _open_chosen(found, is_named, options, dialect)
    except ChoiceError as error:
        if not isinstance(error, SplitsError):
            _offer_whole_files(error, found, options)
            error.choices = [*(choice for own in found for choice in own.offers), *error.choices]
        raise
    _refuse_unused_axis(parts, options)
    classes = _shared_classes(parts, found, options, dialect)
    if classes:
        options = replace(options, classes=classes)
        parts = _open_parts(found, options, dialect)
    parts = shards.agreeing_on_modes(parts)
    whole = _joined(parts)
    if cache:
        whole = _joined(cached(parts, cache, build_id))
    files = [origin.data.location for origin in whole.info.origins]
    if options.sample_axis == "file" and all(formats()[part.origin.format].has_axes for part in parts):
        whole = with_paths(whole, options)
    recipe = _Recipe(files, options, dialect, cache, build_id)
    return _Opened(shards.narrowed(whole, options), recipe, [name for own in found for name in own.beside])


class _Opened(Reopenable):
    """What `open` gives, with the names of the files that it passed over."""

    def __init__(self, inner: Source, recipe: "_Recipe", beside: Sequence[str]) -> None:
        super().__init__(inner, recipe)
        self.info = replace(inner.info, beside=[*inner.info.beside, *beside])


def files_of(location: Location, options: Options) -> list[File]:
    """Return the data files that `open` reads at a location."""
    found, _ = in_split([find_files(location, options)], options.split, naming())
    return shards.without_empty([file for own in found for file in own.files])


def _open_chosen(
    found: Sequence[DataFiles], is_named: bool, options: Options, dialect: str | Dialect | None
) -> tuple[list[WithOptions], Options]:
    """Open the files. A split that their names have settled is passed on only if they hold several after all."""
    if is_named:
        unsplit = replace(options, split=None)
        with suppress(SplitsError):
            parts = _open_parts(found, unsplit, dialect)
            if "split" not in parts[0].schema or any(own.is_split for own in found):
                return parts, unsplit
    return _open_parts(found, options, dialect), options


def _offer_whole_files(error: ChoiceError, found: Sequence[DataFiles], options: Options) -> None:
    """Each of several files of arrays may be one sample."""
    files = shards.without_empty([file for own in found for file in own.files])
    if len(files) < 2 or options.sample_axis is not None:
        return
    is_flat = len({os.path.dirname(file.name) for file in files}) == 1
    if is_flat and any(error is own.doubt for own in found):  # nothing is amiss but their names
        return
    has_axes = not naming().archive_kind(files[0].name) and format_of(files[0]).has_axes
    if has_axes and {"sample_axis": "file"} not in error.choices:
        error.choices = [*error.choices[:1], {"sample_axis": "file"}, *error.choices[1:]]


def _shared_classes(
    parts: Sequence[WithOptions], found: Sequence[DataFiles], options: Options, dialect: str | Dialect | None
) -> tuple[str, ...]:
    """Return the classes by which all files, and the training split beside them, number alike, if they do not yet."""
    if options.classes or not all(part.info.hints.numbers_classes for part in parts):
        return ()
    classes = shards.all_classes(parts, options.pattern)
    training = list(dict.fromkeys(location for own in found for location in own.training))
    if classes and training:
        others = _open_parts([find_files(location, options) for location in training], options, dialect)
        classes = numbered_alike(classes, {"train": shards.all_classes(others, options.pattern), "test": classes})
    if all((part.info.classes or []) == classes for part in parts):
        return ()
    return tuple(classes)


def _open_parts(found: Sequence[DataFiles], options: Options, dialect: str | Dialect | None) -> list[WithOptions]:
    index = None
    if options.index:
        index = one_file(options.index, options.storage_options)
    files = [file for own in found for file in own.files]
    if index and len(files) > 1:
        raise UsageError("index= belongs to one RecordIO file, but several were named")
    if len(files) > 1:  # a table names the keys of all shards together
        options = replace(options, table=())
    filled = set(shards.without_empty(files))

    @functools.cache
    def container(file: File) -> Container:
        if options.as_stored:  # for a copy, which may take one pass more
            file = uncompressed(file)
        return container_of(file, index)

    def opened(file: File) -> WithOptions:
        return open_container(container(file), options, dialect)

    parts: list[WithOptions] = []
    listings = []
    for own in found:
        rest = [file for file in own.files if file in filled]
        if own.doubt and options.sample_axis != "file":
            first = list(map(opened, rest[:1]))
            linked = {file.name for part in first for file in part.origin.files}
            if not shards.joins_any_files(first) and not linked.issuperset(file.name for file in rest):
                raise own.doubt
    containers = [container(file) for file in files if file in filled]
    for name in {held.format for held in containers}:
        formats()[name].agree([held for held in containers if held.format == name])
    for own in found:
        listed = [opened(file) for file in own.files if file in filled]
        if own.pattern:
            listed = _without_linked(listed)
            listings.append(shards.Globbed(own.pattern, listed, [file for file in own.files if file not in filled]))
        parts += listed
    shards.check_complete(listings, options.storage_options)
    return parts


def _without_linked(parts: list[WithOptions]) -> list[WithOptions]:
    """Leave out the files whose data another one gives through its links."""
    linked = {file.name for part in parts for file in part.origin.files[1:]}
    return [part for part in parts if part.origin.data.name not in linked] or parts


def _refuse_unused_axis(parts: Sequence[WithOptions], options: Options) -> None:
    """Records, and the arrays that anyrec wrote, have their samples on axis 0 whatever the caller says."""
    axes = options.sample_axis
    if not axes or (isinstance(axes, Mapping) and not any(axes.values())):
        return
    if all(part.info.manifest or not formats()[part.origin.format].has_axes for part in parts):
        raise UsageError(
            f"{parts[0].info.name} says itself what its samples are, so sample_axis={axes} would have no effect. "
            'Leave it out; dialect="arrays" reads any HDF5 or MATLAB file along another axis'
        )


def _joined(parts: Sequence[Source]) -> Source:
    parts = with_numbered_partitions(parts)
    if len(parts) == 1:
        return parts[0]
    names = {shape_of(part.info.name) for part in parts}
    return ConcatSource(parts, are_shards=len(names) == 1)


def open_container(container: Container, options: Options, wanted: str | Dialect | None = None) -> WithOptions:
    """Open one file's samples: as anyrec wrote them, or in the wanted dialect, or in the one that is detected."""
    file_format = formats()[container.format]
    dialect = None
    metadata = _metadata_to_follow(container, wanted)
    if metadata is not None and isinstance(file_format, WritableFormat):
        name, source = file_format.open_written(container, metadata, options)
        reason = f"anyrec's metadata, format version {VERSION}"
    else:
        dialect, reason = _choose_dialect(file_format, container, wanted, options)
        name = dialect.name
        source, options = hub_objects(functools.partial(_open_splits, dialect, container), options)
    has_user_code = not is_built_in(type(dialect or file_format))
    if options.pattern and not getattr(dialect, "takes_pattern", False) and not has_user_code:
        raise UsageError(f"{container.file.name} is read as {name}, on which pattern= has no effect; leave it out")
    files = list(dict.fromkeys([*container.files, *source.info.hints.sidecars]))
    path = naming().dataset_path(container.file.name)
    origin = Origin(path, container.format, name, reason, files, len(source), has_user_code)
    if isinstance(source, Selected):
        return _OpenedSubset(source, origin, options, dialect)
    return WithOptions(source, origin, options, dialect)


def _open_splits(dialect: Dialect, container: Container, options: Options) -> Source:
    """Return the chosen split, or all of them end to end."""
    try:
        return dialect.open(container, options)
    except SplitsError as error:
        if options.split != ALL_SPLITS:
            raise
        splits = [choice["split"] for choice in error.choices if choice.get("split", ALL_SPLITS) != ALL_SPLITS]
        if not splits:
            raise
    return _AllSplits([dialect.open(container, replace(options, split=split)) for split in splits])


class _AllSplits(ConcatSource):
    """The splits of one file, each of which leaves the others out."""

    def __init__(self, parts: Sequence[Source]) -> None:
        super().__init__(parts)
        self.info = replace(self.info, split=ALL_SPLITS, left_out=(), hints=parts[0].info.hints)


def _metadata_to_follow(container: Container, wanted: str | Dialect | None) -> Metadata | None:
    """Return anyrec's metadata, unless the caller asks for another reading of the file."""
    if wanted == Raw.name or not isinstance(wanted, str | None):
        return None  # these must work where the metadata is damaged
    metadata = read_metadata(container)
    if metadata is None or wanted not in (None, NATIVE_DIALECT, metadata.manifest.dialect):
        return None
    return metadata


def _choose_dialect(
    file_format: Format[Any], container: Container, wanted: str | Dialect | None, options: Options
) -> tuple[Dialect, str]:
    """Return the dialect, and the reason for it."""
    if wanted in (None, NATIVE_DIALECT):
        file_format.check_detectable(container)
    if wanted == NATIVE_DIALECT:
        raise FormatError(f"{container.file.name} has none of anyrec's metadata; try without dialect=")
    if wanted is None:
        dialect, evidence = detect(container, file_format.dialects_for(container, options))
        return dialect, evidence.reason
    if isinstance(wanted, str):
        wanted = named(wanted, container, file_format.dialects())
    elif isinstance(wanted, type):
        wanted = wanted()
    return wanted, "chosen by the caller"


class _OpenedSubset(WithOptions):
    """Some samples of what anyrec wrote. Other files' subsets keep the fingerprint that saved states hold."""

    inner: Selected

    def identity(self) -> object:
        return super().identity(), ([], digest_of([self.inner.indices]))  # in the shape that saved states hold


@dataclass
class _Recipe:
    locations: list[str]
    options: Options
    dialect: str | Dialect | None
    cache: Path | None
    build_id: str | None = None

    def open(self, *, same_run: bool) -> Source:
        build_id = self.build_id if same_run else None
        return open_source(self.locations, self.options, self.dialect, self.cache, build_id)


# Datasets that earlier releases pickled name these, and `_Recipe`.
_reopen = reopen
for _old, _new in {"reopening": "views", "with_columns": "views", "zipped": "joins"}.items():
    sys.modules[f"anyrec.sources.{_old}"] = sys.modules[f"anyrec.sources.{_new}"]


def arrays(path: Location, *, storage_options: StorageOptions = None) -> Variables:
    """Open a MATLAB, HDF5 or numpy file as a mapping of its variables, each of which is read when it is indexed.

    MATLAB's variables come in MATLAB's orientation and class, whatever the file's version.

    Args:
        path: The file or its URL.
        storage_options: fsspec's options for a URL.

    Example:
        >>> variables = anyrec.arrays("svhn.mat")
        >>> variables["X"].shape, variables["X"][:, :, :, 0].shape
        ((32, 32, 3, 5), (32, 32, 3))
    """
    container = container_of(one_file(path, storage_options))
    if not isinstance(container, Variables):
        raise FormatError(
            f"{container.file.name} is {container.format}, not MATLAB, HDF5 or numpy; anyrec.open() reads it"
        )
    len(container)  # so that a damaged file fails here
    return container
