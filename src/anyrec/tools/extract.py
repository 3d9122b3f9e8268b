"""Writes a dataset's samples back into ordinary files."""

import csv
import os
import posixpath
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import xxhash

from anyrec.advice import advises
from anyrec.codecs import field_values
from anyrec.codecs.image_files import file_type
from anyrec.codecs.recordings import DECODERS, recording_type
from anyrec.errors import DataError, ExistsError, UsageError, wrap_os_errors
from anyrec.formats.listing.extracted import (
    PICTURES_ONLY,
    SCHEMA,
    SUFFIX_OF,
    TABLE,
    Meaning,
    Schema,
    escaped,
    is_formula,
)
from anyrec.formats.registry import naming
from anyrec.jobs import arguments
from anyrec.jobs.arguments import OnError, OpenOptions
from anyrec.jobs.inputs import Sources, open_spec
from anyrec.keys import as_bytes, printable
from anyrec.keywords import open_options
from anyrec.layouts.names import MAIN_LABEL, recording_role, role_by_name
from anyrec.progress import progress
from anyrec.roles import spelled
from anyrec.schema import IMAGE_SUFFIXES, Absent, Field, Key, Kind, Picture, kind_of
from anyrec.sources.base import Source, each_or_error, windows
from anyrec.sources.options import declared_recordings
from anyrec.storage.paths import Location, is_same_entry
from anyrec.system import fit_name
from anyrec.threads import Pool
from anyrec.writing.copying import stored_window, with_gaps_as_objects
from anyrec.writing.fields import is_turned, stored_kind
from anyrec.writing.samples import one_by_one
from anyrec.writing.sink import main_first
from anyrec.writing.staging import Staging

LONGEST_NAME = 255
KEPT_OF_STEM = 40  # characters, where a name is too long
KEPT_OF_SUFFIX = 8


class Extraction:
    """One pass over a source that fills an empty folder.

    Attributes:
        needs_table: Whether the files' names alone fail to give the dataset back.
        skipped: A message for each bad sample.
    """

    def __init__(self, source: Source, root: Path, skip_errors: bool) -> None:
        source, _ = with_gaps_as_objects(source)
        self._source = source
        self._root = root
        self._skip_errors = skip_errors
        kinds = {name: stored_kind(field.kind) for name, field in source.schema.items()}
        self._columns = [name for name, kind in kinds.items() if kind in ("number", "text")]
        self._files = [name for name in main_first(kinds) if name not in self._columns]
        self._schema = _schema_of(source, self._files, self._columns)
        self._entries = {entry.field: entry for entry in self._schema.columns.values()}
        self._dtypes: dict[str, set[np.dtype[Any]]] = {name: set() for name in kinds if kinds[name] == "number"}
        self.needs_table = bool(set(self._columns) - {MAIN_LABEL}) or len(self._files) != 1
        with_role = [name for name in self._files if source.schema[name].role in DECODERS]
        self.needs_table |= bool(with_role)
        self._recordings = {*with_role, *declared_recordings(source)}
        self._folders: set[str] = set()  # those that were made, as the keys spell them
        self.skipped: list[str] = []

    def run(self) -> None:
        """Write the files, and the table and its schema where they are needed."""
        table = self._root / TABLE
        (self._root / SCHEMA).touch()  # so that no sample takes the name
        with table.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
            rows = csv.writer(stream)
            rows.writerow(["key", *self._schema.columns])
            for position, sample in self._samples():
                rows.writerow(map(_as_text, self._save(position, sample)))
        for name, dtypes in self._dtypes.items():  # a source's schema may rest on only a few samples
            self._entries[name].dtype = np.result_type(bool, *dtypes).name
        self._schema.save(self._root)
        if not self.needs_table or self._schema == PICTURES_ONLY:
            (self._root / SCHEMA).unlink()
        if not self.needs_table:
            table.unlink()

    def _samples(self) -> Iterator[tuple[int, Mapping[str, Any]]]:
        source = self._source
        with Pool() as pool, progress("extracting", len(source)) as advance:
            for window in windows(source):
                items = one_by_one(each_or_error(lambda part: [stored_window(source, part, pool)], window))
                for position, item in zip(window.tolist(), items, strict=True):
                    if not isinstance(item, DataError):
                        yield position, item.sample
                    elif self._skip_errors:
                        self.skipped.append(str(item))
                    else:
                        raise DataError(f'{item}. Pass on_error="skip" (--on-error skip) to leave such samples out')
                advance(len(window))

    def _save(self, position: int, sample: Mapping[str, Any]) -> list[Any]:
        """Write the sample's files, and return its row."""
        unknown = sample.keys() - self._source.schema.keys()
        if unknown:
            raise DataError(
                f"{self._source.location(position)} has fields that the others lack: {sorted(unknown)}; "
                "choose with fields= (--fields)"
            )
        key = self._source.key(position)
        self._note(key, sample)
        name = as_bytes(key).decode(sys.getfilesystemencoding(), "surrogateescape")
        paths = [self._save_field(field, name, position, sample.get(field, Absent.FIELD)) for field in self._files]
        if MAIN_LABEL in self._columns and not self._is_in_class_folder(name, sample.get(MAIN_LABEL)):
            self.needs_table = True
        return [printable(key), *map(_as_path, paths), *map(sample.get, self._columns)]

    def _is_in_class_folder(self, name: str, label: Any) -> bool:
        classes = self._source.info.classes or []
        return isinstance(label, int) and 0 <= label < len(classes) and name.startswith(f"{classes[label]}/")

    def _note(self, key: Key, sample: Mapping[str, Any]) -> None:
        """Add to the schema what only the samples show."""
        if self._schema.keys and not isinstance(key, str):
            self._schema.keys = type(key).__name__
        for name, value in sample.items():
            if name in self._dtypes and kind_of(value) == "number":
                self._dtypes[name].add(np.asarray(value).dtype)
            elif isinstance(value, Picture) and not value.style.exif and is_turned(value.data):
                self._entries[name].exif = False
                self.needs_table = True

    def _save_field(self, field: str, name: str, position: int, value: Any) -> str:
        """Write a value to a file of its own, and return the file's relative path."""
        if value is Absent.FIELD:
            return ""
        kind = kind_of(value)
        data = field_values.encode("object" if kind == "number" else kind, value)
        wanted = self._file_name(field, name, kind, data)
        if len(self._files) > 1:
            wanted = f"{field}/{wanted}"
        path = "/".join(_safe(part) for part in wanted.split("/") if part not in ("", ".")) or "_"
        while not self._create(path, data):
            path = _safe(f"{position}~{path.replace('/', '_')}")
        if path != wanted:
            self.needs_table = True
        return path

    def _file_name(self, field: str, name: str, kind: Kind, data: bytes) -> str:
        """Return the key's name with the suffix that suits the value. The main image keeps the key's own."""
        if kind == "bytes" and field in self._recordings and not recording_role(name):
            return name + recording_type(data)[0]
        if kind == "bytes":
            return name
        stem, suffix = posixpath.splitext(name)
        is_image_name = suffix.lower() in IMAGE_SUFFIXES
        if not is_image_name:
            stem = name
        if kind != "picture":
            return stem + SUFFIX_OF[kind]
        if is_image_name and field == self._files[0]:
            return name
        return f"{stem}.{file_type(data) or 'bin'}"

    def _create(self, path: str, data: bytes) -> bool:
        """Write a new file, unless another key has led to the same place. The disk says whether `Cat` is `cat`."""
        try:
            for folder in accumulate(path.split("/")[:-1], posixpath.join):
                if folder not in self._folders:
                    (self._root / folder).mkdir()
                    self._folders.add(folder)
            if (self._root / path).is_dir():  # which Windows reports as a lack of rights
                return False
            with (self._root / path).open("xb") as stream:
                stream.write(data)
        except FileExistsError:
            return False
        return True


def _safe(part: str) -> str:
    """Return one step of a path, changed so that it stays inside the folder."""
    if part == "..":
        return "__"
    part = fit_name(part)
    stored = os.fsencode(part)
    if len(stored) <= LONGEST_NAME:
        return part
    suffix = posixpath.splitext(part)[1]
    return fit_name(part[:KEPT_OF_STEM] + xxhash.xxh3_64_hexdigest(stored) + suffix[:KEPT_OF_SUFFIX])


def _schema_of(source: Source, files: list[str], others: list[str]) -> Schema:
    """Name a column for each field. `pack` ignores the case of headers, and `key` and `path` mean more to it."""
    columns: dict[str, Meaning] = {}
    for name in [*files, *others]:
        column = escaped(name).strip()
        while column.lower() in ("", "key", "path", *map(str.lower, columns)):
            column += "_"
        if [name] == files[:1]:
            column = "path"
        field = source.schema[name]
        columns[column] = Meaning(name, field.kind)
        if field.role != role_by_name(name, Field(field.kind)):
            columns[column].role = spelled(field.role)
        if name != MAIN_LABEL:  # whose names are the dataset's
            columns[column].classes = field.classes
    schema = Schema(columns, source.info.classes and list(source.info.classes))
    if not source.info.keyed:
        schema.keys = None
    return schema


def _as_path(path: str) -> str:
    if is_formula(path.lstrip("'")):
        return f"./{path}"
    return path


def _as_text(value: Any) -> Any:
    if isinstance(value, str):
        return escaped(value)
    if value is Absent.FIELD:
        return ""
    return value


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
    split: str | None = None,
    **options: Unpack[OpenOptions],
) -> ExtractReport:
    """Write a dataset's samples as ordinary files, as `anyrec extract` does.

    Each image or array becomes a file that is named after its key. Numbers, texts and changed names go into
    `samples.csv`, from which `pack` gives the dataset back.

    Args:
        source: A file, folder, glob or URL, or a Dataset, or a list of either that is joined.
        dest: A local folder that is new or empty.
        overwrite: Write into a folder that holds files. Those of the same name are replaced, and the others stay.
        on_error: "raise" stops at a bad sample, and "skip" leaves it out and lists it.
        dialect: Read the source's files in this dialect instead of detecting one.
        split: The split to read, such as "train".
        **options: How the source is read, as in `anyrec.open`: `fields`, `mode`, `masks`, `roles`, `exif`,
            `sample_axis`, `pattern`, `table`, `allow`, `index` and `storage_options`. A Dataset takes only
            `fields`, `masks` and `roles`.

    Returns:
        A report with the `folder`, the number of `samples`, the name of their `table`, and those `skipped`.

    Example:
        >>> anyrec.extract(ds.filter(label=0), "cats").samples
        4
    """
    skip_errors = arguments.skips_errors(on_error)
    folder = arguments.absolute_path(dest, "dest").resolve()
    reading = open_options(split=split, **options)
    opened = open_spec(source, reading, dialect).stored_source()
    with wrap_os_errors(folder):
        if not folder.exists():
            return _extract(opened, folder, folder, skip_errors)
        if not folder.is_dir() or (not overwrite and any(folder.iterdir())):
            raise ExistsError(
                f"{folder} exists; name a new folder, or pass overwrite=True (--overwrite) to write into this one"
            )
        return _extract(opened, folder, folder / "extracted", skip_errors)  # staged on the folder's own disk


def _extract(source: Source, folder: Path, staged_beside: Path, skip_errors: bool) -> ExtractReport:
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
    return ExtractReport(folder.as_posix(), len(source) - len(extraction.skipped), table, extraction.skipped)


def _check_spares_source(source: Source, new: Path, folder: Path) -> None:
    """A key may be named like a file of the dataset itself."""
    for file in source.info.files:
        if file.remote:
            continue
        path = Path(file.location)
        for place in (path.parent.resolve() / path.name, path.resolve()):
            tops = [parent for parent in place.parents if is_same_entry(parent, folder)]
            if any((new / place.relative_to(top)).exists() for top in tops):
                raise UsageError(f"{place} belongs to the source, and would be replaced; extract into another folder")


def _merge(new: Path, old: Path) -> None:
    if old.is_symlink() or (old.is_dir() and old.resolve() != old):  # a link or junction could lead out of the folder
        old.unlink()
    if new.is_dir() and old.is_dir():
        for path in list(new.iterdir()):
            _merge(path, old / path.name)
    else:
        new.replace(old)
