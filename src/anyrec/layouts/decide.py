"""Chooses among the readings of some data, or refuses with the options that would state each."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeAlias, TypeVar

from anyrec.errors import DataError, Error, UsageError

Choice: TypeAlias = Mapping[str, Any]  # keywords of `open`, and perhaps another `source`
Result = TypeVar("Result")

MAX_LISTED = 8


class Ground(enum.IntEnum):
    """Why a reading may be taken unasked. What the caller or the file states needs no decision."""

    NONE = 0  # it is only offered
    CONVENTION = 1  # the container's usual reader does so
    NAMED = 2  # whole names from the tables in `names` say so
    PROVED = 3  # no other reading accounts for every record


@dataclass(frozen=True)
class Reading(Generic[Result]):
    """One way to sort some data into samples.

    Attributes:
        choice: The options that state it.
        ground: Why it may be taken without them.
        build: Works it out. A reading without a ground needs none.
        doubt: What speaks against it. Loose words, counts and probes have no other say.
    """

    choice: Choice
    ground: Ground = Ground.NONE
    build: Callable[[], Result] | None = None
    doubt: str = ""


def decide(where: str, readings: Sequence[Reading[Result]]) -> Result:
    """Take the one reading with the strongest ground, unless it is in doubt. List the likeliest first, for the advice.

    A doubt never hands the choice on to a weaker reading, so a gap in a list of words cannot pick an odd one.
    """
    strongest = max((reading.ground for reading in readings), default=Ground.NONE)
    best = [reading for reading in readings if reading.ground == strongest]
    if strongest and len(best) == 1 and not best[0].doubt:
        assert best[0].build
        return best[0].build()
    doubts = [reading.doubt for reading in (*best, *readings) if reading.doubt]
    problem = next(iter(doubts), "it can be read in several ways")
    raise AmbiguousError(f"{where}: {problem}", [reading.choice for reading in readings if reading.choice])


class ChoiceError(Error):
    """The caller must choose a reading. `choices` has the plausible ones, the likeliest first."""

    def __init__(self, message: str, choices: Sequence[Choice] = ()) -> None:
        super().__init__(message)
        self.problem = message  # without the advice
        self.choices = choices
        self.sources: list[str] = []  # which a choice's `source` replaces
        self.calls: Sequence[tuple[Choice, str]] = ()  # the choices that were tried and open, and what each gives


class AmbiguousError(ChoiceError, UsageError):
    """The data does not say what its samples are."""


class SplitsError(AmbiguousError):
    """The data holds training and held-out samples. Each choice that is not `Mixing` keeps to one split."""


class UnequalCountsError(ChoiceError, DataError):
    """The variables do not agree on the number of samples."""


class Mixing(dict[str, Any]):
    """A choice that joins training and held-out samples, which the advice must say."""


def listed(texts: Iterable[str]) -> str:
    """Join the first few texts, and count the rest."""
    rest = iter(texts)
    shown = ", ".join(islice(rest, MAX_LISTED))
    more = sum(1 for _ in rest)
    if more:
        return f"{shown} and {more} more"
    return shown


def several_splits(where: str, splits: Iterable[str], choices: Sequence[Choice] = ()) -> SplitsError:
    """Return the refusal to read the splits as one dataset. By default, `split=` chooses each."""
    splits = list(splits)
    choices = choices or [*({"split": split} for split in splits), Mixing(split="all")]
    return SplitsError(f"{where} holds several splits ({listed(splits)}), which must not be mixed", choices)
