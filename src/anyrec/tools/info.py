"""Describes a dataset."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyrec.display.text import summary
from anyrec.errors import DataError
from anyrec.loading.windows import DEFAULT_WINDOW_BYTES, read_overhead
from anyrec.roles import spelled
from anyrec.sources.base import Source
from anyrec.sources.views import undecoded
from anyrec.threads import SERIAL

COSTLY_OVERHEAD = 3


@dataclass(frozen=True)
class InfoReport:
    """What `anyrec info` shows.

    Attributes:
        format: The files' formats, with + between.
        dialect: Their dialects, likewise.
        evidence: Why those dialects were chosen.
        count: The number of samples.
        bytes: The size of the data files and their sidecars.
        files: The `path`, `count` and `bytes` of each data file.
        schema: What each field holds.
        roles: The roles of the fields that have one, as `--roles` takes them.
        classes: The class names, if there are any.
        inferred: What was worked out about the layout and the encoding.
        metadata: The records, variables and attributes that only describe the dataset.
        left_out: The data that is no part of the samples.
        samples_per_chunk: For fields whose samples share chunks, how many do.
        advice: What would make loading quicker.
        first: The first sample's `key`, with its `fields` or an `error`. None if there are no samples.
    """

    format: str
    dialect: str
    evidence: str
    count: int
    bytes: int
    files: list[dict[str, Any]]
    schema: dict[str, str]
    roles: dict[str, str | None]
    classes: list[str] | None
    inferred: list[str]
    metadata: list[str]
    left_out: list[str]
    samples_per_chunk: dict[str, int]
    advice: list[str]
    first: dict[str, Any] | None


def info(source: Source) -> InfoReport:
    """Describe a source, reading only its first sample."""
    origins = source.info.origins
    return InfoReport(
        format=_distinct("+", (origin.format for origin in origins)),
        dialect=_distinct("+", (origin.dialect for origin in origins)),
        evidence=_distinct("; ", (origin.evidence for origin in origins)),
        count=len(source),
        bytes=sum(file.size for file in source.info.files),
        files=[{"path": origin.data.name, "count": origin.samples, "bytes": origin.data.size} for origin in origins],
        schema={name: str(field) for name, field in source.schema.items()},
        roles={name: spelled(field.role) for name, field in source.schema.items() if field.role},
        classes=source.info.classes,
        inferred=list(source.info.inferred),
        metadata=list(source.info.metadata),
        left_out=[*source.info.left_out, *source.info.beside],
        samples_per_chunk=dict(source.cost.samples_per_chunk),
        advice=shuffle_advice(source),
        first=_first_sample(source),
    )


def shared_chunks(samples_per_chunk: Mapping[str, int]) -> Iterator[str]:
    """Say which fields cannot be read one sample at a time."""
    for count in dict.fromkeys(samples_per_chunk.values()):
        names = ", ".join(name for name, own in samples_per_chunk.items() if own == count)
        yield f"one sample of {names} costs {count}, as they share chunks"


def shuffle_advice(source: Source) -> list[str]:
    """Name the order that reads less, where a global shuffle is costly."""
    overhead = read_overhead(source)
    if overhead >= COSTLY_OVERHEAD:
        return [f'shuffle=True reads about {overhead:,.0f} times the bytes it needs; shuffle="blocks" reads each once']
    if source.cost.remote and len(source) * source.cost.sample_bytes > COSTLY_OVERHEAD * DEFAULT_WINDOW_BYTES:
        return ['shuffle=True takes a request for nearly each sample; shuffle="blocks" takes one for each block']
    return []


def _distinct(separator: str, texts: Iterable[str]) -> str:
    return separator.join(dict.fromkeys(texts))


def _first_sample(source: Source) -> dict[str, Any] | None:
    if not len(source):
        return None
    try:
        (sample,) = undecoded(source).samples(np.array([0]), SERIAL)
        return {"key": source.key(0), "fields": {name: summary(value) for name, value in sample.items()}}
    except DataError as error:
        return {"key": source.key(0), "error": str(error)}
