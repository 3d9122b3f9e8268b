"""Makes the files that are opened together behave as one dataset: complete, alike, and narrowed as a whole."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from anyrec.errors import DataError, DeniedError, NotFoundError, wrap_parse_errors
from anyrec.formats.registry import one_file, table_file
from anyrec.layouts.files import shape_of
from anyrec.layouts.names import ALL_SPLITS
from anyrec.layouts.patterns import Pattern
from anyrec.layouts.splits import class_order, meant_splits, no_such_split
from anyrec.metadata import SIDECAR_SUFFIX, Manifest
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.sources.options import WithOptions
from anyrec.sources.views import Selected
from anyrec.storage.file import File
from anyrec.storage.filesystems import StorageOptions
from anyrec.threads import Pool

EMPTY_TAR_BYTES = range(1024, 10241, 512)  # two blocks of zeros, padded to a record at most

_JOINING_DIALECTS = ("scene_text", "dloc")  # whose own loaders join files of any names
_ANY_NAME = re.compile(r".*?-(\d{5})-of-(\d{5})\b.*")  # as TensorFlow and the Hugging Face Hub name shards


class Globbed(NamedTuple):
    """The files that one folder or glob gave."""

    pattern: str
    parts: Sequence[WithOptions]
    empty: Sequence[File] = ()


class _Shard(NamedTuple):
    file: File
    path: str
    number: int
    total: int
    run: str | None  # unknown where the file is read without its manifest

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def set_name(self) -> str:
        return "part" if self.run else self.name.partition(f"-{self.number:05d}-of-")[0]


def check_complete(listings: Sequence[Globbed], storage_options: StorageOptions) -> None:
    """Raise if a folder or glob gave the shards of two runs, or lacks some that it asks for."""
    incomplete = defaultdict(list)
    for listing in listings:
        by_folder = defaultdict(list)
        for shard in filter(None, [*map(_shard_of, listing.parts), *(_named(own, own.name) for own in listing.empty)]):
            by_folder[shard.folder, shard.set_name].append(shard)
        for shards in by_folder.values():
            _check_one_run(shards)
            first = shards[0]
            numbers = {shard.number for shard in shards}
            if first.run is None and numbers == set(range(1, first.total + 1)):  # other tools count from 1
                continue
            missing = _wanted(listing.pattern, shards, [own for own in range(first.total) if own not in numbers])
            numbers.update(takewhile(partial(_has_note, first, storage_options), missing))
            if not numbers.issuperset(range(first.total)):
                lacking = [number for number in missing if number not in numbers]
                incomplete[first.run or first.set_name, first.total].append((first.folder, numbers, lacking))
    for (_, total), folders in incomplete.items():
        is_spread = sorted(number for _, numbers, _ in folders for number in numbers) == list(range(total))
        for path, _, lacking in folders:
            if lacking and not is_spread:
                raise DataError(
                    f"{path} is incomplete: of its {total} shards, {lacking[:10]} are missing. "
                    "Finish writing or copying it; to open only those that are there, pass a list of their files"
                )


def _check_one_run(shards: Sequence[_Shard]) -> None:
    """Raise if the shards of a folder are of two runs, or if one is there twice."""
    if len({(shard.run, shard.total) for shard in shards}) > 1:
        raise DataError(f"{shards[0].folder} mixes the shards of two runs; wait for the later one, or run it again")
    seen: dict[int, _Shard] = {}
    for shard in shards:
        first = seen.setdefault(shard.number, shard)
        if first is not shard:
            raise DataError(f"{shard.folder} holds one shard twice, as {first.name} and {shard.name}; remove one")


def _wanted(pattern: str, shards: Sequence[_Shard], numbers: list[int]) -> list[int]:
    """Return those of the numbers that the pattern asks for. One such as `part-0000[01]*` leaves some out."""
    first = shards[0]
    names = {own: first.name.replace(f"{first.number:05d}-of-", f"{own:05d}-of-") for own in numbers}
    steps = [step for step in pattern.split("/") if names and all(fnmatchcase(own.name, step) for own in shards)]
    return [own for own in numbers if all(fnmatchcase(names[own], step) for step in steps)]


def _has_note(shard: _Shard, storage_options: StorageOptions, number: int) -> bool:
    """Tell whether a sibling has a note in place of a data file, as all its samples were skipped."""
    before, _, after = shard.file.location.rpartition(shard.file.name.removeprefix(shard.folder))
    try:
        note = one_file(f"{before}/part-{number:05d}-of-{shard.total:05d}.empty.anyrec{after}", storage_options)
    except (NotFoundError, DeniedError):
        return False
    with wrap_parse_errors(note.name):
        found = Manifest.parse(note.read(), note.name).shard
    return found is not None and found[:2] == (number, shard.total) and shard.run in (None, found.run)


def _shard_of(part: WithOptions) -> _Shard | None:
    """Tell a shard by its manifest, or by its name if the file is read without one."""
    origin = part.origin
    manifest = part.info.manifest
    if manifest is not None:
        return manifest.shard and _Shard(origin.data, origin.name, *manifest.shard)
    return _named(origin.data, origin.name)


def _named(file: File, path: str) -> _Shard | None:
    named = _ANY_NAME.fullmatch(posixpath.basename(path))
    return named and _Shard(file, path, int(named[1]), int(named[2]), None)


def without_empty(files: Sequence[File]) -> list[File]:
    """Leave out the shards to which nothing was written, unless they are all that there is."""
    return [file for file in files if len(files) == 1 or not _is_empty(file)] or list(files)


def _is_empty(file: File) -> bool:
    if file.name.endswith(".tar"):
        is_blank = file.size in EMPTY_TAR_BYTES and not any(file.read())
        return is_blank and not file.sibling(file.basename + SIDECAR_SUFFIX)
    if file.size or "tfrec" not in file.basename:
        return False
    return not _stated_records(file)


def _stated_records(file: File) -> int:
    """Return how many records TFDS has counted in this shard, if it has. A failed download is empty too."""
    info = file.sibling("dataset_info.json")
    shard = _named(file, file.name)
    if info is None or shard is None:
        return 0
    with wrap_parse_errors(info.name):
        for split in json.loads(info.read()).get("splits", ()):
            lengths = split.get("shardLengths", ())
            if f"-{split['name']}." in file.basename and shard.number < len(lengths):
                return int(lengths[shard.number])
    return 0


def joins_any_files(parts: Sequence[WithOptions]) -> bool:
    """Tell whether these files are of a kind that is joined whatever their names."""
    return any(part.origin.dialect in _JOINING_DIALECTS for part in parts)


def all_classes(parts: Sequence[WithOptions], pattern: str | None) -> list[str]:
    """Return the classes of all files, in the order of one that has them all if there is one."""
    lists = [part.info.classes or [] for part in parts]
    names = set().union(*lists)
    whole = (own for own in lists if len(own) == len(names))
    return next(whole, None) or class_order(Pattern(pattern or "{key}"), names)


def agreeing_on_modes(parts: Sequence[WithOptions]) -> list[WithOptions]:
    """Have images of mixed modes come as RGB, also from a shard that happens to hold only one mode."""
    modes: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    shards = defaultdict(list)
    for part in parts:
        manifest = part.info.manifest
        if manifest is None:
            run = shape_of(part.origin.name)
            own = {name: [str(decoding.mode)] for name, decoding in part.info.hints.decoding.items() if len(part)}
        elif manifest.shard:
            run = manifest.shard.run
            own = {field.name: list(field.modes) for field in manifest.fields}
        else:
            continue
        for name in own:
            modes[run, name].update(own[name])
            shards[run, name].append(part)
    rgb = defaultdict(list)
    for (run, name), found in modes.items():
        if len(found) > 1:
            for part in shards[run, name]:
                rgb[part].append(name)
    rebuilt = {part: part.in_rgb(names) for part, names in rgb.items()}
    return [rebuilt.get(part, part) for part in parts]


def narrowed(source: Source, options: Options) -> Source:
    """Return the samples that the options choose among those of all files."""
    if options.table and not source.info.hints.follows_table:
        from anyrec.formats.trees.tables import by_keys

        source = by_keys(source, [table_file(name, source.info.files[0], options) for name in options.table], options)
    if options.split in (None, ALL_SPLITS) or source.info.split:
        return source
    return _by_column(source, str(options.split))


def _by_column(source: Source, split: str) -> Source:
    if "split" not in source.schema:
        raise no_such_split(source.info.name, split)
    with Pool() as pool:
        cells = list(map(str, source.column("split", pool)))
    meant = set(meant_splits(set(cells), split, source.info.name))
    return Selected(source, np.flatnonzero([cell in meant for cell in cells]))
