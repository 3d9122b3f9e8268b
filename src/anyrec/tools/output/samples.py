"""Loads, checks and re-encodes an input's samples, and hands them to a writer."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from anyrec.errors import DataError
from anyrec.imaging.moving import PROBES, Mover
from anyrec.keys import as_bytes
from anyrec.lazy import cached_property
from anyrec.progress import progress
from anyrec.schema import Array, Picture, evenly_spaced
from anyrec.sources.scan import in_steps, window_size
from anyrec.threads import SERIAL, Pool
from anyrec.tools.inputs.datasets import Input, Loaded
from anyrec.tools.output.options import WriteOptions
from anyrec.writer import BatchWriter
from anyrec.writing.draft import KeyedSample, batch_size
from anyrec.writing.fields import UnevenError
from anyrec.writing.keys import DuplicateKeyError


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
