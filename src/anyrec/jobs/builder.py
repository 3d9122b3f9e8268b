"""Loads, checks and writes the samples of single shards, and recognises those that an earlier run has built."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from anyrec.errors import DataError, StorageError, wrap_os_errors
from anyrec.formats.listing.lists import PackSpec
from anyrec.formats.registry import naming
from anyrec.imaging.moving import PROBES, Mover
from anyrec.jobs.files import FileInput
from anyrec.jobs.inputs import Input, Loaded, OpenSpec, Parts
from anyrec.jobs.overlap import Overlap
from anyrec.jobs.plan import (
    OutputPlan,
    OutputShard,
    ShardResult,
    empty_shard_name,
    nothing_left,
    result_from_manifest,
    shard_manifest,
)
from anyrec.keys import as_bytes
from anyrec.lazy import cached_property
from anyrec.metadata import Manifest, ShardId
from anyrec.order import permuted, shares
from anyrec.progress import progress
from anyrec.schema import Array, Picture, evenly_spaced
from anyrec.sources.base import in_steps, window_size
from anyrec.storage.durable import replacing
from anyrec.threads import SERIAL, Pool
from anyrec.writer import BatchWriter
from anyrec.writing.copying import link_target
from anyrec.writing.draft import BATCH_BYTES, DatasetInfo, DuplicateKeyError, batch_size
from anyrec.writing.fields import UnevenError
from anyrec.writing.samples import KeyedSample, Samples, gathered, one_by_one
from anyrec.writing.staging import Staging, remove

_NOT_PICKLED = ("input", "overlap", "_mover", "_duplicates", "_splits", "_own_digest")


@dataclass
class ShardBuilder:
    """Writes a job's shards. It is small enough to send to another machine, which lists the inputs for itself."""

    inputs: PackSpec | OpenSpec
    plan: OutputPlan

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    @cached_property
    def input(self) -> Input:
        """The opened inputs."""
        with wrap_os_errors("the source"):
            if isinstance(self.inputs, PackSpec):
                return FileInput(self.inputs)
            return self.inputs.open()

    @cached_property
    def overlap(self) -> Overlap | None:
        """How a conversion's sources lie to its destination. None for a `pack`."""
        if not isinstance(self.inputs, OpenSpec):
            return None
        datasets = list(map(self.plan.location, self.plan.datasets))
        if self.plan.append:
            datasets = [str(link_target(Path(self.plan.destination), naming()))]
        return Overlap(self.inputs, datasets)

    @cached_property
    def digest(self) -> str:
        """A digest of the list of inputs and the options. It travels, so that other machines can compare theirs."""
        return self._own_digest

    @cached_property
    def _own_digest(self) -> str:
        return _digest(self.input.plan(), self.plan.content)

    @cached_property
    def command(self) -> str | None:
        """A digest of a conversion that stays the same when its result replaces its source."""
        if self.overlap is None:
            return None
        return _digest(self.overlap.lasting_inputs(), self.plan.content, self.plan.append)

    def run_id(self, shard: OutputShard) -> str:
        """Return the id that all shards of this shard's dataset share."""
        return _digest(self.digest, shard.split)

    def finished(self, shard: OutputShard, folder: str | Path) -> Manifest | None:
        """Return the manifest of the shard in `folder`, if it was made from the sources as they are now."""
        manifest = shard_manifest(os.path.join(folder, self.plan.name_of(shard)))
        if manifest is None or manifest.job != self._job_id(shard):
            return None
        if any(entry.name in shard.rgb and entry.mode != "RGB" for entry in manifest.fields):
            return None
        return manifest

    def write_into(self, folder: Path, shard: OutputShard) -> ShardResult:
        """Write a shard into a hidden folder, unless an earlier run finished it there."""
        name = self.plan.name_of(shard)
        staging = Staging(folder / name, naming())
        staging.settle()
        manifest = self.finished(shard, folder)
        if manifest:
            staging.tidy()
            return result_from_manifest(manifest, name)
        remove(*(folder / file for file in self.plan.files(shard)))
        return self.write(shard, folder / name, overwrite=True)

    def write(self, shard: OutputShard, path: Path, *, overwrite: bool) -> ShardResult:
        """Write a shard, or go on with its draft."""
        indices = self._indices(shard)
        manifest = self._job_entries(shard)
        writer = BatchWriter(
            path,
            DatasetInfo(self.input.classes, self.input.roles, self.input.kinds, manifest, features=self.input.features),
            overwrite=overwrite,
            append=self.plan.append,
            dialect=self.plan.content.dialect,
            job=",".join([str(manifest.job), *shard.rgb]),
        )
        try:
            with writer:
                if not writer.finished:
                    self._write_samples(indices[writer.done :], writer, shard.rgb)
        except DataError:
            if len(writer.skipped) < len(indices):
                raise
            if shard.number is None:
                raise nothing_left(self.plan.location(shard.dataset), writer.skipped) from None
            with wrap_os_errors(path), replacing(path.with_name(empty_shard_name(path.name))) as stream:
                stream.write(replace(manifest, skipped=len(indices)).dump())
        return ShardResult(len(indices) - len(writer.skipped), writer.skipped)

    def _write_samples(self, indices: Array, writer: BatchWriter, rgb: Collection[str]) -> None:
        """Chunks are loaded in turn, and prepared on all cores."""
        batch = batch_size(self.input.item_bytes)
        if self.input.is_table and not self.plan.content.recoding:
            batch = window_size(self.input.item_bytes, BATCH_BYTES)  # its size is certain, and no core helps
        chunk_size = batch
        depth = 0  # the pool's own choice
        if self.input.prefers_bulk_reads:
            chunk_size = window_size(self.input.item_bytes)
            depth = 1
        prepare = partial(self._prepared, self._duplicates, rgb)
        on_error = partial(self._skip_or_raise, writer)
        with Pool(self.plan.threads) as pool, progress(f"writing {writer.path.name}", len(indices)) as advance:
            chunks = ((chunk, self.input.load(chunk, pool)) for chunk in in_steps(indices, chunk_size))
            for part in chain.from_iterable(pool.prefetch(prepare, chunks, depth)):
                if isinstance(part, DataError):
                    on_error(part)
                    advance(1)
                    continue
                for start in range(0, len(part), batch):
                    writer.write_each(part[start : start + batch], on_error)
                advance(len(part))

    def _skip_or_raise(self, writer: BatchWriter, error: DataError) -> None:
        if isinstance(error, UnevenError):
            raise self.input.refusal(str(error), error.fields) from None
        if self.plan.content.skip_errors:
            writer.skip(str(error))
            return
        message = f'{error}. Pass --on-error skip (on_error="skip") to leave such samples out'
        if isinstance(error, DuplicateKeyError):
            message += ", or --renumber to drop the keys"
        raise DataError(message) from None

    def _prepared(self, duplicates: set[int], rgb: Collection[str], chunk: tuple[Array, Parts]) -> Parts:
        indices, parts = chunk
        if self.plan.content.recoding or duplicates or rgb or self.input.needs_check(parts):
            items = self.input.check(indices, one_by_one(parts))
            for at, (index, item) in enumerate(zip(indices.tolist(), items, strict=True)):
                if not isinstance(item, DataError):
                    items[at] = self._changed(item, rgb, is_duplicate=index in duplicates)
            parts = gathered(items)
        for part in parts:
            if self.plan.content.renumber and isinstance(part, Samples):
                part.keys = part.numbers = [None] * len(part)
        return parts

    def _changed(self, item: KeyedSample, rgb: Collection[str], *, is_duplicate: bool) -> Loaded:
        if self.plan.content.recoding:
            try:
                item = item._replace(sample=self.plan.content.recoding.apply(item.sample, self._mover))
            except DataError as error:
                return DataError(f"key {item.key!r}: {error}")
        for image in map(item.sample.get, rgb):
            if isinstance(image, Picture):
                image.style = image.style._replace(mode="RGB")
        if is_duplicate:
            return DuplicateKeyError.of(item.key)
        return item

    @cached_property
    def _mover(self) -> Mover:
        items = one_by_one(self.input.load(evenly_spaced(len(self.input), PROBES), SERIAL))
        samples = [item.sample for item in items if not isinstance(item, DataError)]
        return self.plan.content.recoding.mover(self.input.schema, samples)

    @cached_property
    def _duplicates(self) -> set[int]:
        """The samples whose key an earlier one has, as far as a writer, which sees one shard, cannot find them."""
        has_several_writers = self.plan.content.shards or self.plan.content.splits
        if not has_several_writers or self.plan.content.renumber or self.input.key(0) is None:
            return set()
        count = len(self.input)
        keys = (as_bytes(self.input.key(index) or 0) for index in range(count))
        digests = np.fromiter(map(xxhash.xxh3_128_digest, keys), "S16")
        _, firsts = np.unique(digests, return_index=True)
        return set(np.delete(np.arange(count), firsts).tolist())

    @cached_property
    def _splits(self) -> list[Array]:
        """The input's samples that go into each split, in their order."""
        options = self.plan.content
        indices = np.arange(len(self.input))
        # Splits are drawn at random even where the order is kept, since inputs mostly come sorted by class.
        if options.shuffle or options.splits:
            indices = permuted(indices, len(indices), options.seed)
        if not options.splits:
            return [indices]
        splits = np.split(indices, np.cumsum(shares(len(indices), list(options.splits.values()))))
        if options.shuffle:
            return splits
        return list(map(np.sort, splits))

    def _indices(self, shard: OutputShard) -> Array:
        """Return the input's samples that go into a shard. The first shards take what is left over."""
        indices = self._splits[shard.split]
        if shard.number is None:
            return indices
        size, rest = divmod(len(indices), self.plan.content.shards or 1)
        start = shard.number * size + min(shard.number, rest)
        return indices[start : start + size + (shard.number < rest)]

    def _job_id(self, shard: OutputShard) -> str:
        if self._own_digest != self.digest:
            raise StorageError("the sources changed during the run, or this machine sees other files; run it again")
        version = self.input.version(self._indices(shard))
        return _digest(self.digest, (shard.split, shard.number), version)

    def _job_entries(self, shard: OutputShard) -> Manifest:
        """Return a manifest with only the entries that describe this job."""
        manifest = Manifest(job=self._job_id(shard), command=self.command)
        if shard.number is not None:
            manifest = replace(manifest, shard=ShardId(shard.number, self.plan.content.shards or 1, self.run_id(shard)))
        if self.plan.content.splits:
            manifest = replace(manifest, split=self.plan.name)
        return manifest


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())
