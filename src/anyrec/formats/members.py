"""What folders and archives have in common: files with paths."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from anyrec.codecs.image_files import GREY_MODES, file_type, header
from anyrec.errors import DataError
from anyrec.formats.records import Records
from anyrec.keys import ByteKeys
from anyrec.layouts.names import is_litter, role_by_name
from anyrec.layouts.patterns import text_of, texts_of
from anyrec.layouts.splits import subfolders
from anyrec.roles import Role
from anyrec.schema import Array, Field, evenly_spaced
from anyrec.storage.cache import CacheEntry
from anyrec.storage.file import File

MODE_PROBES = 16


class Members(Records):
    """Files as records, whose keys are their paths. `links` lead elsewhere, and are not followed."""

    keys: ByteKeys
    links: Sequence[str] = ()
    empty_folders: Sequence[str] = ()
    archives: Sequence[str] = ()  # the folders that are archives inside this one
    is_folder = False
    turns_pictures = True  # whether EXIF orientation applies by default

    def __init__(self, file: File, lost: list[str] | None = None) -> None:
        """With `lost`, damage is noted there and not raised, and nothing is cached."""
        super().__init__(file)
        self.lost = lost

    def is_worth_caching(self) -> bool:
        return self.lost is None and super().is_worth_caching()

    def listed(self, build: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """Return an archive's table of its members, which `build` works out."""
        if self.lost is not None:
            return build()
        return CacheEntry("members", [self.file]).arrays(build)

    def report(self, problem: str, what: str = "") -> None:
        """Raise for damage, or note `what` it has cost."""
        if self.lost is None:
            raise DataError(f"{self.file.name} is {problem}. Fetch it again, or save the rest with `anyrec repair`")
        self.lost.append(f"{what}{self.file.name} is {problem}")

    def __len__(self) -> int:
        return len(self.keys)

    def location(self, row: int) -> str:
        return f"{self.file.name}, member {self.keys[row]!r}"

    def path(self, row: int) -> str:
        """Return a file's path."""
        return text_of(self.keys.at(row))

    def paths(self) -> list[str]:
        """Return the path of each row."""
        return texts_of(self.keys)

    def paths_if(self, suffixes: Iterable[str]) -> list[str]:
        """Return all paths, or none if a quick search shows that none has any of these suffixes."""
        sign = rf"\.(?:{'|'.join(suffix[1:] for suffix in suffixes)})"
        return self.paths() if re.search(sign, text_of(self.keys.blob.tobytes()), re.IGNORECASE) else []

    @abstractmethod
    def file_at(self, row: int) -> File:
        """Return a member as a file of its own, which is read by ranges."""

    def large_file(self, row: int, *, checksums: bool) -> File | None:
        """Return a member of which it pays to read only parts. With `checksums`, none that has one to check."""
        return None

    def with_replaced(self) -> "Members":
        """Return all members, also those that a later one of the same name replaces."""
        return self

    def folders_beside(self, top: str) -> dict[str, list[str]]:
        """Where this is one split's folder, return the folders that each split has at the place of `top`."""
        return {}

    def content_version(self) -> str:
        """Return a text that differs whenever a member may, though the container's own version does not."""
        return ""

    def some_files(self, rows: Array) -> Iterator[bytes]:
        """Yield files from all over these rows."""
        rows = rows[rows >= 0]
        with suppress(DataError):
            yield from self.probe(rows[evenly_spaced(len(rows), MODE_PROBES)]).values()


def empty_among(folders: Iterable[str], paths: Iterable[str]) -> Array:
    """Return those of an archive's folders that hold nothing."""
    listed = {folder.strip("/") for folder in folders if not is_litter(folder)} - {"", "."}
    if not listed:
        return np.array([], str)
    children = subfolders([*listed, *paths])
    filled = {parent + name for parent, names in children.items() for name in names}
    return np.array(sorted(listed - filled), str)


def usual_mode(files: Iterable[bytes]) -> str:
    """Return "stored" if these images are alike and not plain colour. Among colour ones, a few are often grey."""
    modes = _modes(files)
    if len(modes) == 1 and modes != {"RGB"}:
        return "stored"
    return "RGB"


def role_of_pictures(name: str, files: Iterable[bytes]) -> Role:
    """Return the role that the table of names gives a field with these images."""
    if role_by_name(name, Field("picture"), is_grey=True) != "mask":  # which spares reading them
        return "image"
    modes = _modes(file for file in files if file_type(file) != "jpg")
    is_grey = bool(modes) and modes <= GREY_MODES
    return role_by_name(name, Field("picture"), is_grey=is_grey) or "image"


def _modes(files: Iterable[bytes]) -> set[str]:
    modes = set()
    for file in files:
        with suppress(DataError):
            modes.add(header(file).mode)
    return modes
