"""What a job is to write: its options, the names of its datasets and shards, and what became of each."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from anyrec.codecs.images import ENCODINGS
from anyrec.errors import DataError, NotFoundError, wrap_os_errors
from anyrec.formats.registry import manifest_at, naming, one_file, sink_for
from anyrec.jobs import arguments
from anyrec.jobs.recode import Recoding
from anyrec.layouts.names import role_by_name
from anyrec.metadata import SIDECAR_SUFFIX, FieldMeta, Manifest
from anyrec.redaction import url_name
from anyrec.storage.durable import replacing

MAX_QUALITY = 100


@dataclass(frozen=True)
class WriteOptions:
    """The options that decide what is written. A run resumes only under the same ones."""

    dialect: str | None = None
    recoding: Recoding = field(default_factory=Recoding)
    shuffle: bool = False
    seed: int = 0
    splits: Mapping[str, float] = field(default_factory=dict)
    shards: int | None = None
    renumber: bool = False
    skip_errors: bool = False


def write_options(given: Mapping[str, Any], shards: int | None) -> WriteOptions:
    """Return what is written, from the arguments of either function."""
    encoding = given["encoding"]
    if isinstance(encoding, str):
        encoding = encoding.lower().lstrip(".").replace("jpeg", "jpg")
    arguments.check_choice("encoding", encoding, (None, *ENCODINGS))
    arguments.check_choice("color", given["color"], (None, "RGB", "L"))
    recoding = Recoding(
        resize=arguments.count("resize", given["resize"]),
        center_crop=bool(given["center_crop"]),
        quality=arguments.count("quality", given["quality"], MAX_QUALITY),
        encoding=encoding,
        color=given["color"],
        independent=arguments.names("independent", given["independent"]),
    )
    return WriteOptions(
        dialect=given["dialect"],
        recoding=recoding,
        shuffle=bool(given["shuffle"]),
        seed=arguments.whole_number("seed", given["seed"]),
        splits=arguments.shares(arguments.split_or_shares(given["split"])[1]),
        shards=shards,
        renumber=bool(given["renumber"]),
        skip_errors=arguments.skips_errors(given["on_error"]),
    )


class OutputShard(NamedTuple):
    """What one writer writes: a shard of a split, or all of it if there are no shards."""

    dataset: str  # the name of the split's destination
    split: int = 0
    number: int | None = None  # None for a dataset without shards


@dataclass(frozen=True)
class OutputPlan:
    """Where a job's output goes. Names are relative to the destination's folder."""

    destination: str
    splits: tuple[str, ...] = ()
    shard_count: int | None = None
    dialect: str | None = None

    @property
    def folder(self) -> str:
        """The path or URL of the destination's folder."""
        return os.path.dirname(self.destination)

    @property
    def name(self) -> str:
        """The destination's own name."""
        return os.path.basename(self.destination)

    @property
    def datasets(self) -> list[str]:
        """The name of the dataset, or of each split."""
        if not self.splits:
            return [self.name]
        stem, suffix = os.path.splitext(self.name)
        return [f"{stem}_{split}{suffix}" for split in self.splits]

    @property
    def shards(self) -> list[OutputShard]:
        """Each shard of each split."""
        shards = []
        for split, dataset in enumerate(self.datasets):
            if self.shard_count:
                shards += [OutputShard(dataset, split, number) for number in range(self.shard_count)]
            else:
                shards.append(OutputShard(dataset, split))
        return shards

    @property
    def names(self) -> list[str]:
        """The names of the datasets and of their sidecars."""
        if self.shard_count:
            return self.datasets
        sink = sink_for(self.name, self.dialect)
        names = [name for dataset in self.datasets for name in sink.names(dataset)]
        return list(dict.fromkeys(names))

    def location(self, name: str) -> str:
        """Return the path or URL of `name` in the destination's folder."""
        return os.path.join(self.folder, name)

    def name_of(self, shard: OutputShard) -> str:
        """Return a shard's name. A sharded dataset is a folder."""
        if shard.number is None:
            return shard.dataset
        suffix = os.path.splitext(shard.dataset)[1]
        return f"{shard.dataset}/part-{shard.number:05d}-of-{self.shard_count:05d}{suffix}"

    def data_names(self, shard: OutputShard) -> list[str]:
        """Return the names of which a finished shard has one."""
        name = self.name_of(shard)
        if shard.number is None:
            return [name]
        return [name, empty_shard_name(name)]

    def files(self, shard: OutputShard) -> list[str]:
        """Return all names that belong to a shard alone, with its data first."""
        return [*self.data_names(shard), *naming().sidecars_of(self.name_of(shard))]


def empty_shard_name(shard: str) -> str:
    """Return the name of the file that stands for a shard whose samples were all skipped."""
    return f"{os.path.splitext(shard)[0]}.empty{SIDECAR_SUFFIX}"


class ShardResult(NamedTuple):
    """How many samples a shard holds, and why others were left out."""

    samples: int
    skipped: list[str]


def result_from_manifest(manifest: Manifest, name: str) -> ShardResult:
    """Return the result of a shard that an earlier run finished."""
    skipped = []
    if manifest.skipped:
        skipped.append(f"{manifest.skipped} samples of {name}, in an earlier run")
    return ShardResult(manifest.count, skipped)


def skipped_in(results: Sequence[ShardResult]) -> list[str]:
    """Return the messages of all samples that these shards left out."""
    return [message for result in results for message in result.skipped]


def mark_empty_shard(shard: Path, manifest: Manifest) -> None:
    """Leave a manifest in the place of a shard whose samples were all skipped."""
    with wrap_os_errors(shard), replacing(shard.with_name(empty_shard_name(shard.name))) as stream:
        stream.write(manifest.dump())


def shard_manifest(location: str) -> Manifest | None:
    """Return the manifest of a dataset or shard, be it an empty one, or None if there is none."""
    if os.path.isfile(os.path.dirname(location)):  # a single dataset where the shards' folder would be
        return None
    manifest = manifest_at(location)
    if manifest is not None:
        return manifest
    try:
        note = one_file(empty_shard_name(location))
        return Manifest.parse(note.read(), note.name)
    except (NotFoundError, ValueError):
        return None


def nothing_left(dataset: str, skipped: Sequence[str]) -> DataError:
    """Return the error for a dataset or split whose samples were all skipped."""
    example = ""
    if skipped:
        example = f", such as {skipped[0]}"
    return DataError(f"no samples were written to {url_name(dataset)}: all were skipped{example}; mend the sources")


def fields_to_widen(manifests: Mapping[OutputShard, Manifest]) -> dict[OutputShard, set[str]]:
    """Find the image fields that hold one mode in a shard's split, but several in all splits together.

    They must be read as RGB, as they would be from one dataset. Shards of one split agree when they are opened.
    """
    images = []
    for shard, manifest in manifests.items():
        images += [(shard, entry) for entry in manifest.fields if _can_be_widened(entry)]
    modes: defaultdict[str, set[str]] = defaultdict(set)
    modes_in_split: defaultdict[tuple[int, str], set[str]] = defaultdict(set)
    for shard, entry in images:
        modes[entry.name].update(entry.modes)
        modes_in_split[shard.split, entry.name].update(entry.modes)
    narrow = defaultdict(set)
    for shard, entry in images:
        name = entry.name
        own_modes = modes_in_split[shard.split, name]
        if len(modes[name]) > 1 and len(own_modes) == 1 and own_modes != {"RGB"}:
            narrow[shard].add(name)
    return dict(narrow)


def _can_be_widened(entry: FieldMeta) -> bool:
    return entry.kind == "picture" and (entry.as_field().role or role_by_name(entry.name, entry.as_field())) != "mask"
