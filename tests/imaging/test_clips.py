"""The ops give of a video file what they give of its full decode."""

import http.server
import io
import os
import struct
import sys
import threading
from functools import cache

import numpy as np
import pytest
from PIL import Image

import anyrec
from anyrec import ops
from anyrec.codecs import video as codec
from anyrec.codecs.video import Video
from tests.video_files import all_frames, moving, video

av = pytest.importorskip("av")
os.environ["SVT_LOG"] = "0"

UNEVEN = np.cumsum(np.random.default_rng(0).integers(1, 9, 40)).tolist()
NOT_CODED = b"\0\0\1\xb6\x54\xcf"  # MPEG-4's placeholder, for 25 ticks a second
FIXED_GROUPS = "b-adapt=0:bframes=3:scenecut=0"
X264 = {"x264-params": FIXED_GROUPS}
X265 = {"codec": "libx265", "x265-params": f"log-level=none:pools=none:{FIXED_GROUPS}:open-gop=1"}
KINDS = {
    "h264": X264,
    "uneven": {"times": UNEVEN, **X264},
    "open groups": {"x264-params": f"{FIXED_GROUPS}:open-gop=1"},
    "gradual refresh": {"x264-params": "intra-refresh=1"},
    "late start": {"times": range(500, 540), **X264},
    "edit list": {"times": range(-13, 27), **X264},
    "fragments": {"muxing": {"movflags": "frag_keyframe+empty_moov"}, **X264},
    "mov": {"container": "mov", "pixel_format": "yuv422p10le"},
    "mkv": {"container": "matroska", "times": UNEVEN, **X264},
    "h264 in avi": {"container": "avi", **X264},
    "hevc": X265,
    "hevc in mkv": {"container": "matroska", **X265},
    "vp8": {"container": "webm", "codec": "libvpx"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "times": UNEVEN},
    "live webm": {"container": "webm", "codec": "libvpx-vp9", "muxing": {"live": "1"}},
    "av1": {"codec": "libsvtav1", "frames": moving(40, 64, 64)},
    "mpeg4": {"container": "avi", "codec": "mpeg4"},
    "mpeg4 with gaps": {"container": "avi", "codec": "mpeg4", "times": UNEVEN},
    "mpeg4 without times": {"container": "avi", "codec": "mpeg4", "bf": "1"},
    "mpeg4 in mp4": {"codec": "mpeg4", "bf": "2"},
}


@cache
def made(kind):
    if KINDS[kind].get("codec", "libx264") not in av.codecs_available:
        pytest.skip("this PyAV lacks the encoder")
    return video(**KINDS[kind])


def remuxed(data, container, change):
    out = io.BytesIO()
    with av.open(io.BytesIO(data)) as old, av.open(out, "w", container) as new:
        track = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux() if packet.size]):
            packet.stream = track
            new.mux(packet)
    return out.getvalue()


def in_decoding_order(packets):
    for number, packet in enumerate(packets):
        packet.pts = packet.dts = number * 512
    return packets


def all_keys(packets):
    for packet in packets:
        packet.is_keyframe = True
    return packets


def not_coded(packets):
    empty = av.Packet(NOT_CODED)
    empty.pts, empty.dts, empty.time_base = packets[9].pts, packets[9].dts, packets[9].time_base
    return [*packets[:9], empty, *packets[10:]]


def packed(packets):
    """Stores each B-frame with the frame before it, and a placeholder in its own place, as DivX does."""
    bodies = list(map(bytes, packets))
    bodies[0] = bodies[0].replace(b"\0\0\1\xb3", b"\0\0\1\xb2DivX503b1393p\0\0\1\xb3", 1)
    for at, body in enumerate(bodies):
        if body.startswith(b"\0\0\1\xb6") and body[4] >> 6 == 2:
            bodies[at - 1 : at + 1] = bodies[at - 1] + body, NOT_CODED
    changed = list(map(av.Packet, bodies))
    for number, (old, new) in enumerate(zip(packets, changed)):
        new.pts, new.dts, new.time_base, new.is_keyframe = number, number, old.time_base, old.is_keyframe
    return changed


@pytest.mark.parametrize(
    "kind, container, change",
    [
        ("mpeg4 without times", "avi", packed),
        ("h264", "mp4", in_decoding_order),
        ("mpeg4 with gaps", "matroska", all_keys),
        ("mpeg4 with gaps", "avi", not_coded),
        ("hevc in mkv", "matroska", lambda packets: packets[[p.is_keyframe for p in packets].index(True, 1) :]),
    ],
)
def test_packets_that_mislead_do_not_change_the_frames(kind, container, change):
    data = remuxed(made(kind), container, change)
    np.testing.assert_array_equal(clips(data, ops.Frames(1), 80), clips(all_frames(data), ops.Frames(1), 80))


class Values(anyrec.Source):
    def __init__(self, count, **values):
        self.count, self.values = count, values
        self.schema = {name: anyrec.Field("object") for name in values}

    def __len__(self):
        return self.count

    def fetch(self, positions, fields, pool):
        return {name: [self.values[name]] * len(positions) for name in fields or self.values}


def clips(value, steps, count=1):
    ds = anyrec.Dataset(Values(count, clip=value)).with_roles(clip="video")
    return next(iter(anyrec.Loader(ds, count, ops={"clip": steps}, seed=1)))["clip"]


def difference(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(float) - other)


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_those_of_a_full_decode(kind):
    data = made(kind)
    whole = all_frames(data)
    np.testing.assert_array_equal(Video(data).read(), whole)
    Video(data).check()
    for op, count in [
        (ops.Frames(1), 40),
        (ops.Frames(3, 7), 12),
        (ops.Frames(5, at="spread"), 1),
        (ops.Frames(50), 1),
    ]:
        np.testing.assert_array_equal(clips(data, op, count), clips(whole, op, count))


@pytest.mark.parametrize("kind", ["h264", "edit list", "mkv", "hevc", "vp9", "av1", "mpeg4 with gaps"])
def test_only_the_needed_frames_are_decoded(kind, monkeypatch):
    decoded, seen = codec._decoded, []
    monkeypatch.setattr(codec, "_decoded", lambda *given: (seen.append(1) or frame for frame in decoded(*given)))
    clips(made(kind), ops.Frames(2, at="spread"))
    assert len(seen) <= 14


@pytest.mark.parametrize("wrap", [Video, bytes, lambda data: {"bytes": data, "path": "a.mp4"}])
def test_frames_says_that_bytes_are_a_video(wrap):
    ds = anyrec.Dataset(Values(2, clip=wrap(made("h264")), action=list(range(40))))
    batch = next(iter(anyrec.Loader(ds, 2, ops={("clip", "action"): ops.Frames(4, 2)})))
    np.testing.assert_array_equal(batch["clip"], all_frames(made("h264"))[np.array(batch["action"])])


@pytest.mark.parametrize("roles", [{}, {"clip": "video"}])
def test_each_view_decodes_its_own_frames(roles, monkeypatch):
    whole = all_frames(made("h264"))
    monkeypatch.setattr(codec, "MAX_CLIP_BYTES", whole[:4].nbytes)
    ds = anyrec.Dataset(Values(1, clip=made("h264"))).with_roles(**roles)
    (batch,) = anyrec.Loader(ds, 1, ops={"clip": ops.Views(ops.Frames(2, at="spread"), ops.Frames(1, at="center"))})
    np.testing.assert_array_equal(np.concatenate(batch["clip"], axis=1)[0], whole[[10, 30, 19]])


def test_labels_for_each_frame_share_only_frames():
    ds = anyrec.Dataset(Values(2, clip=made("h264"), action=np.arange(40)))
    with pytest.raises(anyrec.UsageError, match="Give Frames to the whole group"):
        anyrec.Loader(ds, 2, ops={("clip", "action"): [ops.Frames(3), ops.CenterCrop(8)]})
    (batch,) = anyrec.Loader(ds, 2, ops={("clip", "action"): ops.Frames(3), "clip": ops.RandomFlip(1)})
    np.testing.assert_array_equal(batch["clip"], all_frames(made("h264"))[batch["action"], :, ::-1])


def test_a_crop_of_a_file_says_what_it_lacks():
    with pytest.raises(anyrec.UsageError, match="video/mp4.*Frames"):
        anyrec.Loader(anyrec.Dataset(Values(1, clip=made("h264"))), 1, ops={"clip": ops.CenterCrop(8)})


def test_an_index_that_lacks_frames_is_an_error():
    data = made("h264")
    at = data.index(b"stsc") + 16
    with pytest.raises(anyrec.DataError, match="only 7 of its 40 frames"):
        Video(data[:at] + struct.pack(">I", 7) + data[at + 4 :]).read()


def test_a_path_is_not_followed():
    with pytest.raises(anyrec.DataError, match="sample 0.*only a path"):
        clips({"bytes": None, "path": "a.mp4"}, ops.Frames(1))


EXACT = [
    [ops.RandomCrop(21), ops.RandomFlip(), ops.Frames(3)],
    [ops.Frames(3), ops.CenterCrop(70, fill=(1, 2, 3)), ops.RandomFlip(vertical=True), ops.Resize(20)],
    [ops.Frames(3), ops.RandomResizedCrop(30, interpolation="nearest"), ops.Normalize(0, 1)],
    [ops.Frames(4), ops.CenterCrop((7, 9, 9), fill=7), ops.RandomFlip(depth=True)],
    [ops.Frames(3), ops.Pad(2, padding_mode="reflect"), ops.Frames(2)],
]


@pytest.mark.parametrize("steps", EXACT, ids=range(len(EXACT)))
def test_steps_that_blend_no_planes_are_exact(steps):
    data = made("h264")
    np.testing.assert_array_equal(clips(data, steps, 4), clips(all_frames(data), steps, 4))


@pytest.mark.parametrize("form", ["yuv420p", "yuv444p", "yuv420p10le", "gray"])
@pytest.mark.parametrize("resize", [[ops.RandomResizedCrop(25)], [ops.Resize(31, "bicubic"), ops.RandomCrop(23)]])
def test_a_resize_is_that_of_the_rgb_frames(form, resize):
    data = video(moving(6), pixel_format=form)
    steps = [ops.Frames(2), *resize, ops.RandomFlip()]
    assert difference(clips(data, steps, 8), clips(all_frames(data), steps, 8)).mean() < 2


def test_an_odd_offset_does_not_shift_the_colours():
    frames = np.full((1, 160, 160, 3), (0, 130, 0), np.uint8)
    frames[:, 76:84, 76:84] = (255, 0, 0)  # as bright as the green, so that only chroma shows it
    data = video(frames, qp="0")
    steps = [ops.CenterCrop(48), ops.RandomCrop(33), ops.Resize(66)]
    for ours, whole in zip(clips(data, steps, 12), clips(all_frames(data), steps, 12)):
        middles = [np.argwhere(clip[0, :, :, 0] > 128).mean(axis=0) for clip in (ours, whole)]
        np.testing.assert_allclose(*middles, atol=0.6)


def test_fine_stripes_are_antialiased():
    frames = np.zeros((1, 96, 96, 3), np.uint8)
    frames[:, :, ::2] = 255
    assert difference(clips(video(frames, qp="0"), ops.Resize(13)), np.full((1, 1, 13, 13, 3), 128)).max() < 12


@pytest.mark.parametrize("matrix, red, blue", [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize("is_full", [False, True])
def test_the_colour_matrix_and_range_are_heeded(matrix, red, blue, is_full):
    colour = np.array([200, 40, 90])
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = (colour[[2, 0]] - luma) / (2 - 2 * np.array([blue, red]))
    stored = [luma, *(128 + chroma)] if is_full else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    out = io.BytesIO()
    with av.open(out, "w", "mp4") as file:
        track = file.add_stream("libx264", 25, {"qp": "0"}, width=32, height=32)
        frame = av.VideoFrame(32, 32, "yuv420p")
        for tagged in (frame, track.codec_context):
            tagged.colorspace, tagged.color_range = matrix, 1 + is_full
        for plane, value in zip(frame.planes, stored):
            plane.update(bytes([round(value)]) * plane.buffer_size)
        file.mux(track.encode(frame) + track.encode())
    for steps in [ops.Frames(1), ops.Resize(12)]:
        assert np.abs(clips(out.getvalue(), steps) - colour).max() <= 3


def tagged(data, a, b, c, d):
    at = data.index(b"tkhd") + 44
    return data[:at] + struct.pack(">5i", *(int(number * 65536) for number in (a, b, 0, c, d))) + data[at + 20 :]


@pytest.mark.parametrize(
    "matrix, shown",
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: frames[:, ::-1, ::-1]),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
    ],
)
def test_a_rotation_tag_turns_the_frames_before_the_ops(matrix, shown):
    data = tagged(made("h264"), *matrix)
    whole = shown(all_frames(data))
    np.testing.assert_array_equal(Video(data).read(), whole)
    steps = [ops.Frames(2), ops.RandomResizedCrop(20)]
    assert difference(clips(data, steps, 4), clips(whole, steps, 4)).mean() < 2


def test_a_slanted_video_is_refused():
    with pytest.raises(anyrec.DataError, match="no right angle"):
        Video(tagged(made("h264"), 0.7, 0.7, -0.7, 0.7)).read()


@pytest.mark.parametrize("kind", ["h264", "fragments", "mkv", "vp9", "live webm", "mpeg4", "mpeg4 without times"])
def test_a_cut_file_is_an_error_that_names_its_sample(kind, capfd):
    data = made(kind)
    capfd.readouterr()
    for size in [0, 3, *range(101, len(data) - 300, len(data) // 11)]:
        with pytest.raises(anyrec.DataError, match="sample 0.*video"):
            clips(data[:size], ops.Frames(1))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("kind", ["h264", "mkv", "hevc", "vp9", "av1", "mpeg4", "mpeg4 without times"])
def test_a_hole_is_an_error(kind):
    data = made(kind)
    with av.open(io.BytesIO(data)) as file:
        places = [packet.pos for packet in file.demux() if packet.size]
    data = data[: places[11]] + bytes(places[14] - places[11]) + data[places[14] :]
    with pytest.raises(anyrec.DataError):
        Video(data).check()
    with pytest.raises(anyrec.DataError, match="sample 0"):
        clips(data, ops.Frames(4, at="center"))


@pytest.mark.parametrize("kind", ["h264", "mkv", "mpeg4"])
def test_data_behind_a_whole_video_is_no_damage(kind):
    assert len(Video(made(kind) + bytes(100)).read()) == 40


def test_a_tag_that_is_not_utf8_is_no_damage():
    data = made("h264")
    assert b"VideoHandler" in data
    assert len(Video(data.replace(b"VideoHandler", b"Vid\xe9oHandler")).read()) == 40


@pytest.mark.parametrize("limit", ["MAX_FRAMES", "MAX_CLIP_BYTES"])
def test_sizes_are_bounded(limit, monkeypatch):
    monkeypatch.setattr(codec, limit, 39)
    with pytest.raises(anyrec.DataError, match="past the limit"):
        Video(made("h264")).read()


def test_a_frame_of_too_many_pixels_is_refused(monkeypatch):
    monkeypatch.setitem(codec.DECODING, "max_pixels", "1000")
    with pytest.raises(anyrec.DataError):
        Video(made("h264")).read()


def referring(data, path):
    """A MOV whose samples are said to lie in another file."""
    name = f"volume:{path.name}".encode()
    alias = bytes(14) + b"\6volume".ljust(28, b"\0") + bytes(92) + struct.pack(">hh", 1, 1) + bytes(16)
    alias += struct.pack(">hh", 2, len(name)) + name + bytes(len(name) % 2) + struct.pack(">hh", -1, 0)
    at = data.index(b"url ", data.index(b"dref")) - 4
    data = bytearray(data[:at] + struct.pack(">I4s", len(alias) + 8, b"alis") + alias + data[at + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = data.rindex(box, 0, at) - 4
        struct.pack_into(">I", data, start, struct.unpack_from(">I", data, start)[0] + len(alias) - 4)
    return bytes(data)


def test_a_file_opens_no_other_file_or_url(tmp_path, monkeypatch):
    requests = []

    class Counter(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(made("h264"))
    with http.server.HTTPServer(("127.0.0.1", 0), Counter) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        files = [referring(made("h264"), tmp_path / "other.mp4")]
        for target in ["other.mp4", f"http://127.0.0.1:{server.server_port}/a.mp4"]:
            files.append(f"ffconcat version 1.0\nfile '{target}'\n".encode())
            files.append(f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n".encode())
        try:
            for data in files:
                with pytest.raises(anyrec.DataError):
                    Video(data).read()
        finally:
            server.shutdown()
    assert not requests


@pytest.mark.parametrize("kind", ["h264", "hevc", "av1"])
def test_ffmpeg_starts_no_threads(kind):
    process = pytest.importorskip("psutil").Process()
    reel = codec.Reel(made(kind))
    before = process.num_threads()
    for _, frame in reel.frames([3, 20]):
        look = codec.Look(frame)
        look.rgb(frame)
        assert process.num_threads() <= before


def in_files(folder):
    for number, kind in enumerate(["h264", "uneven", "edit list", "hevc"] * 2):
        (folder / f"{number}.mp4").write_bytes(made(kind))
    return anyrec.open(folder, pattern="{key}.{field}")


@pytest.mark.slow
def test_draws_repeat_on_threads_workers_and_ranks_and_after_a_resume(tmp_path):
    ds = in_files(tmp_path)

    def loader(size=2, **options):
        steps = [ops.Frames(3, 2), ops.RandomResizedCrop(16), ops.RandomFlip()]
        return anyrec.Loader(ds, size, shuffle=True, seed=5, ops={"mp4": steps}, **options)

    def taken(batches):
        return [clip.tobytes() for batch in batches for clip in batch["mp4"]]

    expected = taken(loader(threads=1))
    assert len(set(expected)) == 8
    assert taken(loader(threads=3)) == taken(loader(workers=2)) == expected
    assert sorted(clip for rank in (0, 1) for clip in taken(loader(1, rank=rank, world_size=2))) == sorted(expected)
    stopped, resumed = loader(), loader()
    batches = iter(stopped)
    first = taken([next(batches)])
    resumed.load_state_dict(stopped.state_dict())
    assert first + taken(resumed) == expected


def test_the_recipe_gives_what_a_plain_reader_does(tmp_path):
    mean, std = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
    files = {"jump": video(moving(40, 240, 320), preset="ultrafast"), "run": made("uneven")}
    for action, data in files.items():
        (tmp_path / action).mkdir()
        (tmp_path / action / f"{action}.mp4").write_bytes(data)
    steps = [ops.Frames(16, 2, at="center"), ops.Resize((128, 171)), ops.CenterCrop(112), ops.Normalize(mean, std)]
    ((got, labels),) = anyrec.Loader(anyrec.open(tmp_path).as_tuple("mp4", "label"), 2, ops={"mp4": steps})
    assert labels.tolist() == [0, 1]
    for clip, data in zip(got, files.values()):
        frames = [Image.fromarray(frame).resize((171, 128), Image.BILINEAR) for frame in all_frames(data)[4:36:2]]
        expected = (np.stack(frames)[:, 8:120, 30:142] / 255 - mean) / std
        assert difference(clip, expected.transpose(0, 3, 1, 2)).mean() < 2 / 255 / min(std)


def test_a_missing_pyav_names_the_extra(monkeypatch):
    data = made("h264")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(anyrec.UsageError, match=r"anyrec\[video\]"):
        clips(data, ops.Frames(1))
