"""What a job is to write: its options, the names of its datasets and shards, and what became of each."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyrec import keywords
from anyrec.codecs.images import ENCODINGS
from anyrec.errors import DataError, NotFoundError, UsageError
from anyrec.formats.registry import manifest_at, naming, one_file, sink_for
from anyrec.jobs import arguments
from anyrec.jobs.recode import Recoding
from anyrec.layouts.names import role_by_name
from anyrec.metadata import SIDECAR_SUFFIX, FieldMeta, Manifest
from anyrec.redaction import url_name
from anyrec.storage.filesystems import is_http
from anyrec.storage.local import absolute
from anyrec.storage.paths import Location
from anyrec.storage.urls import is_url, local_path

MAX_QUALITY = 100


@dataclass(frozen=True)
class Treatment:
    """The options that decide what is written. A run resumes only under the same ones."""

    dialect: str | None
    recoding: Recoding
    shuffle: bool
    seed: int
    splits: Mapping[str, float]
    shards: int | None
    renumber: bool
    skip_errors: bool


class OutputShard(NamedTuple):
    """What one writer writes: a shard of a split, or all of it if there are no shards."""

    dataset: str  # the name of the split's destination
    split: int = 0
    number: int | None = None  # None for a dataset without shards
    rgb: tuple[str, ...] = ()  # the image fields that will be read as RGB, whatever modes they hold


@dataclass(frozen=True)
class OutputPlan:
    """Where a job's output goes, and how it gets there. Names are relative to the destination's folder."""

    destination: str
    content: Treatment
    sharding: arguments.Sharding
    overwrite: bool
    append: bool
    threads: int | None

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
        if not self.content.splits:
            return [self.name]
        stem, suffix = os.path.splitext(self.name)
        return [f"{stem}_{split}{suffix}" for split in self.content.splits]

    @property
    def shards(self) -> list[OutputShard]:
        """Each shard of each split."""
        numbers = range(self.content.shards or 0) or [None]
        return [OutputShard(name, split, number) for split, name in enumerate(self.datasets) for number in numbers]

    @property
    def own(self) -> list[OutputShard]:
        """The shards that this process builds."""
        return [shard for shard in self.shards if self.sharding.only_shard in (None, shard.number)]

    @property
    def names(self) -> list[str]:
        """The names of the datasets and of their sidecars."""
        if self.content.shards:
            return self.datasets
        sink = sink_for(self.name, self.content.dialect)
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
        return f"{shard.dataset}/part-{shard.number:05d}-of-{self.content.shards:05d}{suffix}"

    def data_names(self, shard: OutputShard) -> list[str]:
        """Return the names of which a finished shard has one."""
        name = self.name_of(shard)
        if shard.number is None:
            return [name]
        return [name, empty_shard_name(name)]

    def files(self, shard: OutputShard) -> list[str]:
        """Return all names that belong to a shard alone, with its data first."""
        return [*self.data_names(shard), *naming().sidecars_of(self.name_of(shard))]


def output_plan(dest: Location, options: arguments.WriteOptions) -> OutputPlan:
    """Check the keywords that `pack` and `convert` share, and return what they ask for."""
    sharding = arguments.sharding(options.get("shards"), options.get("shard"), options.get("scheduler"))
    encoding = options.get("encoding")
    if isinstance(encoding, str):
        encoding = encoding.lower().lstrip(".").replace("jpeg", "jpg")
    arguments.check_choice("encoding", encoding, (None, *ENCODINGS))
    arguments.check_choice("color", options.get("color"), (None, "RGB", "L"))
    recoding = Recoding(
        resize=arguments.count("resize", options.get("resize")),
        center_crop=bool(options.get("center_crop")),
        quality=arguments.count("quality", options.get("quality"), MAX_QUALITY),
        encoding=encoding,
        color=options.get("color"),
        independent=keywords.names(arguments.named("independent"), options.get("independent")),
    )
    content = Treatment(
        dialect=options.get("dialect"),
        recoding=recoding,
        shuffle=bool(options.get("shuffle")),
        seed=arguments.whole_number("seed", options.get("seed", 0)),
        splits=arguments.shares(options.get("split")),
        shards=sharding.shards,
        renumber=bool(options.get("renumber")),
        skip_errors=arguments.skips_errors(options.get("on_error", "raise")),
    )
    threads = arguments.count("threads", options.get("threads"))
    destination = plain_location(arguments.absolute(dest, "dest"))
    append = bool(options.get("append"))
    if is_http(destination):
        raise UsageError(f"{url_name(destination)} cannot be written over HTTP; name an object store, such as s3://")
    sink_for(os.path.basename(destination), content.dialect)  # which refuses an unknown suffix or dialect
    if append and (content.splits or content.shards or is_url(destination)):
        raise UsageError("--append adds to one local dataset, so it goes with no --split, --shards or URL")
    return OutputPlan(destination, content, sharding, bool(options.get("overwrite")), append, threads)


def plain_location(location: str) -> str:
    """Return a file:// URL as the path that it means, and any other location as it is."""
    if location.startswith("file://"):
        return absolute(os.path.expanduser(local_path(location)))
    return location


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


def shards_to_widen(manifests: Mapping[OutputShard, Manifest]) -> list[OutputShard]:
    """Find the image fields that hold one mode in a shard's split, but several in all splits together.

    They must be read as RGB, as they would be from one dataset. Shards of one split agree when they are opened.
    """
    modes: defaultdict[tuple[int | None, str], set[str]] = defaultdict(set)  # by split, with None for all
    for shard, manifest in manifests.items():
        for entry in filter(_can_be_widened, manifest.fields):
            modes[None, entry.name].update(entry.modes)
            modes[shard.split, entry.name].update(entry.modes)
    narrow = {key for key, own in modes.items() if len(own) == 1 and own != {"RGB"} and own != modes[None, key[1]]}
    shards = []
    for shard, manifest in manifests.items():
        rgb = sorted(entry.name for entry in manifest.fields if (shard.split, entry.name) in narrow)
        if rgb:
            shards.append(shard._replace(rgb=tuple(rgb)))
    return shards


def _can_be_widened(entry: FieldMeta) -> bool:
    return entry.kind == "picture" and (entry.as_field().role or role_by_name(entry.name, entry.as_field())) != "mask"
