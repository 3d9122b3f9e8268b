"""Decodes the sound and video of samples, only to see whether that fails."""

from importlib.util import find_spec
from typing import Any

from anyrec.codecs.recordings import DECODERS, as_recording, recording_type
from anyrec.codecs.sound import Sound, Span
from anyrec.codecs.video import OnlySoundError, Video
from anyrec.errors import DataError, with_location
from anyrec.schema import Array, Columns, Lazy
from anyrec.sources.base import Fields, Source, View
from anyrec.sources.options import declared_recordings
from anyrec.sources.views import undecoded
from anyrec.threads import Pool

# The kinds of file that are decoded. One of no known kind is taken for a damaged one.
_DECODED: dict[object, tuple[str, ...]] = {
    "audio": (".wav", ".flac", ".mp3", ".ogg", ""),
    "video": (".mp4", ".webm", ".mkv", ".avi", ""),
}
PIECE = 1 << 23  # samples of a sound at once


class Played(View):
    """A source whose `fetch` fails for damaged recordings, in fields that have the role or are declared to be such.

    Attributes:
        unchecked: A line for each field of which some files were passed over so far.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(undecoded(source))
        self._given = {name: field.role for name, field in source.schema.items() if field.role in DECODERS}
        self._roles = declared_recordings(source) | self._given
        self.unchecked: set[str] = set()

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        columns = self.inner.fetch(positions, fields, pool)
        for name in self._roles.keys() & columns.keys():
            for position, value in zip(positions.tolist(), columns[name], strict=True):
                try:
                    self._check(name, value)
                except DataError as error:
                    raise with_location(error, f"{self.location(position)}, field {name!r}") from None
        return columns

    def _check(self, name: str, value: Any) -> None:
        recording = as_recording(value, self._roles[name])
        suffix, _ = recording_type(value)
        if suffix not in _DECODED[self._roles[name]] and name not in self._given:
            self.unchecked.add(f"the {suffix} files in {name!r} were not decoded, as anyrec cannot decode those")
        elif isinstance(recording, Video) and not find_spec("av"):
            self.unchecked.add(f"the videos in {name!r} were not decoded; pip install 'anyrec[video]' for that")
        elif isinstance(recording, Video):
            try:
                recording.check()
            except OnlySoundError:
                if name in self._given:
                    raise
                self.unchecked.add(f"files in {name!r} with only sound were not decoded; the role 'video' lists them")
        elif isinstance(recording, Sound):
            _read_through(recording)
        elif isinstance(recording, Lazy):
            recording.read()


def _read_through(sound: Sound) -> None:
    """Decode a sound in pieces, as it may be too long to hold."""
    span = Span(sound)
    length = span.length
    for start in range(0, length, PIECE):
        if start:  # a span is read only once
            span = Span(sound)
        span.cut(start, min(PIECE, length - start))
        span.read()
