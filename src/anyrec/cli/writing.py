"""The commands that write."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import anyrec
from anyrec.cli import output
from anyrec.cli.options import (
    Dialect,
    Json,
    OnError,
    OneSource,
    Overwrite,
    Reading,
    Sharding,
    Writing,
    listed,
    pairs,
    split_of,
)

if TYPE_CHECKING:
    from anyrec.formats.base import IndexReport, RepairReport
    from anyrec.jobs.job import WriteReport
    from anyrec.tools.extract import ExtractReport

Destination = Annotated[
    str, Argument(metavar="DEST", help="Ends in .lmdb, .rec, .h5, .mat, .tar or .parquet; may be a URL.")
]


def index(
    record: Annotated[Path, Argument(metavar="FILE.rec")],
    index: Annotated[Path | None, Argument(metavar="[FILE.idx]")] = None,
    keys: Annotated[
        Literal["count", "id"] | None, Option(help="Count the records, or take their headers' ids.")
    ] = None,
    json: Json = False,
) -> None:
    """Build a RecordIO index, as MXNet's rec2idx does."""
    from anyrec.tools.index import index as build

    output.show(build(record, index, keys), _print_index, json)


def _print_index(report: "IndexReport") -> None:
    output.say(f"indexed {report.records:,} records by {report.keys} into {report.index}")
    if report.old_index:
        output.say(f"the old index differs, and is kept as {report.old_index}")


@dataclass
class Packing:
    """The options that say what the files to pack are."""

    split: Annotated[list[str] | None, Option(help="The split to read. To write some: train=0.9,val=0.1.")] = None
    pattern: Annotated[str | None, Option(help="How paths name samples, fields and labels.")] = None
    table: Annotated[list[str] | None, Option(help="A list whose rows are the samples; several join.")] = None
    fields: Annotated[list[str] | None, Option(help="Only these fields, with commas between.")] = None
    field: Annotated[str | None, Option(help="The files' field: image, mask, or data for files of any kind.")] = None
    with_: Annotated[list[str] | None, Option("--with", metavar="FIELD=DIR", help="Add files of the same stem.")] = None
    masks: Annotated[
        list[str] | None, Option(help="Fields besides `mask` that hold class ids; in a list, columns of paths.")
    ] = None
    roles: Annotated[list[str] | None, Option(help="What fields are, such as gt=mask,rects=xywh,joints=points.")] = None
    root: Annotated[Path | None, Option(help="What a list's paths are relative to; by default its folder.")] = None
    exts: Annotated[list[str] | None, Option(help="Only files with these suffixes.")] = None
    text: Annotated[list[str] | None, Option(help="Columns of a list that hold text, whatever it looks like.")] = None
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

    def keywords(self) -> dict[str, Any]:
        """Return the options as the function takes them."""
        lists = {name: listed(getattr(self, name)) for name in ("fields", "masks", "exts", "text")}
        with_ = pairs(self.with_ or (), "--with", "FIELD=DIR")
        parsed = {"split": split_of(listed(self.split)), "with_": with_, "classes_from": self.classes_from or None}
        return asdict(self) | lists | parsed | {"roles": pairs(listed(self.roles), "--roles", "FIELD=ROLE")}


def pack(
    source: Annotated[str, Argument(metavar="SRC", help="A folder, zip or tar, or a .lst, .csv or .tsv list.")],
    dest: Destination,
    packing: Packing,
    writing: Writing,
    sharding: Sharding,
    json: Json = False,
) -> None:
    """Pack a folder, an archive or a list of files into a dataset."""
    report = anyrec.pack(source, dest, **packing.keywords(), **writing.keywords(), **sharding.keywords())
    output.show(report, _print_written, json)


def convert(
    sources: Annotated[list[str], Argument(metavar="SRC...", help="Datasets, joined in this order.")],
    dest: Destination,
    reading: Reading,
    writing: Writing,
    sharding: Sharding,
    source_dialect: Dialect = None,
    exclude: Annotated[
        Path | None, Option(help="Leave out what `audit --json` or `verify --json` found, or a key per line.")
    ] = None,
    json: Json = False,
) -> None:
    """Write any dataset in any format. Images are copied, not re-encoded."""
    report = anyrec.convert(
        sources,
        dest,
        source_dialect=source_dialect,
        exclude=exclude,
        **reading.keywords(),
        **writing.keywords(),
        **sharding.keywords(),
    )
    output.show(report, _print_written, json)


def _print_written(report: "WriteReport") -> None:
    _print_skipped(report.skipped)
    line = f"wrote {report.samples:,} samples"
    if report.classes:
        line += f" in {report.classes:,} classes"
    line += f" to {' and '.join(report.datasets)}"
    if not report.committed:
        line += ", which appears when its last shard is done"
    output.say(line)


def _print_skipped(messages: list[str]) -> None:
    for message in messages:
        output.say(f"skipped {message}")


def extract(
    source: OneSource,
    dest: Annotated[Path, Argument(metavar="DIR")],
    reading: Reading,
    dialect: Dialect = None,
    overwrite: Overwrite = False,
    on_error: OnError = "raise",
    json: Json = False,
) -> None:
    """Write a dataset's samples as ordinary files."""
    report = anyrec.extract(source, dest, overwrite=overwrite, on_error=on_error, dialect=dialect, **reading.keywords())
    output.show(report, _print_extracted, json)


def _print_extracted(report: "ExtractReport") -> None:
    _print_skipped(report.skipped)
    line = f"extracted {report.samples:,} samples into {report.folder}"
    if report.table:
        line += f", listed in {report.table}"
    output.say(line)


def repair(
    source: OneSource,
    dest: Annotated[Path, Argument(metavar="DEST", help="A new dataset of the same format.")],
    reading: Reading,
    keep_doubtful: Annotated[
        bool, Option("--keep-doubtful", help="Also save records that nothing shows to be valid, or damaged.")
    ] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Save every valid record of a damaged file, and list what is lost."""
    report = anyrec.repair(source, dest, keep_doubtful=keep_doubtful, overwrite=overwrite, **reading.keywords())
    output.show(report, _print_repair, json)


def _print_repair(report: "RepairReport") -> None:
    for message in report.lost:
        output.say(f"lost {message}")
    output.say(*report.notes)
    output.say(f"saved {report.saved:,} {report.unit} to {report.dataset}")
