"""Finds the records of a damaged LMDB database: through its tree, and on leaf pages that the tree has lost."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from anyrec.errors import DataError, FormatError
from anyrec.formats.base import RepairReport
from anyrec.formats.lmdb.pages import (
    BIG_VALUE,
    HEADER_SIZES,
    KIND_BITS,
    LEAF,
    MAX_DEPTH,
    OVERFLOW,
    PAGE_SIZES,
    SUB_DATABASE,
    Meta,
    Pages,
    Tree,
    listed_pages,
    overflow_pages,
    read_meta,
    root_level,
)
from anyrec.keys import ByteKeys, as_key, offsets_of
from anyrec.layouts.names import USUAL_KEYS
from anyrec.progress import progress
from anyrec.schema import Array
from anyrec.storage.file import File

Place = tuple[int, int]  # a value's offset and size
Candidates = dict[bytes, Place | None]  # None stands for a value that is gone, or in doubt
Content = TypeVar("Content")
NO_TREE = Tree(0, 0, 0, 0, 0, 0, 0)
SEARCHED_BYTES = 64 << 20  # to find the page size, where both header pages are gone
ANY_TRANSACTION = 2**32


class FoundRecords(NamedTuple):
    """What is left of a database."""

    places: dict[bytes, Place]
    meta: Meta
    may_lack_list: bool  # whether a `__keys__` record may be among those that are lost


def find_records(file: File, report: RepairReport, *, trusts: Callable[[dict[bytes, Place]], bool]) -> FoundRecords:
    """Find the records that are whole, and report the others.

    `trusts` says whether the records of lost pages may be taken although some could be outdated.
    """
    metas = _metas(file)
    pages = Pages(file, metas[-1])
    entries = pages.meta.main.entries
    added_last = None  # by the last commit, which only both header pages together show
    if len(metas) == 2:
        added_last = entries - metas[0].main.entries

    reached, is_whole = _leaves_of(pages, pages.meta.main)
    current = dict(_records(pages, reached))
    if added_last is None or not is_whole or not len(current) == entries > 0:
        found, may_be_outdated = _lost_records(pages, reached, current, added_last)
        if may_be_outdated and not trusts(_whole(current | found)):
            report.notes.append(
                f"{len(found)} records lie on pages that the tree has lost, and may be outdated or deleted; "
                "--keep-doubtful saves them"
            )
        else:
            current |= found

    report.lost += [f"key {as_key(key)!r}" for key, place in sorted(current.items()) if place is None]
    unnamed = entries - len(current)
    if unnamed > 0:
        report.lost.append(f"{unnamed} records whose keys are gone too")
    # Packers add `__keys__` and `__len__` in a last commit of their own. A compacted copy shows no commits.
    ends_in_samples = added_last is not None and added_last > 2 and metas[0].main.entries > 0
    may_lack_list = (unnamed > 0 or not entries) and not ends_in_samples
    return FoundRecords(_whole(current), pages.meta, may_lack_list or b"__keys__" in current)


def _lost_records(pages: Pages, reached: Array, current: Candidates, added_last: int | None) -> tuple[Candidates, bool]:
    """Return the records on leaves that the tree did not reach, and whether they may be outdated.

    Records of `current` that these leaves put in doubt are marked there.
    """
    freed = None
    if added_last is not None:
        freed = _freed(pages)
    known = reached
    if freed is not None:
        known = np.concatenate([reached, freed])
    strays = np.setdiff1d(_all_pages(pages, LEAF), known).astype(np.uint64)
    found, torn = _from_strays(pages, strays, current)

    is_rewritten = any(as_key(key) not in USUAL_KEYS for key in torn)
    if added_last is None:  # the tree that was walked may be the older one
        current.update(dict.fromkeys(torn))
    elif added_last <= 0 or len(current | found) > pages.meta.main.entries:
        is_rewritten = True
    return found, is_rewritten and freed is None


def _whole(records: Candidates) -> dict[bytes, Place]:
    return {key: place for key, place in records.items() if place}


def _metas(file: File) -> list[Meta]:
    """Return the readable headers, oldest first. Without any, make one that gives only the page size."""
    metas = list(filter(None, [read_meta(file, 0), _second_meta(file)]))
    if metas:
        return sorted(metas, key=lambda meta: meta.transaction)
    page_size = _likeliest_page_size(file)
    return [Meta(HEADER_SIZES[1], page_size, NO_TREE, NO_TREE, file.size // page_size, ANY_TRANSACTION)]


def _second_meta(file: File) -> Meta | None:
    for page_size in PAGE_SIZES:
        meta = read_meta(file, page_size)
        if meta and meta.page_size == page_size:
            return meta
    return None


def _likeliest_page_size(file: File) -> int:
    """Return the size at which most pages start with their own number."""
    start = file.peek(0, SEARCHED_BYTES)
    words = np.frombuffer(start, np.uint8)[: len(start) // 8 * 8].view("<u8")

    def numbered_pages(page_size: int) -> int:
        numbers = words[:: page_size // 8]
        return int((numbers == np.arange(len(numbers)))[1:].sum())

    return max(PAGE_SIZES, key=numbered_pages)


def _each(read: Callable[[Array], Content], numbers: Array) -> Iterator[tuple[Array, Content]]:
    """Yield what the valid ones among these pages give."""
    try:
        yield numbers, read(numbers)
    except DataError:
        if len(numbers) > 1:
            for half in np.array_split(numbers, 2):
                yield from _each(read, half)


def _leaves_of(pages: Pages, tree: Tree) -> tuple[Array, bool]:
    """Return the leaves that can be reached, and whether those are all."""
    level = root_level(tree)
    is_whole = True
    for _ in range(min(tree.depth, MAX_DEPTH) - 1):
        parts = [found for part in pages.in_parts(level) for found in _each(pages.children, part)]
        is_whole &= sum(len(numbers) for numbers, _ in parts) == len(level)
        level = np.unique(np.concatenate([level[:0], *(children for _, children in parts)]))
    return level, is_whole


def _records(pages: Pages, numbers: Array) -> Iterator[tuple[bytes, Place | None]]:
    """Yield each key on the valid ones among these leaves, with its value's place, or None if that is gone."""
    for part in pages.in_parts(numbers):
        for _, leaves in _each(pages.leaves, part):
            if (leaves.flags == SUB_DATABASE).any():
                raise FormatError(f"{pages.file.name} keeps records in named databases, which anyrec cannot repair")
            keys = ByteKeys(leaves.blob, offsets_of(leaves.key_sizes)).stored()
            rows = zip(keys, leaves.offsets.tolist(), leaves.sizes.tolist(), leaves.flags.tolist(), strict=True)
            for key, offset, size, flags in rows:
                if flags == BIG_VALUE and not _is_there(pages, offset, size):
                    yield key, None
                else:
                    yield key, (offset, size)


def _is_there(pages: Pages, offset: int, size: int) -> bool:
    """Tell whether a large value lies within the file, behind the page header that announces it."""
    return offset + size <= pages.file.size and overflow_pages(pages.file, pages.meta, offset, size) is not None


def _freed(pages: Pages) -> Array | None:
    """Return the pages that hold outdated content, if their list is whole."""
    leaves, is_whole = _leaves_of(pages, pages.meta.free)
    lists = [listed_pages(pages.file.read(*place)) for _, place in _records(pages, leaves) if place]
    if not is_whole or len(lists) != pages.meta.free.entries or None in lists:
        return None
    return np.concatenate([leaves, *(np.array(listed, np.uint64) for listed in lists)])


def large_values(file: File, meta: Meta) -> Iterator[Place]:
    """Yield every value that has pages of its own, without its key. Each size is that of its whole pages."""
    for number in _all_pages(Pages(file, meta), OVERFLOW).tolist():
        offset = number * meta.page_size + meta.header
        count = int.from_bytes(file.read(offset - 4, 4), "little")
        yield offset, max(0, min(count * meta.page_size - meta.header, file.size - offset))


def _all_pages(pages: Pages, kind: int) -> Array:
    """Return each page that starts with its own number and is of this kind."""
    page_size = pages.meta.page_size
    flags_at = pages.meta.header - 6
    found = [np.empty(0, np.uint64)]
    everything = np.arange(pages.file.size // page_size, dtype=np.uint64)
    with progress("searching pages", len(everything)) as advance:
        for part in pages.in_parts(everything):
            block = pages.file.read(int(part[0]) * page_size, len(part) * page_size)
            numbers = np.frombuffer(block, "<u8")[:: page_size // 8]
            flags = np.frombuffer(block, np.uint8)[flags_at::page_size]
            found.append(part[(numbers == part) & (flags & KIND_BITS == kind)])
            advance(len(part))
    return np.concatenate(found)


def _from_strays(pages: Pages, numbers: Array, current: Candidates) -> tuple[Candidates, set[bytes]]:
    """Return the records that only these pages name, and the keys that show two values.

    LMDB leaves old copies of pages behind. In a database that was only added to, they agree with the new ones.
    """
    found: Candidates = {}
    torn: set[bytes] = set()
    for key, place in _records(pages, numbers):
        if _is_free_list(pages, key, place):
            continue
        known = current.get(key, found.get(key, place))
        if not _is_same_value(pages.file, known, place):
            torn.add(key)
        if key not in current:
            found[key] = None if key in torn else place
    return found, torn


def _is_same_value(file: File, one: Place | None, other: Place | None) -> bool:
    if one == other:
        return True
    return one is not None and other is not None and file.read(*one) == file.read(*other)


def _is_free_list(pages: Pages, key: bytes, place: Place | None) -> bool:
    """Tell whether a record is LMDB's own: a transaction's number, and a counted list of the pages that it freed."""
    if len(key) != 8 or not 0 < int.from_bytes(key, "little") <= pages.meta.transaction:
        return False
    return place is None or listed_pages(pages.file.read(*place)) is not None
