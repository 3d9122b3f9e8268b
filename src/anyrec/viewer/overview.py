"""Gathers what the overview and the list of classes show."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.filesize import decimal

from anyrec.display.drawing import pixels_of
from anyrec.display.text import folded
from anyrec.display.tiles import read_samples
from anyrec.schema import evenly_spaced
from anyrec.sources.base import Source
from anyrec.threads import Pool
from anyrec.tools.info import info
from anyrec.viewer.labels import ClassCounts

MEASURED_SAMPLES = 256  # for the chart of image sizes
MEASURING_READS = 16
MAX_LISTED_FILES = 3


def description(source: Source) -> dict[str, Any]:
    """Return the dataset's files and fields, and how often each image size occurs among samples from all over it."""
    report = info(source)
    facts = {"format": report.format, "dialect": report.dialect, "evidence": report.evidence}
    facts["size"] = decimal(report.bytes)
    facts["files"] = ", ".join(file["path"] for file in report.files[:MAX_LISTED_FILES])
    if len(report.files) > MAX_LISTED_FILES:
        facts["files"] += f" and {len(report.files) - MAX_LISTED_FILES:,} more"
    sizes_note = f", from {MEASURED_SAMPLES} samples" if len(source) > MEASURED_SAMPLES else ""
    return {"facts": facts, "schema": report.schema, "sizes": _image_sizes(source), "sizes_note": sizes_note}


def _image_sizes(source: Source) -> dict[str, Counter[str]]:
    if not any(field.kind == "picture" or field.dtype == "uint8" for field in source.schema.values()):
        return {}
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    with Pool() as pool:
        for part in np.array_split(evenly_spaced(len(source), MEASURED_SAMPLES), MEASURING_READS):
            samples = [sample for sample in read_samples(source, part, pool) if isinstance(sample, Mapping)]
            for name, value in (item for sample in samples for item in sample.items()):
                pixels = pixels_of(value, source.schema.get(name))
                if pixels is not None:
                    height, width, _ = pixels.shape
                    sizes[name][f"{width} × {height}"] += 1
    return sizes


def counting_notes(classes: ClassCounts, count: int) -> list[str]:
    """Say what the class counts of `count` samples leave out."""
    notes = []
    if 0 < classes.examined < count:
        notes.append(
            f"The labels are still being read, so these counts are of {classes.examined:,} samples. Reload for all."
        )
    if classes.unlabelled == 1:
        notes.append("1 sample has no readable label, and is not counted.")
    if classes.unlabelled > 1:
        notes.append(f"{classes.unlabelled:,} samples have no readable label, and are not counted.")
    return notes


def chosen_classes(counts: Mapping[str, int], text: str, order: str) -> list[tuple[str, int]]:
    """Return the classes whose names hold a text: by label, or the "smallest" or "largest" first."""
    text = folded(text)
    chosen = [(name, size) for name, size in counts.items() if text in folded(name)]
    if order in ("smallest", "largest"):
        chosen.sort(key=lambda item: item[1], reverse=order == "largest")
    return chosen
