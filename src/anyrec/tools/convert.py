"""Writes a dataset, or a view of one, in any format."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from anyrec.advice import advises
from anyrec.errors import UsageError
from anyrec.jobs.arguments import ConvertOptions, for_reading
from anyrec.jobs.builder import ShardBuilder
from anyrec.jobs.exclusions import given_exclusions
from anyrec.jobs.inputs import Sources, open_spec
from anyrec.jobs.job import WriteReport, run_job
from anyrec.jobs.plan import output_plan
from anyrec.keywords import reading_options
from anyrec.schema import Key
from anyrec.storage.paths import Location

if TYPE_CHECKING:
    from anyrec.tools.audit import AuditReport
    from anyrec.tools.verify import VerifyReport


@advises
def convert(
    source: Sources,
    dest: Location,
    *,
    exclude: "Location | AuditReport | VerifyReport | Iterable[Key] | None" = None,
    source_dialect: str | None = None,
    **options: Unpack[ConvertOptions],
) -> WriteReport:
    """Write any dataset, or a view of one, in any format, as `anyrec convert` does.

    Keys, class names and masks are kept, and image files are copied without being encoded anew. The result appears
    whole or not at all, so it may replace its own source.

    The same call resumes an interrupted one. That does not hold where your own code makes the samples, as after
    `Dataset.map`: such a call starts anew, and takes no `shard`.

    Args:
        source: A file, folder, glob or URL, or a Dataset, or a list of either that is joined.
        dest: A path or URL that ends in .lmdb, .rec, .h5, .mat, .tar or .parquet, which chooses the format.
        exclude: Samples to leave out: the report of `audit` or `verify`, a list of keys, or the path of a file with
            a report's JSON or a key per line.
        source_dialect: Read the source's files in this dialect instead of detecting one.
        **options: The keywords below, and how the source is read, as in `anyrec.open`: `fields`, `mode`, `masks`,
            `roles`, `exif`, `sample_axis`, `pattern`, `table`, `allow`, `index` and `storage_options`. A Dataset
            takes only `fields`, `masks` and `roles`.

    Keyword Args:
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

    Returns:
        A report with `datasets` (where they are), the numbers of `samples` and `classes`, a message for each
        `skipped` sample, and `committed`, which is false while other shards are missing.

    Example:
        >>> anyrec.convert(ds.filter(label=[0, 2]), "two.rec").samples
        8
        >>> anyrec.open("two.rec").classes == ds.classes
        True
    """
    plan = output_plan(dest, options)
    spec = open_spec(source, reading_options(for_reading(options)), source_dialect, "source_dialect")
    if exclude is not None:
        spec = replace(spec, exclusions=given_exclusions(exclude))
    if spec.run_id and plan.sharding.only_shard is not None:
        raise UsageError(
            "shard= cannot tell whether the other shards come from the same code, as yours makes these samples. "
            "Write all shards in one call, with shards= and perhaps scheduler="
        )
    return run_job(ShardBuilder(spec, plan))
