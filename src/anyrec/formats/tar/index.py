"""Walks a tar's headers, and lists its files."""

import io
import posixpath
import tarfile
from array import array
from collections.abc import Callable, Iterator

import numpy as np

from anyrec.errors import DataError, Error, FormatError
from anyrec.formats.members import empty_among
from anyrec.keys import as_bytes, offsets_of
from anyrec.layouts.names import is_litter
from anyrec.schema import Array
from anyrec.storage.file import File, Stream, walking_buffer

BLOCK = 512
END_BYTES = 2 * BLOCK
MAX_HEADER_BYTES = 1 << 20
NO_ROW = -1


def index_of(file: File, start: int, stop: int, lost: list[str] | None = None) -> dict[str, Array]:
    """Return the files of the tar in this range of bytes. With `lost`, damage is noted there and not raised.

    The names (`blob`, `bounds`), `offsets` and `sizes` have a row for every file, in the archive's order. `unpacked`
    has the rows that unpacking leaves, each at the place where its name came first.
    """
    blob = bytearray()
    numbers = array("q")
    is_shown = bytearray()
    rows: dict[str, int] = {}
    links: dict[str, str] = {}
    folders = []

    def report(problem: str) -> None:
        problem = f"{file.name} is damaged or cut short: {problem}"
        if lost is None:
            raise DataError(f"{problem}. Fetch it again, or save the rest with `anyrec repair`")
        lost.append(f"what follows member {len(is_shown)}: {problem}")

    for member in _members(file, start, stop, report):
        path = member.name.removeprefix("./")
        place = _place(path)
        is_wanted = not is_litter(path)
        if member.issparse() and is_wanted:
            raise FormatError(f"{file.name}: {path} is a sparse file, which anyrec does not support")
        content = None
        if member.isreg() and not member.issparse():
            content = member.offset_data, member.size
        if member.islnk():
            target = rows.get(_place(member.linkname))
            if target is None and is_wanted:
                report(f"{path} is a hard link to {member.linkname}, which no member before it is")
            if target is None or _place(member.linkname) == place:  # tar links a file that it is given twice
                continue
            if target != NO_ROW:
                content = numbers[3 * target + 1], numbers[3 * target + 2]
        links.pop(place, None)
        if content is None:
            rows[place] = NO_ROW
            if member.isdir():
                folders.append(path)
            elif is_wanted:
                links[place] = path
            continue
        rows[place] = len(is_shown)
        is_shown.append(is_wanted)  # a hidden file is listed for now, as a link may lead to it
        name = as_bytes(path) * is_wanted
        blob += name
        numbers.extend((len(name), *content))
    shown = np.flatnonzero(np.frombuffer(is_shown, bool))
    lengths, offsets, sizes = np.array(numbers, np.int64).reshape(-1, 3)[shown].T
    return {
        "blob": np.frombuffer(blob, np.uint8),
        "bounds": offsets_of(lengths),
        "offsets": offsets,
        "sizes": sizes,
        "unpacked": shown.searchsorted([row for row in rows.values() if row != NO_ROW and is_shown[row]]),
        "empty": empty_among(folders, (place for place, row in rows.items() if row != NO_ROW and is_shown[row])),
        "links": np.array(list(links.values()), str),
    }


def _place(path: str) -> str:
    """Return the one spelling of all paths that are unpacked to the same file."""
    return posixpath.normpath(path.lstrip("/"))


class _Headers(io.BufferedReader):
    """Refuses a long name or an extended header that claims to be huge."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= MAX_HEADER_BYTES:
            raise ValueError(f"a header claims {size} bytes")
        return super().read(size)


def _members(file: File, start: int, stop: int, report: Callable[[str], None]) -> Iterator[tarfile.TarInfo]:
    """Yield the members of tars that lie end to end. `tarfile` takes damage for the end, so each end is checked."""
    stream = _Headers(Stream(file), walking_buffer(file))
    while start < stop:
        end = start
        for member, after in _until_end(stream, start, stop):
            end = after
            yield member
        following = _after_zeros(stream, end, stop)
        if end == start or following - end < BLOCK:
            report(f"at offset {end} is neither a whole member nor the archive's end")
            return
        # A tar ends in two empty blocks, and most tools then fill its last record. No other gap is a seam.
        padding = -(end + END_BYTES - start) % tarfile.RECORDSIZE
        if following < stop and following - end not in (END_BYTES, END_BYTES + padding):
            report(f"at offset {end} are {following - end} zeros, as an unfinished download leaves, and then more data")
        start = following


def _until_end(stream: _Headers, start: int, stop: int) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Yield each member with the offset behind it, until no whole one follows."""
    end = stream.seek(start)
    try:
        with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:
            while member := archive.next():
                if member.size < 0 or not end < archive.offset <= stop:
                    return
                end = archive.offset
                archive.members.clear()  # type: ignore[attr-defined]
                yield member, end
    except Error:
        raise
    except Exception:
        return


def _after_zeros(stream: _Headers, offset: int, stop: int) -> int:
    """Return the offset of the next block that is not empty, or `stop`."""
    for start in range(stream.seek(offset), stop, tarfile.RECORDSIZE):
        data = stream.read(min(tarfile.RECORDSIZE, stop - start))
        zeros = len(data) - len(data.lstrip(b"\0"))
        if zeros < len(data):
            return start + zeros - zeros % BLOCK
    return stop
