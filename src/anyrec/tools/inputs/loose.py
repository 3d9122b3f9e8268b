"""Opens a folder, an archive or a list for `pack`, without what is no part of the source."""

import logging
import os
import posixpath
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from anyrec.advice import tried
from anyrec.errors import DataError, NotFoundError, UsageError
from anyrec.formats.listing import extracted
from anyrec.formats.listing.pack_spec import PackSpec
from anyrec.formats.listing.reading import RowSource
from anyrec.formats.manifests import is_named_as_written, manifest_at
from anyrec.formats.members import Members
from anyrec.formats.narrowing import narrowed
from anyrec.formats.record_sources import Part
from anyrec.formats.registry import container_of, naming, one_file, read_metadata, uncompressed
from anyrec.formats.shared.tree_source import TreeSource
from anyrec.layouts.decide import Choice, ChoiceError, listed
from anyrec.layouts.labels import numbered
from anyrec.layouts.names import ALL_SPLITS, unlike_classes
from anyrec.layouts.splits import no_such_split, one_split
from anyrec.layouts.templates import names_of
from anyrec.metadata.table import SIDECAR_SUFFIX
from anyrec.opening import open_container, open_options
from anyrec.schema import Field, Options
from anyrec.sources.base import Source
from anyrec.sources.facts import Origin
from anyrec.sources.options import WithOptions
from anyrec.storage.image_folder import ImageFolder

log = logging.getLogger("anyrec")


def open_files(spec: PackSpec) -> Source:
    """Return the samples to pack. A refusal has the choices that work."""
    for path in (spec.source, *spec.companions.values()):
        if not path.exists():
            raise NotFoundError(f"{path}: no such file or folder; check the path")

    def trial(choice: Choice) -> Source:
        if not choice.keys() <= {"pattern", "split", "table"}:
            raise UsageError("pack has no such option")
        checked = open_options(**choice)
        return _open(replace(spec, options=replace(spec.options, **{name: getattr(checked, name) for name in choice})))

    try:
        source = _open(spec)
    except ChoiceError as error:
        error.calls = tried(error.choices, trial)
        raise
    known = list(spec.known_classes or ())
    classes = source.info.classes or known
    if classes[: len(known)] != known or (classes != known and not spec.new_classes):
        new = [name for name in classes if name not in known] or classes
        raise DataError(
            f"the classes {new[:10]} are not among the {len(known)} of --classes-from; remove or rename them"
        )
    if source.info.beside or source.info.left_out:
        log.warning("left out %s", listed([*source.info.beside, *source.info.left_out]))
    return source


def _open(spec: PackSpec) -> Source:
    options = replace(spec.options, classes=spec.known_classes or ())
    if spec.source.is_file() and spec.source.suffix.lower() in (".lst", ".csv", ".tsv", ".txt"):
        if options.pattern or options.table:
            raise UsageError(f"{spec.source} is a list, so pattern= and table= have no effect; leave them out")
        return narrowed(RowSource(spec), options)
    members = _members(spec)
    if spec.mix_splits:
        options = replace(options, pattern=options.pattern or "{key}")
    if spec.field == "data":
        return _each_file(members, options)
    source = open_container(members, options)
    if options.classes and not source.info.classes:
        # One folder is no class by itself, but here it is one more.
        tops = {path.rpartition("/")[0] for path in members.paths()} - {""}
        if len(tops) == 1 and not unlike_classes(tops):
            source = open_container(members, replace(options, classes=(*options.classes, *tops - {*options.classes})))
    return narrowed(source, options)


def _members(spec: PackSpec) -> Members:
    if spec.source.is_dir():
        schema = extracted.Schema.load(spec.source)
        if schema and sum(entry.names_files for entry in schema.columns.values()) > 1:
            raise UsageError(
                f"the folders of {spec.source} are fields that `anyrec extract` wrote, not classes. "
                f"Pack {spec.source / extracted.TABLE}, or one of the folders"
            )
        folder = ImageFolder(str(spec.source))
        folder.choose = partial(_chosen, spec)
        container = container_of(folder)
    else:
        container = container_of(uncompressed(one_file(spec.source)))
    if not isinstance(container, Members) or read_metadata(container):
        raise UsageError(f"{spec.source} is no folder, archive or list of files; `anyrec convert` takes a dataset")
    if spec.suffixes and not container.is_folder:
        raise UsageError(
            "exts= (--exts) chooses among a folder's files; in an archive, use a pattern such as {key}.jpg"
        )
    return container


def _each_file(members: Members, options: Options) -> Source:
    """Return each file as a sample of its own, whatever it holds. The first folders are the classes."""
    where = members.file.name
    if options.table or options.pattern not in (None, "{key}"):
        raise UsageError('field="data" takes each file as it is, so it goes with no pattern= or table=')
    paths = dict(enumerate(members.paths()))
    if not options.pattern and options.split != ALL_SPLITS:
        chosen = one_split(members.paths(), options.split, where)
        if options.split and not chosen:
            raise no_such_split(where, options.split)
        paths = chosen or paths
    loose = [path for path in paths.values() if "/" not in path]
    if 0 < len(loose) < len(paths):
        raise DataError(f"{where}/{loose[0]} lies beside the class folders, so it has no label; move it into one")
    folders = [path.partition("/")[0] for path in paths.values() if not loose]
    empty = [folder for folder in members.empty_folders if "/" not in folder and not loose and not options.split]
    own, labels = np.unique([*folders, *empty], return_inverse=True)
    labels, classes = numbered(labels[: len(folders)], own.tolist(), {}, options.classes)
    part = Part(Field("bytes"), np.array(list(paths), np.int64), bytes)
    source = TreeSource(members, {"data": part}, names_of(list(paths.values())), labels, classes * bool(folders))
    return WithOptions(source, Origin(where, members.format, "files", "", members.files, len(source)), options, None)


def _chosen(spec: PackSpec, paths: list[str], empty: list[str]) -> tuple[list[str], list[str]]:
    """Return a folder's files and empty folders, without the datasets and the companions' folders that lie in it."""
    folders = {posixpath.dirname(path) for path in paths}.union(empty)
    real = {folder: Path(os.path.realpath(spec.source / folder)) for folder in folders}
    companions = [
        os.path.realpath(folder) for folder in spec.companions.values() if not spec.source.is_relative_to(folder)
    ]
    apart = {folder for folder in folders if any(map(real[folder].is_relative_to, (*companions, *spec.outputs)))}
    datasets = set()
    present = set(paths)
    for path in filter(naming().is_data, paths):
        folder, name = posixpath.split(path)
        if is_named_as_written(folder) and (name in naming().folder_data or name.startswith("part-")):
            apart.add(folder)
        elif path + SIDECAR_SUFFIX in present or _is_written(spec, real[folder] / name):
            datasets |= {path, path + SIDECAR_SUFFIX, *naming().sidecars_of(path)}
    inside = tuple(f"{folder}/" for folder in apart)
    kept = [path for path in paths if path not in datasets and not path.startswith(inside)]
    wanted = [path for path in kept if path.lower().endswith(spec.suffixes or "")]
    if not wanted:
        raise DataError(f"{spec.source} holds no images or other files to pack")
    destinations = {parent for output in spec.outputs for parent in Path(output).parents}
    empty = [folder for folder in empty if folder not in apart and real[folder] not in destinations]
    if spec.suffixes:  # a class keeps its number without any such file
        empty += set(map(posixpath.dirname, kept)) - set(map(posixpath.dirname, wanted)) - {""}
    return wanted, sorted(empty)


def _is_written(spec: PackSpec, path: Path) -> bool:
    """Look only beside the destination, as opening each file of a whole tree of MATLAB files would take long."""
    if str(path.parent) not in map(os.path.dirname, spec.outputs) or not is_named_as_written(path.name):
        return False
    if manifest_at(str(path)):
        return True
    if str(path) in spec.outputs and spec.field == "data":
        raise UsageError(f"{path} is one of the files to pack; name another destination")
    return str(path) in spec.outputs
