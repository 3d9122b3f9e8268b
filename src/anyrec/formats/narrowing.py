"""Applies `table=` and `split=` to the samples of any format, where the format itself had no use for them."""

import numpy as np

from anyrec.formats.registry import table_file
from anyrec.layouts.names import ALL_SPLITS
from anyrec.layouts.splits import meant_splits, no_such_split
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.sources.views import Selected
from anyrec.threads import Pool


def narrowed(source: Source, options: Options) -> Source:
    """Return the samples that the options choose among those of all files."""
    if options.table and not source.info.hints.follows_table:
        from anyrec.formats.trees.tables import by_keys

        source = by_keys(source, [table_file(name, source.info.files[0], options) for name in options.table], options)
    if options.split in (None, ALL_SPLITS) or source.info.split:
        return source
    return _by_column(source, str(options.split))


def _by_column(source: Source, split: str) -> Source:
    if "split" not in source.schema:
        raise no_such_split(source.info.name, split)
    with Pool() as pool:
        cells = list(map(str, source.column("split", pool)))
    meant = set(meant_splits(set(cells), split, source.info.name))
    return Selected(source, np.flatnonzero([cell in meant for cell in cells]))
