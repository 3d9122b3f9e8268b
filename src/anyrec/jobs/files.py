"""The input of `pack`: what `open` gives for ordinary files, with their companions and checks."""

import logging
import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from anyrec.advice import tried
from anyrec.codecs.image_files import header
from anyrec.codecs.images import file_of
from anyrec.errors import DataError, NotFoundError, UsageError
from anyrec.formats.listing import extracted
from anyrec.formats.listing.lists import ListRow, PackSpec
from anyrec.formats.listing.rows import RowSource, read_each, read_file, version_of
from anyrec.formats.members import Members
from anyrec.formats.record_sources import Part
from anyrec.formats.registry import (
    container_of,
    is_named_as_written,
    manifest_at,
    naming,
    one_file,
    read_metadata,
    uncompressed,
)
from anyrec.formats.shards import narrowed
from anyrec.formats.trees.source import TreeSource
from anyrec.imaging.jpeg import decode_error
from anyrec.jobs.arguments import check_are_fields
from anyrec.jobs.inputs import Input
from anyrec.jobs.recode import check_same_size, check_same_turn
from anyrec.keywords import with_choice
from anyrec.layouts.decide import Choice, ChoiceError, listed
from anyrec.layouts.names import ALL_SPLITS, MAIN_IMAGE, is_image, unlike_classes, with_usual_roles
from anyrec.layouts.patterns import names_of
from anyrec.layouts.splits import no_such_split, numbered, one_split
from anyrec.metadata import SIDECAR_SUFFIX
from anyrec.opening import open_container
from anyrec.schema import Absent, Array, Columns, DecodeOptions, Field, Options, Picture
from anyrec.sources.base import Fields, Source, View, fingerprint
from anyrec.sources.facts import Origin
from anyrec.sources.options import WithOptions
from anyrec.sources.views import Selected
from anyrec.storage.local import visible_entries
from anyrec.storage.paths import ImageFolder, is_same_entry
from anyrec.threads import SERIAL, Pool
from anyrec.writing.samples import Samples

log = logging.getLogger("anyrec")

LEAST_ITEM_BYTES = 64 << 10
_VERIFIED = {exif: DecodeOptions(exif=exif, verified=True) for exif in (False, True)}  # as `check` sees to that


def open_files(spec: PackSpec) -> Source:
    """Return the samples to pack. A refusal has the choices that work."""
    for path in (spec.source, *spec.companions.values()):
        if not path.exists():
            raise NotFoundError(f"{path}: no such file or folder; check the path")

    def trial(choice: Choice) -> Source:
        if not choice.keys() <= {"pattern", "split", "table"}:
            raise UsageError("pack has no such option")
        return _open(replace(spec, options=with_choice(spec.options, choice)))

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
        container = container_of(ImageFolder(spec.source.as_posix(), choose=partial(_chosen, spec)))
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
    outputs = [own for own in map(Path, spec.outputs) if is_same_entry(path.parent, own.parent)]
    if not outputs or not is_named_as_written(path.name):
        return False
    if manifest_at(str(path)):
        return True
    is_output = any(is_same_entry(path, output) for output in outputs)
    if is_output and spec.field == "data":
        raise UsageError(f"{path} is one of the files to pack; name another destination")
    return is_output


class FileInput(Input):
    """The files that a `PackSpec` names, as samples."""

    def __init__(self, spec: PackSpec) -> None:
        self._files = files = _Files(open_files(spec), spec)
        super().__init__(files)
        self._pack = spec
        self.classes = self.classes or list(spec.known_classes or ()) or None
        self.item_bytes = max(self.item_bytes, LEAST_ITEM_BYTES)
        self._must_fit = files.fields_beside()
        may_be_masks = spec.field is None and not files.is_extracted and files.main == MAIN_IMAGE in files.schema
        if may_be_masks and all(map(self._is_palette, range(len(self)))):
            raise UsageError(
                f"{spec.source} holds only palette images. Pass --field mask if their indices are class ids, "
                "or --field image if their colours are meant"
            )

    def plan(self) -> object:
        spec = replace(self._pack, known_classes=None, outputs=())
        return spec, self.classes, fingerprint(self._files), self._files.list_version()

    def version(self, indices: Array) -> object:
        return version_of(path for index in indices.tolist() for path in self._files.paths(index).values())

    def _samples(self, indices: Array, pool: Pool) -> Samples:
        samples = super()._samples(indices, pool)
        if self._files.listed is not None:
            samples.numbers = [self._files.listed_row(index).number for index in indices]
        return samples

    def _check_picture(self, picture: Picture) -> None:
        if picture.swapped or not isinstance(picture.data, bytes):
            picture.data = file_of(picture)
            picture.swapped = False
        fault = decode_error(picture.data)
        if fault:
            raise fault

    def _check_sample(self, index: int, sample: Mapping[str, Any]) -> None:
        super()._check_sample(index, sample)
        main = self._files.main
        if not self._must_fit or not isinstance(sample.get(main), Picture):
            return
        paths = {name: path for name, path in self._files.paths(index).items() if name in self._must_fit}
        try:
            check_same_turn(sample, main, paths, self.masks, self._pack.options.exif)
        except UsageError as error:
            raise UsageError(f"{self._files.location(index)}: {error}") from None
        for name in paths:
            if {name, main}.intersection(self.masks) and isinstance(sample[name], Picture):
                check_same_size(sample[main], sample[name], name)

    def _is_palette(self, index: int) -> bool:
        with suppress(DataError):
            (value,) = self._files.fetch(np.array([index]), [MAIN_IMAGE], SERIAL)[MAIN_IMAGE]
            return isinstance(value, Picture) and isinstance(value.data, bytes) and header(value.data).mode == "P"
        return False


class _Files(View):
    """The opened samples with the fields that `pack` is asked for."""

    def __init__(self, inner: Source, spec: PackSpec) -> None:
        super().__init__(inner)
        self._spec = spec
        whole = inner.inner if isinstance(inner, Selected) else inner
        self.listed = whole.listing if isinstance(whole, RowSource) else None
        self.is_extracted = bool(self.listed and self.listed.entries)
        self._first, *others = inner.schema
        self.main = spec.field or self._first
        has_one_file = len(inner.schema) == 1 + bool(inner.info.classes)
        # Only then does a sample's location name all its files, so that a shard need not look at the others'.
        self._is_located = spec.source.is_dir() and has_one_file and not inner.info.hints.follows_table
        self._companions = spec.companions
        self._files_by_stem = lru_cache(maxsize=4096)(_files_by_stem)
        names = [self.main, *self._companions, *others]
        if len(set(names)) < len(names):
            raise UsageError(f"two fields have the same name among {names}; rename one, or change --field or --with")
        schema = {self.main: inner.schema[self._first]}
        schema |= {name: self._companion_field(name) for name in self._companions}
        schema |= {name: inner.schema[name] for name in others}
        roles = self.listed.roles if self.listed else spec.roles
        check_are_fields(schema, spec.fields, roles)
        if spec.field:  # the role went by the old name
            schema[self.main] = schema[self.main].with_role(None)
        schema = with_usual_roles(schema | {name: schema[name].with_role(role) for name, role in roles.items()})
        self.schema = {name: schema[name] for name in spec.fields or schema}

    def _companion_field(self, name: str) -> Field:
        """Each picture must have its mask, but it may lack its labels, as YOLO's backgrounds do."""
        positions = range(len(self))
        found = partial(self._companion, name)
        first = next(filter(None, map(found, positions)), None)
        if first is None:
            raise DataError(
                f"no file in {self._companions[name]} goes with a sample such as {self.location(0)}; "
                "each needs the same relative path, but for its suffix"
            )
        if is_image(first[0]):
            return Field("picture")
        return Field("bytes", optional=not all(map(found, positions)))

    def _companion(self, name: str, position: int) -> list[str]:
        """Return the files of a further folder that have a sample's path, or else its key, but for the suffix."""
        if self.listed:
            path = os.path.join(self.listed.root, self.listed_row(position).path)
            return self._namesakes(name, os.path.relpath(path, self.listed.root))
        path = self.location(position).removeprefix(f"{self._spec.source.as_posix()}/")
        key = str(self.key(position))
        if not (path.endswith(key) or is_image(key)):
            key += ".suffix"  # it is a stem already, which may have dots
        return self._namesakes(name, path) or self._namesakes(name, key)

    def _namesakes(self, name: str, path: str) -> list[str]:
        folder, stem = os.path.split(os.path.splitext(path)[0])
        return self._files_by_stem(f"{self._companions[name]}/{folder}").get(stem, [])

    def listed_row(self, position: int) -> ListRow:
        assert self.listed
        if isinstance(self.inner, Selected):
            position = self.inner.indices[position]
        return self.listed.rows[position]

    def fields_beside(self) -> set[str]:
        """Return the fields whose files must fit the image. Those that `extract` wrote are as a dataset had them."""
        names = set(self._companions)
        if self.listed:
            names |= set(self.listed.file_fields()[1:]) - {entry.field for entry in self.listed.entries.values()}
        return names & self.schema.keys()

    def paths(self, position: int) -> dict[str, str]:
        """Return those of a sample's files that `list_version` does not cover, by field."""
        paths = {name: path for name in self._companions for path in self._companion(name, position)}
        if self.listed:
            return paths | self.listed.paths(self.listed_row(position))
        if self._is_located:
            paths[self.main] = self.location(position)
        return paths

    def list_version(self) -> object:
        """Return a value that changes with the list of samples."""
        if self.listed:
            return self.listed.rows.digest, self.listed.entries
        if self._is_located:
            return [file.version for file in self.info.files]
        return self.info.versions()

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        names = fields or list(self.schema)
        own = {name: self._first if name == self.main else name for name in names if name not in self._companions}
        found = self.inner.fetch(positions, list(own.values()), pool)
        columns = {name: found[inner] for name, inner in own.items()}
        exif = self._spec.options.exif is not False
        for name, column in columns.items():
            pictures = [value for value in column if type(value) is Picture] if type(column) is list else []
            for picture in pictures:  # whose mode the writer settles from all files
                picture.style = _VERIFIED[picture.style.exif]
            if name == self.main and pictures:
                exif = pictures[0].style.exif
        for name in set(names) - own.keys():
            columns[name] = read_each(partial(self._read, name, exif), positions.tolist(), pool)
        return {name: columns[name] for name in names}

    def _read(self, name: str, exif: bool, position: int) -> Picture | bytes | Absent:
        paths = self._companion(name, position)
        if not paths and self.schema[name].kind == "bytes":
            return Absent.FIELD
        if len(paths) != 1:
            raise DataError(
                f"{self.location(position)}: its {name} must be one file in {self._companions[name]}, "
                f"but is {sorted(paths) or 'missing'}"
            )
        if is_image(paths[0]):
            return Picture(read_file(paths[0]), style=_VERIFIED[exif])
        return read_file(paths[0])


def _files_by_stem(folder: str) -> dict[str, list[str]]:
    stems: dict[str, list[str]] = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for entry in visible_entries(folder):
            if not entry.is_dir():
                stems.setdefault(os.path.splitext(entry.name)[0], []).append(entry.path)
    return stems
