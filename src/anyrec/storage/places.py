"""From what a user names (a path, folder, glob or URL) to the data files that it means."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from anyrec.errors import FormatError, NotFoundError, UsageError, accessing
from anyrec.storage.file import File
from anyrec.storage.local import LocalFile
from anyrec.storage.remote import RemoteFile, info_of, joined_url
from anyrec.storage.servers import file_system, is_http, persistently

Location = str | os.PathLike[str]

LMDB_DATA = "data.mdb"
_DATA_NAME = re.compile(r".*\.(rec|part\d+|pbr?|lmdb|aselmdb|mdb|h5|hdf5?|mat)", re.IGNORECASE)
_SIDE_NAME = re.compile(r".*(\.(idx|lst|anyrec|meta)|-lock|/lock\.mdb|/property|/meta_info\.\w+)")
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation|set)?(?![a-z])")


def is_url(location: Location) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+(://|::)", os.fspath(location)))


def data_files(location: Location) -> tuple[list[File], bool]:
    """The files in natural order, and whether they are all that a folder holds."""
    if is_url(location):
        return _remote_files(os.fspath(location))
    path = os.path.expanduser(location)
    if os.path.isfile(path):
        return [LocalFile(path)], False
    if os.path.isdir(path):
        names = choose_in_folder(path, list(_walk(path)))
        return [LocalFile(os.path.join(path, name)) for name in names], names != [LMDB_DATA]
    if not glob.has_magic(path):
        return [LocalFile(path)], False  # which says what is wrong with it
    matches = choose_in_glob(path, glob.glob(path, recursive=True))
    files = {file.name: file for match in matches for file in data_files(match)[0]}
    return list(files.values()), False


def _remote_files(url: str) -> tuple[list[File], bool]:
    system, path = file_system(url)
    if "*" in url.partition("?")[0] if is_http(url) else glob.has_magic(path):
        matches = choose_in_glob(url, persistently(url, lambda: system.glob(path)))
        files = {f.name: f for match in matches for f in _remote_files(system.unstrip_protocol(match))[0]}
        return list(files.values()), False
    for candidate in (url, joined_url(url, LMDB_DATA)):
        with suppress(NotFoundError):
            if (info := info_of(candidate))["type"] == "file":
                return [RemoteFile(candidate, info)], False
    below = persistently(url, lambda: system.find(path.rstrip("/") + "/"))
    if not below:
        raise NotFoundError(f"{url}: no such object or folder; check the URL")
    names = choose_in_folder(url, [name.removeprefix(path.rstrip("/")).lstrip("/") for name in below])
    return [RemoteFile(found := joined_url(url, name), info_of(found)) for name in names], True


def one_file(location: Location) -> File:
    with accessing(location):
        files = data_files(location)[0]
    if len(files) > 1:
        raise UsageError(f"{files[0].name} is one of {len(files)} files there, and this takes one; name it")
    return files[0]


def choose_in_glob(pattern: str, matches: Sequence[str]) -> list[str]:
    if not (chosen := [match for match in matches if not _SIDE_NAME.fullmatch(f"/{match}")]):
        raise NotFoundError(f"no data file matches {pattern}; check the pattern")
    return _natural(chosen)


def choose_in_folder(folder: str, names: Sequence[str]) -> list[str]:
    """`names` are the relative paths of all files below the folder."""
    if LMDB_DATA in names:
        return [LMDB_DATA]
    visible = [name for name in names if "/." not in f"/{name}"]
    chosen = _natural([name for name in visible if _DATA_NAME.fullmatch(name) and not _SIDE_NAME.fullmatch(f"/{name}")])
    if not chosen:
        raise FormatError(
            f"{folder} holds no LMDB, RecordIO, HDF5 or MATLAB file. `anyrec pack` packs a folder of pictures"
        )
    splits = {found[0]: name for name in reversed(chosen) if (found := _SPLIT.findall(name.lower())[-1:])}
    if len(splits) > 1:
        split = "train" if "train" in splits else min(splits)
        parts = splits[split].removesuffix(f"/{LMDB_DATA}").split("/")
        at = max(at for at, part in enumerate(parts) if split in part.lower())
        spelled = parts[at][parts[at].lower().index(split) :][: len(split)]
        pattern = "/".join([folder.rstrip("/"), *"*" * at, f"*{spelled}*"])
        raise UsageError(
            f"{folder} mixes splits: {' and '.join(sorted(splits.values()))}. Name one with a glob, such as {pattern!r}"
        )
    return chosen


def _natural(names: Sequence[str]) -> list[str]:
    if len(names) < 2:
        return list(names)
    from natsort import natsorted

    return natsorted(sorted(names), key=lambda name: name.split("/"))


def _walk(folder: str) -> Iterator[str]:
    if os.path.isfile(os.path.join(folder, LMDB_DATA)):
        yield LMDB_DATA
        return
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_fail):
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name for name in folders if name[0] != "." and os.path.realpath(os.path.join(parent, name)) not in seen
        ]
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in names if _DATA_NAME.fullmatch(name))


def _fail(error: OSError) -> None:
    raise error  # a folder that cannot be listed would make the dataset silently shorter
