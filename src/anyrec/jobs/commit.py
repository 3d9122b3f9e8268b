"""Builds all shards of a job before any replaces an old dataset, on a local disk or at a URL."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

from anyrec.errors import DataError, ExistsError, StorageError, UsageError
from anyrec.formats.registry import naming
from anyrec.jobs import cluster, upload
from anyrec.jobs.builder import ShardBuilder
from anyrec.jobs.plan import (
    OutputShard,
    ShardResult,
    fields_to_widen,
    nothing_left,
    result_from_manifest,
    shard_manifest,
    skipped_in,
)
from anyrec.metadata import Manifest
from anyrec.redaction import url_name
from anyrec.writing.copying import link_target
from anyrec.writing.staging import Staging

CommitResult = tuple[list[ShardResult], bool]  # of this process's shards, and whether the whole job is now in place

log = logging.getLogger("anyrec")


class Commit(ABC):
    """Builds shards, and publishes them together.

    In an array of jobs each process builds some shards, and the one that finds them all finished commits.
    """

    def __init__(self, builder: ShardBuilder, *, overwrite: bool) -> None:
        self.builder = builder
        self.plan = builder.plan
        self.overwrite = overwrite

    @abstractmethod
    def settle(self) -> bool:
        """Finish a commit that was interrupted, and tell whether there was one."""

    @abstractmethod
    def tidy(self) -> None:
        """Remove what an interrupted commit left."""

    @abstractmethod
    def run(self, own: list[OutputShard], scheduler: str | None) -> CommitResult:
        """Build the shards `own`, and commit if the others are finished too."""

    @abstractmethod
    def remove(self, file: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def build(self, folder: str, shard: OutputShard, rgb: Collection[str] = ()) -> ShardResult:
        """Put a shard into `folder`, unless it is finished there."""

    def _manifests(self, folder: str, own: list[OutputShard]) -> dict[OutputShard, Manifest] | None:
        """Return the manifests of all shards, or None if one is missing or outdated."""
        fresh = set(own)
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
        if outdated and own == self.plan.shards:
            raise StorageError(f"{url_name(folder)} lacks what was just written there; run the same command again")
        if outdated and self._are_present(folder, self.plan.shards):
            log.warning("the sources changed after the shards %s were written; run those again", sorted(outdated))
        if outdated:
            return None
        return manifests

    @abstractmethod
    def _are_present(self, folder: str, shards: list[OutputShard]) -> bool:
        """Tell whether `folder` has these shards, outdated or not."""

    def _reconcile(
        self, folder: str, manifests: Mapping[OutputShard, Manifest], results: list[ShardResult], scheduler: str | None
    ) -> None:
        """Refuse an empty dataset, and write those splits again that would be read in another mode than the rest."""
        for dataset in self.plan.datasets:
            if not any(manifest.count for shard, manifest in manifests.items() if shard.dataset == dataset):
                raise nothing_left(self.plan.location(dataset), skipped_in(results))
        narrow = fields_to_widen(manifests)
        if narrow:
            cluster.run(partial(_widen, self, folder), list(narrow.items()), scheduler)


def _widen(commit: Commit, folder: str, task: tuple[OutputShard, set[str]]) -> ShardResult:
    return commit.build(folder, *task)


class LocalCommit(Commit):
    """The commit on a local disk. Shards wait in the destination's hidden folder."""

    def _staging(self) -> Staging:
        path = Path(self.plan.destination)
        if self.builder.append:
            path = link_target(path, naming())
        return Staging(path, naming())

    def settle(self) -> bool:
        return self._staging().settle()

    def tidy(self) -> None:
        self._staging().tidy(wait=True)

    def remove(self, file: str) -> None:
        Path(file).unlink(missing_ok=True)

    def build(self, folder: str, shard: OutputShard, rgb: Collection[str] = ()) -> ShardResult:
        return self.builder.write_into(Path(folder), shard, rgb)

    def _are_present(self, folder: str, shards: list[OutputShard]) -> bool:
        return all(self._is_present(folder, shard) for shard in shards)

    def _is_present(self, folder: str, shard: OutputShard) -> bool:
        return any(Path(folder, name).exists() for name in self.plan.data_names(shard))

    def run(self, own: list[OutputShard], scheduler: str | None) -> CommitResult:
        staging = self._staging()
        if not self.plan.shard_count and not self.plan.splits:
            return [self.builder.write(own[0], Path(self.plan.destination), overwrite=self.overwrite)], True
        folder = str(staging.folder / f"pieces-{self.builder.digest}")
        is_alone = own == self.plan.shards
        results: list[ShardResult] = []
        staging.check_free(self.plan.names, overwrite=self.overwrite)
        staging.restrict(self.plan.datasets)
        if not is_alone:  # the other shards are running too, so only the commit takes the lock
            results = cluster.run(partial(self.build, folder), own, scheduler)
            if not self._are_present(folder, self.plan.shards):
                return results, False
        staging.acquire(wait=not is_alone)
        keep = True
        try:
            if is_alone:
                results = cluster.run(partial(self.build, folder), own, scheduler)
            elif not os.path.exists(folder):  # another process has committed meanwhile
                keep = False
                return results, True
            manifests = self._manifests(folder, own)
            if manifests is None:
                return results, False
            self._publish(staging, folder, manifests, results, scheduler)
            keep = False
        except (DataError, UsageError) as error:
            keep = isinstance(error, ExistsError)  # after the others, a rerun would fail the same way
            raise
        finally:
            staging.release(keep=keep)
        return results, True

    def _publish(
        self,
        staging: Staging,
        folder: str,
        manifests: Mapping[OutputShard, Manifest],
        results: list[ShardResult],
        scheduler: str | None,
    ) -> None:
        for shard in self.plan.shards:  # a shard shows a moment before its writer has left the folder
            Staging(Path(folder, self.plan.name_of(shard)), naming()).tidy(wait=True)
        self._reconcile(folder, manifests, results, scheduler)
        staging.check_free(self.plan.names, overwrite=self.overwrite)
        staging.adopt(Path(folder))
        staging.publish(self.plan.names, self.builder.digest, self.plan.datasets)


class RemoteCommit(Commit):
    """The commit at a URL. Shards wait under hidden names, unless they are of one dataset that replaces nothing."""

    def _staging(self) -> upload.RemoteStaging:
        return upload.RemoteStaging(self.plan.destination)

    def settle(self) -> bool:
        return self._staging().settle()

    def tidy(self) -> None:
        self._staging().clear()

    def remove(self, file: str) -> None:
        upload.remove([file])

    def build(self, folder: str, shard: OutputShard, rgb: Collection[str] = ()) -> ShardResult:
        name = self.plan.name_of(shard)
        manifest = self.builder.finished(shard, folder, rgb)
        if manifest:
            return result_from_manifest(manifest, name)
        with upload.workspace(self.plan.location(name)) as local:
            result = self.builder.write_into(local, shard, rgb)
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

    def _are_present(self, folder: str, shards: list[OutputShard]) -> bool:
        return set(shards) <= set(self._present(folder))

    def run(self, own: list[OutputShard], scheduler: str | None) -> CommitResult:
        parent = self.plan.folder
        for dataset in self.plan.datasets:
            upload.check_replaceable(self.plan.location(dataset))
        if not self.overwrite and not self.plan.shard_count:
            upload.check_free(parent, self.plan.datasets, self.plan.names)
        if not self.plan.splits and self._replaces_nothing(parent):
            return self._run_in_the_open(parent, own, scheduler)
        if not self.overwrite and self.plan.shard_count:
            manifests = [self.builder.finished(shard, parent) for shard in own]
            if all(manifests) and self._are_present(parent, self.plan.shards):  # a job that was queued again
                dataset = self.plan.datasets[0]
                return [result_from_manifest(manifest, dataset) for manifest in manifests if manifest], True
            upload.check_free(parent, self.plan.datasets, [])
        return self._run_hidden(own, scheduler)

    def _replaces_nothing(self, parent: str) -> bool:
        """Tell whether the destination is free, or holds only some shards of this job."""
        found = upload.objects_at(self.plan.destination)
        if not found or not self.plan.shard_count:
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

    def _run_in_the_open(self, parent: str, own: list[OutputShard], scheduler: str | None) -> CommitResult:
        """Upload shards straight to their places. Until all shards are there, their folder is refused as incomplete."""
        others = list(set(self.plan.shards) - set(own))
        if self._are_present(parent, others):  # the folder must not become complete with an outdated shard
            self._remove_outdated(parent, self._present(parent))
        results = cluster.run(partial(self.build, parent), own, scheduler)
        if not self._are_present(parent, self.plan.shards):
            return results, False
        manifests = self._manifests(parent, own)
        if manifests is None:
            self._remove_outdated(parent, others)
            return results, False
        self._reconcile(parent, manifests, results, scheduler)
        return results, True

    def _remove_outdated(self, parent: str, shards: list[OutputShard]) -> None:
        for shard in shards:
            if not self.builder.finished(shard, parent):
                log.warning("removing %s, as its sources have changed since", self.plan.name_of(shard))
                self._remove_shard(parent, shard)

    def _run_hidden(self, own: list[OutputShard], scheduler: str | None) -> CommitResult:
        staging = self._staging()
        folder = f"{staging.folder}/pieces-{self.builder.digest}"
        is_alone = own == self.plan.shards
        try:
            results = cluster.run(partial(self.build, folder), own, scheduler)
            if not self._are_present(folder, self.plan.shards):
                return results, False
            manifests = self._manifests(folder, own)
            if manifests is None:
                return results, False
            self._reconcile(folder, manifests, results, scheduler)
        except (DataError, UsageError):
            if is_alone:  # a rerun would fail the same way
                staging.clear()
            raise
        count = sum(1 for manifest in manifests.values() if manifest.count)
        return results, staging.publish(folder, self.plan.datasets, count, exclusive=not is_alone)
