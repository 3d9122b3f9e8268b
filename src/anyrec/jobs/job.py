"""The job behind `pack` and `convert`: one dataset, or splits and shards that are committed together."""

import logging
from dataclasses import dataclass, field

from anyrec.errors import UsageError, wrap_os_errors
from anyrec.formats.listing.lists import PackSpec
from anyrec.formats.registry import sink_for
from anyrec.jobs.builder import ShardBuilder
from anyrec.jobs.commit import Commit, LocalCommit, RemoteCommit
from anyrec.jobs.inputs import Input, OpenSpec
from anyrec.jobs.overlap import check_no_older_split, plain_location, unused_sidecars
from anyrec.jobs.plan import (
    OutputPlan,
    OutputShard,
    ShardResult,
    WriteOptions,
    result_from_manifest,
    shard_manifest,
    skipped_in,
)
from anyrec.lazy import cached_property
from anyrec.metadata import Manifest
from anyrec.order import shares
from anyrec.redaction import url_name
from anyrec.storage.filesystems import is_http
from anyrec.storage.urls import is_url

log = logging.getLogger("anyrec")


@dataclass(frozen=True)
class WriteReport:
    """What `pack` or `convert` wrote.

    Attributes:
        datasets: The path or URL of the dataset, or of each split.
        samples: How many samples this process wrote.
        classes: How many classes the dataset names.
        skipped: A message for each sample that was left out.
        committed: Whether the dataset is in place. It is not while other processes have shards to write.

    Example:
        >>> anyrec.convert(ds, "copy.rec").samples
        12
    """

    datasets: list[str]
    samples: int
    classes: int
    skipped: list[str]
    committed: bool


@dataclass
class WriteJob:
    """Writes inputs to a destination. Run again after an interruption, it goes on where it stopped."""

    inputs: PackSpec | OpenSpec
    destination: str
    options: WriteOptions = field(default_factory=WriteOptions)
    overwrite: bool = False
    append: bool = False
    threads: int | None = None

    def __post_init__(self) -> None:
        self.destination = plain_location(self.destination)

    @property
    def input(self) -> Input:
        """The opened inputs."""
        return self._builder.input

    @property
    def datasets(self) -> list[str]:
        """The name of the dataset, or of each split."""
        return self._plan.datasets

    def run(self, *, scheduler: str | None = None, only_shard: int | None = None) -> WriteReport:
        """Write all shards, or only one of each split, and commit once all are there.

        `scheduler` is the address of a Dask cluster whose workers write the shards.
        """
        plan = self._plan
        self._check_destination()
        own = [shard for shard in plan.shards if only_shard in (None, shard.number)]
        commit = self._commit()
        with wrap_os_errors(self.destination):
            was_interrupted = commit.settle()  # first, as the sources may be what it was replacing
            if self._is_finished(was_interrupted):
                if was_interrupted:
                    commit.tidy()
                log.warning("%s is the result of this very command already", url_name(plan.location(own[0].dataset)))
                return self._earlier_report(own)
            self._check_inputs()
            unused = []
            if self.overwrite:
                unused = unused_sidecars(plan)
            results, committed = commit.run(own, scheduler)
            if committed:
                for sidecar in unused:
                    commit.remove(sidecar)
        return self._report(results, self.input.classes, committed=committed)

    @cached_property
    def _plan(self) -> OutputPlan:
        return OutputPlan(self.destination, tuple(self.options.splits), self.options.shards, self.options.dialect)

    @cached_property
    def _builder(self) -> ShardBuilder:
        return ShardBuilder(self.inputs, self._plan, self.options, self.append, self.threads)

    def _commit(self) -> Commit:
        if is_url(self.destination):
            return RemoteCommit(self._builder, overwrite=self.overwrite)
        return LocalCommit(self._builder, overwrite=self.overwrite)

    def _check_destination(self) -> None:
        if is_http(self.destination):
            raise UsageError(
                f"{url_name(self.destination)} cannot be written over HTTP; name an object store, such as s3://"
            )
        sink_for(self._plan.name, self.options.dialect)  # which refuses an unknown suffix or dialect
        if self.append and (self.options.splits or self.options.shards or is_url(self.destination)):
            raise UsageError("--append adds to one local dataset, so it goes with no --split, --shards or URL")

    def _check_inputs(self) -> None:
        plan = self._plan
        count = len(self.input)
        smallest_split = min(shares(count, list(self.options.splits.values()) or [1]))
        if smallest_split < (self.options.shards or 1):
            raise UsageError(f"{count} samples are too few for these splits and shards")
        overlap = self._builder.overlap
        if overlap is not None:
            overlap.check(self.input.origins, list(map(plan.location, plan.names)))
        if self.options.splits:
            check_no_older_split(plan, [origin.data.location for origin in self.input.origins])

    def _is_finished(self, was_interrupted: bool) -> bool:
        """Tell whether the destination holds this job's result, so that running it again is needless or harmful."""
        builder = self._builder
        shards = self._plan.shards
        if builder.overlap is None or not builder.overlap.is_in_place:
            return was_interrupted and all(builder.finished(shard, self._plan.folder) for shard in shards)
        would_change_again = self.overwrite and not self._is_plain_copy()
        if builder.command is None or not (was_interrupted or would_change_again):
            return False
        return all(self._published_manifest(shard).command == builder.command for shard in shards)

    def _is_plain_copy(self) -> bool:
        """Tell whether this job, run on its own result, would give the same samples once more."""
        options = self.options
        if options.shuffle or options.splits or options.shards or options.recoding:
            return False
        return isinstance(self.inputs, OpenSpec) and len(self.inputs.locations) == 1 and not self.inputs.has_options

    def _published_manifest(self, shard: OutputShard) -> Manifest:
        """Return the manifest of what lies at a shard's place, or an empty one."""
        return shard_manifest(self._plan.location(self._plan.name_of(shard))) or Manifest()

    def _earlier_report(self, own: list[OutputShard]) -> WriteReport:
        manifests = {shard: self._published_manifest(shard) for shard in own}
        results = [result_from_manifest(manifest, self._plan.name_of(shard)) for shard, manifest in manifests.items()]
        return self._report(results, manifests[own[0]].classes, committed=True)

    def _report(self, results: list[ShardResult], classes: list[str] | None, *, committed: bool) -> WriteReport:
        return WriteReport(
            datasets=[url_name(self._plan.location(dataset)) for dataset in self.datasets],
            samples=sum(result.samples for result in results),
            classes=len(classes or ()),
            skipped=skipped_in(results),
            committed=committed,
        )
