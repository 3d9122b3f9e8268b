"""The job behind `pack` and `convert`: one dataset, or splits and shards that are committed together."""

import logging
from dataclasses import dataclass

from anyrec.errors import UsageError, wrap_os_errors
from anyrec.jobs.builder import ShardBuilder
from anyrec.jobs.commit import Commit, LocalCommit, RemoteCommit
from anyrec.jobs.inputs import OpenSpec
from anyrec.jobs.overlap import check_no_older_split, unused_sidecars
from anyrec.jobs.plan import OutputPlan, OutputShard, ShardResult, result_from_manifest, shard_manifest, skipped_in
from anyrec.metadata import Manifest
from anyrec.order import shares
from anyrec.redaction import url_name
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


def run_job(builder: ShardBuilder) -> WriteReport:
    """Write this process's shards, and commit once all are there. A rerun goes on where an earlier run stopped."""
    plan = builder.plan
    commit: Commit = LocalCommit(builder)
    if is_url(plan.destination):
        commit = RemoteCommit(builder)
    with wrap_os_errors(plan.destination):
        was_interrupted = commit.staging().settle()  # first, as the sources may be what it was replacing
        if _is_finished(builder, was_interrupted):
            if was_interrupted:
                commit.staging().tidy()
            log.warning("%s is the result of this very command already", url_name(plan.location(plan.datasets[0])))
            results = [result_from_manifest(_published(plan, shard), plan.name_of(shard)) for shard in plan.own]
            return _report(plan, results, _published(plan, plan.own[0]).classes, committed=True)
        _check_inputs(builder)
        unused = []
        if plan.overwrite:
            unused = unused_sidecars(plan)
        results, committed = commit.run()
        if committed:
            for sidecar in unused:
                commit.remove(sidecar)
    return _report(plan, results, builder.input.classes, committed=committed)


def _check_inputs(builder: ShardBuilder) -> None:
    plan = builder.plan
    count = len(builder.input)
    smallest_split = min(shares(count, list(plan.content.splits.values()) or [1]))
    if smallest_split < (plan.content.shards or 1):
        raise UsageError(f"{count} samples are too few for these splits and shards")
    if builder.overlap is not None:
        builder.overlap.check(builder.input.origins, list(map(plan.location, plan.names)))
    if plan.content.splits:
        check_no_older_split(plan, [origin.data.location for origin in builder.input.origins])


def _is_finished(builder: ShardBuilder, was_interrupted: bool) -> bool:
    """Tell whether the destination holds this job's result, so that running it again is needless or harmful."""
    plan = builder.plan
    if builder.overlap is None or not builder.overlap.is_in_place:
        return was_interrupted and all(builder.finished(shard, plan.folder) for shard in plan.shards)
    if not was_interrupted and (not plan.overwrite or _is_plain_copy(builder)):
        return False
    return all(_published(plan, shard).command == builder.command for shard in plan.shards)


def _is_plain_copy(builder: ShardBuilder) -> bool:
    """Tell whether this job, run on its own result, would give the same samples once more."""
    content = builder.plan.content
    if content.shuffle or content.splits or content.shards or content.recoding:
        return False
    inputs = builder.inputs
    return isinstance(inputs, OpenSpec) and len(inputs.locations) == 1 and not inputs.has_options


def _published(plan: OutputPlan, shard: OutputShard) -> Manifest:
    """Return the manifest of what lies at a shard's place, or an empty one."""
    return shard_manifest(plan.location(plan.name_of(shard))) or Manifest()


def _report(plan: OutputPlan, results: list[ShardResult], classes: list[str] | None, *, committed: bool) -> WriteReport:
    datasets = [url_name(plan.location(dataset)) for dataset in plan.datasets]
    samples = sum(result.samples for result in results)
    return WriteReport(datasets, samples, len(classes or ()), skipped_in(results), committed)
