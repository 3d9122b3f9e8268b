"""Finds the data files that a path, folder, glob or URL means."""

import glob
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from anyrec.errors import DeniedError, FormatError, NotFoundError, StorageError, UsageError, wrap_os_errors
from anyrec.redaction import url_name
from anyrec.storage import folders
from anyrec.storage.braces import expanded
from anyrec.storage.file import File
from anyrec.storage.filesystems import COMMITS, StorageOptions, file_system, is_http, with_retries
from anyrec.storage.hub import pinned
from anyrec.storage.image_folder import ImageFolder, is_known_image_folder
from anyrec.storage.links import is_broken_link
from anyrec.storage.local import LocalFile
from anyrec.storage.naming import Naming
from anyrec.storage.remote import RemoteFile, info_of, joined_url
from anyrec.storage.urls import is_url, local_path, restored_url, with_root_replaced
from anyrec.storage.walk import Entry, visible_entries, walk

Location = str | os.PathLike[str]
DataTest = Callable[[File], bool]


class Found(NamedTuple):
    """The data files at a location."""

    files: list[File]  # in natural order
    is_listed: bool  # a folder or glob chose them, and not the user one by one


def data_files(
    location: Location, naming: Naming, storage_options: StorageOptions = None, holds_data: DataTest | None = None
) -> Found:
    """Find the data files at a location.

    With `holds_data`, which judges by content, it is an error if a folder holds data that would be passed over.
    """
    if not is_url(location):
        return _Disk(naming, holds_data).find(os.path.expanduser(location))
    url = restored_url(location)
    if url.startswith("file://"):  # fsspec would not follow links
        return _Disk(naming, holds_data).find(os.fspath(local_path(url)))
    return _Server(naming, holds_data, pinned([url], storage_options)).find(url)


def one_file(location: Location, naming: Naming, storage_options: StorageOptions = None) -> File:
    """Return the only data file at a location. Several are a UsageError."""
    with wrap_os_errors(location):
        files = data_files(location, naming, storage_options).files
    if len(files) > 1:
        raise UsageError(f"{files[0].name} is one of {len(files)} files there, and this takes one; name it")
    return files[0]


class _Finder(ABC):
    """The rules for folders and globs, which are the same on a disk and on a server."""

    def __init__(self, naming: Naming, holds_data: DataTest | None) -> None:
        self.naming = naming
        self._holds_data = holds_data

    @abstractmethod
    def is_glob(self, location: str) -> bool:
        """Tell whether the location is a pattern."""

    @abstractmethod
    def matches(self, pattern: str) -> list[str]:
        """Return the locations that a glob matches, without hidden ones."""

    @abstractmethod
    def at(self, location: str) -> Found:
        """Return the data files that a file or folder stands for."""

    @abstractmethod
    def file(self, folder: str, name: str) -> File:
        """Open a file by its path relative to a folder."""

    def image_folder(self, folder: str) -> File:
        """Return what stands for a folder of images."""
        return ImageFolder(folder)

    @abstractmethod
    def distinct(self, files: Iterable[File]) -> list[File]:
        """Return each file once, in the same order."""

    def find(self, location: str) -> Found:
        """Return the data files that a file, folder or glob stands for."""
        names = [location] if os.path.exists(location) else expanded(location)
        if names != [location]:
            return Found([file for name in names for file in self.find(name).files], is_listed=False)
        if not self.is_glob(location):
            return self.at(location)
        matches = [match for match in self.matches(location) if not self.naming.is_sidecar(match)]
        if not matches:
            raise NotFoundError(f"no data file matches {url_name(location)}; check the pattern")
        files = (file for match in folders.natural_order(matches) for file in self.at(match).files)
        return Found(self.distinct(files), is_listed=True)

    def in_folder(self, folder: str, names: Iterable[str]) -> Found:
        """Choose the data files among the relative paths of all files below a folder."""
        visible = [name for name in names if not folders.is_hidden(name)]
        chosen = folders.natural_order(
            [name for name in visible if not folders.is_image(name) and self.naming.is_data(name)]
        )
        chosen = [name for name in chosen if not self.naming.archive_kind(name)] or folders.archives_among(
            folder, chosen, visible, self.naming
        )
        self._refuse_passing_over(folder, chosen, visible)
        if not chosen and any(map(folders.is_image, visible)):
            return Found([self.image_folder(folder)], is_listed=False)
        if not chosen:
            raise FormatError(f"{url_name(folder)} holds no data file that anyrec reads, and no images")
        folders.refuse_mixed_splits(folder, chosen, visible, self.naming)
        return Found(self.distinct(self.file(folder, name) for name in chosen), is_listed=True)

    def in_database(self, folder: str, data: File, list_names: Callable[[], Iterable[str]]) -> Found:
        """Take the folder for a database, unless it holds further datasets."""
        names = []
        if self._holds_data:
            with suppress(OSError):  # reading a database takes no right to list its folder
                names = [name for name in list_names() if self.naming.is_data(name) and not folders.is_hidden(name)]
        others = [name for name in names if name != data.basename and self._is_data(folder, name)]
        if self._adds_files(folder, [data.basename], others):
            everything = [data.basename, *others]
            raise UsageError(
                f"{url_name(folder)} is a database, but also holds {others[0]}. Open {data.name!r} for that "
                f"database alone, or all files with {folders.how_to_open(folder, everything, everything, self.naming)}"
            )
        return Found([data], is_listed=False)

    def _refuse_passing_over(self, folder: str, chosen: Sequence[str], visible: Sequence[str]) -> None:
        unknown = folders.unknown_among(visible, self.naming)
        missed = [name for name in folders.natural_order(unknown) if self._is_data(folder, name)]
        if not self._adds_files(folder, chosen, missed):
            return
        advice = f"Open all files with {folders.how_to_open(folder, [*chosen, *missed], visible, self.naming)}"
        if chosen:
            advice += f", or leave it out with {folders.how_to_open(folder, chosen, visible, self.naming)}"
        raise UsageError(f"{url_name(folder)} holds data in {missed[0]}, whose suffix anyrec does not know. {advice}")

    def _adds_files(self, folder: str, names: Sequence[str], further: Sequence[str]) -> bool:
        """Tell whether the further names are more than links to the same files."""
        if not further:
            return False
        files = [self.file(folder, name) for name in (*names, *further)]
        return len(self.distinct(files)) > len(self.distinct(files[: len(names)]))

    def _is_data(self, folder: str, name: str) -> bool:
        if self._holds_data is None:
            return False
        try:
            return self._holds_data(self.file(folder, name))
        except (StorageError, FormatError):  # such as a private note or a pipe, which no name marks as data
            return False


class _Disk(_Finder):
    def is_glob(self, location: str) -> bool:
        return glob.has_magic(location) and not os.path.exists(location)

    def matches(self, pattern: str) -> list[str]:
        # glob passes over the folders that it cannot look into.
        for parent in filter(glob.has_magic, map(str, Path(pattern).parents)):
            for path in glob.glob(parent, recursive=True):
                _refuse_broken_link(path, self.naming)
                if os.path.isdir(path) and not _is_system_folder(path):
                    os.stat(os.path.join(path, os.curdir))
        return glob.glob(pattern, recursive=True)

    def at(self, location: str) -> Found:
        if not os.path.isdir(location):
            _refuse_interrupted_write(location)
            return Found([LocalFile(location)], is_listed=False)  # which says what is wrong with the path
        for name in self.naming.folder_data:
            if os.path.isfile(os.path.join(location, name)):
                return self.in_database(location, self.file(location, name), lambda: self._list(location))
        folder = os.path.abspath(location)
        if is_known_image_folder(folder):
            return Found([self.image_folder(folder)], is_listed=False)
        return self.in_folder(folder, self._list(location))

    def file(self, folder: str, name: str) -> File:
        return LocalFile(os.path.join(folder, name))

    def distinct(self, files: Iterable[File]) -> list[File]:
        """Keep the name with the fewest symbolic links for each file. Hard links are distinct files."""
        by_name = {file.name: file for file in files}
        aliases = defaultdict(list)
        for name in by_name:
            aliases[os.path.realpath(name)].append(name)
        kept = {_most_direct(names) for names in aliases.values()}
        return [file for name, file in by_name.items() if name in kept]

    def _list(self, folder: str) -> Iterator[str]:
        # What a loop leads to is either found anyway, or lies outside the folder.
        return walk(folder, self._entries, skip_loops=True)

    def _entries(self, folder: str) -> Iterator[Entry]:
        for entry in visible_entries(folder):
            if entry.is_symlink():
                _refuse_broken_link(entry.path, self.naming)
            if not _is_system_folder(entry.path):
                yield entry


def _most_direct(paths: Sequence[str]) -> str:
    if len(paths) == 1:
        return paths[0]
    return min(paths, key=lambda path: sum(step.is_symlink() for step in (Path(path), *Path(path).parents)))


def _is_system_folder(path: str) -> bool:
    return os.path.basename(path) == "lost+found"


def _refuse_broken_link(path: str, naming: Naming) -> None:
    if folders.may_be_data(path, naming) and is_broken_link(path):
        raise NotFoundError(
            f"{path} is a link to {os.readlink(path)}, which is not there, so samples may be missing. "
            "Restore or mount its target, or delete the link"
        )


def _refuse_interrupted_write(location: str) -> None:
    path = Path(location)
    if not path.exists() and (path.parent / f".{path.name}.anyrec-tmp" / "ready").exists():
        raise NotFoundError(f"{path}: a write was interrupted while it replaced this; run that command again")


class _Server(_Finder):
    def __init__(self, naming: Naming, holds_data: DataTest | None, storage_options: StorageOptions) -> None:
        super().__init__(naming, holds_data)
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

    def at(self, location: str) -> Found:
        try:
            file = self._file_at(location)
        except DeniedError as denied:  # servers that do not list folders refuse them too
            return self._unlisted_database(location, denied)
        if file:
            return Found([file], is_listed=False)
        data = self._database_at(location)
        if data and is_http(location):
            return Found([data], is_listed=False)
        if data:
            return self.in_database(location, data, lambda: self._list(location))
        return self.in_folder(location, self._list(location))

    def file(self, folder: str, name: str) -> File:
        url = joined_url(folder, name)
        return RemoteFile(url, info_of(url, self._options), self._options)

    def distinct(self, files: Iterable[File]) -> list[File]:
        return list({file.name: file for file in files}.values())

    def image_folder(self, folder: str) -> File:
        return ImageFolder(folder, self._options)

    def _database_at(self, url: str) -> File | None:
        found = (self._file_at(joined_url(url, name)) for name in self.naming.folder_data)
        return next(filter(None, found), None)

    def _file_at(self, url: str) -> File | None:
        try:
            info = info_of(url, self._options)
        except NotFoundError:
            return None
        if info["type"] != "file":
            return None
        return RemoteFile(url, info, self._options)

    def _unlisted_database(self, url: str, denied: DeniedError) -> Found:
        with suppress(DeniedError):
            data = self._database_at(url)
            if data:
                return Found([data], is_listed=False)
        raise denied

    def _list(self, url: str) -> list[str]:
        system, path = file_system(url, self._options)
        root = joined_url(path, "")
        below = with_retries(url, lambda: system.find(root), self._options)
        if not below:
            raise NotFoundError(f"{url_name(url)}: no such object or folder; check the URL")
        return [name.removeprefix(root.rstrip("/")).lstrip("/") for name in below]


def _is_meant(name: str, pattern_parts: Sequence[str]) -> bool:
    """Tell whether a glob may match this name. As in a shell, a hidden one needs a pattern with its dot."""
    return not name.startswith(".") or any(part.startswith(".") and fnmatchcase(name, part) for part in pattern_parts)
