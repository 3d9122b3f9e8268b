"""The commands that describe, check, time and show a dataset."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from typer import Argument, Exit, Option

import anyrec
from anyrec.cli import output
from anyrec.cli.options import DialectFlag, Json, OneSource, OpenFlags, Overwrite, ShardFlags, SourceList, with_flags
from anyrec.errors import UsageError
from anyrec.jobs.arguments import check_free, check_not_part_of
from anyrec.storage.durable import replacing

if TYPE_CHECKING:
    from anyrec.tools.bench import BenchReport
    from anyrec.tools.info import InfoReport

LISTED_CLASSES = 8
LISTED_NAMES = 24

LISTED = 10  # findings of each kind

SHEET_SAMPLES = 60
SHEET_COLUMNS = 10
TILE_SIDE = 128


@with_flags(OpenFlags)
def info(sources: SourceList, dialect: DialectFlag = None, json: Json = False, **options: Any) -> None:
    """Show a dataset's format, dialect, size and fields."""
    from anyrec.tools.info import info as describe

    report = describe(anyrec.open(sources, dialect=dialect, **options).source)
    output.show(report, _print_info, json)
    if report.first and "error" in report.first:
        raise Exit(1)


def _print_info(report: "InfoReport") -> None:
    from anyrec.tools.info import shared_chunks

    first = report.first or {}
    values = first.get("fields", {})
    output.table((name, text) for name, text in _facts(report).items() if text)
    output.say("")
    rows = [(name, kind, report.roles.get(name) or "", values.get(name, "")) for name, kind in report.schema.items()]
    output.table(rows, ("field", "holds", "role", "first sample"))
    for problem in shared_chunks(report.samples_per_chunk):
        output.say(f"slow layout: {problem}. Use cache=True, or convert to .h5 or .rec")
    if "error" in first:
        output.say(f"the first sample cannot be read: {first['error']}")


def _facts(report: "InfoReport") -> dict[str, Any]:
    sample_bytes = report.bytes // max(1, report.count)
    facts = {
        "path": _some([file["path"] for file in report.files], 1),
        "format": report.format,
        "dialect": report.dialect,
        "evidence": report.evidence,
        "inferred": "; ".join(report.inferred[:LISTED_NAMES]),
        "samples": f"{report.count:,}",
        "size": f"{decimal(report.bytes)}, {decimal(sample_bytes)} a sample",
        "classes": report.classes and f"{len(report.classes):,}: {_some(report.classes, LISTED_CLASSES)}",
        "metadata": _some(report.metadata),
        "advice": "; ".join(report.advice),
        "left out": _some(report.left_out),
    }
    if report.first:
        facts["first key"] = repr(report.first["key"])
    return facts


def _some(names: Sequence[str], most: int = LISTED_NAMES) -> str:
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


@with_flags(OpenFlags, ShardFlags)
def verify(sources: SourceList, dialect: DialectFlag = None, json: Json = False, **options: Any) -> None:
    """Check structure, index and checksums, and that every sample decodes."""
    report = anyrec.verify(sources, dialect=dialect, **options)
    if json:
        # A dataset that does not open has no count and no fingerprint.
        output.as_json({name: value for name, value in asdict(report).items() if value is not None})
    elif report.ok:
        output.say(f"checked {report.checked:,} samples: all valid")
    else:
        output.say(*(finding["problem"] for finding in report.findings))
        output.say(f"checked {report.checked:,} samples: {len(report.findings):,} problems")
    if report.unchecked and not json:
        output.say(*report.unchecked)
    if not report.ok:
        raise Exit(1)


@dataclass
class AuditFlags:
    """The options of `audit` alone."""

    other: Annotated[str | None, Argument(metavar="[OTHER]", help="Also find the samples that both hold.")] = None
    other_dialect: DialectFlag = None
    html: Annotated[Path | None, Option(help="Write a report with charts and the pairs side by side.")] = None
    overwrite: Overwrite = False


@with_flags(AuditFlags, OpenFlags)
def audit(source: OneSource, dialect: DialectFlag = None, json: Json = False, **options: Any) -> None:
    """Find duplicates, leaks between splits and undecodable samples, and give statistics."""
    report = anyrec.audit(source, dialect=dialect, **options)
    output.show(report, _print_audit, json)
    if not report.ok:
        raise Exit(1)


def _print_audit(report: "anyrec.AuditReport") -> None:
    from anyrec.tools.audit import copies, exclusion_note, facts, groups, totals

    rows = [("samples", f"{report.count:,}")]
    sizes = report.classes.values()
    if sizes:
        rows.append(("classes", f"{len(sizes):,}, of {min(sizes):,} to {max(sizes):,} samples"))
    for name, field in report.fields.items():
        rows += [(f"{name} {what}", text) for what, text in facts(field).items()]
    rows += [(name, f"{count:,}") for name, count in totals(report).items()]
    output.table(rows)
    _print_pairs("duplicate", groups(copies(report)))
    _print_pairs("leak", groups(report.leaks, are_leaks=True))
    for finding in report.undecodable[:LISTED]:
        output.say(finding["problem"])
    if not report.ok:
        output.say(f"--json lists every finding. With that list, {exclusion_note(report)}")


def _print_pairs(what: str, pairs: list[dict[str, Any]]) -> None:
    for pair in pairs[:LISTED]:
        line = f"{pair['kind']} {what}: {pair['a']['key']!r} and {pair['b']['key']!r}"
        if pair["labels_differ"]:
            line += ", and the labels differ"
        output.say(f"{line} (a group of {pair['samples']:,} samples)")


@with_flags(OpenFlags)
def bench(
    sources: SourceList,
    dialect: DialectFlag = None,
    batch_size: Annotated[int, Option(min=1)] = 64,
    crop: Annotated[int | None, Option(min=1, help="Add a random resized crop to this size.")] = None,
    seconds: Annotated[float, Option(min=0, help="Roughly how long to measure.")] = 6,
    threads: Annotated[int | None, Option(min=1, help="By default, all usable cores.")] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Show what limits loading on this data and disk, and what would help."""
    from anyrec.tools.bench import bench as measure

    dataset = anyrec.open(sources, dialect=dialect, **options)
    report = measure(dataset, batch_size=batch_size, crop=crop, seconds=seconds, threads=threads)
    output.show(report, _print_bench, json)


def _print_bench(report: "BenchReport") -> None:
    output.say(f"{report.samples_per_second:,.0f} samples a second on {report.threads} threads", "")
    total = sum(report.microseconds.values())
    rows = [(stage, f"{cost:,.1f}", f"{cost / total:.0%}") for stage, cost in report.microseconds.items()]
    output.table(rows, ("stage", "microseconds a sample", "share"))
    output.say("", f"limited by {report.limit}")
    for line in report.advice:
        output.say(f"- {line}")


@with_flags(OpenFlags)
def view(
    sources: SourceList,
    dialect: DialectFlag = None,
    port: Annotated[int, Option(min=0, max=65535, help="By default, any free one.", show_default=False)] = 0,
    sheet: Annotated[Path | None, Option(help="Write a contact sheet as PNG instead of serving pages.")] = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Look at the samples in a browser."""
    from anyrec.display import drawing

    if sheet is None:
        _serve(anyrec.open(sources, dialect=dialect, **options), port)
        return
    check_free(sheet, overwrite)
    source = anyrec.open(sources, dialect=dialect, **options).source
    check_not_part_of(sheet, source)
    content = drawing.sheet(source, SHEET_SAMPLES, SHEET_COLUMNS, TILE_SIDE)
    with replacing(sheet) as stream:
        stream.write(content)
    output.say(f"wrote {sheet}")


def _serve(dataset: anyrec.Dataset, port: int) -> None:
    if not find_spec("flask"):
        raise UsageError("the viewer needs Flask; install anyrec[view]")
    from anyrec.viewer.app import start

    server, address = start(dataset, port)
    print(address, flush=True)
    output.note(f"Ctrl-C stops it. From another machine: ssh -L {server.port}:127.0.0.1:{server.port} HOST")
    with suppress(KeyboardInterrupt):
        server.serve_forever()
