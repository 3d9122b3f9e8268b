"""Finds stand-ins for bad samples under `on_error="skip"`, and stops where too many are bad."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from anyrec.errors import DataError, UsageError
from anyrec.imaging.decoder import null_picture
from anyrec.schema import Array
from anyrec.sources.base import Source
from anyrec.sources.decoding import decode_batch
from anyrec.sources.scan import each_or_error
from anyrec.threads import SERIAL

ALWAYS_SKIPPED = 100  # this many different samples may be bad, whatever their share

log = logging.getLogger("anyrec")


def first_readable(source: Source, position: int, stand_ins: Iterable[int], pictures: Sequence[str]) -> int:
    """Return the position itself, or else the first stand-in that can be read and has all of `pictures`."""
    error = _error_of(source, position, pictures)
    if error is None:
        return position
    log.warning("skipping a bad sample: %s", error)
    for stand_in in stand_ins:
        if _error_of(source, stand_in, pictures) is None:
            return stand_in
    raise DataError(f"too many samples are bad to skip: all that were tried in place of this one are too. {error}")


def _error_of(source: Source, position: int, pictures: Sequence[str]) -> DataError | None:
    def read(positions: Array) -> list[None]:
        columns = source.fetch(positions, None, SERIAL)
        for name in pictures:
            if name in columns and columns[name][0] is None:
                raise null_picture(name, source.location(position))
        decode_batch(source, columns, positions, SERIAL)
        return [None]

    return each_or_error(read, np.array([position]))[0]


class Tally:
    """Counts the bad samples among those that a loader has handed out."""

    def __init__(self, source: Source, max_bad_share: float, pictures: Sequence[str]) -> None:
        if not 0 <= max_bad_share <= 1:
            raise UsageError(f"max_bad_share is a share from 0 to 1, not {max_bad_share!r}")
        self._source = source
        self._pictures = pictures
        self._max_bad_share = max_bad_share
        self._different: set[int] = set()  # so that a few bad samples do not add up over the epochs
        self._read = 0
        self.skipped = 0

    def add(self, read: int, bad: Array) -> None:
        """Count a batch of `read` samples, of which those at the positions `bad` were replaced."""
        self._read += read
        if not len(bad):
            return
        self.skipped += len(bad)
        if len(self._different) <= ALWAYS_SKIPPED:
            self._different.update(bad.tolist())
        if len(self._different) > ALWAYS_SKIPPED and self.skipped > self._max_bad_share * self._read:
            last = _error_of(self._source, int(bad[-1]), self._pictures)
            raise DataError(
                f"{self.skipped} of the {self._read} samples read were bad, too many to skip. `anyrec verify` lists "
                f"them, and max_bad_share=1 goes on regardless. The last: {last}"
            )
