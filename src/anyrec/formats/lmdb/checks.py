"""Finds damage in an LMDB database that anyrec's reads pass over, but that misleads LMDB's own look-ups and writes."""

import itertools
from collections.abc import Iterator

import numpy as np

from anyrec.formats.lmdb.pages import BIG_VALUE, HEADER_PAGES, Pages, Tree, damage, listed_pages, newest_meta, read_meta
from anyrec.storage.file import File


def check_structure(file: File) -> None:
    """Raise a DataError unless the keys are in order, the counters are right, and each page has exactly one use."""
    pages = Pages(file, newest_meta(file))
    _check_header_pages(pages)
    named = pages.named_trees(pages.records(pages.meta.main))
    used = [number for tree in (pages.meta.main, *named, pages.meta.free) for number in _used_pages(pages, tree)]
    numbers = np.array([*range(HEADER_PAGES), *used, *_free_pages(pages)], np.uint64)
    distinct, uses = np.unique(numbers, return_counts=True)
    if uses.max() > 1:
        raise damage(file, f"page {distinct[uses.argmax()]} is used twice, or is both used and free")
    if distinct[-1] > pages.meta.last_page:
        raise damage(file, f"page {distinct[-1]} lies past the last page that its header names")
    if len(distinct) <= pages.meta.last_page:
        raise damage(file, f"{pages.meta.last_page + 1 - len(distinct)} of its pages are neither used nor free")


def _check_header_pages(pages: Pages) -> None:
    """LMDB writes transaction N to page N % 2."""
    for number in range(HEADER_PAGES):
        if pages.file.read(number * pages.meta.page_size, 8) != number.to_bytes(8, "little"):
            raise damage(pages.file, f"header page {number} bears another number")
    offset = pages.meta.transaction % HEADER_PAGES * pages.meta.page_size
    if read_meta(pages.file, offset) != pages.meta:
        raise damage(pages.file, f"transaction {pages.meta.transaction} is on the wrong header page")


def _free_pages(pages: Pages) -> Iterator[int]:
    free = pages.records(pages.meta.free)
    for offset, size in zip(free.offsets.tolist(), free.sizes.tolist(), strict=True):
        listed = listed_pages(pages.file.read(offset, size))
        if listed is None:
            raise damage(pages.file, f"the list of free pages at offset {offset} is malformed")
        yield from listed


def _used_pages(pages: Pages, tree: Tree) -> list[int]:
    """Check a tree, and return the pages that it uses."""
    *upper_levels, leaves = (level.tolist() for level in pages.levels(tree))  # which also refuses loops
    branches = list(itertools.chain(*upper_levels))
    large = list(_large_value_pages(pages, tree))
    if tree.depth:
        _check_order(pages, tree, [], [])
    if (len(branches), len(leaves), len(large)) != (tree.branch_pages, tree.leaf_pages, tree.overflow_pages):
        raise damage(pages.file, "its header counts other pages than its tree holds")
    return [*branches, *leaves, *large]


def _large_value_pages(pages: Pages, tree: Tree) -> Iterator[int]:
    page_size = pages.meta.page_size
    leaves = pages.records(tree)
    large = leaves.flags == BIG_VALUE
    for offset, size in zip(leaves.offsets[large].tolist(), leaves.sizes[large].tolist(), strict=True):
        numbers = pages.value_pages(offset, size)
        if not numbers or len(numbers) * page_size > pages.file.size + page_size:
            raise damage(pages.file, f"page {offset // page_size} does not start the large value that the tree expects")
        yield from numbers


def _check_order(pages: Pages, tree: Tree, lower: list[bytes], upper: list[bytes]) -> None:
    """Check a subtree, whose keys must lie from `lower` to before `upper`. An empty list is no bound."""
    keys = pages.keys(tree)
    if tree.depth > 1:
        del keys[0]  # the first child has none
        bounds = itertools.pairwise([lower, *([key] for key in keys), upper])
        for child, (first, last) in zip(pages.children(tree.top).tolist(), bounds, strict=True):
            _check_order(pages, tree._replace(root=child, depth=tree.depth - 1), first, last)
    if keys[:1] == lower:
        lower = []
    ranks = map(tree.rank, [*lower, *keys, *upper])
    if not all(before < after for before, after in itertools.pairwise(ranks)):
        raise damage(pages.file, f"the keys on page {tree.root} are out of order")
