"""Chooses the way to repair a file, and publishes what can be saved whole or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from anyrec.advice import advises
from anyrec.dataset import Dataset
from anyrec.errors import DataError, FormatError, UsageError, wrap_parse_errors
from anyrec.formats.base import Format, RepairReport, RepairRequest, SalvagedContainer, SalvagedRecords, SalvagedSamples
from anyrec.formats.dialect import Dialect
from anyrec.formats.registry import format_of, formats, naming, one_file
from anyrec.jobs import arguments
from anyrec.jobs.arguments import OpenOptions
from anyrec.jobs.inputs import Input, as_dataset, open_spec
from anyrec.jobs.overlap import is_within
from anyrec.jobs.plan import plain_location
from anyrec.keys import as_key
from anyrec.keywords import open_options
from anyrec.metadata import SIDECAR_SUFFIX, Manifest, Row
from anyrec.opening import open_container
from anyrec.progress import progress
from anyrec.schema import DecodeOptions, Key, Options, Picture, roles_of
from anyrec.sources.base import Source, windows
from anyrec.sources.verified import verified_values
from anyrec.sources.views import Reopenable
from anyrec.storage.file import File
from anyrec.storage.paths import Location
from anyrec.threads import Pool
from anyrec.writer import BatchWriter
from anyrec.writing.draft import DatasetInfo
from anyrec.writing.samples import one_by_one
from anyrec.writing.staging import Staging, wrap_write_errors


def _require_some(name: str, report: RepairReport) -> None:
    """Refuse to publish a repair that saved nothing."""
    if not report.saved:
        raise DataError(". ".join([f"{name} has no record that is surely valid", *report.notes]))


def _save_readable(source: Source, request: RepairRequest, overwrite: bool) -> None:
    """Save each sample that can be read. One without a key gets its old position as one."""
    samples = Input(source)
    report = request.report
    failure = None
    info = DatasetInfo(samples.classes, samples.roles, samples.kinds, features=samples.features)
    writer = BatchWriter(request.target, info, overwrite=overwrite)
    with writer, Pool() as pool, progress("saving", len(samples)) as advance:
        for window in windows(source):
            items = samples.check(window, one_by_one(samples.load(window, pool)))
            for position, item in zip(window.tolist(), items, strict=True):
                key = source.key(position) if source.info.keyed else position
                if isinstance(item, DataError):
                    report.lost.append(f"key {key!r}")
                    failure = item
                else:
                    writer.write(item.sample, key)
            advance(len(window))
        if failure and not writer.done:
            report.notes.append(f"{failure}. If one variable is lost for all samples, fields= (--fields) leaves it out")
        _count_saved(source.info.name, writer, report)


def _save_verified(name: str, salvaged: SalvagedSamples, suffix: str, request: RepairRequest, overwrite: bool) -> None:
    """Save each sample that passes the checksums in its metadata, in the format of this suffix."""
    manifest = salvaged.metadata.manifest
    report = request.report
    reached = 0
    info = _info_of(manifest)
    writer = BatchWriter(request.target, info, overwrite=overwrite, format=suffix.lstrip("."), dialect=manifest.dialect)
    with writer, progress("saving", manifest.count) as advance:
        for row in salvaged.metadata.valid_rows():
            _note_gap(reached, row.position, report)
            reached = row.position + 1
            key = _key_of(row, manifest)
            try:
                with wrap_parse_errors("the sample"):
                    sample, index_key = _verified_sample(salvaged, row)
            except DataError:
                report.lost.append(f"key {key!r}")
            else:
                writer.write(sample, key, index_key=index_key)
            advance(1)
        _note_gap(reached, manifest.count, report)
        _count_saved(name, writer, report)


def _count_saved(name: str, writer: BatchWriter, report: RepairReport) -> None:
    report.saved = writer.done
    report.unit = "samples"
    _require_some(name, report)


def _info_of(manifest: Manifest) -> DatasetInfo:
    """Return what the repaired dataset takes over from the damaged one's manifest."""
    overrides = {}
    if manifest.fields[0].swapped:
        overrides["swapped"] = True
    return DatasetInfo(
        classes=manifest.classes,
        roles=roles_of(manifest.schema),
        kinds={field.name: field.kind for field in manifest.fields},
        field_overrides=overrides,
        features=manifest.features or {},
        copied=manifest.count,
    )


def _key_of(row: Row, manifest: Manifest) -> Key:
    if manifest.keys == "int":
        return int(row.key)
    return as_key(row.key)


def _note_gap(first: int, end: int, report: RepairReport) -> None:
    if first < end:
        report.lost.append(f"samples {first} to {end - 1}, whose keys are gone too")


def _verified_sample(salvaged: SalvagedSamples, row: Row) -> tuple[dict[str, Any], int | None]:
    """Return a sample, and its number in an index if it has one."""
    sample = {}
    index_key = None
    for number, field in enumerate(salvaged.metadata.manifest.fields):
        if field.kind == "number":
            sample[field.name] = row.entries[f"value{number}"]
            continue
        if field.held:
            stored, found_key = salvaged.read_field(row, number)
            if index_key is None:
                index_key = found_key
        else:
            stored = salvaged.metadata.file.read(int(row.entries[f"offset{number}"]), int(row.entries[f"size{number}"]))
        (value,) = verified_values(field, [stored], [row.entries[f"crc{number}"]])
        if field.kind == "picture":
            value = Picture(value, style=DecodeOptions(field.mode, field.exif, verified=field.decodes))
        sample[field.name] = value
    return sample, index_key


@advises
def repair(
    source: Location | Dataset,
    dest: Location,
    *,
    keep_doubtful: bool = False,
    overwrite: bool = False,
    split: str | None = None,
    **options: Unpack[OpenOptions],
) -> RepairReport:
    """Save every valid record of a damaged file, and list what is lost, as `anyrec repair` does.

    The source is never changed. A Dataset that `open` gave for one file stands for that file. Of a view or a join,
    each sample that can be read is saved, in any format.

    Args:
        source: One file or URL, or a Dataset.
        dest: The local path of the copy. LMDB and RecordIO files keep their format.
        keep_doubtful: Also save records that nothing shows to be either valid or damaged.
        overwrite: Replace an existing destination.
        split: The split to read, such as "train".
        **options: How the source is read, as in `anyrec.open`: `fields`, `mode`, `masks`, `roles`, `exif`,
            `sample_axis`, `pattern`, `table`, `allow` and `storage_options`. A Dataset takes only
            `fields`, `masks` and `roles`. `index` is refused, as the index beside the file is used.

    Returns:
        A report with the copy's path (`dataset`), the number `saved` and its `unit`, what is `lost`, and `notes`.

    Example:
        >>> import os
        >>> os.truncate("test.rec", os.path.getsize("test.rec") - 100)
        >>> report = anyrec.repair("test.rec", "saved.rec")
        >>> report.saved, report.lost
        (11, ["key 'sea lion/3.png'"])
    """
    if options.get("index") is not None:
        raise UsageError(f"repair takes no {arguments.named('index')}; leave it out, or put the index beside the file")
    target = arguments.absolute_path(dest, "dest")
    reading = open_options(split=split, **options)
    spec = open_spec(source, reading, None)
    if len(spec.locations) != 1 and spec.view is None:
        raise UsageError("repair takes one file at a time")
    request = RepairRequest(target, reading, keep_doubtful, RepairReport(str(target)))
    dataset = as_dataset(source)
    if dataset is None:
        _repair_file(one_file(spec.locations[0], reading.storage_options), request, None, overwrite)
    elif isinstance(dataset.source, Reopenable) and _is_whole_file(dataset.source):
        recipe = dataset.source.recipe
        request = request._replace(options=_combined(recipe.options, reading))
        file = one_file(spec.locations[0], recipe.options.storage_options)
        _repair_file(file, request, recipe.dialect, overwrite)
    else:
        spec.check_reads_checksums()
        view = spec.source()
        _check_target([origin.data for origin in view.info.origins], target, overwrite)
        _save_readable(view, request, overwrite)
    return request.report


def _is_whole_file(source: Reopenable) -> bool:
    return len(source.info.origins) == 1 and not source.recipe.options.index


def _combined(opened_with: Options, given: Options) -> Options:
    return replace(
        opened_with, fields=given.fields or opened_with.fields, roles=opened_with.roles + given.roles, checksums=True
    )


def _repair_file(file: File, request: RepairRequest, dialect: str | Dialect | None, overwrite: bool) -> None:
    file_format = _format(file)
    _check_suffix(file_format, request.target)
    _check_target([file], request.target, overwrite)
    match file_format.salvage(file, request):
        case SalvagedRecords(sidecars, write):
            with _staged(request.target, sidecars, overwrite) as path:
                write(path)
                _require_some(file.name, request.report)
        case SalvagedSamples() as samples:
            _save_verified(file.name, samples, file_format.repair_suffixes[0], request, overwrite)
        case SalvagedContainer(container):
            opened = open_container(container, replace(request.options, as_stored=True), dialect)
            for name in opened.info.left_out:
                request.report.notes.append(f"left out {name}, as not every sample has a part of it")
            _save_readable(opened, request, overwrite)


def _format(file: File) -> Format[Any]:
    """Tell the format by the content, or by the name where the start is damaged."""
    try:
        return format_of(file)
    except FormatError:
        for file_format in formats().values():
            if file.name.endswith(file_format.repair_suffixes):
                return file_format
        raise FormatError(f"{file.name} is of no known format, and its name suggests none") from None


def _check_suffix(file_format: Format[Any], target: Path) -> None:
    suffixes = file_format.repair_suffixes
    if suffixes and target.suffix not in suffixes:
        raise UsageError(
            f"repair copies records unchanged, so {target.name} must end in {suffixes[0]}; "
            "`anyrec convert` changes the format afterwards"
        )


def _check_target(files: Sequence[File], target: Path, overwrite: bool) -> None:
    if any(_touches(file, target) for file in files):
        raise UsageError(f"repair never changes its source; name a destination other than {target}")
    with wrap_write_errors(target):
        Staging(target, naming()).check_free([target.name], overwrite=overwrite)


def _touches(source: File, target: Path) -> bool:
    """Tell whether writing `target` would change the source, its sidecars or its folder."""
    sidecar_names = {*naming().sidecars_of(source.basename), source.basename + SIDECAR_SUFFIX}
    read = [source, *filter(None, map(source.sibling, sidecar_names))]
    written = [Path(os.path.realpath(target)), target, *map(target.with_name, naming().sidecars_of(target.name))]
    if any(is_within(file.location, place) for file in read for place in written):
        return True
    folder = os.path.dirname(os.path.realpath(plain_location(source.location)))
    return source.basename in naming().folder_data and is_within(target, folder)


@contextmanager
def _staged(target: Path, sidecars: Sequence[str], overwrite: bool) -> Iterator[Path]:
    """Give a path to write, and move it to `target` with its sidecars if the block succeeds."""
    staging = Staging(target, naming())
    names = [*sidecars, target.name]
    with wrap_write_errors(target):
        staging.acquire()
        try:
            staging.check_free(names, overwrite=overwrite)
            staging.reset()
            yield staging.out / target.name
            staging.publish(names, None)
        finally:
            staging.release()
