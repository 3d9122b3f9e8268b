"""The commands that describe, check, time and show a dataset."""

from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import anyrec
from anyrec.cli import output
from anyrec.cli.options import Dialect, Json, OneSource, Overwrite, Reading, Sharding, Sources
from anyrec.dataset import Dataset
from anyrec.errors import UsageError
from anyrec.jobs.arguments import check_free, check_not_part_of
from anyrec.storage.durable import replacing

if TYPE_CHECKING:
    from anyrec.tools.auditing.findings import AuditReport
    from anyrec.tools.bench import BenchReport
    from anyrec.tools.info import InfoReport
    from anyrec.tools.verify import VerifyReport

LISTED_CLASSES = 8
LISTED_NAMES = 24

LISTED = 10  # findings of each kind

SHEET_SAMPLES = 60
SHEET_COLUMNS = 10
TILE_SIDE = 128


def info(sources: Sources, reading: Reading, dialect: Dialect = None, json: Json = False) -> None:
    """Show a dataset's format, dialect, size and fields."""
    from anyrec.tools.info import info as describe

    report = describe(reading.open(sources, dialect).source)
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


def _facts(report: "InfoReport") -> dict[str, str]:
    path = report.files[0]["path"]
    if len(report.files) > 1:
        path += f" and {len(report.files) - 1} more"
    sample_bytes = report.bytes // max(1, report.count)
    facts = {
        "path": path,
        "format": report.format,
        "dialect": report.dialect,
        "evidence": report.evidence,
        "inferred": "; ".join(report.inferred[:LISTED_NAMES]),
        "samples": f"{report.count:,}",
        "size": f"{output.size(report.bytes)}, {output.size(sample_bytes)} a sample",
        "classes": _some_classes(report.classes),
        "metadata": _some_names(report.metadata),
        "advice": "; ".join(report.advice),
        "left out": _some_names(report.left_out),
    }
    if report.first:
        facts["first key"] = repr(report.first["key"])
    return facts


def _some_names(names: list[str]) -> str:
    text = ", ".join(names[:LISTED_NAMES])
    if len(names) > LISTED_NAMES:
        text += f" and {len(names) - LISTED_NAMES:,} more"
    return text


def _some_classes(classes: list[str] | None) -> str:
    if not classes:
        return ""
    names = classes[:LISTED_CLASSES]
    if len(classes) > LISTED_CLASSES:
        names.append("...")
    return f"{len(classes):,}: {', '.join(names)}"


def verify(sources: Sources, reading: Reading, sharding: Sharding, dialect: Dialect = None, json: Json = False) -> None:
    """Check structure, index and checksums, and that every sample decodes."""
    report = anyrec.verify(sources, dialect=dialect, **reading.keywords(), **sharding.keywords())
    if json:
        # A dataset that does not open has no count and no fingerprint.
        output.as_json({name: value for name, value in asdict(report).items() if value is not None})
    else:
        _print_verification(report)
    if not report.ok:
        raise Exit(1)


def _print_verification(report: "VerifyReport") -> None:
    for finding in report.findings:
        output.say(finding["problem"])
    if report.ok:
        output.say(f"checked {report.checked:,} samples: all valid")
    else:
        output.say(f"checked {report.checked:,} samples: {len(report.findings):,} problems")


def audit(
    source: OneSource,
    reading: Reading,
    other: Annotated[str | None, Argument(metavar="[OTHER]", help="Also find the samples that both hold.")] = None,
    dialect: Dialect = None,
    other_dialect: Dialect = None,
    html: Annotated[Path | None, Option(help="Write a report with charts and the pairs side by side.")] = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Find duplicates, leaks between splits and undecodable samples, and give statistics."""
    report = anyrec.audit(
        source,
        other,
        html=html,
        overwrite=overwrite,
        dialect=dialect,
        other_dialect=other_dialect,
        **reading.keywords(),
    )
    output.show(report, _print_audit, json)
    if not report.ok:
        raise Exit(1)


def _print_audit(report: "AuditReport") -> None:
    from anyrec.tools.auditing.findings import copies, exclusion_note, groups

    output.table(_summary(report))
    _print_pairs("duplicate", groups(copies(report)))
    _print_pairs("leak", groups(report.leaks, are_leaks=True))
    for finding in report.undecodable[:LISTED]:
        output.say(finding["problem"])
    if not report.ok:
        output.say(f"--json lists every finding. With that list, {exclusion_note(report)}")


def _summary(report: "AuditReport") -> list[tuple[str, str]]:
    from anyrec.tools.auditing.findings import facts, totals

    rows = [("samples", f"{report.count:,}")]
    sizes = report.classes.values()
    if sizes:
        rows.append(("classes", f"{len(sizes):,}, of {min(sizes):,} to {max(sizes):,} samples"))
    for name, field in report.fields.items():
        rows += [(f"{name} {what}", text) for what, text in facts(field).items()]
    rows += [(name, f"{count:,}") for name, count in totals(report).items()]
    return rows


def _print_pairs(what: str, pairs: list[dict[str, Any]]) -> None:
    for pair in pairs[:LISTED]:
        line = f"{pair['kind']} {what}: {pair['a']['key']!r} and {pair['b']['key']!r}"
        if pair["labels_differ"]:
            line += ", and the labels differ"
        output.say(f"{line} (a group of {pair['samples']:,} samples)")


def bench(
    sources: Sources,
    reading: Reading,
    dialect: Dialect = None,
    batch_size: Annotated[int, Option(min=1)] = 64,
    crop: Annotated[int | None, Option(min=1, help="Add a random resized crop to this size.")] = None,
    seconds: Annotated[float, Option(min=0, help="Roughly how long to measure.")] = 6,
    threads: Annotated[int | None, Option(min=1, help="By default, all usable cores.")] = None,
    json: Json = False,
) -> None:
    """Show what limits loading on this data and disk, and what would help."""
    from anyrec.tools.bench import bench as measure

    report = measure(reading.open(sources, dialect), batch_size=batch_size, crop=crop, seconds=seconds, threads=threads)
    output.show(report, _print_bench, json)


def _print_bench(report: "BenchReport") -> None:
    output.say(f"{report.samples_per_second:,.0f} samples a second on {report.threads} threads", "")
    total = sum(report.microseconds.values())
    rows = [(stage, f"{cost:,.1f}", f"{cost / total:.0%}") for stage, cost in report.microseconds.items()]
    output.table(rows, ("stage", "microseconds a sample", "share"))
    output.say("", f"limited by {report.limit}")
    for line in report.advice:
        output.say(f"- {line}")


def view(
    sources: Sources,
    reading: Reading,
    dialect: Dialect = None,
    port: Annotated[int, Option(min=0, max=65535, help="By default, any free one.", show_default=False)] = 0,
    sheet: Annotated[Path | None, Option(help="Write a contact sheet as PNG instead of serving pages.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Look at the samples in a browser."""
    if sheet is None:
        _serve(reading.open(sources, dialect), port)
        return
    check_free(sheet, overwrite)
    _save_sheet(reading.open(sources, dialect), sheet)


def _save_sheet(dataset: Dataset, path: Path) -> None:
    from anyrec.display.drawing import sheet

    check_not_part_of(path, dataset.source)
    content = sheet(dataset.source, SHEET_SAMPLES, SHEET_COLUMNS, TILE_SIDE)
    with replacing(path) as stream:
        stream.write(content)
    output.say(f"wrote {path}")


def _serve(dataset: Dataset, port: int) -> None:
    if not find_spec("flask"):
        raise UsageError("the viewer needs Flask; install anyrec[view]")
    from anyrec.viewer.app import start

    server, address = start(dataset, port)
    print(address, flush=True)
    output.note(f"Ctrl-C stops it. From another machine: ssh -L {server.port}:127.0.0.1:{server.port} HOST")
    with suppress(KeyboardInterrupt):
        server.serve_forever()
