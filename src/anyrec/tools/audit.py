"""Finds duplicates, leaks and undecodable samples, and puts them into a report, into words and into a page."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from os.path import commonprefix
from typing import Any, Unpack

import numpy as np

from anyrec.advice import advises
from anyrec.display.drawing import tiles
from anyrec.display.labels import holds_labels
from anyrec.display.pages import render
from anyrec.errors import UsageError, wrap_os_errors
from anyrec.jobs import arguments
from anyrec.jobs.arguments import OpenOptions
from anyrec.jobs.inputs import Sources, as_dataset, open_spec
from anyrec.keys import printable
from anyrec.keywords import open_options
from anyrec.schema import Array, Options, evenly_spaced
from anyrec.sources.base import Source
from anyrec.sources.sameness import files_fingerprint
from anyrec.storage.durable import replacing
from anyrec.storage.paths import Location
from anyrec.tools.pairs import Distances, find_pairs
from anyrec.tools.scan import DatasetScan, Statistics

MAX_PAIRS = 100  # in one section of the page
MAX_COUNTS = 4  # of sizes or modes in one line
THUMBNAIL_SIDE = 160


@dataclass(frozen=True)
class AuditReport:
    """What an audit found. `dataclasses.asdict` gives the JSON of `anyrec audit --json`.

    Attributes:
        ok: Whether there is nothing to exclude, and all samples can be decoded.
        dataset: The name of the dataset.
        other: The name of the dataset that it was compared with, or None.
        count: The number of samples.
        fingerprint: Identifies the dataset's files, so that `exclude` is applied to no others.
        classes: The number of samples in each class.
        fields: For each image or array field, its sizes, modes, mean and std, and its blank or non-finite samples.
        duplicates: Pairs within the dataset, each with `kind`, `distance`, `a`, `b`, `labels_differ` and
            `texts_differ`. Where the texts differ, both samples stay.
        leaks: Pairs of the same form, with `a` in the dataset and `b` in the other.
        undecodable: Samples of either dataset, each with `dataset`, `position`, `key` and `problem`.
        exclude: The samples to leave out for a clean dataset, each with `position` and `key`.

    Example:
        >>> report = anyrec.audit(ds)
        >>> report.count, report.undecodable
        (12, [])
    """

    ok: bool
    dataset: str
    other: str | None
    count: int
    fingerprint: str
    classes: dict[str, int]
    fields: dict[str, dict[str, Any]]
    duplicates: list[dict[str, Any]]
    leaks: list[dict[str, Any]]
    undecodable: list[dict[str, Any]]
    exclude: list[dict[str, Any]]


@advises
def audit(
    source: Sources,
    other: Sources | None = None,
    *,
    html: Location | None = None,
    overwrite: bool = False,
    dialect: str | None = None,
    other_dialect: str | None = None,
    split: str | None = None,
    **options: Unpack[OpenOptions],
) -> AuditReport:
    """Find duplicates, leaks between splits and undecodable samples, and give statistics, as `anyrec audit` does.

    Args:
        source: A file, folder, glob or URL, or a Dataset, or a list of either that is joined.
        other: A second dataset, such as the test split. Samples that both hold are leaks. It is read with the same
            options, but for `dialect`, `index`, `split` and `table`.
        html: Also write a page with charts, and the pairs side by side, to this local file.
        overwrite: Replace an existing `html` file.
        dialect: Read the source's files in this dialect instead of detecting one.
        other_dialect: The same for `other`.
        split: The split to read, such as "train".
        **options: How the source is read, as in `anyrec.open`: `fields`, `mode`, `masks`, `roles`, `exif`,
            `sample_axis`, `pattern`, `table`, `allow`, `index` and `storage_options`. A Dataset takes only
            `fields`, `masks` and `roles`.

    Returns:
        A report with `ok`, the `duplicates`, `leaks` and `undecodable` samples, and statistics of the `classes` and
        `fields`. `convert` takes it as `exclude`.

    Example:
        >>> anyrec.audit("train.lmdb", "test.rec").leaks
        []
        >>> len(anyrec.audit(ds[:8], ds[6:]).leaks)
        2
    """
    page = None
    if html is not None:
        page = arguments.absolute_path(html, arguments.named("html"))
        arguments.check_free(page, overwrite)
    reading = open_options(split=split, **options)
    if other is None:
        first = open_spec(source, reading, dialect).source()
        second = None
    else:
        first = open_spec(source, _options_for(source, reading, beside=other), dialect).source()
        other_options = _options_for(other, replace(reading, index=None, split=None, table=()), beside=source)
        second = _open_other(other, other_options, other_dialect)
    if page is not None:
        arguments.check_not_part_of(page, first)
        if second is not None:
            arguments.check_not_part_of(page, second)

    found = _findings(first, second)
    if page is not None:
        content = _page(found, first, second).encode(errors="backslashreplace")
        with wrap_os_errors(page), replacing(page) as stream:
            stream.write(content)
    return found


def _options_for(source: Sources, options: Options, *, beside: Sources) -> Options:
    """Where only one of the two is a Dataset, the options for opening files are meant for the other."""
    if as_dataset(source) is not None and as_dataset(beside) is None:
        return Options(**{name: getattr(options, name) for name in ("fields", "roles", "index", "split", "table")})
    return options


def _open_other(other: Sources, options: Options, dialect: str | None) -> Source:
    """Open the second dataset, without `sample_axis` if it has no use for that."""
    try:
        return open_spec(other, options, dialect, "other_dialect").source()
    except UsageError as error:
        if options.sample_axis:
            with suppress(UsageError):
                return open_spec(other, replace(options, sample_axis=None), dialect).source()
        raise UsageError(str(error)) from None  # whose calls are of `open`, as no keyword here is for `other` alone


def _findings(source: Source, other: Source | None) -> AuditReport:
    """Scan a dataset for statistics and duplicates, and for the samples that `other` has too."""
    scan = DatasetScan(source)
    other_scan = None if other is None else DatasetScan(other)
    duplicates, leaked, kept = find_pairs(scan, other_scan)
    undecodable = _describe_undecodable(scan)
    leaks = []
    if other_scan:
        leaks = _describe_pairs(leaked, scan, other_scan)
        undecodable += _describe_undecodable(other_scan)
    excluded = np.delete(np.arange(len(source)), kept).tolist()
    return AuditReport(
        ok=not (excluded or undecodable),
        dataset=source.info.name,
        other=None if other is None else other.info.name,
        count=len(source),
        fingerprint=files_fingerprint(source),
        classes=_class_counts(scan),
        fields={name: _describe_field(source, scan.fields[name]) for name in source.schema if name in scan.fields},
        duplicates=_describe_pairs(duplicates, scan, scan),
        leaks=leaks,
        undecodable=undecodable,
        exclude=[_identify(source, position) for position in excluded],
    )


def _identify(source: Source, position: int) -> dict[str, Any]:
    return {"position": position, "key": printable(source.key(position))}


def _describe_undecodable(scan: DatasetScan) -> list[dict[str, Any]]:
    return [
        {"dataset": scan.source.info.name, **_identify(scan.source, position), "problem": problem}
        for position, problem in sorted(scan.undecodable.items())
    ]


def _describe_pairs(pairs: Distances, scan_a: DatasetScan, scan_b: DatasetScan) -> list[dict[str, Any]]:
    # Class names can be compared with names only, and numbers with numbers.
    comparable = bool(scan_a.label_field.classes) == bool(scan_b.label_field.classes)
    found = []
    for (a, b), distance in sorted(pairs.items()):
        labels = scan_a.labels[a], scan_b.labels[b]
        found.append(
            {
                "kind": "exact" if distance is None else "near",
                "distance": round(distance or 0, 4),
                "a": _describe_sample(scan_a, a),
                "b": _describe_sample(scan_b, b),
                "labels_differ": comparable and None not in labels and labels[0] != labels[1],
                "texts_differ": bool(scan_a.rests[a] != scan_b.rests[b]),
            }
        )
    return found


def _describe_sample(scan: DatasetScan, position: int) -> dict[str, Any]:
    label = scan.labels[position]
    if not isinstance(label, str):  # a hash would tell the reader nothing
        label = None
    return _identify(scan.source, position) | {"label": label}


def _class_counts(scan: DatasetScan) -> dict[str, int]:
    """Count the samples of each class. The dataset's own classes come first, empty ones included."""
    from natsort import natsorted

    field = scan.label_field
    if not holds_labels(field):
        return {}
    counts: Counter[Any] = Counter(label for label in scan.labels if label is not None)
    if field.kind != "text" and any("." in str(label) for label in counts.keys() - set(field.classes or ())):
        return {}  # the targets of a regression
    names = [*(field.classes or ()), *natsorted(counts)]
    return {name: counts[name] for name in names}


def _describe_field(source: Source, statistics: Statistics) -> dict[str, Any]:
    found: dict[str, Any] = {
        "sizes": dict(statistics.sizes.most_common()),
        "modes": dict(statistics.modes.most_common()),
    }
    if statistics.sums:
        mean, std = statistics.mean_and_std()
        found["mean"] = _rounded(mean)
        found["std"] = _rounded(std)
    found["nan"] = statistics.nan
    found["infinite"] = statistics.infinite
    found["blank"] = _keys(source, statistics.blank)
    found["not_finite"] = _keys(source, statistics.not_finite)
    return found


def _rounded(values: Array) -> list[float]:
    return [float(f"{value:.4g}") for value in np.nan_to_num(values)]


def _keys(source: Source, positions: list[int]) -> list[Any]:
    return [printable(source.key(position)) for position in sorted(positions)]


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


def _page(report: AuditReport, source: Source, other: Source | None) -> str:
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
