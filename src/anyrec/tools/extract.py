"""Writes a dataset's samples back into ordinary files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from anyrec.advice import advises
from anyrec.errors import ExistsError, UsageError, wrap_os_errors
from anyrec.formats.listing.extracted import SCHEMA, TABLE
from anyrec.formats.registry import naming
from anyrec.opening import Tables, reading_options
from anyrec.roles import Role
from anyrec.schema import SampleAxis
from anyrec.sources.base import Source
from anyrec.storage.filesystems import StorageOptions
from anyrec.storage.paths import Location
from anyrec.tools import arguments
from anyrec.tools.arguments import OnError
from anyrec.tools.extraction import Extraction
from anyrec.tools.inputs.datasets import Sources, open_spec
from anyrec.writing.staging import Staging


@dataclass(frozen=True)
class ExtractReport:
    """What `extract` wrote.

    Attributes:
        folder: The folder's absolute path.
        samples: The number of samples in it.
        table: The name of the CSV file that lists them, or None where the files' names say all.
        skipped: A message for each sample that was left out.

    Example:
        >>> anyrec.extract(ds, "files")
        ExtractReport(folder='.../files', samples=12, table=None, skipped=[])
    """

    folder: str
    samples: int
    table: str | None
    skipped: list[str]


@advises
def extract(
    source: Sources,
    dest: Location,
    *,
    overwrite: bool = False,
    on_error: OnError = "raise",
    dialect: str | None = None,
    fields: Sequence[str] | None = None,
    mode: str | None = None,
    masks: Sequence[str] = (),
    roles: Mapping[str, Role] | None = None,
    exif: bool | None = None,
    sample_axis: SampleAxis | None = None,
    pattern: str | None = None,
    split: str | None = None,
    table: Tables = None,
    allow: Sequence[str] = (),
    index: Location | None = None,
    storage_options: StorageOptions = None,
) -> ExtractReport:
    """Write a dataset's samples as ordinary files, as `anyrec extract` does.

    Each image or array becomes a file that is named after its key. Numbers, texts and changed names go into
    `samples.csv`, from which `pack` gives the dataset back.

    Args:
        source: A file, folder, glob or URL, or a Dataset, or a list of either that is joined. Of the options
            from `fields` on, a Dataset takes only `fields`, `masks` and `roles`.
        dest: A local folder that is new or empty.
        overwrite: Write into a folder that holds files. Those of the same name are replaced, and the others stay.
        on_error: "raise" stops at a bad sample, and "skip" leaves it out and lists it.
        dialect: Read the source's files in this dialect instead of detecting one.
        fields: Read only these fields.
        mode: How images are read: "RGB", "L", "stored" or "encoded".
        masks: Image fields that hold class ids.
        roles: What fields are to the ops, such as {"gt": "mask"}; see `anyrec.roles`.
        exif: Whether EXIF orientation is applied.
        sample_axis: The axis along which arrays hold their samples, or one for each field, or "file".
        pattern: Which parts of the keys or paths name the sample and the field, such as "{field}/{index}".
        split: The split to read, such as "train".
        table: A list of files, or several that join, whose rows are the samples.
        allow: Further globals that pickles may call, by dotted name.
        index: A RecordIO index to use, which may name only some records.
        storage_options: Options for fsspec, with which the source is read.

    Returns:
        A report with the `folder`, the number of `samples`, the name of their `table`, and those `skipped`.

    Example:
        >>> anyrec.extract(ds.filter(label=0), "cats").samples
        4
    """
    skip_errors = arguments.skips_errors(on_error)
    folder = arguments.absolute_path(dest, "dest").resolve()
    options = reading_options(locals())
    opened = open_spec(source, options, dialect).stored_source()
    with wrap_os_errors(folder):
        _check_folder(folder, overwrite)
        return _extract(opened, folder, skip_errors)


def _check_folder(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir() or (not overwrite and any(folder.iterdir())):
        raise ExistsError(
            f"{folder} exists; name a new folder, or pass overwrite=True (--overwrite) to write into this one"
        )


def _extract(source: Source, folder: Path, skip_errors: bool) -> ExtractReport:
    staged_beside = folder
    if folder.exists():
        staged_beside = folder / "extracted"  # on the folder's own disk
    staging = Staging(staged_beside, naming())
    staging.acquire()
    try:
        staging.reset()
        extraction = Extraction(source, staging.out, skip_errors)
        extraction.run()
        _check_spares_source(source, staging.out, folder)
        table = None
        if extraction.needs_table:
            table = TABLE
            (folder / SCHEMA).unlink(missing_ok=True)  # it describes the table that is replaced
        _merge(staging.out, folder)
    finally:
        staging.release()
    return ExtractReport(str(folder), len(source) - len(extraction.skipped), table, extraction.skipped)


def _check_spares_source(source: Source, new: Path, folder: Path) -> None:
    """A key may be named like a file of the dataset itself."""
    for file in source.info.files:
        if file.remote:
            continue
        path = Path(file.location)
        for place in (path.parent.resolve() / path.name, path.resolve()):
            if place.is_relative_to(folder) and (new / place.relative_to(folder)).exists():
                raise UsageError(f"{place} belongs to the source, and would be replaced; extract into another folder")


def _merge(new: Path, old: Path) -> None:
    if old.is_symlink():  # which could lead out of the folder
        old.unlink()
    if new.is_dir() and old.is_dir():
        for path in list(new.iterdir()):
            _merge(path, old / path.name)
    else:
        new.replace(old)
