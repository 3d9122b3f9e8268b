"""Races torchcodec with torchvision for clips cropped to 224, by processor time on one thread."""

import statistics
import sys
import time
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

import anyrec
from anyrec import ops

sys.path.insert(0, str(Path(__file__).parents[1]))
import harness

LENGTH, GROUP = 240, 60  # in frames
SIZES = {"256p": (256, 454), "720p": (720, 1280)}
BATCH, TURNS = 4, 3


def make(folder, height, width):
    """Copies of a pan over a texture that has detail at all scales, in H.264 with B-frames."""
    rng = np.random.default_rng(0)
    size = (width + 2 * LENGTH, height + LENGTH)
    noises = [Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in (8, 32, 128)]
    scene = np.average([noise.resize(size) for noise in noises], 0, [4, 2, 1])
    scene = (scene + rng.normal(0, 5, (*scene.shape[:2], 1))).clip(0, 255).astype(np.uint8)
    (folder / "class").mkdir(parents=True)
    first = folder / "class/0.mp4"
    with av.open(first, "w") as file:
        track = file.add_stream("libx264", 30, {"preset": "veryfast", "g": str(GROUP)}, width=width, height=height)
        for at in range(LENGTH):
            left = at * 3 // 2
            file.mux(track.encode(av.VideoFrame.from_ndarray(scene[at : at + height, left : left + width], "rgb24")))
        file.mux(track.encode())
    for number in range(1, BATCH):
        first.with_stem(str(number)).write_bytes(first.read_bytes())


def by_torchcodec(paths, frames, transform):
    clips = []
    for path in paths:
        decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)
        clips.append(transform(decoder.get_frames_at(frames.along(len(decoder), [])).data))
    return torch.stack(clips)


def milliseconds(work):
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start) / BATCH


def race(name, work, frames):
    """Both take the same frames, so that neither draws a cheaper clip."""
    folder = harness.made(f"video_{name}", lambda path: make(path, *SIZES[name]))
    paths = sorted(folder.glob("*/*.mp4"))
    ds = anyrec.open(folder, pattern="{label}/{key}.{field}")

    def ours(*steps):
        return next(iter(anyrec.Loader(ds, BATCH, threads=1, ops={"mp4": [frames, *steps]})))["mp4"]

    expected = by_torchcodec(paths[:1], frames, v2.Compose([v2.Resize(240), v2.CenterCrop(224)]))
    assert np.abs(ours(ops.Resize(240), ops.CenterCrop(224)) - expected.movedim(2, 4).float().numpy()).mean() < 2
    turns = [
        (
            milliseconds(lambda: by_torchcodec(paths, frames, v2.RandomResizedCrop(224))),
            milliseconds(lambda: ours(ops.RandomResizedCrop(224))),
        )
        for _ in range(TURNS)
    ]
    peer, own = map(statistics.median, zip(*turns))
    print(f"| {work} of {name}, cropped to 224 | torchcodec {peer:.0f} ms | {own:.0f} ms | {peer / own:.1f}x |")


if __name__ == "__main__":
    harness.isolate()
    torch.set_num_threads(1)
    for size in SIZES:
        race(size, "16 frames at a stride of 4", ops.Frames(16, 4, at="center"))
        race(size, "8 frames from all over", ops.Frames(8, at="spread"))
