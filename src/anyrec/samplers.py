"""Defines the orders for `Loader(sampler=...)`.

Each is a pure function of seed, epoch and slot, so it shards and resumes. A sampler serves the dataset that it was
made for, and those of its views that keep the samples in place.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from itertools import islice

import numpy as np
import xxhash

from anyrec.codecs.images import describe
from anyrec.codecs.sound import Span, file_of
from anyrec.dataset import Dataset, concat
from anyrec.errors import DataError, UsageError
from anyrec.imaging.values import as_pixels
from anyrec.keys import offsets_of
from anyrec.loading.schedule import MAX_TRIES, STAND_INS, Sampler
from anyrec.ops import AspectCrop
from anyrec.order import below, hashed, permuted, shares, uniform
from anyrec.schema import Absent, Array, Picture, evenly_spaced
from anyrec.sources.base import Source, each_or_error, fingerprint, in_slices, windows
from anyrec.storage.cache import CacheEntry
from anyrec.subsets import codes_of
from anyrec.threads import SERIAL, Pool

__all__ = ["PK", "AspectBuckets", "Buckets", "ClassBalanced", "Mixture", "Sampler", "Weighted"]

Measure = Callable[[object], object]

SORTED_BATCHES = 64
PROBES = 8
MAX_OFFSET = 2**40  # a random number below this is as good as uniform over any class


class _Described(Sampler):
    """A sampler that is described by a digest of its length and parameters."""

    def __init__(self, dataset: Dataset, length: int, *parameters: object) -> None:
        if not len(dataset) or length < 1:
            raise UsageError(f"a sampler needs samples to draw, but would draw {length} of {len(dataset)}")
        digest = xxhash.xxh3_64(b"%d" % length)
        for parameter in parameters:
            digest.update(np.ascontiguousarray(parameter).data)
        self.dataset_size = len(dataset)
        self.source = dataset.source
        self._length = length
        self._digest = digest.hexdigest()

    def __len__(self) -> int:
        return self._length

    def describe(self) -> str:
        return f"{type(self).__name__} {self._digest}"

    def _position(self, slot: int, seed: int, epoch: int) -> int:
        """A slot past the end is padding, which starts the epoch again."""
        return int(self.positions(np.array([slot % len(self)]), seed, epoch)[0])


class Weighted(_Described):
    """Draws samples with replacement, each in proportion to its weight.

    Args:
        dataset: The dataset to draw from.
        weights: The name of a field, or a number for each sample.
        num_samples: The length of an epoch. By default, the dataset's.

    Example:
        >>> only_dogs = anyrec.samplers.Weighted(ds, ds.column("label") == 1)
        >>> next(iter(anyrec.Loader(ds, 4, sampler=only_dogs)))["label"].tolist()
        [1, 1, 1, 1]
    """

    def __init__(
        self, dataset: Dataset, weights: str | Sequence[float] | Array, num_samples: int | None = None
    ) -> None:
        if num_samples is None:
            num_samples = len(dataset)
        if isinstance(weights, str):
            weights = dataset.column(weights)
        self._sums = _checked(weights, len(dataset)).cumsum()
        super().__init__(dataset, num_samples, self._sums)

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        return np.asarray(self._sums.searchsorted(uniform(seed, epoch, slots) * self._sums[-1], "right"))


class _Classes:
    """The positions of each class, in an order that is random but fixed."""

    def __init__(self, codes: Array) -> None:
        self.codes = codes
        mixed = np.argsort(hashed(np.arange(len(codes))))
        self._members = mixed[np.argsort(self.codes[mixed], kind="stable")]
        self.sizes = np.bincount(self.codes)
        self._starts = offsets_of(self.sizes)

    def member(self, classes: Array, numbers: Array) -> Array:
        """Return the position of each class's member with this number, counting around."""
        return np.asarray(self._members[self._starts[classes] + numbers % self.sizes[classes]])

    def all_members(self, code: int, *words: int) -> Iterator[int]:
        """Yield the positions of a class, from a place on that the words choose."""
        members = self._members[self._starts[code] : self._starts[code + 1]]
        first = int(below(len(members), STAND_INS, *words)[0])
        for at in range(len(members)):
            yield int(members[(first + at) % len(members)])


class _ByClass(_Described):
    """A sampler that draws from classes."""

    _classes: _Classes

    def stand_ins(self, slot: int, seed: int, epoch: int) -> Iterator[int]:
        # Samples of the same class come first.
        code = self._classes.codes[self._position(slot, seed, epoch)]
        yield from islice(self._classes.all_members(code, seed, epoch, slot), MAX_TRIES)
        yield from super().stand_ins(slot, seed, epoch)


class ClassBalanced(_ByClass):
    """Draws every class equally often. Within an epoch a sample repeats only when its class has run out.

    Args:
        dataset: The dataset to draw from.
        field: The field that holds the class, as a number or text.
        num_samples: The length of an epoch. By default, the dataset's.

    Example:
        >>> skewed = ds.select([0, 1, 2, 3, 4, 8])
        >>> batch = next(iter(anyrec.Loader(skewed, 6, sampler=anyrec.samplers.ClassBalanced(skewed))))
        >>> sorted(batch["label"].tolist())
        [0, 0, 1, 1, 2, 2]
    """

    def __init__(self, dataset: Dataset, field: str = "label", num_samples: int | None = None) -> None:
        self._classes = _Classes(codes_of(dataset.column(field), field))
        if num_samples is None:
            num_samples = len(dataset)
        super().__init__(dataset, num_samples, self._classes.codes)

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        count = len(self._classes.sizes)
        draws, turns = np.divmod(permuted(slots, len(self), seed, epoch), count)
        classes = permuted(turns, count, seed, epoch, 1)
        return self._classes.member(classes, below(MAX_OFFSET, seed, epoch, classes) + draws)


class PK(_Described):
    """Draws groups of `p` different identities with `k` samples each, as metric learning needs them.

    The batch size must be divisible by `k`, and the batch over all ranks by `p * k`.

    Args:
        dataset: The dataset to draw from.
        p: The identities in a group.
        k: The samples of each identity. One that has fewer repeats some.
        field: The field that holds the identity, as a number or text.
        num_batches: The groups in an epoch. By default, as many as make it as long as the dataset.

    Example:
        >>> batch = next(iter(anyrec.Loader(ds, 6, sampler=anyrec.samplers.PK(ds, p=2, k=3))))
        >>> np.unique(batch["label"], return_counts=True)[1].tolist()
        [3, 3]
    """

    def __init__(self, dataset: Dataset, p: int, k: int, field: str = "label", num_batches: int | None = None) -> None:
        self._classes = _Classes(codes_of(dataset.column(field), field))
        count = len(self._classes.sizes)
        if not (1 <= p <= count and k >= 1):
            raise UsageError(f"p is from 1 to the {count} identities and k is positive, not {p} and {k}")
        self._p = p
        self.unit = k
        self.group = p * k
        if num_batches is None:
            num_batches = max(1, len(dataset) // self.group)
        super().__init__(dataset, num_batches * self.group, self._classes.codes, [p, k])

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        count = len(self._classes.sizes)
        runs, within = np.divmod(slots, self.unit)
        # The identities are shuffled anew whenever too few are left for a group.
        passes, places = np.divmod(runs, count // self._p * self._p)
        classes = _in_passes(passes, places, count, seed, epoch)
        strides = 1 + below(np.maximum(1, self._classes.sizes[classes] // self.unit), seed, epoch, runs, 1)
        return self._classes.member(classes, below(MAX_OFFSET, seed, epoch, runs) + within * strides)

    def stand_ins(self, slot: int, seed: int, epoch: int) -> Iterator[int]:
        # Samples of the same identity come first. Where it has no good one, all its slots take one the group lacks.
        number, within = divmod(slot % len(self), self.group)
        group = self.positions(number * self.group + np.arange(self.group), seed, epoch)
        codes = self._classes.codes[group]
        taken = set(group.tolist())
        for position in self._classes.all_members(codes[within], seed, epoch, slot):
            if position not in taken:
                yield position
        yield from group[codes == codes[within]].tolist()

        count = len(self._classes.sizes)
        spare = permuted(np.arange(min(count, self._p * MAX_TRIES)), count, STAND_INS, seed, epoch, number)
        spare = spare[~np.isin(spare, codes)]
        own = spare[within // self.unit :: self._p]  # so that two identities of a group do not take the same
        for code in [*own, *spare[:MAX_TRIES]]:
            yield from self._classes.all_members(code, seed, epoch, slot)


class Buckets(_Described):
    """Gives every sample once in an epoch, in batches of like length, which need little padding.

    Each epoch shuffles the samples, sorts runs of 64 batches by length, and shuffles the batches. With `total`
    the batches differ in size, and samples change places among those whose longest fits `total` equally often.

    Args:
        dataset: The dataset to draw from.
        lengths: A field that holds lengths or values with a length, or a number for each sample. Sound files count
            in seconds, which come from their headers and are kept in the cache.
        batch_size: The samples in a bucket. The batch over all ranks must be a multiple of it. With `total` it is
            the most in a batch, and the loader's batch size.
        total: Fill each rank's batch until its size times its greatest length would pass this.

    Example:
        >>> buckets = anyrec.samplers.Buckets(ds, "label", batch_size=4)
        >>> [len(set(batch["label"])) for batch in anyrec.Loader(ds, 4, sampler=buckets)]
        [1, 1, 1]
    """

    def __init__(
        self, dataset: Dataset, lengths: str | Sequence[float] | Array, batch_size: int, *, total: float | None = None
    ) -> None:
        self._sounds: tuple[Dataset, str] | None = None
        if isinstance(lengths, str) and _holds_sounds(dataset.source, lengths):
            self._sounds = dataset, lengths
            lengths = _measured(dataset.source, lengths, _seconds, 0.0)
        elif isinstance(lengths, str):
            lengths = _lengths_of(dataset, lengths)
        self._lengths = np.asarray(lengths)
        if self._lengths.shape != (len(dataset),) or self._lengths.dtype.kind not in "iuf" or batch_size < 1:
            raise UsageError(
                f"Buckets needs a number for each of the {len(dataset)} samples, and a positive batch_size"
            )
        self._last: tuple[tuple[int, int], Array] | None = None
        if total is None:
            self.group = batch_size
            super().__init__(dataset, len(dataset), self._lengths.astype(np.float64), [batch_size])
            return
        if not (total > 0 and (self._lengths <= total).all()):
            raise UsageError(f"total={total} must hold the longest sample, of {self._lengths.max(initial=0)}")
        self.unit = batch_size
        self.fills_batches = self.has_gaps = True
        with np.errstate(divide="ignore"):
            self._fits = np.floor(total / self._lengths.astype(np.float64).clip(0))  # each length, into the total
        fits = np.sort(self._fits)
        starts = [0]
        while starts[-1] < len(dataset):
            starts.append(min(len(dataset), starts[-1] + int(min(batch_size, fits[starts[-1]]))))
        self._sizes = np.diff(starts)
        self._levels = np.repeat(fits[starts[:-1]], self._sizes)  # how often each place's batch fits its longest
        super().__init__(dataset, len(self._sizes) * batch_size, self._fits, [batch_size])

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        last = self._last
        if last is None or last[0] != (seed, epoch):
            last = self._last = (seed, epoch), self._order(seed, epoch)
        found: Array = last[1][slots]
        return found

    def as_saved(self, description: object) -> Sampler:
        if self._sounds is None or self.has_gaps or description == self.describe():
            return self
        dataset, field = self._sounds
        return Buckets(dataset, _lengths_of(dataset, field), self.group)  # states of 0.2.0 go by the files' sizes

    def stand_ins(self, slot: int, seed: int, epoch: int) -> Iterator[int]:
        if not self.has_gaps:
            return super().stand_ins(slot, seed, epoch)
        batch = self.positions(slot % len(self) // self.unit * self.unit + np.arange(self.unit), seed, epoch)
        fitting = np.flatnonzero(self._fits >= np.count_nonzero(batch >= 0))
        return map(int, fitting[below(len(fitting), STAND_INS, seed, epoch, slot, np.arange(MAX_TRIES))])

    def _filled_order(self, seed: int, epoch: int) -> Array:
        places = np.arange(self.dataset_size)
        order = np.lexsort((hashed(seed, epoch, places), self._fits))
        order = order[np.lexsort((hashed(seed, epoch, places, 2), self._levels))]
        batches = np.full((len(self._sizes), self.unit), -1)
        batches[np.arange(self.unit) < self._sizes[:, None]] = order
        return batches[permuted(places[: len(batches)], len(batches), seed, epoch, 1)].ravel()

    def _order(self, seed: int, epoch: int) -> Array:
        if self.has_gaps:
            return self._filled_order(seed, epoch)
        places = np.arange(len(self))
        order = permuted(places, len(self), seed, epoch)
        count = len(self) // self.group
        whole, rest = np.split(order, [count * self.group])  # a last batch that is not full stays last
        whole = whole[np.lexsort((self._lengths[whole], places[: len(whole)] // (SORTED_BATCHES * self.group)))]
        batches = whole.reshape(count, self.group)[permuted(places[:count], count, seed, epoch, 1)]
        return np.concatenate([batches.ravel(), rest])


def _lengths_of(dataset: Dataset, field: str) -> Array:
    if field in dataset.schema and dataset.schema[field].kind == "number":
        return np.asarray(dataset.column(field))
    values = (value for part in windows(dataset.source) for value in dataset.read(part, [field])[field])
    return np.array([0 if value is None else len(value) for value in values])


def _holds_sounds(source: Source, field: str) -> bool:
    if not len(source) or field not in source.schema or source.schema[field].kind == "number":
        return False
    probed = _each_measured(source, field, _seconds, SERIAL, evenly_spaced(len(source), PROBES))
    return any(isinstance(seconds, float) for seconds in probed)


def _seconds(value: object) -> float:
    sound = Span(value)
    return sound.length / sound.rate


class AspectBuckets(_ByClass):
    """Gives every sample once in an epoch, in batches of images that `crop` brings to one size.

    A bucket's last batch is filled with repeats, which the field "padding" marks. The images' sizes come from their
    headers, and are kept in the cache.

    Args:
        dataset: The dataset to draw from.
        batch_size: The loader's batch size, on each rank.
        sizes: The (height, width) of each bucket.
        field: The field that holds the images.

    Attributes:
        crop: The `ops.AspectCrop` of these sizes. No op before it may change an image's size.

    Example:
        >>> buckets = anyrec.samplers.AspectBuckets(ds, 4, sizes=[(16, 16), (12, 18), (18, 12)])
        >>> next(iter(anyrec.Loader(ds, 4, sampler=buckets, ops={"image": buckets.crop})))["image"].shape
        (4, 12, 18, 3)
    """

    fills_batches = True

    def __init__(self, dataset: Dataset, batch_size: int, sizes: Sequence[Sequence[int]], field: str = "image") -> None:
        if field not in dataset.schema or batch_size < 1 or not len(dataset):
            raise UsageError(f"AspectBuckets needs samples, a batch_size from 1, and a field= of {[*dataset.schema]}")
        self.crop = AspectCrop(sizes)
        self.unit = batch_size
        shapes, shape_numbers = np.unique(_measured(dataset.source, field, _shape, (1, 1)), axis=0, return_inverse=True)
        chosen = [self.crop.step(height, width, ())[4:6] for height, width in shapes.tolist()]
        codes = np.unique(chosen, axis=0, return_inverse=True)[1].ravel()
        self._classes = _Classes(codes[shape_numbers.ravel()])
        self._first_batches = offsets_of(-(-self._classes.sizes // batch_size))
        super().__init__(dataset, int(self._first_batches[-1]) * batch_size, self._classes.codes, [batch_size])

    def _places(self, slots: Array, seed: int, epoch: int) -> tuple[Array, Array]:
        """Return each slot's bucket, and its place in that."""
        batches = permuted(slots // self.unit, len(self) // self.unit, seed, epoch)
        buckets = self._first_batches.searchsorted(batches, "right") - 1
        return buckets, (batches - self._first_batches[buckets]) * self.unit + slots % self.unit

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        buckets, places = self._places(slots, seed, epoch)
        for bucket in np.unique(buckets).tolist():
            size = int(self._classes.sizes[bucket])
            places[buckets == bucket] = permuted(places[buckets == bucket] % size, size, seed, epoch, bucket, 1)
        return self._classes.member(buckets, places)

    def fillers(self, slots: Array, seed: int, epoch: int) -> Array:
        buckets, places = self._places(slots, seed, epoch)
        return np.asarray(places >= self._classes.sizes[buckets])


def _each_measured(source: Source, field: str, measure: Measure, pool: Pool, part: Array) -> list[object]:
    if measure is _seconds:
        pool = pool.lazily([field])  # so that only the header is read
    return each_or_error(lambda rows: list(map(measure, source.fetch(rows, [field], pool)[field])), part)


def _measured(source: Source, field: str, measure: Measure, bad: object) -> Array:
    """Return the size that each file's header states. A bad file is the loader's to report or skip."""

    def read(part: Array, pool: Pool) -> list[object]:
        found = _each_measured(source, field, measure, pool, part)
        return [bad if isinstance(size, DataError) else size for size in found]

    def build() -> dict[str, Array]:
        return {"shapes": np.concatenate(list(in_slices(source, np.arange(len(source)), read, "reading sizes")))}

    info = source.info
    # The first image stands for the options that the dataset was opened with, such as `exif`.
    first = _each_measured(source, field, lambda value: value, SERIAL, np.arange(1))[0]
    is_file = isinstance(first, Picture) or (file_of(first) and not info.is_mapped)
    if not (is_file and info.files) or any(origin.has_user_code for origin in info.origins):
        return build()["shapes"]
    options = field, fingerprint(source), getattr(first, "style", None)
    return CacheEntry("shapes", info.files, options, code=info.hints.find_version()).arrays(build)["shapes"]


def _shape(image: object) -> tuple[int, ...]:
    if isinstance(image, Picture):
        return describe(image)[:2]
    if image is None or image is Absent.FIELD:
        return 1, 1
    shape: tuple[int, ...] = np.shape(as_pixels(image))
    if len(shape) not in (2, 3):
        raise UsageError(f"AspectBuckets needs a field= of images, not of {type(image).__name__} {list(shape)}")
    return shape[:2]


class Mixture(_Described):
    """Draws from several datasets in given ratios. Each is used up, across epochs, before it repeats.

    Args:
        datasets: The datasets to mix, which must have the same fields.
        ratios: A weight for each dataset.
        num_samples: The length of an epoch. By default, that of all the datasets together.

    Attributes:
        dataset: The datasets end to end. Give this one to the loader.

    Example:
        >>> mixture = anyrec.samplers.Mixture([ds, anyrec.open("test.rec")], [0.8, 0.2], num_samples=60)
        >>> len(anyrec.Loader(mixture.dataset, 6, sampler=mixture))
        10
    """

    def __init__(self, datasets: Sequence[Dataset], ratios: Sequence[float], num_samples: int | None = None) -> None:
        self.dataset = concat(datasets)
        weights = _checked(ratios, len(datasets))
        self._sizes = [len(dataset) for dataset in datasets]
        if any(weight and not size for weight, size in zip(weights, self._sizes, strict=True)):
            raise UsageError("an empty dataset cannot have a share of a mixture")
        if num_samples is None:
            num_samples = len(self.dataset)
        self._weights = weights.tolist()
        # Rounding to whole samples in each epoch would lose such a share, so the epochs hand their remainders on.
        self._carries_over = any(0 < num_samples * weight / weights.sum() < 1 - 1e-9 for weight in self._weights)
        super().__init__(self.dataset, num_samples, weights, self._sizes)

    def describe(self) -> str:
        if self._carries_over:
            return f"{super().describe()} with remainders"
        return super().describe()

    def as_saved(self, description: object) -> Sampler:
        # States of 0.1.0 go on in their own order, which rounds the shares in each epoch.
        if description != super().describe():
            return self
        rounding = copy(self)
        rounding._carries_over = False
        return rounding

    def _drawn_before(self, epoch: int) -> Array:
        """Count the samples that each dataset has given in all earlier epochs."""
        if not self._carries_over:
            return np.array([epoch * share for share in shares(len(self), self._weights)])
        from fractions import Fraction  # which would slow `import anyrec`

        counts = []
        left = epoch * len(self)
        weights = [Fraction(weight) for weight in self._weights]
        rest = sum(weights)
        for weight in weights:  # each takes its share of what the others left, so no count ever falls
            count = 0
            if weight:
                count = int(left * weight / rest + Fraction(1, 2))
            counts.append(count)
            left -= count
            rest -= weight
        return np.array(counts)

    def positions(self, slots: Array, seed: int, epoch: int) -> Array:
        mixed = permuted(slots, len(self), seed, epoch)
        found = np.empty(len(slots), np.int64)
        before = self._drawn_before(epoch)
        firsts = offsets_of(self._drawn_before(epoch + 1) - before)
        starts = offsets_of(self._sizes)
        owners = firsts.searchsorted(mixed, "right") - 1
        for part in np.unique(owners).tolist():
            draws = before[part] + mixed[owners == part] - firsts[part]
            size = self._sizes[part]
            passes, places = np.divmod(draws, size)
            found[owners == part] = starts[part] + _in_passes(passes, places, size, seed, part, 1)
        return found

    def stand_ins(self, slot: int, seed: int, epoch: int) -> Iterator[int]:
        # Samples of the same dataset come first.
        starts = offsets_of(self._sizes)
        part = starts.searchsorted(self._position(slot, seed, epoch), "right") - 1
        others = below(self._sizes[part], STAND_INS, seed, epoch, slot, np.arange(MAX_TRIES))
        yield from (starts[part] + others).tolist()
        yield from super().stand_ins(slot, seed, epoch)


def _in_passes(passes: Array, places: Array, count: int, *words: int) -> Array:
    """Do as `permuted` does, with a shuffle of its own for each pass."""
    found = np.empty(len(places), np.int64)
    for number in np.unique(passes).tolist():
        found[passes == number] = permuted(places[passes == number], count, *words, number)
    return found


def _checked(weights: object, count: int) -> Array:
    found = np.asarray(weights)
    are_numbers = found.shape == (count,) and found.dtype.kind in "biuf"
    if not (are_numbers and (found >= 0).all() and 0 < found.sum() < np.inf):
        raise UsageError(f"{count} finite weights are needed, none negative and not all zero")
    return found.astype(float)
