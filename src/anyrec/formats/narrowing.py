"""Applies `table=` and `split=` to the samples of any format, where the format itself had no use for them."""

import numpy as np

from anyrec.layouts.names import ALL_SPLITS
from anyrec.layouts.splits import is_meant, no_such_split
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.sources.views import Selected
from anyrec.threads import Pool


def narrowed(source: Source, options: Options) -> Source:
    """Return the samples that the options choose among those of all files."""
    if options.table and not source.info.hints.follows_table:
        from anyrec.formats.trees.tables import by_keys

        source = by_keys(source, options)
    if options.split in (None, ALL_SPLITS) or source.info.split:
        return source
    return _by_column(source, str(options.split))


def _by_column(source: Source, split: str) -> Source:
    if "split" not in source.schema:
        raise no_such_split(source.info.name, split)
    with Pool() as pool:
        cells = list(map(str, source.column("split", pool)))
    meant = {name for name in set(cells) if is_meant(split, name)}
    if not meant:
        raise no_such_split(source.info.name, split, set(cells))
    return Selected(source, np.flatnonzero([cell in meant for cell in cells]))
