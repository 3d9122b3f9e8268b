"""Loads, checks and writes the samples of single shards, and recognises those that an earlier run has built."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from anyrec.errors import DataError, StorageError, wrap_os_errors
from anyrec.formats.listing.lists import PackSpec
from anyrec.formats.registry import naming
from anyrec.imaging.moving import PROBES, Mover
from anyrec.jobs.files import FileInput
from anyrec.jobs.inputs import Input, Loaded, OpenSpec
from anyrec.jobs.overlap import Overlap
from anyrec.jobs.plan import (
    OutputPlan,
    OutputShard,
    ShardResult,
    WriteOptions,
    mark_empty_shard,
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
from anyrec.threads import SERIAL, Pool
from anyrec.writer import BatchWriter
from anyrec.writing.copying import link_target
from anyrec.writing.draft import DatasetInfo, DuplicateKeyError, KeyedSample, batch_size
from anyrec.writing.fields import UnevenError
from anyrec.writing.staging import Staging, remove

_NOT_PICKLED = ("input", "overlap", "_pipeline", "_splits", "_own_digest")


@dataclass
class SamplePipeline:
    """The way of samples from an input to a writer. Chunks are loaded in turn, and prepared on all cores."""

    input: Input
    options: WriteOptions
    threads: int | None

    def write(self, indices: Array, writer: BatchWriter, rgb: Collection[str]) -> None:
        """Write these samples of the input. The image fields in `rgb` will be read as RGB."""
        batch = batch_size(self.input.item_bytes)
        chunk_size = batch
        depth = 0  # the pool's own choice
        if self.input.prefers_bulk_reads:
            chunk_size = window_size(self.input.item_bytes)
            depth = 1
        prepare = partial(self._prepared, self._duplicates)
        on_error = partial(self._skip_or_raise, writer)
        with Pool(self.threads) as pool, progress(f"writing {writer.path.name}", len(indices)) as advance:
            chunks = ((chunk, self.input.load(chunk, pool)) for chunk in in_steps(indices, chunk_size))
            for items in pool.prefetch(prepare, chunks, depth):
                if rgb:
                    _default_to_rgb(items, rgb)
                for start in range(0, len(items), batch):
                    writer.write_batch(items[start : start + batch], on_error)
                advance(len(items))

    def _skip_or_raise(self, writer: BatchWriter, error: DataError) -> None:
        if isinstance(error, UnevenError):
            raise self.input.refusal(str(error), error.fields) from None
        if self.options.skip_errors:
            writer.skip(str(error))
            return
        message = f'{error}. Pass --on-error skip (on_error="skip") to leave such samples out'
        if isinstance(error, DuplicateKeyError):
            message += ", or --renumber to drop the keys"
        raise DataError(message) from None

    def _prepared(self, duplicates: set[int], chunk: tuple[Array, list[Loaded]]) -> list[Loaded]:
        indices, items = chunk
        items = self.input.check(indices, items)
        if self.options.recoding:
            items = list(map(self._recoded, items))
        if duplicates or self.options.renumber:
            pairs = zip(indices.tolist(), items, strict=True)
            items = [self._rekeyed(item, is_duplicate=index in duplicates) for index, item in pairs]
        return items

    def _recoded(self, item: Loaded) -> Loaded:
        if isinstance(item, DataError):
            return item
        try:
            return item._replace(sample=self.options.recoding.apply(item.sample, self._mover))
        except DataError as error:
            return DataError(f"key {item.key!r}: {error}")

    @cached_property
    def _mover(self) -> Mover:
        items = self.input.load(evenly_spaced(len(self.input), PROBES), SERIAL)
        samples = [item.sample for item in items if not isinstance(item, DataError)]
        return self.options.recoding.mover(self.input.schema, samples)

    def _rekeyed(self, item: Loaded, *, is_duplicate: bool) -> Loaded:
        if isinstance(item, DataError):
            return item
        if self.options.renumber:
            return KeyedSample(None, item.sample)
        if is_duplicate:
            return DuplicateKeyError.of(item.key)
        return item

    @cached_property
    def _duplicates(self) -> set[int]:
        """The samples whose key an earlier one has, as far as a writer, which sees one shard, cannot find them."""
        has_several_writers = self.options.shards or self.options.splits
        if not has_several_writers or self.options.renumber or self.input.key(0) is None:
            return set()
        count = len(self.input)
        keys = (as_bytes(self.input.key(index) or 0) for index in range(count))
        digests = np.fromiter(map(xxhash.xxh3_128_digest, keys), "S16")
        _, firsts = np.unique(digests, return_index=True)
        return set(np.delete(np.arange(count), firsts).tolist())


def _default_to_rgb(items: list[Loaded], fields: Collection[str]) -> None:
    for item in items:
        if isinstance(item, DataError):
            continue
        for name in fields:
            image = item.sample.get(name)
            if isinstance(image, Picture):
                image.style = image.style._replace(mode="RGB")


@dataclass
class ShardBuilder:
    """Writes a job's shards. It is small enough to send to another machine, which lists the inputs for itself."""

    inputs: PackSpec | OpenSpec
    plan: OutputPlan
    options: WriteOptions
    append: bool
    threads: int | None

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
        if self.append:
            datasets = [str(link_target(Path(self.plan.destination), naming()))]
        return Overlap(self.inputs, datasets)

    @cached_property
    def digest(self) -> str:
        """A digest of the list of inputs and the options. It travels, so that other machines can compare theirs."""
        return self._own_digest

    @cached_property
    def _own_digest(self) -> str:
        return _digest(self.input.plan(), self.options)

    @cached_property
    def command(self) -> str | None:
        """A digest of a conversion that stays the same when its result replaces its source."""
        if self.overlap is None:
            return None
        inputs = self.overlap.lasting_inputs()
        if inputs is None:
            return None
        return _digest(inputs, self.options, self.append)

    def run_id(self, shard: OutputShard) -> str:
        """Return the id that all shards of this shard's dataset share."""
        return _digest(self.digest, shard.split)

    def finished(self, shard: OutputShard, folder: str | Path, rgb: Collection[str] = ()) -> Manifest | None:
        """Return the manifest of the shard in `folder`, if it was made from the sources as they are now."""
        manifest = shard_manifest(os.path.join(folder, self.plan.name_of(shard)))
        if manifest is None or manifest.job != self._job_id(shard):
            return None
        if any(entry.name in rgb and entry.mode != "RGB" for entry in manifest.fields):
            return None
        return manifest

    def write_into(self, folder: Path, shard: OutputShard, rgb: Collection[str] = ()) -> ShardResult:
        """Write a shard into a hidden folder, unless an earlier run finished it there."""
        name = self.plan.name_of(shard)
        staging = Staging(folder / name, naming())
        staging.settle()
        manifest = self.finished(shard, folder, rgb)
        if manifest:
            staging.tidy()
            return result_from_manifest(manifest, name)
        remove(*(folder / file for file in self.plan.files(shard)))
        return self.write(shard, folder / name, overwrite=True, rgb=rgb)

    def write(self, shard: OutputShard, path: Path, *, overwrite: bool, rgb: Collection[str] = ()) -> ShardResult:
        """Write a shard. The image fields in `rgb` will be read as RGB, whatever modes they hold."""
        indices = self._indices(shard)
        manifest = self._job_entries(shard)
        writer = BatchWriter(
            path,
            DatasetInfo(self.input.classes, self.input.roles, self.input.kinds, manifest, features=self.input.features),
            overwrite=overwrite,
            append=self.append,
            dialect=self.options.dialect,
            job=",".join([str(manifest.job), *sorted(rgb)]),
        )
        try:
            with writer:
                if not writer.finished:
                    self._pipeline.write(indices[writer.done :], writer, rgb)
        except DataError:
            if len(writer.skipped) < len(indices):
                raise
            if shard.number is None:
                raise nothing_left(self.plan.location(shard.dataset), writer.skipped) from None
            mark_empty_shard(path, replace(manifest, skipped=len(indices)))
        return ShardResult(len(indices) - len(writer.skipped), writer.skipped)

    @cached_property
    def _pipeline(self) -> SamplePipeline:
        return SamplePipeline(self.input, self.options, self.threads)

    @cached_property
    def _splits(self) -> list[Array]:
        """The input's samples that go into each split, in their order."""
        options = self.options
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
        size, rest = divmod(len(indices), self.options.shards or 1)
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
            manifest = replace(manifest, shard=ShardId(shard.number, self.options.shards or 1, self.run_id(shard)))
        if self.options.splits:
            manifest = replace(manifest, split=self.plan.name)
        return manifest


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())
