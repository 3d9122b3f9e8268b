"""The job behind `pack` and `convert`. All its shards are built before any replaces an old dataset."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anyrec.errors import DataError, ExistsError, StorageError, UsageError, wrap_os_errors
from anyrec.formats.registry import naming
from anyrec.jobs import cluster, upload
from anyrec.jobs.builder import ShardBuilder
from anyrec.jobs.inputs import OpenSpec
from anyrec.jobs.overlap import check_no_older_split, unused_sidecars
from anyrec.jobs.plan import (
    OutputPlan,
    OutputShard,
    ShardResult,
    nothing_left,
    result_from_manifest,
    shard_manifest,
    shards_to_widen,
    skipped_in,
)
from anyrec.metadata import Manifest
from anyrec.order import shares
from anyrec.redaction import url_name
from anyrec.storage.durable import let_go
from anyrec.storage.urls import is_url
from anyrec.writing.copying import link_target
from anyrec.writing.staging import Staging

CommitResult = tuple[list[ShardResult], bool]  # of this process's shards, and whether the whole job is now in place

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


class Commit(ABC):
    """Builds shards, and publishes them together.

    In an array of jobs each process builds some shards, and the one that finds them all finished commits.
    """

    def __init__(self, builder: ShardBuilder) -> None:
        self.builder = builder
        self.plan = builder.plan
        self.is_alone = self.plan.own == self.plan.shards

    @abstractmethod
    def staging(self) -> Staging | upload.RemoteStaging:
        """Return the hidden folder in which shards wait."""

    @abstractmethod
    def run(self) -> CommitResult:
        """Build this process's shards, and commit if the others are finished too."""

    @abstractmethod
    def remove(self, file: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def build(self, folder: str, shard: OutputShard) -> ShardResult:
        """Put a shard into `folder`, unless it is finished there."""

    def _build_all(self, folder: str, shards: list[OutputShard]) -> list[ShardResult]:
        return cluster.run(partial(self.build, folder), shards, self.plan.sharding.scheduler)

    def _manifests(self, folder: str) -> dict[OutputShard, Manifest] | None:
        """Return the manifests of all shards, or None if one is missing or outdated."""
        fresh = set(self.plan.own)
        manifests: dict[OutputShard, Manifest] = {}
        outdated = set()
        for shard in self.plan.shards:
            if shard in fresh:
                manifest = shard_manifest(os.path.join(folder, self.plan.name_of(shard)))
            else:
                manifest = self.builder.finished(shard, folder)
            if manifest is None:
                outdated.add(shard.number or 0)
            else:
                manifests[shard] = manifest
        if outdated and self.is_alone:
            raise StorageError(f"{url_name(folder)} lacks what was just written there; run the same command again")
        if outdated and self._is_complete(folder):
            log.warning("the sources changed after the shards %s were written; run those again", sorted(outdated))
        if outdated:
            return None
        return manifests

    @abstractmethod
    def _present(self, folder: str) -> list[OutputShard]:
        """Return the shards that `folder` has, outdated or not."""

    def _is_complete(self, folder: str) -> bool:
        return self._present(folder) == self.plan.shards

    def _reconcile(self, folder: str, manifests: Mapping[OutputShard, Manifest], results: list[ShardResult]) -> None:
        """Refuse an empty dataset, and write those splits again that would be read in another mode than the rest."""
        for dataset in self.plan.datasets:
            if not any(manifest.count for shard, manifest in manifests.items() if shard.dataset == dataset):
                raise nothing_left(self.plan.location(dataset), skipped_in(results))
        narrow = shards_to_widen(manifests)
        if narrow:
            self._build_all(folder, narrow)


class LocalCommit(Commit):
    """The commit on a local disk. Shards wait in the destination's hidden folder."""

    def staging(self) -> Staging:
        path = Path(self.plan.destination)
        if self.plan.append:
            path = link_target(path, naming())
        return Staging(path, naming())

    def remove(self, file: str) -> None:
        let_go(Path(file))
        Path(file).unlink(missing_ok=True)

    def build(self, folder: str, shard: OutputShard) -> ShardResult:
        return self.builder.write_into(Path(folder), shard)

    def _present(self, folder: str) -> list[OutputShard]:
        names = self.plan.data_names
        return [shard for shard in self.plan.shards if any(Path(folder, name).exists() for name in names(shard))]

    def run(self) -> CommitResult:
        staging = self.staging()
        if not self.plan.content.shards and not self.plan.content.splits:
            path = Path(self.plan.destination)
            return [self.builder.write(self.plan.own[0], path, overwrite=self.plan.overwrite)], True
        folder = str(staging.folder / f"pieces-{self.builder.digest}")
        results: list[ShardResult] = []
        staging.check_free(self.plan.names, overwrite=self.plan.overwrite)
        staging.restrict(self.plan.datasets)
        if not self.is_alone:  # the other shards are running too, so only the commit takes the lock
            results = self._build_all(folder, self.plan.own)
            if not self._is_complete(folder):
                return results, False
        staging.acquire(wait=not self.is_alone)
        keep = True
        try:
            if self.is_alone:
                results = self._build_all(folder, self.plan.own)
            elif not os.path.exists(folder):  # another process has committed meanwhile
                keep = False
                return results, True
            manifests = self._manifests(folder)
            if manifests is None:
                return results, False
            for shard in self.plan.shards:  # a shard shows a moment before its writer has left the folder
                Staging(Path(folder, self.plan.name_of(shard)), naming()).tidy()
            self._reconcile(folder, manifests, results)
            staging.check_free(self.plan.names, overwrite=self.plan.overwrite)
            let_go(*map(staging.destination.with_name, self.plan.names))  # while a rerun still finds the shards
            staging.adopt(Path(folder))
            staging.publish(self.plan.names, self.builder.digest, self.plan.datasets)
            keep = False
        except (DataError, UsageError) as error:
            keep = isinstance(error, ExistsError)  # after the others, a rerun would fail the same way
            raise
        finally:
            staging.release(keep=keep)
        return results, True


class RemoteCommit(Commit):
    """The commit at a URL. Shards wait under hidden names, unless they are of one dataset that replaces nothing."""

    def staging(self) -> upload.RemoteStaging:
        return upload.RemoteStaging(self.plan.destination)

    def remove(self, file: str) -> None:
        upload.remove([file])

    def build(self, folder: str, shard: OutputShard) -> ShardResult:
        name = self.plan.name_of(shard)
        manifest = self.builder.finished(shard, folder)
        if manifest:
            return result_from_manifest(manifest, name)
        with upload.workspace(self.plan.location(name)) as local:
            result = self.builder.write_into(local, shard)
            self._remove_shard(folder, shard)
            upload.put_all(local, folder)
        return result

    def _remove_shard(self, folder: str, shard: OutputShard) -> None:
        for name in self.plan.files(shard):
            url = f"{folder}/{name}"
            upload.remove(url + rest for rest in sorted(upload.objects_at(url)))

    def _present(self, folder: str) -> list[OutputShard]:
        names = {name + rest for name in self.plan.datasets for rest in upload.objects_at(f"{folder}/{name}")}
        names = set(map(naming().dataset_path, names))
        return [shard for shard in self.plan.shards if names.intersection(self.plan.data_names(shard))]

    def run(self) -> CommitResult:
        parent = self.plan.folder
        for dataset in self.plan.datasets:
            upload.check_replaceable(self.plan.location(dataset))
        if not self.plan.overwrite and not self.plan.content.shards:
            upload.check_free(parent, self.plan.datasets, self.plan.names)
        if not self.plan.content.splits and self._replaces_nothing(parent):
            return self._run_in_the_open(parent)
        if not self.plan.overwrite and self.plan.content.shards:
            manifests = [self.builder.finished(shard, parent) for shard in self.plan.own]
            if all(manifests) and self._is_complete(parent):  # a job that was queued again
                dataset = self.plan.datasets[0]
                return [result_from_manifest(manifest, dataset) for manifest in manifests if manifest], True
            upload.check_free(parent, self.plan.datasets, [])
        return self._run_hidden()

    def _replaces_nothing(self, parent: str) -> bool:
        """Tell whether the destination is free, or holds only some shards of this job."""
        found = upload.objects_at(self.plan.destination)
        if not found or not self.plan.content.shards:
            return not found
        shards = self.plan.shards
        own_names = {os.path.basename(name) for shard in shards for name in self.plan.files(shard)}
        own_names.update(naming().shared_sidecars)
        if "" in found:  # a single file
            return False
        if not set(map(upload.first_name, upload.without_drafts(found))) <= own_names:
            return False
        present = self._present(parent)
        if not present:
            return True
        manifest = shard_manifest(self.plan.location(self.plan.name_of(present[0]))) or Manifest()
        return present != shards and self.builder.run_id(shards[0]) in (manifest.shard or ())

    def _run_in_the_open(self, parent: str) -> CommitResult:
        """Upload shards straight to their places. Until all shards are there, their folder is refused as incomplete."""
        others = list(set(self.plan.shards) - set(self.plan.own))
        present = self._present(parent)
        if set(others) <= set(present):  # the folder must not become complete with an outdated shard
            self._remove_outdated(parent, present)
        results = self._build_all(parent, self.plan.own)
        if not self._is_complete(parent):
            return results, False
        manifests = self._manifests(parent)
        if manifests is None:
            self._remove_outdated(parent, others)
            return results, False
        self._reconcile(parent, manifests, results)
        return results, True

    def _remove_outdated(self, parent: str, shards: list[OutputShard]) -> None:
        for shard in shards:
            if not self.builder.finished(shard, parent):
                log.warning("removing %s, as its sources have changed since", self.plan.name_of(shard))
                self._remove_shard(parent, shard)

    def _run_hidden(self) -> CommitResult:
        staging = self.staging()
        folder = f"{staging.folder}/pieces-{self.builder.digest}"
        try:
            results = self._build_all(folder, self.plan.own)
            if not self._is_complete(folder):
                return results, False
            manifests = self._manifests(folder)
            if manifests is None:
                return results, False
            self._reconcile(folder, manifests, results)
        except (DataError, UsageError):
            if self.is_alone:  # a rerun would fail the same way
                staging.tidy()
            raise
        count = sum(1 for manifest in manifests.values() if manifest.count)
        return results, staging.publish(folder, self.plan.datasets, count, exclusive=not self.is_alone)
