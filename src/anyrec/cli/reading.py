"""The commands that describe and check a dataset."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from typer import Exit

import anyrec
from anyrec.cli import output
from anyrec.cli.options import Dialect, Json, Reading, Sharding, Sources

if TYPE_CHECKING:
    from anyrec.tools.info import InfoReport
    from anyrec.tools.verify import VerifyReport

LISTED_CLASSES = 8
LISTED_NAMES = 24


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
