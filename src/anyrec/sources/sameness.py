"""Tells whether two sources are the same data, as strictly as a sampler, a report or a resumed job needs it.

All of it follows from what a view says in `parts` and `rearranges`, so a new view needs no line here.
"""

import numpy as np
import xxhash

from anyrec.layouts.names import splits_of
from anyrec.order import hashed
from anyrec.roles import Boxes, Points
from anyrec.schema import Array, evenly_spaced
from anyrec.sources.base import Source, View, digest_of, fingerprint, taken_apart
from anyrec.sources.facts import no_version
from anyrec.sources.joins import ConcatSource
from anyrec.sources.options import WithOptions
from anyrec.sources.views import Reopenable, Selected

MAX_COMPARED = 1 << 16


def have_same_samples(one: Source, other: Source) -> bool:
    """Compare two sources of one length. A copy of a file counts as that file, and a zip as each of its sides."""
    if one is other or _includes(one.identity(), other.identity()) or _includes(other.identity(), one.identity()):
        return True
    positions = evenly_spaced(len(one), MAX_COMPARED)
    return np.array_equal(_traced(one, positions), _traced(other, positions))


def _includes(whole: object, part: object) -> bool:
    """A zip's identity is the list of its sides'."""
    return whole == part or (isinstance(whole, list) and any(_includes(side, part) for side in whole))


def _traced(source: Source, positions: Array) -> Array:
    """Return a number for each position, made of the file that holds the sample and its place there."""
    if isinstance(source, Selected):
        return _traced(source.inner, source.indices[positions])
    if isinstance(source, ConcatSource):
        shares, order = source.split(positions)
        return np.concatenate([_traced(part, share) for part, share in shares])[order]
    if isinstance(source, View) and not (source.rearranges or isinstance(source, WithOptions)):
        return _traced(source.inner, positions)
    return hashed(int(fingerprint(source), 16), positions)


def files_fingerprint(source: Source) -> str:
    """Return what ties a report to its files as they are now, and to the split that was chosen in them."""
    origins = source.info.origins
    parts: list[object] = [(origin.samples, origin.data.digest(), origin.data.stamp()) for origin in origins]
    names = list(source.schema)
    if len(source):
        names.append(source.location(0).removeprefix(source.info.data_name))
    parts.append(sorted({split for name in names for split in splits_of(name)}))
    if len(source) != sum(origin.samples for origin in origins):  # another view may have as many samples
        parts.append(fingerprint(source))
    if source.info.hints.find_version is not no_version:  # a folder's digest has only its files' names
        parts.append(source.info.hints.find_version())
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def opened_in(view: Source | None) -> list[Reopenable]:
    """Return the result of each call of `open` that a view goes back to."""
    return [part for part in taken_apart(view) if isinstance(part, Reopenable)]


def view_digest(view: Source) -> str | None:
    """Return a digest of how a view is made of its files, or None if a user's code has a part in it."""
    parts = []
    for part in taken_apart(view):
        if isinstance(part, Reopenable) and isinstance(part.recipe.dialect, str | None):
            part = part.recipe.options, part.recipe.dialect, [file.name for file in part.info.files]
        elif not isinstance(part, np.ndarray | str | int | float | Boxes | Points | None):
            return None
        parts.append(part)
    return digest_of(parts)
