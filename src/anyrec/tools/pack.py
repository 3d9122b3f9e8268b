"""Packs ordinary files into a dataset, whose class numbers agree with its neighbours'."""

import logging
import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from anyrec.advice import advises
from anyrec.dataset import Dataset
from anyrec.errors import DataError, FormatError, UsageError
from anyrec.formats.listing.lists import PackSpec, Spelling
from anyrec.formats.registry import is_named_as_written, manifest_at, naming, read_manifest, sink_for
from anyrec.jobs import arguments
from anyrec.jobs.arguments import OnError, Shard, named
from anyrec.jobs.job import WriteJob, WriteReport
from anyrec.jobs.plan import write_options
from anyrec.metadata import Manifest
from anyrec.opening import Tables, given_roles, open_options
from anyrec.redaction import url_name
from anyrec.roles import Role
from anyrec.storage.filesystems import file_system, is_http, with_retries
from anyrec.storage.paths import Location
from anyrec.storage.urls import is_url
from anyrec.writing.staging import Staging

log = logging.getLogger("anyrec")


def classes_to_extend(destination: str) -> tuple[str, ...]:
    """Return the class names of the dataset that is appended to."""
    Staging(Path(destination), naming()).settle()
    return _classes_in(manifest_at(destination))


def classes_at(location: str) -> tuple[str, ...]:
    """Return the class names of a dataset that must have some."""
    classes = _classes_in(read_manifest(location))
    if not classes:
        raise FormatError(
            f"{url_name(location)} has no class names to reuse; name a dataset that was packed from class folders"
        )
    return classes


def check_neighbours(destination: str, own: Sequence[str], classes: Sequence[str]) -> None:
    """Refuse classes that a dataset beside the destination numbers differently, unless it is among `own`.

    A split that lacks a class would otherwise shift every later label.
    """
    numbers = {name: number for number, name in enumerate(classes)}
    folder, own_name = os.path.split(destination)
    for neighbour in sorted(_names_in(folder)):
        if neighbour in own or neighbour.startswith(".") or not is_named_as_written(neighbour):
            continue
        location = os.path.join(folder, neighbour)
        shown = url_name(location)
        for number, name in enumerate(_classes_of_neighbour(location)):
            if name in numbers and name not in classes[number : number + 1]:  # two classes may have one name
                raise DataError(
                    f"the class {name!r} would be {numbers[name]} in {own_name}, but is {number} in {shown}. "
                    f"Pass classes_from= (--classes-from {shown}) to number alike, "
                    "or own_classes=True (--own-classes) to go on"
                )


def _classes_in(manifest: Manifest | None) -> tuple[str, ...]:
    if manifest is None:
        return ()
    return tuple(manifest.classes or ())


def _names_in(folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):  # the folder is yet to be made
        if not is_url(folder):
            return os.listdir(folder)
        system, path = file_system(folder)
        found = with_retries(folder, lambda: system.ls(path, detail=False))
        return [posixpath.basename(name.rstrip("/")) for name in found]
    return []


def _classes_of_neighbour(location: str) -> tuple[str, ...]:
    try:
        return _classes_in(manifest_at(location))
    except PermissionError:
        log.warning("the classes of %s cannot be compared, as access to it is denied", url_name(location))
        return ()


@advises
def pack(
    source: Location,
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
    field: str | None = None,
    with_: Mapping[str, Location] | None = None,
    masks: Sequence[str] = (),
    roles: Mapping[str, Role] | None = None,
    root: Location | None = None,
    exts: Sequence[str] = (),
    text: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    quotes: Literal["keep", "strip"] | None = None,
    classes_from: Location | Dataset | None = None,
    own_classes: bool = False,
    mix_splits: bool = False,
    exif: bool | None = None,
    fields: Sequence[str] | None = None,
    pattern: str | None = None,
    table: Tables = None,
) -> WriteReport:
    """Pack the samples that `open` gives for a folder, an archive or a list of files, as `anyrec pack` does.

    Each image is stored unchanged under its relative path, after a check that it decodes. The dataset appears whole
    or not at all, and the same call resumes an interrupted one.

    Args:
        source: A local folder, zip or tar, or a .lst, .csv or .tsv list.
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
        field: The files' field: "image", "mask", or "data" for files of any kind.
        with_: Folders by field name, whose files of the same relative stem are added.
        masks: Fields besides "mask" that hold class ids; in a list, columns of paths.
        roles: What fields are to the ops, such as {"gt": "mask"}; see `anyrec.roles`.
        root: What a list's paths are relative to, by default its folder.
        exts: Pack only files with these suffixes.
        text: Columns of a list that hold text, whatever it looks like.
        decimal: A list's decimal mark, where it is in doubt.
        quotes: Whether a list's quotation marks are text ("keep") or enclose cells ("strip").
        classes_from: Number the classes as this dataset does. Without this or `own_classes`, it is an error if a
            dataset beside `dest` numbers the same names differently.
        own_classes: Number the classes anew, whatever lies beside `dest`.
        mix_splits: Take folders named like train and val, or images and masks, as ordinary ones.
        exif: Whether masks and other added files fit the images after EXIF has turned them. False turns nothing.
        fields: Pack only these fields.
        pattern: Which parts of the paths name the sample, the field and the label, such as "{label}.{key}.jpg".
        table: A list of files, or several that join, whose rows are the samples.

    Returns:
        A report with `datasets` (where they are), the numbers of `samples` and `classes`, a message for each
        `skipped` sample, and `committed`, which is false while other shards are missing.

    Example:
        >>> report = anyrec.pack("pictures", "pets.rec", with_={"mask": "masks"})
        >>> report.samples, report.classes
        (12, 3)
    """
    if isinstance(source, Dataset):
        raise UsageError("only files are packed; anyrec.convert takes a Dataset")
    sharding = arguments.sharding(shards, shard, scheduler)
    writing = write_options(locals(), sharding.shards)
    read_split, _ = arguments.split_or_shares(split)
    options = open_options(exif=exif, pattern=pattern, split=read_split, table=table)
    arguments.check_choice("decimal", decimal, (None, ".", ","))
    arguments.check_choice("quotes", quotes, (None, "keep", "strip"))
    if root is not None:
        root = arguments.absolute_path(root, named("root"))
    files = PackSpec(
        source=arguments.absolute_path(source, "source"),
        root=root,
        field=field,
        companions=_companions(with_),
        roles=given_roles(roles, arguments.names("masks", masks)),
        suffixes=tuple(f".{suffix.lower().lstrip('.')}" for suffix in arguments.names("exts", exts)),
        spelling=Spelling(arguments.names("text", text), decimal, quotes),
        fields=arguments.names("fields", fields),
        options=replace(options, as_stored=True),
        mix_splits=mix_splits,
    )
    job = WriteJob(
        files, arguments.absolute(dest, "dest"), writing, overwrite, append, arguments.count("threads", threads)
    )

    known_classes = _known_classes(job, classes_from)
    files = replace(
        files,
        known_classes=known_classes,
        new_classes=classes_from is None,
        number_labels=bool(known_classes or own_classes),
        outputs=_outputs(job),
    )
    if os.path.realpath(files.source) in files.outputs and files.source.is_file():
        raise UsageError(f"{files.source} is the source; name another destination")
    job = replace(job, inputs=files)
    numbering_is_chosen = own_classes or classes_from is not None
    if not numbering_is_chosen and not is_http(job.destination) and job.input.classes:
        check_neighbours(job.destination, job.datasets, job.input.classes)
    return job.run(scheduler=sharding.scheduler, only_shard=sharding.only_shard)


def _companions(folders: Mapping[str, Location] | None) -> dict[str, Path]:
    if folders is None:
        return {}
    if not isinstance(folders, Mapping) or not all(name and isinstance(name, str) for name in folders):
        raise UsageError(f"{named('with_')} takes folders by field name, such as {{'mask': 'masks'}}")
    return {name: arguments.absolute_path(folder, named("with_")) for name, folder in folders.items()}


def _known_classes(job: WriteJob, classes_from: Location | Dataset | None) -> tuple[str, ...] | None:
    """Return the classes that keep their numbers: those of `classes_from`, or of the dataset that is appended to."""
    if isinstance(classes_from, Dataset):
        if not classes_from.classes:
            raise UsageError(f"the dataset in {named('classes_from')} has no class names to reuse")
        return tuple(classes_from.classes)
    if classes_from is not None:
        return classes_at(arguments.absolute(classes_from, named("classes_from")))
    if job.append and not is_url(job.destination):
        return classes_to_extend(job.destination)
    return None


def _outputs(job: WriteJob) -> tuple[str, ...]:
    """Return the real paths of the datasets and sidecars that the job writes on this machine."""
    if is_url(job.destination):
        return ()
    path = Path(job.destination)
    sink = sink_for(path.name, job.options.dialect)
    folder = os.path.realpath(path.parent)
    return tuple(os.path.join(folder, name) for dataset in job.datasets for name in sink.names(dataset))
