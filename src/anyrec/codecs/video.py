"""Decodes chosen frames of a video with PyAV. A frame's number is its place in a full decode."""

from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, dropwhile
from typing import Any, TypeAlias

import numpy as np

from anyrec.codecs.limits import MAX_CLIP_BYTES, MAX_FRAMES, MAX_PIXELS
from anyrec.codecs.video_files import Hollow, layout_of
from anyrec.errors import DataError, UsageError, wrap_parse_errors
from anyrec.schema import Array, Lazy
from anyrec.storage.stretch import Stretch, stream_of

Frame: TypeAlias = Any  # PyAV's

B_FRAME = 3
# Opening decodes nothing, makes up no times, and can reach no file or URL.
OPENING = {"probesize": "32", "codec_whitelist": "none", "fflags": "-genpts", "protocol_whitelist": "none"}
# Unless it is strict, the H.264 decoder learns how frames are reordered by dropping some.
DECODING = {"err_detect": "crccheck+explode", "strict": "strict", "max_pixels": str(MAX_PIXELS)}
# The codecs whose packets each show one frame, if they have this size. A smaller one of MPEG-4 may say "not coded".
LEAST_PACKET = {"h264": 1, "hevc": 1, "vp9": 1, "av1": 1, "mjpeg": 1, "prores": 1, "ffv1": 1, "mpeg4": 20}


class OnlySoundError(DataError):
    """A container of videos holds sound alone."""


@dataclass(frozen=True)
class Video(Lazy):
    """A video file that is not decoded yet."""

    data: bytes | Stretch

    def read(self) -> Array:
        """Return all frames as uint8 [T, H, W, 3]."""
        reel = Reel(self.data)
        look = Look(next(reel.frames([0]))[1])
        clip = empty_clip(reel.count, *look.size)
        for number, frame in reel.frames(range(reel.count)):
            clip[number] = look.rgb(frame)
        return clip

    def check(self) -> None:
        """Decode all frames, keep none, and raise a DataError for any damage."""
        reel = Reel(self.data)
        look = Look(next(reel.frames([0]))[1])
        for _, frame in reel.frames(range(reel.count)):
            look.check(frame)


def empty_clip(count: int, height: int, width: int) -> Array:
    """Return the memory for some frames, within the limit."""
    if count * height * width * 3 > MAX_CLIP_BYTES:
        raise DataError(
            f"{count} frames of {width}x{height} pixels are past the limit of {MAX_CLIP_BYTES:,} bytes; "
            "keep fewer with ops.Frames"
        )
    return np.empty((count, height, width, 3), np.uint8)


class Reel:
    """The order of a video's frames, from its packets' times. Where those cannot tell it, a full decode counts them."""

    def __init__(self, data: bytes | Stretch) -> None:
        self._data = data
        with wrap_parse_errors("the video"):
            self._demuxer, self._edges = layout_of(stream_of(data))
            self._is_timed = self._scan()
            self.count = len(self._shown)
            if not self._is_timed:
                self.count = sum(1 for _ in self._from_start())
        if not self.count:
            raise DataError("the video has no frames")

    @contextmanager
    def _opened(self, *, hollow: bool = False, **options: str) -> Iterator[Any]:
        """Yield the track. An MP4's index tells all about its packets but their bytes, which `hollow` leaves unread."""
        try:
            import av
        except ImportError:
            raise UsageError("videos need PyAV; run: pip install 'anyrec[video]'") from None

        stream: Any = stream_of(self._data)
        if hollow and self._edges:
            stream = Hollow(stream, self._edges)
            options["fflags"] = "-genpts+noparse"
        keywords: dict[str, Any] = {"format": self._demuxer, "container_options": OPENING | options}
        if int(av.__version__.partition(".")[0]) < 19:  # later releases bear any bytes in tags, and have no such option
            keywords["metadata_errors"] = "ignore"
        with av.open(stream, "r", **keywords) as file:
            tracks = [track for track in file.streams.video if not track.disposition & track.disposition.attached_pic]
            if not tracks and file.streams.audio:
                raise OnlySoundError("the file has sound but no video")
            if not tracks or not tracks[0].codec_context:
                raise DataError("the file has no video that FFmpeg can decode")
            for other in set(file.streams) - {tracks[0]}:
                other.discard = av.stream.Discard.all
            decoder = tracks[0].codec_context
            decoder.thread_count = 1  # the loader has the threads, and FFmpeg's would not survive a fork
            decoder.options = dict(DECODING)
            yield tracks[0]

    def _scan(self) -> bool:
        """List the packets, and tell whether their times give the frames' order."""
        self._places: dict[int, int] = {}  # of the packets, by their times
        self._keys: list[int] = []
        self._shown: list[int] = []  # which leaves out what an edit list hides
        sizes: list[int] = []
        with self._opened(hollow=True) as track:
            for packet in _packets(track):
                if len(sizes) == MAX_FRAMES:
                    raise DataError(f"the video is past the limit of {MAX_FRAMES:,} frames")
                self._places[packet.pts] = len(sizes)
                sizes.append(packet.size)
                if packet.is_keyframe:
                    self._keys.append(packet.pts)
                if not packet.is_discard:
                    self._shown.append(packet.pts)
            if self._demuxer == "mov":
                self._check_index(track, len(sizes))
            least = LEAST_PACKET.get(track.codec_context.codec.canonical_name)
        if not (least and self._keys and self._shown) or None in self._places or len(self._places) < len(sizes):
            return False
        # Either no frame is reordered, or the writer gave times in the order of decoding, as for a bare stream.
        self._is_reordered = list(self._places) != sorted(self._places)
        self._shown.sort()
        return min(sizes) >= least and self._places[self._keys[0]] == 0 and self._keys[0] <= self._shown[0]

    def _check_index(self, track: Any, found: int) -> None:
        stated = len(track.index_entries)
        if found == stated < track.frames:  # which is in order if an edit list leaves the others out
            with self._opened(hollow=True, ignore_editlist="1") as unedited:
                found, stated = len(unedited.index_entries), unedited.frames
        if found < stated:
            raise DataError(f"the video has only {found} of its {stated} frames")

    def frames(self, numbers: Iterable[int]) -> Iterator[tuple[int, Frame]]:
        """Yield these frames with their numbers. One may come twice, and none is sure to be sound before the end."""
        from av import FFmpegError

        wanted = set(numbers)
        with wrap_parse_errors("the video"):
            if self._is_timed:
                # Some key frames are no clean start, which looks like damage. Only a full decode can tell.
                with suppress(DataError, FFmpegError):
                    yield from self._by_seeking({self._shown[number]: number for number in wanted})
                    return
            yield from self._by_counting(wanted)

    def _by_counting(self, wanted: set[int]) -> Iterator[tuple[int, Frame]]:
        for number, frame in enumerate(self._from_start()):
            if self._is_timed and self._is_reordered and self._shown[number : number + 1] != [frame.pts]:
                raise DataError(f"the video is damaged: frame {number} is missing")
            if number in wanted:
                wanted.remove(number)
                yield number, frame
            if not wanted and frame.pict_type != B_FRAME:  # which is made from later frames
                return
        if wanted:
            raise DataError(f"the video is damaged: frame {min(wanted)} is missing")

    def _from_start(self) -> Iterator[Frame]:
        with self._opened() as track:
            yield from _decoded(track.codec_context, _packets(track))

    def _by_seeking(self, wanted: dict[int, int]) -> Iterator[tuple[int, Frame]]:
        with self._opened() as track:
            decoder = track.codec_context
            decoder.open()  # before any skipping is asked for, which dav1d would keep to
            for key, last in self._runs(wanted):
                if key != self._keys[0]:
                    track.container.seek(key, stream=track)
                before = key
                for frame in _decoded(decoder, self._run(track, key, last, wanted)):
                    if frame.pts < before or (frame.pts == key and not frame.key_frame):
                        raise DataError("the packets' times or flags are wrong")
                    before = frame.pts
                    if frame.pts in wanted:
                        yield wanted.pop(frame.pts), frame
        if wanted:
            raise DataError("a frame is missing")

    def _runs(self, times: Iterable[int]) -> list[tuple[int, int]]:
        """Return for each run of packets that these frames need the time of its key frame, and its last place."""
        runs: list[tuple[int, int]] = []
        for time in sorted(times):
            key = self._keys[bisect_right(self._keys, time) - 1]
            last = self._places[time] + (not self._is_reordered)  # the next packet would show a hidden reordering
            if runs and self._places[key] <= runs[-1][1] + 1:
                key, before = runs.pop()
                last = max(last, before)
            runs.append((key, last))
        return runs

    def _run(self, track: Any, key: int, last: int, wanted: Container[int]) -> Iterator[Any]:
        for packet in dropwhile(lambda packet: packet.pts != key, _packets(track)):
            if packet.pts >= key:  # an earlier frame of an open group is made from the group before
                may_skip = self._is_reordered and packet.pts not in wanted
                track.codec_context.skip_frame = "NONREF" if may_skip else "DEFAULT"
                yield packet
            if self._places.get(packet.pts) == last:
                return


def _packets(track: Any) -> Iterator[Any]:
    for packet in track.container.demux(track):
        if packet.is_corrupt:
            raise DataError("the video is cut short or damaged")
        if packet.size:
            yield packet


def _decoded(decoder: Any, packets: Iterable[Any]) -> Iterator[Frame]:
    for packet in chain(packets, [None]):
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                raise DataError("the video has a damaged frame")
            yield frame
    decoder.flush_buffers()


class Look:
    """Shows the frames of one video as a player does: upright, and in RGB."""

    def __init__(self, frame: Frame) -> None:
        from av.video.reformatter import VideoReformatter

        self._converter = VideoReformatter()
        self._stored = (frame.height, frame.width)
        matrix = np.frombuffer(frame.side_data.get("DISPLAYMATRIX", np.eye(3, dtype=np.int32)), np.int32)
        self._turn = np.sign(matrix.reshape(3, 3)[:2, :2])
        if np.count_nonzero(self._turn) != 2:
            raise DataError("the video is tagged with a rotation that is no right angle")
        self.size = self.upright(np.broadcast_to(0, self._stored)).shape

    def check(self, frame: Frame) -> None:
        """Refuse a frame of another size than the first."""
        if (frame.height, frame.width) != self._stored:
            raise DataError("the video changes its size midway; encode it again at one size")

    def upright(self, image: Array) -> Array:
        """Return a view that is turned and mirrored as the video's tag says."""
        if not self._turn[0, 0]:
            image = image.swapaxes(0, 1)
        across, down = self._turn.sum(axis=0)
        return image[::down, ::across]

    def rgb(self, frame: Frame) -> Array:
        """Return a whole frame."""
        self.check(frame)
        return self.upright(self.converted(frame))

    def converted(self, frame: Frame) -> Array:
        """Return a frame's pixels by its own colour matrix and range."""
        with wrap_parse_errors("the video"):
            return np.asarray(self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
