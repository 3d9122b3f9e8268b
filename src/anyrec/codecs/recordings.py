"""Files of sound and video: what they are by their first bytes, and how a role turns them into lazy values."""

import re
from typing import Any

from anyrec.codecs.sound import Sound
from anyrec.codecs.video import Video
from anyrec.errors import DataError
from anyrec.roles import Role
from anyrec.schema import Lazy
from anyrec.storage.stretch import Stretch, stream_of

DECODERS: dict[object, type[Sound | Video]] = {"audio": Sound, "video": Video}
FEATURES: dict[object, Role] = {"Audio": "audio", "Video": "video"}  # the Hub's
ONLY_A_PATH = "a recording is only a path, and anyrec reads no other files for it; embed the files' bytes"

START_BYTES = 64
# How each kind of file starts, by its suffix and its media type. The first that fits counts.
_STARTS = {
    (".wav", "audio/wav"): rb"(RIFF|RF64)....WAVE",
    (".flac", "audio/flac"): rb"fLaC",
    (".ogg", "audio/ogg"): rb"OggS\0",
    (".aiff", "audio/aiff"): rb"FORM....AIF[FC]",
    (".au", "audio/basic"): rb"\.snd",
    (".sph", "audio/x-nist"): rb"NIST_1A",
    (".mp3", "audio/mpeg"): rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    (".m4a", "audio/mp4"): rb"....ftypM4A ",
    (".mp4", "video/mp4"): rb"....ftyp(?!avi[fs]|hei[cx]|mif1)",  # those are pictures
    (".webm", "video/webm"): rb"\x1aE\xdf\xa3.*webm",
    (".mkv", "video/x-matroska"): rb"\x1aE\xdf\xa3",
    (".avi", "video/x-msvideo"): rb"RIFF....AVI ",
    (".mpg", "video/mpeg"): rb"\x00\x00\x01\xba",
}


class _OnlyAPath(Lazy):
    """Fails when it is read, where its sample is known."""

    def read(self) -> Any:
        raise DataError(ONLY_A_PATH)


def file_in(value: Any) -> Any:
    """Return the file in one of the Hub's dicts, and any other value as it is."""
    if type(value) is not dict or value.keys() != {"bytes", "path"}:
        return value
    if value["bytes"] is None:
        return _OnlyAPath()
    return value["bytes"]


def as_recording(value: Any, role: Role | None) -> Any:
    """Return a file of a field with the role "audio" or "video" as a lazy value, and all else as it is."""
    value = file_in(value)
    if isinstance(value, bytes | Stretch):
        return DECODERS[role](value)
    return value


def recording_type(value: Any) -> tuple[str, str]:
    """Return the suffix and the media type of a file of sound or video. For any other value they are empty."""
    file = file_in(value)
    if not isinstance(file, bytes | Stretch):
        return "", ""
    start = stream_of(file).read(START_BYTES)
    return next((names for names, pattern in _STARTS.items() if re.match(pattern, start, re.DOTALL)), ("", ""))
