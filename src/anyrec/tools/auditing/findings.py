"""Runs an audit, and puts what it finds into a report."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyrec.display.labels import holds_labels
from anyrec.keys import printable
from anyrec.schema import Array
from anyrec.sources.base import Source
from anyrec.tools.auditing.pairs import Pairs, find_pairs
from anyrec.tools.auditing.scan import DatasetScan
from anyrec.tools.auditing.statistics import Statistics
from anyrec.tools.exclusions import files_fingerprint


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


def audit(source: Source, other: Source | None) -> AuditReport:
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


def _describe_pairs(pairs: Pairs, scan_a: DatasetScan, scan_b: DatasetScan) -> list[dict[str, Any]]:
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
