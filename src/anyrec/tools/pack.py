"""Packs ordinary files into a dataset, whose class numbers agree with its neighbours'."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, Unpack

from anyrec import keywords
from anyrec.advice import advises
from anyrec.dataset import Dataset
from anyrec.errors import DataError, FormatError, UsageError
from anyrec.formats.listing.lists import PackSpec, Spelling
from anyrec.formats.registry import is_named_as_written, manifest_at, naming, read_manifest, sink_for
from anyrec.jobs import arguments
from anyrec.jobs.arguments import PackOptions, named
from anyrec.jobs.builder import ShardBuilder
from anyrec.jobs.job import WriteReport, run_job
from anyrec.jobs.overlap import neighbours
from anyrec.jobs.plan import OutputPlan, output_plan
from anyrec.keywords import given_roles, reading_options
from anyrec.metadata import Manifest
from anyrec.redaction import url_name
from anyrec.storage.paths import Location, is_same_entry
from anyrec.storage.urls import is_url
from anyrec.writing.staging import Staging

log = logging.getLogger("anyrec")


@advises
def pack(
    source: Location,
    dest: Location,
    *,
    field: str | None = None,
    with_: Mapping[str, Location] | None = None,
    root: Location | None = None,
    exts: Sequence[str] = (),
    text: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    quotes: Literal["keep", "strip"] | None = None,
    classes_from: Location | Dataset | None = None,
    own_classes: bool = False,
    mix_splits: bool = False,
    **options: Unpack[PackOptions],
) -> WriteReport:
    """Pack the samples that `open` gives for a folder, an archive or a list of files, as `anyrec pack` does.

    Each image is stored unchanged under its relative path, after a check that it decodes. The dataset appears whole
    or not at all, and the same call resumes an interrupted one.

    Args:
        source: A local folder, zip or tar, or a .lst, .csv or .tsv list.
        dest: A path or URL that ends in .lmdb, .rec, .h5, .mat, .tar or .parquet, which chooses the format.
        field: The files' field: "image", "mask", or "data" for files of any kind.
        with_: Folders by field name, whose files of the same relative stem are added.
        root: What a list's paths are relative to, by default its folder.
        exts: Pack only files with these suffixes.
        text: Columns of a list that hold text, whatever it looks like.
        decimal: A list's decimal mark, where it is in doubt.
        quotes: Whether a list's quotation marks are text ("keep") or enclose cells ("strip").
        classes_from: Number the classes as this dataset does. Without this or `own_classes`, it is an error if a
            dataset beside `dest` numbers the same names differently.
        own_classes: Number the classes anew, whatever lies beside `dest`.
        mix_splits: Take folders named like train and val, or images and masks, as ordinary ones.
        **options: The keywords below, and those with which `anyrec.convert` writes.

    Keyword Args:
        masks: Fields besides "mask" that hold class ids; in a list, columns of paths.
        roles: What fields are to the ops, such as {"gt": "mask"}; see `anyrec.roles`.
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
    plan = output_plan(dest, options)
    given = arguments.for_reading(options)
    fields = keywords.names(arguments.named("fields"), given.pop("fields", None))
    roles = given_roles(given.pop("roles", None), given.pop("masks", ()))
    known_classes = _known_classes(plan, classes_from)
    arguments.check_choice("decimal", decimal, (None, ".", ","))
    arguments.check_choice("quotes", quotes, (None, "keep", "strip"))
    if root is not None:
        root = arguments.absolute_path(root, named("root"))
    files = PackSpec(
        source=arguments.absolute_path(source, "source"),
        root=root,
        field=field,
        companions=_companions(with_),
        roles=roles,
        suffixes=tuple(f".{suffix.lower().lstrip('.')}" for suffix in keywords.names(arguments.named("exts"), exts)),
        spelling=Spelling(keywords.names(arguments.named("text"), text), decimal, quotes),
        fields=fields,
        options=replace(reading_options(given), as_stored=True),
        mix_splits=mix_splits,
        known_classes=known_classes,
        new_classes=classes_from is None,
        number_labels=bool(known_classes or own_classes),
        outputs=_outputs(plan),
    )
    if files.source.is_file() and any(is_same_entry(files.source.resolve(), Path(own)) for own in files.outputs):
        raise UsageError(f"{files.source} is the source; name another destination")
    builder = ShardBuilder(files, plan)
    if not own_classes and classes_from is None and builder.input.classes:
        _check_neighbours(plan, builder.input.classes)
    return run_job(builder)


def _companions(folders: Mapping[str, Location] | None) -> dict[str, Path]:
    if folders is None:
        return {}
    if not isinstance(folders, Mapping) or not all(name and isinstance(name, str) for name in folders):
        raise UsageError(f"{named('with_')} takes folders by field name, such as {{'mask': 'masks'}}")
    return {name: arguments.absolute_path(folder, named("with_")) for name, folder in folders.items()}


def _known_classes(plan: OutputPlan, classes_from: Location | Dataset | None) -> tuple[str, ...] | None:
    """Return the classes that keep their numbers: those of `classes_from`, or of the dataset that is appended to."""
    if isinstance(classes_from, Dataset):
        if not classes_from.classes:
            raise UsageError(f"the dataset in {named('classes_from')} has no class names to reuse")
        return tuple(classes_from.classes)
    if classes_from is not None:
        location = arguments.absolute(classes_from, named("classes_from"))
        classes = _classes_in(read_manifest(location))
        if not classes:
            raise FormatError(
                f"{url_name(location)} has no class names to reuse; name a dataset that was packed from class folders"
            )
        return classes
    if plan.append:
        Staging(Path(plan.destination), naming()).settle()
        return _classes_in(manifest_at(plan.destination))
    return None


def _outputs(plan: OutputPlan) -> tuple[str, ...]:
    """Return the real paths of the datasets and sidecars that the job writes on this machine."""
    if is_url(plan.destination):
        return ()
    sink = sink_for(plan.name, plan.content.dialect)
    folder = os.path.realpath(plan.folder)
    return tuple(os.path.join(folder, name) for dataset in plan.datasets for name in sink.names(dataset))


def _check_neighbours(plan: OutputPlan, classes: Sequence[str]) -> None:
    """Refuse classes that a dataset beside the destination numbers differently.

    A split that lacks a class would otherwise shift every later label.
    """
    numbers = {name: number for number, name in enumerate(classes)}
    for neighbour in sorted(set(neighbours(plan)) - set(plan.datasets)):
        if neighbour.startswith(".") or not is_named_as_written(neighbour):
            continue
        shown = url_name(plan.location(neighbour))
        try:
            theirs = _classes_in(manifest_at(plan.location(neighbour)))
        except PermissionError:
            log.warning("the classes of %s cannot be compared, as access to it is denied", shown)
            continue
        for number, name in enumerate(theirs):
            if name in numbers and name not in classes[number : number + 1]:  # two classes may have one name
                raise DataError(
                    f"the class {name!r} would be {numbers[name]} in {plan.name}, but is {number} in {shown}. "
                    f"Pass classes_from= (--classes-from {shown}) to number alike, "
                    "or own_classes=True (--own-classes) to go on"
                )


def _classes_in(manifest: Manifest | None) -> tuple[str, ...]:
    return tuple((manifest or Manifest()).classes or ())
