"""A caller's own `Dataset` as the source of a command, and what can be known of how it was made."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from anyrec.lazy import cached_property
from anyrec.roles import Boxes, Points, Role
from anyrec.schema import Array, Columns
from anyrec.sources.base import Fields, Source, View
from anyrec.sources.cached import undecoded
from anyrec.sources.facts import ReadCost
from anyrec.sources.mapped import Mapped
from anyrec.sources.reopening import Reopenable
from anyrec.sources.views import with_roles
from anyrec.storage.user_code import is_built_in
from anyrec.threads import Pool
from anyrec.writing.images import is_pillow
from anyrec.writing.values import storable


class StoredView(View):
    """A dataset's chosen fields as dicts, with its images as their files hold them, even where it has a cache.

    Where a file has no keys, a selection keeps its samples' old positions as theirs.
    """

    def __init__(self, given: Source, fields: Sequence[str], roles: Sequence[tuple[str, Role]]) -> None:
        inner = given
        if given.info.is_mapped:
            inner = Mapped(given, _storable_sample)
        super().__init__(with_roles(inner, dict(roles)))
        self.given = given
        self._fields = fields
        self._roles = roles
        if fields:
            self.schema = {name: self.inner.schema[name] for name in fields}
        self.info = replace(self.inner.info, keyed=_has_keys_to_keep(given), find_tuple_fields=lambda: None)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredView, (self.given, self._fields, self._roles)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None and self._fields:
            fields = self._fields
        with undecoded():
            return self.inner.fetch(positions, fields, pool)

    @cached_property
    def cost(self) -> ReadCost:
        return self.inner.cost.of_fields(self.schema)


def _has_keys_to_keep(view: Source) -> bool:
    is_selection = any(isinstance(part, np.ndarray) for part in _parts(view))
    if view.info.keyed or is_selection:
        return True
    return any(view.key(position) != position for position in range(len(view)))  # a user's own Source may have some


def _storable_sample(sample: Any) -> Any:
    """Turn the Pillow images and tensors that a function returns into what the writer would make of them."""
    if isinstance(sample, Mapping):
        return {name: _storable_value(value) for name, value in sample.items()}
    if isinstance(sample, tuple):
        return tuple(map(_storable_value, sample))
    return _storable_value(sample)


def _storable_value(value: Any) -> Any:
    if is_pillow(value) or hasattr(value, "__array__"):
        return storable(value)
    return value


def opened_in(view: Source | None) -> list[Reopenable]:
    """Return the result of each call of `open` that a view goes back to."""
    return [part for part in _parts(view) if isinstance(part, Reopenable)]


def view_digest(view: Source) -> str | None:
    """Return a digest that differs whenever the samples may, or None if a user's code has a part in them."""
    digest = xxhash.xxh3_128()
    for part in _parts(view):
        if isinstance(part, Reopenable) and isinstance(part.recipe.dialect, str | None):
            versions = [(file.name, file.version) for file in part.info.files]
            digest.update(ascii((part.recipe.options, part.recipe.dialect, versions)).encode())
        elif isinstance(part, np.ndarray):
            digest.update(xxhash.xxh3_128_digest(part.tobytes()))
        elif isinstance(part, str | int | Boxes | Points | None):
            digest.update(f"{part!a},".encode())
        else:
            return None
    return digest.hexdigest()


def _parts(value: object) -> Iterator[object]:
    """Take views apart as pickle does, down to the opened files and to the arguments that made each view."""
    if isinstance(value, list | tuple):
        yield len(value)
        for item in value:
            yield from _parts(item)
    elif isinstance(value, Source) and is_built_in(type(value)) and not isinstance(value, Reopenable):
        yield type(value).__name__
        yield from _parts(value.__reduce__()[1])
    else:
        yield value
