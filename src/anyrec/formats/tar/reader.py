"""A tar file as a table of its members' paths and places, which is built once."""

import io
import posixpath
import tarfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from anyrec.codecs.image_files import file_type, header, orientation
from anyrec.errors import DataError, Error, FormatError
from anyrec.formats.members import Members, empty_among
from anyrec.keys import ByteKeys, as_bytes, gather, offsets_of
from anyrec.layouts.names import is_image, is_litter
from anyrec.lazy import cached_property
from anyrec.metadata import SIDECAR_SUFFIX, Metadata
from anyrec.schema import Array, Columns, Field
from anyrec.sources.base import Fields, Source
from anyrec.storage.file import File, Stream, walking_buffer
from anyrec.storage.inflated import Slice
from anyrec.storage.stretch import LARGE
from anyrec.threads import Pool

BLOCK = 512
END_BYTES = 2 * BLOCK
MAX_HEADER_BYTES = 1 << 20
NO_ROW = -1

OWNER = "anyrec"  # of the members that anyrec writes
OWNER_AT = 265

MARK = "__anyrec__"  # a member that says that the sidecar is needed; WebDataset passes over such names


def _index_of(archive: Members) -> dict[str, Array]:
    """Return the files of a tar.

    The names (`blob`, `bounds`), `offsets` and `sizes` have a row for every file, in the archive's order. `unpacked`
    has the rows that unpacking leaves, each at the place where its name came first.
    """
    file = archive.file
    blob = bytearray()
    numbers = array("q")
    is_shown = bytearray()
    rows: dict[str, int] = {}
    links: dict[str, str] = {}
    folders = []

    def report(problem: str) -> None:
        archive.report(f"damaged or cut short: {problem}", f"what follows member {len(is_shown)}: ")

    for member in _members(file, report):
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


def _members(file: File, report: Callable[[str], None]) -> Iterator[tarfile.TarInfo]:
    """Yield the members of tars that lie end to end. `tarfile` takes damage for the end, so each end is checked."""
    stream = _Headers(Stream(file), walking_buffer(file))
    start = 0
    stop = file.size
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


class Tar(Members):
    """The files that unpacking a tar leaves. With `lost`, damage is noted there and not raised."""

    format = "tar"

    @cached_property
    def index(self) -> dict[str, Array]:
        """All files in the archive's order, also the replaced ones, as `_index_of` lists them."""
        return self.listed(lambda: _index_of(self))

    @cached_property
    def keys(self) -> ByteKeys:  # type: ignore[override]
        blob, bounds, rows = self.index["blob"], self.index["bounds"], self._rows
        if np.array_equal(rows, np.arange(len(bounds) - 1)):
            return ByteKeys(blob, bounds)
        lengths = np.diff(bounds)[rows]
        return ByteKeys(gather(blob, bounds[rows], lengths), offsets_of(lengths))

    @cached_property
    def _rows(self) -> Array:
        return self.index["unpacked"]

    def with_replaced(self) -> Members:
        listed = ByteKeys(self.index["blob"], self.index["bounds"])
        if len(listed) == len(self):
            return self
        whole = Tar(self.file, self.lost)
        whole.index = self.index
        whole._rows = np.flatnonzero(self.keys.rows_of(listed.stored()) >= 0)
        return whole

    def file_at(self, row: int) -> File:
        start, size = (int(self.index[name][self._rows[row]]) for name in ("offsets", "sizes"))
        return Slice(self.file, self.path(row), start, size)

    def large_file(self, row: int, *, checksums: bool) -> File | None:
        if self.index["sizes"][self._rows[row]] < LARGE:
            return None
        return self.file_at(row)

    @property
    def turns_pictures(self) -> bool:  # type: ignore[override]
        """A tar that anyrec wrote asks for its sidecar if it turns any."""
        return self.file.peek(OWNER_AT, len(OWNER) + 1) != f"{OWNER}\0".encode()

    @property
    def empty_folders(self) -> list[str]:  # type: ignore[override]
        return list(self.index["empty"].tolist())

    @property
    def links(self) -> list[str]:  # type: ignore[override]
        return list(self.index["links"].tolist())

    def read(self, rows: Array) -> list[bytes]:
        rows = self._rows[rows]
        return self.file.read_many(self.index["offsets"][rows].tolist(), self.index["sizes"][rows].tolist())


class WrittenFields(Source):
    """The members that anyrec wrote, at the places that its metadata has."""

    def __init__(self, tar: Tar, metadata: Metadata) -> None:
        if tar.lost is None and tar.file.size != metadata.manifest.data_bytes:
            raise DataError(
                f"{tar.file.name} has {tar.file.size} bytes, but anyrec wrote {metadata.manifest.data_bytes}: "
                "it is cut short or was changed. `anyrec repair` saves what is valid"
            )
        self._file = tar.file
        self._metadata = metadata
        self._numbers = {field.name: number for number, field in metadata.manifest.inline_fields.items()}
        self.schema = dict.fromkeys(self._numbers, Field("bytes"))

    def __len__(self) -> int:
        return len(self._metadata)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        table = self._metadata.table
        columns: Columns = {}
        for name in fields or self.schema:
            offsets, sizes = (table[f"{part}{self._numbers[name]}"][positions].tolist() for part in ("offset", "size"))
            columns[name] = self._file.read_many(offsets, sizes)
        return columns


def header_of(name: str, size: int, owner: str = OWNER) -> bytes:
    """Return a member's header as anyrec writes it."""
    member = tarfile.TarInfo(name)
    member.size = size
    member.uname = owner
    return member.tobuf(tarfile.PAX_FORMAT)


def refuse_lost_sidecar(tar: Tar) -> None:
    """Raise if a tar without metadata would lose its masks or its EXIF setting. A repair reports that as lost."""
    if not len(tar) or not tar.remember("needs its sidecar", lambda: np.array([_needs_sidecar(tar)]))[0]:
        return
    problem = (
        f"anyrec wrote {tar.file.name}, but {tar.file.basename}{SIDECAR_SUFFIX}, which says which fields are masks "
        "and whether EXIF orientation applies, is missing"
    )
    if tar.lost is None:
        raise DataError(
            f'{problem}. Put it beside the file, or pass dialect="archive" (--dialect archive) for the bare members, '
            "with masks=, roles= and exif= as they need"
        )
    tar.lost.append(f"the settings: {problem}")


def _needs_sidecar(tar: Tar) -> bool:
    if MARK.encode() in tar.keys.stored():
        return True
    name = tar.path(0)
    size = int(tar.index["sizes"][0])
    if tar.lost:  # the mark comes last, so it may be gone
        is_in_doubt = _starts_with(tar, header_of(name, size))
    else:
        is_in_doubt = _ends_as_release_0_2(tar, name) and _starts_with(tar, header_of(name, size, owner=""))
    return is_in_doubt and any(_may_have_settings(tar, row) for row in range(len(tar)))


def _starts_with(tar: Tar, start: bytes) -> bool:
    return tar.file.peek(0, len(start)) == start


def _ends_as_release_0_2(tar: Tar, first_name: str) -> bool:
    """That release left no marks. Its headers are `tarfile`'s, which unlike it fills the last record."""
    end = int(tar.index["offsets"][-1] + tar.index["sizes"][-1])
    has_bare_end = tar.file.size == end + -end % BLOCK + END_BYTES
    return has_bare_end and (tar.file.size % tarfile.RECORDSIZE > 0 or "%2E" in first_name)


def _may_have_settings(tar: Tar, row: int) -> bool:
    """Tell whether a member may be a mask, or is a picture that EXIF orientation would turn."""
    name = str(tar.keys[row])
    if name.count(".") > 1:  # a field other than `image`
        return is_image(name) or name.endswith(".npy")
    data = tar.read(np.array([row]))[0]
    with suppress(DataError):
        return bool(file_type(data)) and (orientation(data) != 1 or header(data).mode == "P")
    return False
