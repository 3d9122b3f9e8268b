"""Decodes the part of a sound file that is kept."""

from dataclasses import dataclass

import numpy as np

from anyrec.schema import Array, Lazy
from anyrec.storage.stretch import Stretch, stream_of


@dataclass(frozen=True)
class Sound(Lazy):
    """A WAV, FLAC, MP3 or Ogg file that is not decoded yet."""

    data: bytes | Stretch

    def read(self) -> Array:
        """Return float32 [C, T]."""
        import soundfile

        return np.asarray(soundfile.read(stream_of(self.data), dtype="float32", always_2d=True)[0].T)
