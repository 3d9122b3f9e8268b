"""Writes videos with PyAV, and decodes them from start to end."""

import io
from fractions import Fraction

import numpy as np


def moving(count=40, height=48, width=64):
    """Smooth frames that all differ."""
    t, y, x = np.ogrid[:count, :height, :width]
    waves = [np.sin((x + 2 * t) / 9 + 0 * y), np.sin((y - t) / 7 + 0 * x), np.cos((x + y + 3 * t) / 13)]
    return (128 + 90 * np.stack(waves, -1)).astype(np.uint8)


def video(frames=None, container="mp4", codec="libx264", *, times=None, muxing=None, setup=None, **options):
    import av

    frames = moving() if frames is None else frames
    out = io.BytesIO()
    with av.open(out, "w", container, options=muxing) as file:
        track = file.add_stream(codec, 25, {"g": "10", "threads": "1", **options})
        track.height, track.width = frames.shape[1:3]
        track.pix_fmt = options.get("pixel_format", "yuv420p")
        if setup:
            setup(track)
        for pixels, time in zip(frames, times or range(len(frames))):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            file.mux(track.encode(frame))
        file.mux(track.encode())
    return out.getvalue()


def all_frames(data):
    import av

    with av.open(io.BytesIO(data)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
