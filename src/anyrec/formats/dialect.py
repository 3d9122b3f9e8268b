"""What an opened file and a dialect are, and how a dialect is chosen for a file."""

import enum
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

from anyrec.errors import DataError, FormatError, UsageError
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.storage.file import File

log = logging.getLogger("anyrec")

ENTRY_POINTS = "anyrec.dialects"
Value = TypeVar("Value")


class Container:
    """An opened file, which knows where its bytes are but not what they mean.

    `Format.open` returns one, and the format's dialects read it. For a sequence of records, derive from `Records`.

    Args:
        file: The data file.

    Attributes:
        format: The name of its format, which a subclass sets.
        file: The data file.

    Example:
        >>> class Text(anyrec.Container):
        ...     format = "text"
        ...     def lines(self):
        ...         return self.file.read().decode().splitlines()
    """

    format: str
    file: File

    def __init__(self, file: File) -> None:
        self.file = file

    @property
    def files(self) -> list[File]:
        """The data file, and then the sidecars that the format reads with it."""
        return [self.file]


class Plugin(NamedTuple):
    """A format or a dialect of another package."""

    name: str  # of its entry point
    origin: str  # such as "my_package:Captions"
    instance: Any


@cache
def load_plugins(group: str, *attributes: str) -> list[Plugin]:
    """Return the entry points of a group that load and have these attributes, and warn of the others."""
    from importlib.metadata import entry_points

    found = []
    for entry in entry_points(group=group):
        try:
            instance = entry.load()
            if isinstance(instance, type):
                instance = instance()
            for attribute in attributes:
                getattr(instance, attribute)
        except Exception as error:  # one broken package must not keep every file from opening
            log.warning("%s of %s cannot be loaded from %s: %r", entry.name, group, entry.value, error)
        else:
            found.append(Plugin(entry.name, entry.value, instance))
    return found


def is_name_free(plugin: Plugin, known: Mapping[str, object]) -> bool:
    """Tell whether the plugin would replace nothing, and warn if it would."""
    for name in (plugin.name, plugin.instance.name):
        if name in known:
            _warn_once(plugin.origin, name)
            return False
    return True


@cache
def _warn_once(origin: str, name: str) -> None:
    log.warning("the plugin %s is ignored, as the name %r is taken; give it another", origin, name)


class Strength(enum.IntEnum):
    """How sure a dialect is of a file. The strongest evidence wins, and a tie is an error.

    Attributes:
        FALLBACK: Any file of the format can be read this way.
        LOOKS: The values start like those of a known codec.
        FITS: The values or keys have the convention's structure.
        MARKED: The convention's own marker keys or sidecars are there.
        CERTAIN: The file says so itself.

    Example:
        >>> anyrec.Strength.MARKED > anyrec.Strength.LOOKS
        True
    """

    FALLBACK = 0
    LOOKS = 1
    FITS = 2
    MARKED = 3
    CERTAIN = 4


class Evidence(NamedTuple):
    """Why a dialect takes a file for one of its own.

    Args:
        strength: How sure it is.
        reason: What it found. `anyrec info` shows this, as does the error for a tie.

    Example:
        >>> anyrec.Evidence(anyrec.Strength.MARKED, "it has the key caption/0").reason
        'it has the key caption/0'
    """

    strength: Strength
    reason: str


class Dialect(ABC):
    """One convention for laying samples out in a format.

    Pass one to `open` as `dialect=`, or register it in the entry point group `anyrec.dialects` to have its files
    detected. It cannot take the name of a built-in dialect of the same format.

    Attributes:
        name: What `ds.dialect` says.
        formats: The names of the formats that it reads. Only an entry point needs them.
        version: With one, what the dialect gives stays in the cache for later runs. Change it whenever the samples
            may differ: with the code, the instance's settings, or anything else that it reads.
        takes_pattern: Whether it heeds `pattern`.

    Example:
        >>> import json
        >>> class Captions(anyrec.Dialect):
        ...     name = "captions"
        ...     formats = ("lmdb",)
        ...     def detect(self, records):
        ...         if "caption/0" in records:
        ...             return anyrec.Evidence(anyrec.Strength.MARKED, "it has the key caption/0")
        ...     def open(self, records, options):
        ...         return anyrec.RecordSource(records, json.loads)
        >>> anyrec.open("captions.lmdb", dialect=Captions())[0]
        {'text': 'a cat'}
    """

    name: str
    formats: tuple[str, ...]
    version: str | int | None = None
    takes_pattern = False

    @abstractmethod
    def detect(self, container: Any) -> Evidence | None:
        """Return the evidence that the file follows this convention, or None.

        Each dialect is asked at each `open`, so look at keys, sidecars and a few records at most.

        Args:
            container: A `Records` for "lmdb" and "recordio", and what `anyrec.arrays` gives for the array formats.
        """

    @abstractmethod
    def open(self, container: Any, options: Options) -> Source:
        """Return the file's samples.

        Args:
            container: The opened file, as in `detect`.
            options: The caller's options. anyrec applies `fields`, `mode`, `roles` and `exif` to the result.
        """


class Imposed(Dialect):
    """A dialect that needs no evidence from the file."""

    def __init__(self, dialect: Dialect, reason: str) -> None:
        self.name = dialect.name
        self.takes_pattern = dialect.takes_pattern
        self._dialect = dialect
        self._reason = reason

    def detect(self, container: Any) -> Evidence:
        return Evidence(Strength.CERTAIN, self._reason)

    def open(self, container: Any, options: Options) -> Source:
        return self._dialect.open(container, options)


def _with_plugins(container: Container, built_in: Sequence[Dialect]) -> dict[str, Dialect]:
    dialects = {dialect.name: dialect for dialect in built_in}
    for plugin in load_plugins(ENTRY_POINTS, "name", "formats"):
        if container.format in plugin.instance.formats and is_name_free(plugin, dialects):
            dialects[plugin.name] = plugin.instance
    return dialects


def named(name: str, container: Container, built_in: Sequence[Dialect]) -> Dialect:
    """Return the dialect of this name, among the format's own and those of other packages."""
    fitting = _with_plugins(container, built_in)
    if name not in fitting:
        raise UsageError(
            f"{container.file.name} is {container.format}, whose dialects are {sorted(fitting)}, not {name!r}"
        )
    return fitting[name]


def detect(container: Container, built_in: Sequence[Dialect]) -> tuple[Dialect, Evidence]:
    """Ask every dialect, and take the strongest evidence."""
    claims = []
    for dialect in _with_plugins(container, built_in).values():
        evidence = dialect.detect(container)
        if evidence:
            claims.append((dialect, evidence))
    if not claims:
        raise FormatError(f"no dialect reads {container.file.name} ({container.format})")
    strongest = max(evidence.strength for _, evidence in claims)
    best = [(dialect, evidence) for dialect, evidence in claims if evidence.strength == strongest]
    if len(best) > 1:
        candidates = " or ".join(f"{dialect.name!r} ({evidence.reason})" for dialect, evidence in best)
        raise FormatError(f"{container.file.name} may be {candidates}. Choose with dialect= or --dialect")
    return best[0]


def mostly(test: Callable[[Value], object], values: Iterable[Value]) -> bool:
    """Tell whether more than half pass, so that one damaged record does not change a file's dialect."""

    def passes(value: Value) -> bool:
        try:
            return bool(test(value))
        except DataError:
            return False

    results = list(map(passes, values))
    return results.count(True) > results.count(False)
