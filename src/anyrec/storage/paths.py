"""Lists the files that a path, folder, glob or URL stands for, on a disk or a server."""

import glob
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatch, fnmatchcase
from pathlib import Path

import numpy as np

from anyrec.errors import DeniedError, NotFoundError, StorageError
from anyrec.redaction import url_name
from anyrec.schema import Array
from anyrec.storage.cache import CacheEntry
from anyrec.storage.cache_folder import discard
from anyrec.storage.file import File
from anyrec.storage.filesystems import COMMITS, StorageOptions, file_system, is_http, pinned, with_retries
from anyrec.storage.local import LocalFile, Walk, absolute, is_broken_link, walk
from anyrec.storage.remote import RemoteFile, info_of, joined_url
from anyrec.storage.urls import is_url, local_path, restored_url, with_root_replaced
from anyrec.system import changed_ns, slashed

SETTLED_NS = 2 * 10**9

Location = str | os.PathLike[str]
NameTest = Callable[[str], bool]
# Given a local folder's files and empty folders, returns those that count.
Choose = Callable[[list[str], list[str]], tuple[list[str], list[str]]]


class ImageFolder(File):
    """It has no bytes of its own. Its format sets `version` and `size` once it has listed the files."""

    def __init__(
        self,
        location: str,
        storage_options: StorageOptions = None,
        walked: Walk | None = None,
        choose: Choose | None = None,
    ) -> None:
        self.location = location
        self.name = url_name(location).rstrip("/")
        self.remote = is_url(location)
        self.storage_options = storage_options
        self.size = 0
        self.version = ""
        self.choose = choose
        self._walked = walked

    def take_walk(self) -> Walk | None:
        """Hand over the pass that showed it to be a tree. Its names are too many to keep."""
        walked = self._walked
        self._walked = None
        return walked

    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        return [b""] * len(offsets)

    def digest(self) -> str:
        return self.version


def cached_listing(folder: str, build: Callable[[], tuple[dict[str, Array], Walk]]) -> dict[str, Array]:
    """Return a local folder's listing. `build` gives it with the walk, whose folders' times guard it."""

    def stamped() -> dict[str, Array]:
        listing, walked = build()
        folders = sorted(walked.folders)
        stamps = _stamps(folders)
        if stamps[:, 0].max() > walked.started_ns - SETTLED_NS:  # a further change might leave such a time as it is
            stamps[:] = -1
        return listing | {"folders": np.array(folders), "stamps": stamps}

    entry = _entry(folder)
    if not is_known_image_folder(folder):
        with suppress(OSError, StorageError):
            discard(entry.path)
        if _exists(entry):  # it cannot be removed
            return stamped()
    return entry.arrays(stamped)


def is_known_image_folder(folder: str) -> bool:
    """Tell whether a folder was listed as one of images, and none of its folders has changed since."""
    entry = _entry(folder)
    if not _exists(entry):
        return False
    table = entry.arrays(dict)
    try:
        return bool(table) and np.array_equal(table["stamps"], _stamps(table["folders"].tolist()))
    except OSError:
        return False


def is_plain_tree(folder: str) -> bool:
    """Tell whether a folder is known to be a tree of files whatever the options, which spares a walk."""
    return not is_url(folder) and is_known_image_folder(folder) and not _exists(_entry(folder, "mixed"))


def mark_as_mixed(folder: str) -> None:
    """Note that a tree also holds data files, so that its listing does not settle what it is."""
    if not is_url(folder):
        _entry(folder, "mixed").arrays(lambda: {"mixed": np.ones(1)})


def _entry(folder: str, kind: str = "listing") -> CacheEntry:
    return CacheEntry(kind, [ImageFolder(folder)])


def _exists(entry: CacheEntry) -> bool:
    try:
        return entry.path.exists()
    except (OSError, StorageError):
        return False


def _stamps(folders: list[str]) -> Array:
    statuses = zip(folders, map(os.stat, folders), strict=True)
    return np.array([(changed_ns(folder, status), status.st_ino % 2**63) for folder, status in statuses])


def lister_for(
    location: Location, storage_options: StorageOptions, is_litter: NameTest, may_be_data: NameTest
) -> tuple["_Disk | _Server", str]:
    """Return what lists a location, and the location as that takes it."""
    if not is_url(location):
        return _Disk(is_litter, may_be_data), slashed(os.path.expanduser(location))
    url = restored_url(location)
    if url.startswith("file://"):  # fsspec would not follow links
        return _Disk(is_litter, may_be_data), slashed(local_path(url))
    return _Server(pinned([url], storage_options)), url


def is_same_entry(one: Path, other: Path) -> bool:
    """Tell whether two real paths name one entry of a folder, as other spellings do on macOS and Windows."""
    if len({unicodedata.normalize("NFD", str(path)).casefold() for path in (one, other)}) > 1:
        return False
    try:
        return one == other or os.path.samestat(one.lstat(), other.lstat())
    except OSError:
        return False


def natural_order(names: Sequence[str]) -> list[str]:
    """Sort so that `_2` comes before `_10`."""
    if len(names) < 2:
        return list(names)
    from natsort import natsorted

    return natsorted(sorted(names), key=lambda name: name.split("/"))


class _Disk:
    """Lists and opens local files, and leaves it to its caller which of them are data."""

    def __init__(self, is_litter: NameTest, may_be_data: NameTest) -> None:
        self._is_litter = is_litter
        self._may_be_data = may_be_data

    def is_glob(self, location: str) -> bool:
        """Tell whether the location is a pattern."""
        return glob.has_magic(location) and not os.path.exists(location)

    def matches(self, pattern: str) -> list[str]:
        """Return the locations that a glob matches, without hidden ones."""
        # glob passes over the folders that it cannot look into.
        for parent in filter(glob.has_magic, map(str, Path(pattern).parents)):
            for path in glob.glob(parent, recursive=True):
                self._refuse_broken_link(path)
                if os.path.isdir(path) and not self._is_litter(os.path.basename(path)):
                    os.stat(os.path.join(path, os.curdir))
        matches = map(slashed, glob.glob(pattern, recursive=True))
        flat = pattern.replace("**/", "*")
        # On Windows, glob also gives names in another letter case.
        return [match for match in matches if fnmatchcase(match, flat) or not fnmatch(match, flat)]

    def file_at(self, location: str, databases: Sequence[str]) -> File | None:
        """Return the file at a location, or the one of these names in it. For any other folder, return None."""
        if not os.path.isdir(location):
            _refuse_interrupted_write(location)
            return LocalFile(location)  # which says what is wrong with the path
        for name in databases:
            if os.path.isfile(os.path.join(location, name)):
                return self.file(location, name)
        return None

    def lists_around(self, file: File, location: str) -> bool:
        """Tell whether the location of a file is its folder, and can be listed."""
        return os.path.isdir(location)

    def folder(self, location: str) -> str:
        """Return the location of a folder, as it is valid from anywhere."""
        return absolute(location)

    def tree(self, folder: str, walked: Walk | None = None) -> File:
        """Return what stands for a folder of loose files."""
        return ImageFolder(folder, None, walked)

    def file(self, folder: str, name: str) -> File:
        """Open a file by its path relative to a folder."""
        return LocalFile(self.location(folder, name))

    def location(self, folder: str, name: str) -> str:
        """Return the location of a file by its path relative to a folder."""
        return posixpath.join(folder, name)

    def distinct(self, files: Iterable[File]) -> list[File]:
        """Return each file once, in the same order, by its name with the fewest symbolic links. Hard links differ."""
        by_name = {file.name: file for file in files}
        aliases = defaultdict(list)
        for name in by_name:
            aliases[os.path.realpath(name)].append(name)
        kept = {name for names in aliases.values() for name in _own_names(names)}
        return [file for name, file in by_name.items() if name in kept]

    def walk(self, folder: str) -> Walk:
        """List the files below a folder. Hidden ones stay, since they mark some kinds of store."""
        return walk(folder, self._is_litter, self._refuse_broken_link)

    def _refuse_broken_link(self, path: str) -> None:
        if self._may_be_data(path) and is_broken_link(path):
            raise NotFoundError(
                f"{path} is a link to {os.readlink(path)}, which is not there, so samples may be missing. "
                "Restore or mount its target, or delete the link"
            )


def _own_names(aliases: Sequence[str]) -> list[str]:
    """Return one of a file's names. In a store of blobs, though, equal shards are links to one file."""
    if len(aliases) == 1:
        return list(aliases)
    direct = min(aliases, key=lambda path: sum(step.is_symlink() for step in (Path(path), *Path(path).parents)))
    if not os.path.islink(direct):
        return [direct]
    shards = {os.path.basename(name): name for name in aliases if re.search(r"\d\d", Path(name).stem)}
    return list(shards.values()) or [direct]


def _refuse_interrupted_write(location: str) -> None:
    path = Path(location)
    if not path.exists() and (path.parent / f".{path.name}.anyrec-tmp" / "ready").exists():
        raise NotFoundError(f"{path}: a write was interrupted while it replaced this; run that command again")


class _Server:
    """Does on a server what `_Disk` does on this machine."""

    def __init__(self, storage_options: StorageOptions) -> None:
        self._options = storage_options

    def is_glob(self, location: str) -> bool:
        if is_http(location):
            return "*" in location.partition("?")[0]
        return glob.has_magic(file_system(location, self._options)[1])

    def matches(self, pattern: str) -> list[str]:
        system, path = file_system(pattern, self._options)
        matches = with_retries(pattern, lambda: system.glob(path), self._options)
        named = path.split("/")
        visible = [match for match in matches if all(_is_meant(part, named) for part in match.split("/"))]
        commits = (self._options or {}).get(COMMITS, {})
        # Two revisions may be one commit, so only the pattern's own is put back.
        as_written = {commits[root]: root for root in commits if f"{root}/" in pattern}
        return [with_root_replaced(system.unstrip_protocol(match), as_written) for match in visible]

    def file_at(self, location: str, databases: Sequence[str]) -> File | None:
        inside = filter(None, (self._file_at(joined_url(location, name)) for name in databases))
        try:
            file = self._file_at(location)
        except DeniedError:  # servers that do not list folders refuse them too
            file = None
            with suppress(DeniedError):
                file = next(inside, None)
            if file is None:
                raise
        return file or next(inside, None)

    def lists_around(self, file: File, location: str) -> bool:
        return file.location != location and not is_http(location)

    def folder(self, location: str) -> str:
        return location

    def location(self, folder: str, name: str) -> str:
        return joined_url(folder, name)

    def file(self, folder: str, name: str) -> File:
        url = joined_url(folder, name)
        return RemoteFile(url, info_of(url, self._options), self._options)

    def distinct(self, files: Iterable[File]) -> list[File]:
        return list({file.name: file for file in files}.values())

    def tree(self, folder: str, walked: Walk | None = None) -> File:
        return ImageFolder(folder, self._options, walked)

    def _file_at(self, url: str) -> File | None:
        try:
            info = info_of(url, self._options)
        except NotFoundError:
            return None
        if info["type"] != "file":
            return None
        return RemoteFile(url, info, self._options)

    def walk(self, folder: str) -> Walk:
        return walk_server(folder, self._options)


def walk_server(folder: str, options: StorageOptions) -> Walk:
    """List the objects below a URL."""
    system, path = file_system(folder, options)
    root = joined_url(path, "")
    below = with_retries(folder, lambda: system.find(root, detail=True), options)
    if not below:
        raise NotFoundError(f"{url_name(folder)}: no such object or folder; check the URL")
    infos = {name.removeprefix(root.rstrip("/")).lstrip("/"): info for name, info in below.items()}
    return Walk(list(infos), infos)


def _is_meant(name: str, pattern_parts: Sequence[str]) -> bool:
    """Tell whether a glob may match this name. As in a shell, a hidden one needs a pattern with its dot."""
    return not name.startswith(".") or any(part.startswith(".") and fnmatchcase(name, part) for part in pattern_parts)
