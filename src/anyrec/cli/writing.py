"""The commands that write."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import anyrec
from anyrec.cli import output
from anyrec.cli.options import (
    DialectFlag,
    FileFlags,
    Json,
    OnErrorFlag,
    OneSource,
    OpenFlags,
    Overwrite,
    Words,
    WriteFlags,
    with_flags,
)
from anyrec.formats.base import IndexReport

Destination = Annotated[
    str, Argument(metavar="DEST", help="Ends in .lmdb, .rec, .h5, .mat, .tar or .parquet; may be a URL.")
]


@with_flags()
def index(
    record: Annotated[Path, Argument(metavar="FILE.rec")],
    target: Annotated[Path | None, Argument(metavar="[FILE.idx]")] = None,
    keys: Annotated[
        Literal["count", "id"] | None, Option(help="Count the records, or take their headers' ids.")
    ] = None,
    json: Json = False,
) -> None:
    """Build a RecordIO index, as MXNet's rec2idx does."""
    from anyrec.tools.index import index as build

    output.show(build(record, target, keys), _print_index, json)


def _print_index(report: IndexReport) -> None:
    output.say(f"indexed {report.records:,} records by {report.keys} into {report.index}")
    if report.old_index:
        output.say(f"the old index differs, and is kept as {report.old_index}")


@dataclass
class PackFlags(FileFlags):
    """The options that say what the files to pack are."""

    field: Annotated[str | None, Option(help="The files' field: image, mask, or data for files of any kind.")] = None
    with_: Annotated[Words, Option("--with", metavar="FIELD=DIR", help="Add files of the same stem.")] = None
    root: Annotated[Path | None, Option(help="What a list's paths are relative to; by default its folder.")] = None
    exts: Annotated[Words, Option(help="Only files with these suffixes.")] = None
    text: Annotated[Words, Option(help="Columns of a list that hold text, whatever it looks like.")] = None
    decimal: Annotated[Literal[".", ","] | None, Option(help="A list's decimal mark, where it is in doubt.")] = None
    quotes: Annotated[
        Literal["keep", "strip"] | None, Option(help="Whether a list's quotation marks are text, or enclose cells.")
    ] = None
    classes_from: Annotated[str | None, Option(metavar="DATASET", help="Number the classes as this dataset does.")] = (
        None
    )
    own_classes: Annotated[
        bool, Option("--own-classes", help="Number the classes anew, whatever lies beside DEST.")
    ] = False
    mix_splits: Annotated[
        bool, Option("--mix-splits", help="Take folders named like train, val or masks as ordinary ones.")
    ] = False
    exif: Annotated[bool | None, Option(help="Whether masks and other companions fit images that EXIF has turned.")] = (
        None
    )


@with_flags(PackFlags, WriteFlags)
def pack(
    source: Annotated[str, Argument(metavar="SRC", help="A folder, zip or tar, or a .lst, .csv or .tsv list.")],
    dest: Destination,
    json: Json = False,
    **options: Any,
) -> None:
    """Pack a folder, an archive or a list of files into a dataset."""
    output.show(anyrec.pack(source, dest, **options), _print_written, json)


@with_flags(OpenFlags, WriteFlags)
def convert(
    sources: Annotated[list[str], Argument(metavar="SRC...", help="Datasets, joined in this order.")],
    dest: Destination,
    source_dialect: DialectFlag = None,
    exclude: Annotated[
        Path | None, Option(help="Leave out what `audit --json` or `verify --json` found, or a key per line.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Write any dataset in any format. Images are copied, not re-encoded."""
    report = anyrec.convert(sources, dest, source_dialect=source_dialect, exclude=exclude, **options)
    output.show(report, _print_written, json)


def _print_written(report: "anyrec.WriteReport") -> None:
    output.say(*(f"skipped {message}" for message in report.skipped))
    line = f"wrote {report.samples:,} samples"
    if report.classes:
        line += f" in {report.classes:,} classes"
    line += f" to {' and '.join(report.datasets)}"
    if not report.committed:
        line += ", which appears when its last shard is done"
    output.say(line)


@with_flags(OpenFlags)
def extract(
    source: OneSource,
    dest: Annotated[Path, Argument(metavar="DIR")],
    dialect: DialectFlag = None,
    overwrite: Overwrite = False,
    on_error: OnErrorFlag = "raise",
    json: Json = False,
    **options: Any,
) -> None:
    """Write a dataset's samples as ordinary files."""
    report = anyrec.extract(source, dest, overwrite=overwrite, on_error=on_error, dialect=dialect, **options)
    output.show(report, _print_extracted, json)


def _print_extracted(report: "anyrec.ExtractReport") -> None:
    output.say(*(f"skipped {message}" for message in report.skipped))
    line = f"extracted {report.samples:,} samples into {report.folder}"
    if report.table:
        line += f", listed in {report.table}"
    output.say(line)


@with_flags(OpenFlags)
def repair(
    source: OneSource,
    dest: Annotated[Path, Argument(metavar="DEST", help="A new dataset of the same format.")],
    keep_doubtful: Annotated[
        bool, Option("--keep-doubtful", help="Also save records that nothing shows to be valid, or damaged.")
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Save every valid record of a damaged file, and list what is lost."""
    report = anyrec.repair(source, dest, keep_doubtful=keep_doubtful, overwrite=overwrite, **options)
    output.show(report, _print_repair, json)


def _print_repair(report: "anyrec.RepairReport") -> None:
    for message in report.lost:
        output.say(f"lost {message}")
    output.say(*report.notes)
    output.say(f"saved {report.saved:,} {report.unit} to {report.dataset}")
