"""Races torchcodec for two seconds of sound at 16 kHz, by processor time on one thread."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from torchcodec.decoders import AudioDecoder

import anyrec
from anyrec import ops

sys.path.insert(0, str(Path(__file__).parents[1]))
import harness

RATE, SPAN, SECONDS = 16_000, 32_000, 12
FILES, BATCH, TURNS = 64, 16, 7
CASES = {"flac": 16_000, "wav": 44_100, "mp3": 16_000}  # the stored rates


def make(suffix, rate):
    folder = harness.WORK / "sound" / suffix
    folder.mkdir(parents=True, exist_ok=True)
    seconds = np.arange(SECONDS * rate) / rate
    paths = [folder / f"{number:03}.{suffix}" for number in range(FILES)]
    for number, path in enumerate(paths):
        if not path.exists():
            voice = 0.3 * np.sin(2 * np.pi * (100 + number + 20 * seconds) * seconds)
            soundfile.write(path, voice + np.random.default_rng(number).normal(0, 0.003, len(voice)), rate)
    return paths


def by_torchcodec(paths):
    for first in range(0, FILES, BATCH):
        spans = []
        for path in paths[first : first + BATCH]:
            decoder = AudioDecoder(path, sample_rate=RATE)
            start = np.random.uniform(0, SECONDS - 2.2)
            span = decoder.get_samples_played_in_range(start, start + 2).data[:, :SPAN]
            spans.append(torch.nn.functional.pad(span, (0, SPAN - span.shape[1])))  # it may give fewer
        torch.stack(spans)


def check(span, path):
    """The span lies in torchcodec's whole sound, up to the resamplers' filters."""
    whole = AudioDecoder(path, sample_rate=RATE).get_all_samples().data[0].numpy()
    products = np.fft.irfft(np.fft.rfft(whole) * np.fft.rfft(span, len(whole)).conj())
    start = products.argmax()
    assert np.abs(whole[start : start + SPAN] - span).mean() < 1e-3


def milliseconds(work):
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start) / FILES


def race(suffix, rate):
    paths = make(suffix, rate)
    ds = anyrec.open(paths[0].parent, pattern="{key}.{field}")
    loader = anyrec.Loader(ds, BATCH, threads=1, ops={suffix: [ops.Resample(RATE), ops.RandomSpan(SPAN)]})
    check(list(loader)[0][suffix][0, 0], paths[0])  # noqa: RUF015
    turns = [(milliseconds(lambda: by_torchcodec(paths)), milliseconds(lambda: list(loader))) for _ in range(TURNS)]
    peer, own = map(statistics.median, zip(*turns))
    work = f"two seconds of {suffix.upper()}, stored at {rate / 1000:g} kHz"
    print(f"| {work} | torchcodec {peer:.2f} ms | {own:.2f} ms | {peer / own:.1f}x |")


if __name__ == "__main__":
    harness.isolate()
    torch.set_num_threads(1)
    for case in CASES.items():
        race(*case)
