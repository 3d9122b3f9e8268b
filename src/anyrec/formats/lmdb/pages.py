"""LMDB's pages, parsed from plain reads.

liblmdb trusts its map: a cut file or one flipped bit can end the process with a signal, or end a cursor early.
It also hides where values lie, which readahead and reading from a server both need.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from anyrec.errors import DataError, FormatError
from anyrec.keys import gather
from anyrec.schema import Array
from anyrec.storage.file import File

MAGIC = b"\xde\xc0\xef\xbe"
HEADER_SIZES = {1: 16, 3: 24}  # of a page's header, by on-disk format
HEADER_PAGES = 2
BRANCH = 1  # page flags
LEAF = 2
OVERFLOW = 4
KIND_BITS = 0x6F  # the page flags that say what a page is; the others matter only in memory
BIG_VALUE = 1  # node flags
SUB_DATABASE = 2
REVERSE_KEY = 2  # database flags
DUPLICATE_KEYS = 4
INTEGER_KEY = 8
NODE = 8  # the size of a node's header
PAGE_SIZES = [512 << n for n in range(8)]
MAX_DEPTH = 32
MAX_PAGE = 2**46  # so that offsets fit an int64
PAGES_AT_ONCE = 2048

_META = struct.Struct("<4sI16x48s48sQQ")
_TREE = struct.Struct("<4xHHQQQQQ")
_CHILD_BITS = np.uint64(2**48 - 1)  # of a branch node's first eight bytes


class Tree(NamedTuple):
    """A B-tree, as a header page describes it."""

    flags: int
    depth: int
    branch_pages: int
    leaf_pages: int
    overflow_pages: int
    entries: int
    root: int

    @property
    def top(self) -> Array:
        """The page numbers of its top level, which are none for an empty tree."""
        if not self.depth:
            return np.empty(0, np.uint64)
        return np.array([self.root], np.uint64)

    @property
    def sorts_by_bytes(self) -> bool:
        """Whether its keys are in the order of their bytes."""
        return not self.flags & (REVERSE_KEY | INTEGER_KEY)

    def rank(self, key: bytes) -> Any:
        """Return what it sorts a key by."""
        if self.flags & INTEGER_KEY:
            return int.from_bytes(key, "little")
        if self.flags & REVERSE_KEY:
            return key[::-1]
        return key


class Meta(NamedTuple):
    """What one of the two header pages says."""

    header: int  # the size of each page's header
    page_size: int
    main: Tree
    free: Tree
    last_page: int
    transaction: int

    @property
    def is_format_3(self) -> bool:
        """Whether the file is in the newer on-disk format."""
        return self.header == HEADER_SIZES[3]


class Leaves(NamedTuple):
    """The records that some leaf pages name."""

    blob: Array  # their keys, end to end
    key_sizes: Array
    offsets: Array
    sizes: Array
    flags: Array


def joined(parts: list[Leaves]) -> Leaves:
    """Return the records of all parts."""
    none = Leaves(np.empty(0, np.uint8), *np.empty((4, 0), np.int64))
    return Leaves(*map(np.concatenate, zip(none, *parts, strict=True)))


def is_lmdb(start: bytes) -> bool:
    """Tell whether a file starts with an LMDB header page."""
    return any(start[size : size + 4] == MAGIC for size in HEADER_SIZES.values())


def read_meta(file: File, offset: int) -> Meta | None:
    """Parse the header page at this offset, if there is a whole one."""
    page = file.peek(offset, max(HEADER_SIZES.values()) + _META.size)
    for version, header in HEADER_SIZES.items():
        if len(page) < header + _META.size:
            continue
        magic, stated_version, free, main, last_page, transaction = _META.unpack_from(page, header)
        page_size = int.from_bytes(free[:4], "little")
        if (magic, stated_version) == (MAGIC, version) and page_size in PAGE_SIZES:
            return Meta(header, page_size, _tree(file, main), Tree(*_TREE.unpack(free)), last_page, transaction)
    return None


def _tree(file: File, record: bytes) -> Tree:
    tree = Tree(*_TREE.unpack(record))
    if tree.flags & DUPLICATE_KEYS:
        raise FormatError(f"{file.name} holds several values per key (dupsort), which anyrec does not read")
    return tree


def both_metas(file: File) -> tuple[Meta, Meta]:
    """Parse the two header pages, or raise unless they agree on the layout."""
    first = read_meta(file, 0)
    if first:
        second = read_meta(file, first.page_size)
        if second and (second.header, second.page_size) == (first.header, first.page_size):
            return first, second
    raise damage(file, "its two header pages are not whole, or a 32-bit machine wrote them")


def newest_meta(file: File) -> Meta:
    """Parse the header page of the last commit."""
    return max(both_metas(file), key=lambda meta: meta.transaction)


def next_commit_place(file: File) -> tuple[int, bytes]:
    """Return the offset at which the next commit will write its number, and the bytes that are there now."""
    metas = both_metas(file)
    newest = max(meta.transaction for meta in metas)
    page = (newest + 1) % HEADER_PAGES
    meta = metas[page]
    end = page * meta.page_size + meta.header + _META.size
    return end - 8, struct.pack("<Q", meta.transaction)


def listed_pages(record: bytes) -> list[int] | None:
    """Return the pages in a record of the free list, or None unless it is a count and then that many numbers."""
    words: list[int] = np.frombuffer(record, "<u8", len(record) // 8).tolist()
    if len(record) % 8 or not words or words[0] >= len(words):
        return None
    return words[1 : 1 + words[0]]


def damage(file: File, cause: str) -> DataError:
    """Return the error for a fault in the file's structure."""
    return DataError(f"{file.name} is damaged or cut short: {cause}. `anyrec repair` saves what is valid")


@dataclass
class Pages:
    """A file's pages. They are parsed many at a time, and any that is not as expected raises a DataError."""

    file: File
    meta: Meta

    def levels(self, tree: Tree) -> list[Array]:
        """Return the page numbers of each level, in key order. The last are the leaves."""
        if tree.depth > MAX_DEPTH:
            raise damage(self.file, f"its tree claims {tree.depth} levels")
        levels = [tree.top]
        for _ in range(tree.depth - 1):
            level = np.concatenate([self.children(part) for part in self.in_parts(levels[-1])])
            if len(np.unique(level)) < len(level):
                raise damage(self.file, "two branches lead to one page")
            levels.append(level)
        return levels

    def records(self, tree: Tree) -> Leaves:
        """Return all records of a tree."""
        found = joined([self.leaves(numbers) for numbers in self.in_parts(self.levels(tree)[-1])])
        if len(found.sizes) != tree.entries:
            raise damage(self.file, f"its tree holds {len(found.sizes)} records, its header {tree.entries}")
        return found

    def named_trees(self, main: Leaves) -> list[Tree]:
        """Parse the records of the named databases."""
        offsets = main.offsets[main.flags == SUB_DATABASE].tolist()
        return [_tree(self.file, self.file.read(offset, _TREE.size)) for offset in offsets]

    def value_pages(self, offset: int, size: int) -> range:
        """Return the pages of the large value at `offset`, or none unless a fitting page header announces it."""
        head = self.file.read(offset - self.meta.header, self.meta.header)
        (number,) = struct.unpack_from("<Q", head)
        flags, count = struct.unpack("<HI", head[-6:])
        is_its_page = number == offset // self.meta.page_size and flags & KIND_BITS == OVERFLOW
        if is_its_page and self.meta.header + size <= count * self.meta.page_size:
            return range(number, number + count)
        return range(0)

    def in_parts(self, numbers: Array) -> Iterator[Array]:
        """Yield as many page numbers at a time as are worth parsing together."""
        return (numbers[start : start + PAGES_AT_ONCE] for start in range(0, len(numbers), PAGES_AT_ONCE))

    def children(self, numbers: Array) -> Array:
        """Return the numbers of the pages that these branch pages lead to."""
        buffer, nodes = self._nodes(numbers, BRANCH)
        return _numbers(buffer, nodes, "<u8") & _CHILD_BITS

    def keys(self, tree: Tree) -> list[bytes]:
        """Return the keys on a tree's top page."""
        buffer, nodes = self._nodes(tree.top, BRANCH if tree.depth > 1 else LEAF)
        sizes = _numbers(buffer, nodes + 6, "<u2")
        return [buffer[start : start + size].tobytes() for start, size in zip(nodes + NODE, sizes, strict=True)]

    def leaves(self, numbers: Array) -> Leaves:
        """Return the records that these leaf pages name."""
        page_size = self.meta.page_size
        buffer, nodes = self._nodes(numbers, LEAF)
        sizes = _numbers(buffer, nodes, "<u4").astype(np.int64)
        flags = _numbers(buffer, nodes + 4, "<u2")
        key_sizes = _numbers(buffer, nodes + 6, "<u2").astype(np.int64)
        pages = nodes // page_size
        big = flags == BIG_VALUE  # in place of such a value lies the number of its first page

        values = nodes + NODE + key_sizes
        if self.meta.is_format_3:
            values += key_sizes & 1  # it pads keys
        ends = values + np.where(big, 8, sizes)
        self._require((ends <= (pages + 1) * page_size) & (flags <= SUB_DATABASE) & (key_sizes > 0), numbers[pages])
        order = np.argsort(nodes)
        self._require(ends[order[:-1]] <= nodes[order[1:]], numbers[pages[order[1:]]])

        offsets = numbers[pages].astype(np.int64) * page_size + values % page_size
        overflow = _numbers(buffer, values[big], "<u8")
        last_page = min(self.meta.last_page, MAX_PAGE)
        self._require((overflow >= HEADER_PAGES) & (overflow <= last_page), numbers[pages[big]])
        offsets[big] = overflow.astype(np.int64) * page_size + self.meta.header
        return Leaves(gather(buffer, nodes + NODE, key_sizes), key_sizes, offsets, sizes, flags)

    def _nodes(self, numbers: Array, kind: int) -> tuple[Array, Array]:
        """Return the pages end to end, and where in them each node starts."""
        header = self.meta.header
        page_size = self.meta.page_size
        base = header if self.meta.is_format_3 else 0  # where in a page the offsets of its nodes count from
        self._require(numbers < self.file.size // page_size, numbers, "lies past the end of the file")
        pages = self.file.read_many([number * page_size for number in numbers.tolist()], [page_size] * len(numbers))
        buffer = np.frombuffer(b"".join(pages), np.uint8)
        starts = np.arange(len(numbers)) * page_size

        # A header ends in the flags, and in the bounds of the free space between the pointers and the nodes.
        flags, lower, upper = (_numbers(buffer, starts + header - back, "<u2").astype(np.int64) for back in (6, 4, 2))
        counts = (lower + base - header) // 2
        is_expected = (_numbers(buffer, starts, "<u8") == numbers) & (flags & KIND_BITS == kind)
        self._require(is_expected & (counts > 0) & (lower <= upper) & (upper + base <= page_size), numbers)

        pointers = gather(buffer, starts + header, 2 * counts).view("<u2").astype(np.int64)
        inside = (pointers >= np.repeat(upper, counts)) & (pointers + base + NODE <= page_size)
        self._require(inside, np.repeat(numbers, counts))
        return buffer, np.repeat(starts, counts) + pointers + base

    def _require(self, valid: Array, numbers: Array, problem: str = "is not what its place in the tree needs") -> None:
        if not valid.all():
            number = int(numbers[valid.argmin()])
            raise damage(self.file, f"page {number} (offset {number * self.meta.page_size}) {problem}")


def _numbers(buffer: Array, offsets: Array, dtype: str) -> Array:
    """Return the numbers at unaligned offsets."""
    width = np.dtype(dtype).itemsize
    found: Array = np.ndarray((len(buffer) - width + 1,), dtype, buffer, strides=(1,))[offsets]
    return found
