"""Decodes and resamples the span of a sound file that the ops keep."""

import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from anyrec.codecs.limits import MAX_SOUND_LENGTH, MAX_SOUND_VALUES
from anyrec.codecs.sound_files import CUT, Mp3, ogg_from_zero, ogg_tail, whole_flac, whole_wav
from anyrec.errors import DataError, UsageError, wrap_parse_errors
from anyrec.ops import RATES, Resample
from anyrec.schema import Array, Lazy
from anyrec.storage.stretch import Stretch, stream_of

# Only these reach libsndfile, which has readers for twenty more formats.
MAGIC = rb"(?s)(?P<wav>R(IFF|F64).{4}WAVE)|(?P<flac>fLaC)|(?P<ogg>OggS)|(?P<mp3>\xff[\xe2\xe3\xf2\xf3\xfa\xfb])"
OPUS_LEAD_IN = 3  # seconds, in which the decoder of speech comes to the state that it has without a seek
FILTER_REACH = 160  # of soxr's filter to each side, in samples at the lower rate


@dataclass(frozen=True)
class Sound(Lazy):
    """A WAV, FLAC, MP3 or Ogg file that is not decoded yet."""

    data: bytes | Stretch

    def read(self) -> Array:
        """Return float32 [C, T]."""
        return Span(self).read()


def file_of(value: Any) -> bytes | Stretch | None:
    """Return the file that a value holds, which may be one of the Hub's dicts."""
    if isinstance(value, Sound):
        value = value.data
    if isinstance(value, Mapping):
        value = value.get("bytes")
    return value if isinstance(value, bytes | Stretch) else None


def _kind_of(stream: BinaryIO) -> str | None:
    """Name the format, and leave the stream at its start, behind any ID3 tags."""
    head = stream.read(12)
    while head.startswith(b"ID3") and len(head) == 12:
        size = sum(byte << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True))
        stream.seek(size - 2 + 10 * (head[5] >> 4 & 1), io.SEEK_CUR)  # the flag announces a footer
        head = stream.read(12)
    stream.seek(-len(head), io.SEEK_CUR)
    found = re.match(MAGIC, head)
    return found and found.lastgroup


class Span(Lazy):
    """An open sound file, and what the ops keep of it. It is read once."""

    def __init__(self, value: Any) -> None:
        data = file_of(value)
        if data is None:
            raise DataError("the value holds no sound file, and anyrec follows no path; store the file's bytes")
        with wrap_parse_errors("the sound file"):
            self._open(stream_of(data))
        self.rate: int = self._file.samplerate
        if self.rate not in RATES or self._frames > MAX_SOUND_LENGTH:
            raise DataError(f"the header states {self._frames:,} samples at {self.rate} Hz, which is past the limits")
        self._start = 0
        self.length = self._stop = self._frames  # the stop is the sound's, after which the span has zeros
        self._resample: Resample | None = None

    def _open(self, stream: BinaryIO) -> None:
        self._kind = _kind_of(stream)
        if not self._kind:
            raise DataError("the value is no WAV, FLAC, MP3 or Ogg file; convert it to one of these")
        self._mp3 = None
        self._tail = 0
        if self._kind == "mp3":
            self._mp3 = Mp3(stream.read())
            stream = self._mp3.stream_from(0)[0]
        elif stream.tell():
            stream = io.BytesIO(stream.read())
        if self._kind == "wav":
            stream = whole_wav(stream)
        if self._kind == "flac":
            stream = whole_flac(stream)
        if self._kind == "ogg":
            self._tail = ogg_tail(stream)
            stream = ogg_from_zero(stream)
        self._file = _opened(stream)
        self._frames: int = self._file.frames
        if self._mp3:
            self._frames = self._mp3.length or max(0, self._frames - self._mp3.delay)

    def resample(self, op: Resample) -> None:
        """Count in samples of another rate from now on."""
        if self._resample:
            raise UsageError("a field takes one Resample")
        self._start, self.length = (_at_rate(count, self.rate, op.rate) for count in (self._start, self.length))
        self._stop = _at_rate(self._stop, self.rate, op.rate)
        self.rate = op.rate
        self._resample = op

    def cut(self, start: int, length: int) -> None:
        """Keep a part of what is kept so far."""
        self._stop = min(self._stop, self._start + self.length)
        self._start += start
        self.length = length

    def read(self) -> Array:
        stored = self._file.samplerate
        if max(self.length, self.length * stored // self.rate) * self._file.channels > MAX_SOUND_VALUES:
            raise DataError(f"the sound has more than {MAX_SOUND_VALUES:,} values; take a part with ops.RandomSpan")
        start = min(self._start, self._stop)
        stop = min(self._start + self.length, self._stop)
        reach = 0
        if stored != self.rate:
            reach = FILTER_REACH * math.ceil(stored / self.rate)
        first = max(0, start * stored // self.rate - reach)
        first -= first % (stored // math.gcd(stored, self.rate))  # where both rates have a sample
        with wrap_parse_errors("the sound file"):
            samples = self._decoded(first, min(self._frames, stop * stored // self.rate + reach))
        if self._resample and self._resample.mono:
            samples = np.einsum("tc->t", samples) / samples.shape[1]  # `mean` is slow along a short axis
        if stored != self.rate:
            import soxr

            samples = soxr.resample(samples, stored, self.rate)
        return filled(samples[start - first * self.rate // stored :][: stop - start].T, self.length)

    def _decoded(self, first: int, stop: int) -> Array:
        """Return these of the stored samples, as [T, C]."""
        file = self._file
        at = 0
        if self._kind == "flac" and stop < self._frames:
            file.seek(self._frames - 1)  # which fails in a cut file
            at = file.seek(first)
        elif self._mp3:
            stream, at = self._mp3.stream_from(first)
            file = _opened(stream)
        elif file.seekable() and first:
            lead_in = OPUS_LEAD_IN * file.samplerate * (file.subtype == "OPUS")
            at = file.seek(max(0, min(first - lead_in, self._frames - self._tail)))
        file.seekable = lambda: False  # or soundfile seeks after reading, which is slow and makes mpg123 complain
        samples: Array = file.read(stop - at, "float32", always_2d=True)
        if len(samples) < stop - at:
            raise DataError(f"{CUT}: it states {self._frames:,} samples, and ends after {at + len(samples):,}")
        return samples[first - at :]


def filled(samples: Array, length: int) -> Array:
    """Add zeros to the last axis, up to a length."""
    if samples.shape[-1] == length:
        return samples
    return np.pad(samples, [(0, 0)] * (samples.ndim - 1) + [(0, length - samples.shape[-1])])


def _opened(stream: BinaryIO) -> Any:
    import soundfile

    stream.seek(0)
    return soundfile.SoundFile(stream)


def _at_rate(count: int, old: int, new: int) -> int:
    """Round as soxr does."""
    return (2 * count * new + old) // (2 * old)
