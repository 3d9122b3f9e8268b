"""Pickles an opened source as the way to open it again, since files and maps do not pickle."""

from typing import Any, Protocol

from anyrec.errors import StorageError
from anyrec.schema import Array, Column, Options
from anyrec.sources.base import Source, View, fingerprint
from anyrec.threads import Pool


class Recipe(Protocol):
    """The paths and options that a source was opened with."""

    options: Options
    dialect: Any  # a name, a `Dialect`, or None for the detected one

    def open(self, *, same_run: bool) -> Source:
        """Open the source again. In the same run it may use a cache that cannot be trusted beyond it."""


class Reopenable(View):
    """A source that pickles as its recipe."""

    def __init__(self, inner: Source, recipe: Recipe) -> None:
        super().__init__(inner)
        self.recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self.recipe, _stamp(self, self.recipe.options), self.info.classes)

    def samples(self, positions: Array, pool: Pool) -> list[Any]:
        return self.inner.samples(positions, pool)

    def column(self, field: str, pool: Pool) -> Column:
        return self.inner.column(field, pool)


def reopen(recipe: Recipe, stamp: str, classes: list[str] | None = None) -> Source:
    """Open a pickled source, unless its files have changed since."""
    import multiprocessing  # which would slow `import anyrec`

    is_worker = multiprocessing.parent_process() is not None  # elsewhere, the pickle may be from another day
    source = recipe.open(same_run=is_worker)
    if _stamp(source, recipe.options) != stamp or classes not in (None, source.info.classes):
        raise StorageError(f"{source.info.data_name} changed after the dataset was pickled; open it again")
    return source


def _stamp(source: Source, options: Options) -> str:
    """Return the fingerprint, and the digest of a chosen index, as subsets of one length may share the former."""
    if not options.index:
        return fingerprint(source)
    return fingerprint(source) + source.info.origins[0].files[1].digest()
