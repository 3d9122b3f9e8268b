"""Writes a dataset, or a view of one, in any format."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from anyrec.advice import advises
from anyrec.errors import UsageError
from anyrec.jobs import arguments
from anyrec.jobs.arguments import OnError, Shard, named
from anyrec.jobs.exclusions import given_exclusions
from anyrec.jobs.inputs import Sources, open_spec
from anyrec.jobs.job import WriteJob, WriteReport
from anyrec.jobs.plan import write_options
from anyrec.opening import Tables, reading_options
from anyrec.roles import Role
from anyrec.schema import Key, SampleAxis
from anyrec.storage.filesystems import StorageOptions
from anyrec.storage.paths import Location

if TYPE_CHECKING:
    from anyrec.tools.auditing.findings import AuditReport
    from anyrec.tools.verify import VerifyReport


@advises
def convert(
    source: Sources,
    dest: Location,
    *,
    dialect: str | None = None,
    overwrite: bool = False,
    append: bool = False,
    on_error: OnError = "raise",
    shuffle: bool = False,
    seed: int = 0,
    split: str | Mapping[str, float] | None = None,
    renumber: bool = False,
    threads: int | None = None,
    resize: int | None = None,
    center_crop: bool = False,
    quality: int | None = None,
    encoding: str | None = None,
    color: Literal["RGB", "L"] | None = None,
    independent: Sequence[str] = (),
    shards: int | None = None,
    shard: Shard | None = None,
    scheduler: str | None = None,
    exclude: "Location | AuditReport | VerifyReport | Iterable[Key] | None" = None,
    source_dialect: str | None = None,
    fields: Sequence[str] | None = None,
    mode: str | None = None,
    masks: Sequence[str] = (),
    roles: Mapping[str, Role] | None = None,
    exif: bool | None = None,
    sample_axis: SampleAxis | None = None,
    pattern: str | None = None,
    table: Tables = None,
    allow: Sequence[str] = (),
    index: Location | None = None,
    storage_options: StorageOptions = None,
) -> WriteReport:
    """Write any dataset, or a view of one, in any format, as `anyrec convert` does.

    Keys, class names and masks are kept, and image files are copied without being encoded anew. The result appears
    whole or not at all, so it may replace its own source.

    The same call resumes an interrupted one. That does not hold where your own code makes the samples, as after
    `Dataset.map`: such a call starts anew, and takes no `shard`.

    Args:
        source: A file, folder, glob or URL, or a Dataset, or a list of either that is joined. Of the options
            from `fields` on, a Dataset takes only `fields`, `masks` and `roles`.
        dest: A path or URL that ends in .lmdb, .rec, .h5, .mat, .tar or .parquet, which chooses the format.
        dialect: Write what other training code reads, such as "insightface" or "caffe".
        overwrite: Replace an existing destination.
        append: Add to a local dataset that anyrec wrote.
        on_error: "raise" stops at a bad sample, and "skip" leaves it out and lists it.
        shuffle: Write in a random order.
        seed: The seed of `shuffle` and `split`.
        split: The source's split to read, such as "train". Or shares by name that add up to 1:
            `{"train": 0.9, "val": 0.1}` writes DEST_train and DEST_val.
        renumber: Drop the keys, and number the samples.
        threads: The number of threads, by default one for each usable core.
        resize: Encode images anew, with a shorter side of this many pixels.
        center_crop: Encode images anew, keeping the central square.
        quality: Encode images anew at this JPEG or WebP quality, from 1 to 100. The other options use 95.
        encoding: Encode images anew as "jpg", "png" or "webp".
        color: Encode images anew with three channels ("RGB") or one ("L").
        independent: Fields that do not line up with the image, so that a resize or crop may leave them behind.
        shards: Write a folder of this many shards, which opens as one dataset.
        shard: Do only shard `i` of `n`, counted from 0, given as `(i, n)` or "i/n".
        scheduler: The address of a Dask cluster that runs the shards, 16 by default.
        exclude: Samples to leave out: the report of `audit` or `verify`, a list of keys, or the path of a file with
            a report's JSON or a key per line.
        source_dialect: Read the source's files in this dialect instead of detecting one.
        fields: Read only these fields.
        mode: How images are read: "RGB", "L", "stored" or "encoded".
        masks: Image fields that hold class ids.
        roles: What fields are to the ops, such as {"gt": "mask"}; see `anyrec.roles`.
        exif: Whether EXIF orientation is applied.
        sample_axis: The axis along which arrays hold their samples, or one for each field, or "file".
        pattern: Which parts of the keys or paths name the sample and the field, such as "{field}/{index}".
        table: A list of files, or several that join, whose rows are the samples.
        allow: Further globals that pickles may call, by dotted name.
        index: A RecordIO index to use, which may name only some records.
        storage_options: Options for fsspec, with which the source is read.

    Returns:
        A report with `datasets` (where they are), the numbers of `samples` and `classes`, a message for each
        `skipped` sample, and `committed`, which is false while other shards are missing.

    Example:
        >>> anyrec.convert(ds.filter(label=[0, 2]), "two.rec").samples
        8
        >>> anyrec.open("two.rec").classes == ds.classes
        True
    """
    read_split, _ = arguments.split_or_shares(split)
    sharding = arguments.sharding(shards, shard, scheduler)
    writing = write_options(locals(), sharding.shards)
    options = reading_options(locals() | {"split": read_split})
    spec = open_spec(source, options, source_dialect, "source_dialect")
    if isinstance(exclude, str | os.PathLike):
        spec = replace(spec, exclude=arguments.absolute_path(exclude, named("exclude")))
    elif exclude is not None:
        spec = replace(spec, exclusions=given_exclusions(exclude))
    if spec.run_id and sharding.only_shard is not None:
        raise UsageError(
            "shard= cannot tell whether the other shards come from the same code, as yours makes these samples. "
            "Write all shards in one call, with shards= and perhaps scheduler="
        )
    job = WriteJob(
        spec, arguments.absolute(dest, "dest"), writing, overwrite, append, arguments.count("threads", threads)
    )
    return job.run(scheduler=sharding.scheduler, only_shard=sharding.only_shard)
