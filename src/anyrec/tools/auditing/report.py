"""Puts an audit's report into words, and into a page that needs no other file."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain, islice
from os.path import commonprefix
from typing import Any

import numpy as np

from anyrec.display.pages import render
from anyrec.display.tiles import tiles
from anyrec.schema import evenly_spaced
from anyrec.sources.base import Source
from anyrec.tools.auditing.findings import AuditReport

MAX_PAIRS = 100  # in one section of the page
MAX_COUNTS = 4  # of sizes or modes in one line
THUMBNAIL_SIDE = 160


def totals(report: AuditReport) -> dict[str, int]:
    """Return the number of findings of each kind, by a name that says what is counted."""
    kinds = Counter(pair["kind"] for pair in copies(report))
    found = {
        "groups of duplicates": len(groups(copies(report))),
        "pairs of exact duplicates": kinds["exact"],
        "pairs of near duplicates": kinds["near"],
        "pairs whose labels differ": sum(pair["labels_differ"] for pair in copies(report)),
    }
    if kinds.total() < len(report.duplicates):
        found["pairs that stay, as their texts differ"] = len(report.duplicates) - kinds.total()
    if report.other:
        found["leaked samples"] = len({pair["a"]["position"] for pair in report.leaks})
    found["undecodable samples"] = len(report.undecodable)
    return found


def copies(report: AuditReport) -> list[dict[str, Any]]:
    """Return the pairs of duplicates, without those that only share their picture."""
    return [pair for pair in report.duplicates if not pair["texts_differ"]]


def groups(pairs: list[dict[str, Any]], *, are_leaks: bool = False) -> list[dict[str, Any]]:
    """Return the first pair of each group of samples that pairs connect, with the group's number of `samples`."""
    from scipy.cluster.hierarchy import DisjointSet

    ends = [((False, pair["a"]["position"]), (are_leaks, pair["b"]["position"])) for pair in pairs]
    samples = DisjointSet(chain.from_iterable(ends))
    for one, other in ends:
        samples.merge(one, other)
    sizes = Counter(samples[sample] for sample in samples)
    roots = [samples[one] for one, _ in ends]
    return [pair | {"samples": sizes.pop(root)} for root, pair in zip(roots, pairs, strict=True) if root in sizes]


def exclusion_note(report: AuditReport) -> str:
    """Say what a clean copy loses."""
    removed = len(report.exclude)
    kept = report.count - removed
    return f"`anyrec convert --exclude` removes {removed:,} of the {report.count:,} samples, and keeps {kept:,}"


def facts(field: Mapping[str, Any]) -> dict[str, str]:
    """Return a line of text for each statistic that an entry of the report's `fields` has."""
    found = {}
    for name in ("sizes", "modes"):
        if field[name]:
            found[name] = _most_common(field[name])
    if "mean" in field:
        found["normalise"] = f"Normalize(mean={field['mean']}, std={field['std']})"
    if field["blank"]:
        found["blank"] = _count_and_example(field["blank"])
    if field["not_finite"]:
        values = f"{field['nan']:,} NaN and {field['infinite']:,} infinite values"
        found["not finite"] = f"{values}; samples: {_count_and_example(field['not_finite'])}"
    return found


def _most_common(counts: Mapping[str, int]) -> str:
    listed = [f"{name} ({count:,})" for name, count in islice(counts.items(), MAX_COUNTS)]
    if len(counts) > MAX_COUNTS:
        listed.append(f"and {len(counts) - MAX_COUNTS:,} more")
    return ", ".join(listed)


def _count_and_example(keys: list[Any]) -> str:
    return f"{len(keys):,}, such as {keys[0]!r}"


def html(report: AuditReport, source: Source, other: Source | None) -> str:
    """Return a page with charts, and the pairs side by side. The sources are those that were audited."""
    mislabelled = [pair for pair in copies(report) if pair["labels_differ"]]
    agreeing = [pair for pair in copies(report) if not pair["labels_differ"]]
    staying = [pair for pair in report.duplicates if pair["texts_differ"]]
    compared = source if other is None else other
    sections = [
        _section("Leaks", groups(report.leaks, are_leaks=True), source, compared),
        _section("Duplicates whose labels differ", groups(mislabelled), source, source),
        _section("Duplicates", groups(agreeing), source, source),
        _section("One picture with several texts, which all stay", groups(staying), source, source),
    ]
    note = exclusion_note(report).replace("`", "")
    return render("audit.html", report=report, totals=totals(report), note=note, facts=facts, sections=sections)


def _section(title: str, pairs: list[dict[str, Any]], source_a: Source, source_b: Source) -> tuple[Any, ...]:
    """Draw pairs from all over the range of distances. Return them after the title, total and the sides' names."""
    ordered = sorted(pairs, key=lambda pair: pair["distance"])
    chosen = [ordered[at] for at in evenly_spaced(len(pairs), MAX_PAIRS)]
    left = tiles(source_a, np.array([pair["a"]["position"] for pair in chosen], np.int64), THUMBNAIL_SIDE)
    right = tiles(source_b, np.array([pair["b"]["position"] for pair in chosen], np.int64), THUMBNAIL_SIDE)
    sides = _sides(source_a.info.name, source_b.info.name)
    return title, len(pairs), sides, list(zip(chosen, left, right, strict=True))


def _sides(one: str, other: str) -> list[str]:
    """Return two datasets' names without the folders that they share, or none for one dataset."""
    shared = commonprefix([one, other]).rfind("/") + 1  # noqa: RUF071
    return [name[shared:] for name in (one, other) if one != other]
