"""The command that finds duplicates and leaks."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import anyrec
from anyrec.cli import output
from anyrec.cli.options import Dialect, Json, OneSource, Overwrite, Reading

if TYPE_CHECKING:
    from anyrec.tools.auditing.findings import AuditReport

LISTED = 10  # findings of each kind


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
    from anyrec.tools.auditing.report import copies, exclusion_note, groups

    output.table(_summary(report))
    _print_pairs("duplicate", groups(copies(report)))
    _print_pairs("leak", groups(report.leaks, are_leaks=True))
    for finding in report.undecodable[:LISTED]:
        output.say(finding["problem"])
    if not report.ok:
        output.say(f"--json lists every finding. With that list, {exclusion_note(report)}")


def _summary(report: "AuditReport") -> list[tuple[str, str]]:
    from anyrec.tools.auditing.report import facts, totals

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
