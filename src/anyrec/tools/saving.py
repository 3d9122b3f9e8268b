"""Writes the samples that `repair` can still read or verify into a new dataset."""

from typing import Any

from anyrec.errors import DataError, wrap_parse_errors
from anyrec.formats.salvage import RepairReport, RepairRequest, SalvagedSamples
from anyrec.keys import as_key
from anyrec.metadata.manifest import Manifest
from anyrec.metadata.table import Row
from anyrec.progress import progress
from anyrec.schema import DecodeOptions, Key, Picture, roles_of
from anyrec.sources.base import Source
from anyrec.sources.scan import windows
from anyrec.sources.verified import verified_values
from anyrec.threads import Pool
from anyrec.tools.inputs.datasets import Input
from anyrec.writer import BatchWriter
from anyrec.writing.draft import DatasetInfo


def require_some(name: str, report: RepairReport) -> None:
    """Refuse to publish a repair that saved nothing."""
    if not report.saved:
        raise DataError(". ".join([f"{name} has no record that is surely valid", *report.notes]))


def save_readable(source: Source, request: RepairRequest, overwrite: bool) -> None:
    """Save each sample that can be read. One without a key gets its old position as one."""
    samples = Input(source)
    info = DatasetInfo(samples.classes, samples.roles, samples.kinds, features=samples.features)
    with BatchWriter(request.target, info, overwrite=overwrite) as writer:
        failure = _write_readable(source, samples, writer, request.report)
        if failure and not writer.done:
            request.report.notes.append(
                f"{failure}. If one variable is lost for all samples, fields= (--fields) leaves it out"
            )
        _count_saved(source.info.name, writer, request.report)


def _write_readable(source: Source, samples: Input, writer: BatchWriter, report: RepairReport) -> DataError | None:
    """Return the last error, if there was any."""
    failure = None
    with Pool() as pool, progress("saving", len(samples)) as advance:
        for window in windows(source):
            items = samples.check(window, samples.load(window, pool))
            for position, item in zip(window.tolist(), items, strict=True):
                key = samples.key(position)
                if key is None:
                    key = position
                if isinstance(item, DataError):
                    report.lost.append(f"key {key!r}")
                    failure = item
                else:
                    writer.write(item.sample, key)
            advance(len(window))
    return failure


def save_verified(name: str, salvaged: SalvagedSamples, suffix: str, request: RepairRequest, overwrite: bool) -> None:
    """Save each sample that passes the checksums in its metadata, in the format of this suffix."""
    manifest = salvaged.metadata.manifest
    with BatchWriter(
        request.target, _info_of(manifest), overwrite=overwrite, format=suffix.lstrip("."), dialect=manifest.dialect
    ) as writer:
        _write_verified(salvaged, writer, request.report)
        _count_saved(name, writer, request.report)


def _count_saved(name: str, writer: BatchWriter, report: RepairReport) -> None:
    report.saved = writer.done
    report.unit = "samples"
    require_some(name, report)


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


def _write_verified(salvaged: SalvagedSamples, writer: BatchWriter, report: RepairReport) -> None:
    metadata = salvaged.metadata
    reached = 0
    with progress("saving", len(metadata)) as advance:
        for row in metadata.valid_rows():
            _note_gap(reached, row.position, report)
            reached = row.position + 1
            key = _key_of(row, metadata.manifest)
            try:
                with wrap_parse_errors("the sample"):
                    sample, index_key = _verified_sample(salvaged, row)
            except DataError:
                report.lost.append(f"key {key!r}")
            else:
                writer.write(sample, key, index_key=index_key)
            advance(1)
    _note_gap(reached, len(metadata), report)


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
        stored, found_key = _stored_value(salvaged, row, number)
        if index_key is None:
            index_key = found_key
        (value,) = verified_values(field, [stored], [row.entries[f"crc{number}"]])
        if field.kind == "picture":
            value = Picture(value, style=DecodeOptions(field.mode, field.exif, verified=field.decodes))
        sample[field.name] = value
    return sample, index_key


def _stored_value(salvaged: SalvagedSamples, row: Row, number: int) -> tuple[bytes, int | None]:
    metadata = salvaged.metadata
    if metadata.manifest.fields[number].held:
        return salvaged.read_field(row, number)
    offset = int(row.entries[f"offset{number}"])
    size = int(row.entries[f"size{number}"])
    return metadata.file.read(offset, size), None
