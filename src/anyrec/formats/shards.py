"""Makes numbered shards behave as the one dataset that they are."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from anyrec.errors import DataError, DeniedError, NotFoundError, wrap_parse_errors
from anyrec.formats.registry import one_file
from anyrec.layouts.files import shape_of
from anyrec.layouts.patterns import Pattern
from anyrec.layouts.splits import class_order
from anyrec.lazy import cached_property
from anyrec.metadata import SIDECAR_SUFFIX, Manifest
from anyrec.sources.options import WithOptions
from anyrec.storage.file import File
from anyrec.storage.filesystems import StorageOptions

EMPTY_TAR_BYTES = range(1024, 10241, 512)  # two blocks of zeros, padded to a record at most

_JOINING_DIALECTS = ("scene_text", "dloc")  # whose own loaders join files of any names
_ANY_NAME = re.compile(r".*?-(\d{5})-of-(\d{5})\b.*")  # as TensorFlow and the Hugging Face Hub name shards


class Listing(NamedTuple):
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
    def set_name(self) -> str:
        return "part" if self.run else self.name.partition(f"-{self.number:05d}-of-")[0]


def check_complete(listings: Sequence[Listing], storage_options: StorageOptions) -> None:
    """Raise if a folder or glob gave the shards of two runs, or lacks some that it asks for."""
    incomplete = defaultdict(list)
    for listing in listings:
        for folder in _folders_of(listing):
            folder.check_one_run()
            folder.count_empty_shards(storage_options)
            if folder.missing():
                incomplete[folder.first.run or folder.first.set_name, folder.first.total].append(folder)
    for (_, total), folders in incomplete.items():
        is_spread = sorted(number for folder in folders for number in folder.numbers) == list(range(total))
        if not is_spread:
            for folder in folders:
                folder.check_missing_are_unwanted()


class _Folder:
    """The shards that a pattern found in one folder."""

    def __init__(self, path: str, pattern: str, shards: Sequence[_Shard]) -> None:
        self._path = path
        self._pattern = pattern
        self._shards = shards
        self.first = shards[0]
        self.numbers = {shard.number for shard in shards}

    def missing(self) -> list[int]:
        """Return the numbers of the shards that were not found."""
        if self.first.run is None and self.numbers == set(range(1, self.first.total + 1)):
            return []  # other tools count from 1
        return [number for number in range(self.first.total) if number not in self.numbers]

    def check_one_run(self) -> None:
        """Raise if the shards are of two runs, or if one is there twice."""
        if len({(shard.run, shard.total) for shard in self._shards}) > 1:
            raise DataError(f"{self._path} mixes the shards of two runs; wait for the later one, or run it again")
        seen: dict[int, _Shard] = {}
        for shard in self._shards:
            first = seen.setdefault(shard.number, shard)
            if first is not shard:
                raise DataError(f"{self._path} holds one shard twice, as {first.name} and {shard.name}; remove one")

    def count_empty_shards(self, storage_options: StorageOptions) -> None:
        """Count the shards whose samples were all skipped, which have a note in place of a data file."""
        for number in filter(self._is_wanted, self.missing()):
            if not self._is_empty(number, storage_options):
                return
            self.numbers.add(number)

    def check_missing_are_unwanted(self) -> None:
        """Raise if a shard that the pattern asks for is missing."""
        missing = list(filter(self._is_wanted, self.missing()))
        if missing:
            raise DataError(
                f"{self._path} is incomplete: of its {self.first.total} shards, {missing[:10]} are missing. "
                "Finish writing or copying it; to open only those that are there, pass a list of their files"
            )

    def _is_wanted(self, number: int) -> bool:
        """Tell whether the pattern asks for this shard. One such as `part-0000[01]*` leaves some out."""
        name = self.first.name.replace(f"{self.first.number:05d}-of-", f"{number:05d}-of-")
        return all(fnmatchcase(name, step) for step in self._picking_steps)

    @cached_property
    def _picking_steps(self) -> list[str]:
        steps = self._pattern.split("/")
        return [step for step in steps if all(fnmatchcase(shard.name, step) for shard in self._shards)]

    def _is_empty(self, number: int, storage_options: StorageOptions) -> bool:
        shard = self.first
        before, _, after = shard.file.location.rpartition(shard.file.name.removeprefix(self._path))
        try:
            note = one_file(f"{before}/part-{number:05d}-of-{shard.total:05d}.empty.anyrec{after}", storage_options)
        except (NotFoundError, DeniedError):
            return False
        with wrap_parse_errors(note.name):
            found = Manifest.parse(note.read(), note.name).shard
        return found is not None and found[:2] == (number, shard.total) and shard.run in (None, found.run)


def _folders_of(listing: Listing) -> list[_Folder]:
    by_folder = defaultdict(list)
    for shard in filter(None, [*map(_shard_of, listing.parts), *(_named(file, file.name) for file in listing.empty)]):
        by_folder[posixpath.dirname(shard.path), shard.set_name].append(shard)
    return [_Folder(path, listing.pattern, shards) for (path, _), shards in by_folder.items()]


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


def agree_on_modes(parts: Sequence[WithOptions]) -> None:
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
    for (run, name), found in modes.items():
        if len(found) > 1:
            for part in shards[run, name]:
                part.default_to_rgb(name)
