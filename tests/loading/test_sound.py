"""Spans of sound files, their batches and their buckets."""

import io
import struct
import tarfile

import numpy as np
import pytest
import soundfile
import soxr

import anyrec
from anyrec import Loader
from anyrec.ops import RandomSpan, Resample, Views
from anyrec.samplers import Buckets
from tests.example_files import write_speech

KINDS = {
    "wav": {"format": "WAV"},
    "rf64": {"format": "RF64"},
    "flac": {"format": "FLAC"},
    "mp3": {"format": "MP3"},
    "vorbis": {"format": "OGG", "subtype": "VORBIS"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
}


def encoded(count, rate=16000, kind="wav", channels=1, **options):
    """A chirp with bursts of noise, so that no two spans are alike and the bit rate varies."""
    time = np.arange(count)[:, None] + 999 * np.arange(channels)
    noise = np.random.default_rng(count).normal(0, 0.1, time.shape) * (np.sin(time / 2000) > 0)
    file = io.BytesIO()
    soundfile.write(file, 0.3 * np.sin(0.05 * time + 1e-6 * time**2) + noise, rate, **KINDS[kind] | options)
    return file.getvalue()


def decoded(data, rate=None):
    samples, stored = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    if rate not in (None, stored):
        samples = soxr.resample(samples, stored, rate)
    return samples.T


@pytest.fixture
def stored(tmp_path):
    def store(*files, **fields):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.rec"
        fields = {"audio": files, **fields}
        with anyrec.Writer(path) as writer:
            for values in zip(*fields.values()):
                writer.write(dict(zip(fields, values)))
        return anyrec.open(path)

    return store


def loaded(ds, *ops, **options):
    return next(iter(Loader(ds, len(ds), ops={"audio": list(ops)}, **options)))["audio"]


def start_of(span, whole):
    """Return the one place where the span lies."""
    heads = np.lib.stride_tricks.sliding_window_view(whole[0], 32)
    start = int(np.abs(heads - span[0, :32]).max(axis=1).argmin())
    np.testing.assert_allclose(span, whole[:, start : start + span.shape[1]], atol=1e-5)
    return start


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("stored_rate", "rate", "channels"), [(48000, 22050, 2), (16000, 16000, 1), (8000, 11025, 1)])
def test_a_span_is_that_of_the_whole_sound(stored, capfd, kind, stored_rate, rate, channels):
    data = encoded(40_001, stored_rate, kind, channels)
    whole = decoded(data, rate)
    ds = stored(*[data] * 12)
    capfd.readouterr()

    spans = loaded(ds, Resample(rate), RandomSpan(500))
    assert (spans.dtype, spans.shape) == (np.float32, (12, channels, 500))
    assert len({start_of(span, whole) for span in spans}) > 8
    for span in loaded(ds, RandomSpan(stored_rate // 25), Resample(rate)):
        assert span.shape == (channels, rate // 25)
        start_of(span, whole)
    assert {start_of(span, whole) for span in loaded(ds, Resample(rate), RandomSpan(whole.shape[1] - 1))} == {0, 1}
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["vorbis", "mp3"])
def test_spans_in_the_last_page_or_frames(stored, kind):
    data = encoded(60_000, kind=kind)
    starts = [start_of(span, decoded(data)) for span in loaded(stored(*[data] * 20), RandomSpan(64), seed=1)]
    assert max(starts) > 55_000


@pytest.mark.slow
def test_an_mp3_whose_tag_skips_many_frames(stored, capfd):
    data = encoded(30_000, 24000, "mp3")
    at = data.index(b"LAME") + 21
    delay = int.from_bytes(data[at : at + 2]) >> 4
    late = data[:at] + bytes([0xFF, data[at + 1] | 0xF0]) + data[at + 2 :]
    whole = decoded(data)[:, 4095 - delay :]
    np.testing.assert_allclose(loaded(stored(late), Resample(24000))[0], whole, atol=1e-5)
    for span in loaded(stored(*[late] * 20), RandomSpan(500)):
        start_of(span, whole)
    assert capfd.readouterr().err == ""


def test_spans_of_opus_in_its_mode_for_speech(stored):
    data = encoded(160_000, kind="opus")
    if soundfile.__version__ >= "0.13":
        data = encoded(160_000, kind="opus", compression_level=0.98)
    for span in loaded(stored(*[data] * 8), RandomSpan(500)):
        start_of(span, decoded(data))


def test_an_mp3_that_states_no_length_is_read_to_its_end(stored, capfd):
    data = encoded(40_000, 44100, "mp3")
    bare = data[data.index(b"\xff\xfb", 100) :]
    tagged = b"ID3\4\0\0\0\0\1\0" + bytes(128) + bare + b"TAG" + bytes(125)
    whole, same = loaded(stored(bare, tagged), Resample(44100))
    assert np.array_equal(whole, same)
    assert start_of(decoded(data)[:, 8000:], whole) == 8000 + 1105  # the delay that only the first frame states
    for span in loaded(stored(*[tagged] * 4), RandomSpan(20_000)):
        start_of(span[:, 2000:], whole)
    assert capfd.readouterr().err == ""


def test_mono_is_the_mean_and_zeros_follow_a_short_sound(stored):
    files = encoded(300, channels=2), encoded(200)
    spans = loaded(stored(*files), Resample(16000, mono=True), RandomSpan(400))
    for span, data in zip(spans, files):
        mean = decoded(data).mean(axis=0)
        np.testing.assert_allclose(span, np.pad(mean, (0, 400 - len(mean))), atol=1e-7)


def test_a_second_span_stays_within_the_first(stored):
    (span,) = loaded(stored(encoded(9000)), RandomSpan(100), RandomSpan(150))
    assert span[0, :100].any() and not span[0, 100:].any()


def test_a_group_shares_its_span_among_files_dicts_and_arrays(stored):
    data = encoded(5000)
    ds = stored(*[data] * 3, clean=[decoded(data)] * 3)
    ds = ds.map(lambda sample: sample | {"hub": {"bytes": data, "path": "a.wav"}})
    batch = next(iter(Loader(ds, 3, ops={("audio", "clean", "hub"): RandomSpan(100)})))
    assert batch["audio"].shape == (3, 1, 100)
    assert np.array_equal(batch["audio"], batch["clean"]) and np.array_equal(batch["audio"], batch["hub"])
    with pytest.raises(anyrec.DataError, match="'clean' has 4,000 samples, but its group has 5,000"):
        list(Loader(stored(data, clean=[encoded(4000)]), 1, ops={("audio", "clean"): RandomSpan(100)}))


def test_arrays_are_refused_where_their_rate_or_axis_is_in_doubt(stored):
    with pytest.raises(anyrec.UsageError, match="no sample rate"):
        loaded(stored(np.zeros(100)), Resample(8000))
    with pytest.raises(anyrec.UsageError, match="transpose"):
        loaded(stored(np.zeros((100, 2))), RandomSpan(10))


def test_a_batch_never_mixes_rates(stored):
    ds = stored(encoded(900, 8000), encoded(900, 16000))
    with pytest.raises(anyrec.UsageError, match=r"8000 Hz .* and 16000 Hz .*Resample"):
        loaded(ds, RandomSpan(100), on_error="skip")
    with pytest.raises(anyrec.UsageError, match="8000 Hz"):
        loaded(ds, Views(Resample(8000), RandomSpan(100)))
    with pytest.raises(anyrec.UsageError, match="8000 Hz"):
        ds.with_roles(audio="audio").read([0, 1])


@pytest.mark.parametrize("roles", [{}, {"audio": "audio"}])
def test_each_view_decodes_its_own_span(stored, roles):
    data = encoded(9000)
    ds = stored(data).with_roles(**roles)
    slow, fast = loaded(ds, Views([Resample(8000), RandomSpan(100), lambda wave, rng: -wave], RandomSpan(200)))
    start_of(-slow[0], decoded(data, 8000))
    start_of(fast[0], decoded(data))


@pytest.mark.parametrize("count", [100, 4096, 5000, 600_000])
def test_a_flac_that_was_written_into_a_pipe(stored, count):
    data = encoded(count, kind="flac")
    piped = data[:22] + bytes(4) + data[26:]
    np.testing.assert_array_equal(loaded(stored(piped), Resample(16000))[0], decoded(data))
    with pytest.raises(anyrec.DataError, match="cut short"):
        loaded(stored(piped[:-9]), RandomSpan(10))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [10, 0.6, -1])
def test_a_cut_file_is_named_or_skipped(stored, capfd, kind, kept):
    data = encoded(20_000, kind=kind)
    ds = stored(data, data[: int(kept * len(data)) if kept == 0.6 else kept], data)
    with pytest.raises(anyrec.DataError, match=r"\.rec.* 1\b"):
        loaded(ds, RandomSpan(10))
    batch = next(iter(Loader(ds, 3, ops={"audio": RandomSpan(10)}, on_error="skip")))
    assert batch["padding"].tolist() == [False, True, False]
    assert "Warning" not in capfd.readouterr().err


@pytest.mark.parametrize("kind", ["mp3", "vorbis"])
def test_files_end_to_end_are_not_taken_for_the_first(stored, kind):
    with pytest.raises(anyrec.DataError):
        loaded(stored(encoded(9000, kind=kind) + encoded(8000, kind=kind)), Resample(16000))


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 0x7FFFF000])
def test_a_streamed_wav_is_whole(stored, size):
    data = encoded(1000)
    unknown = struct.pack("<I", size)
    streamed = data[:4] + unknown + data[8:40] + unknown + data[44:]
    assert np.array_equal(loaded(stored(streamed), Resample(16000))[0], decoded(data))


@pytest.mark.parametrize(("kind", "container"), [("flac", "flac"), ("vorbis", "ogg"), ("opus", "ogg")])
def test_a_copy_whose_times_are_shifted_is_counted_anew_or_refused(stored, kind, container):
    av = pytest.importorskip("av")

    def copied(dropped, shift):
        out = io.BytesIO()
        with av.open(io.BytesIO(encoded(150_000, 48000, kind))) as old, av.open(out, "w", container) as new:
            track = new.add_stream_from_template(old.streams.audio[0])
            for packet in [packet for packet in old.demux() if packet.size][dropped:]:
                packet.stream, packet.pts, packet.dts = track, packet.pts + shift, packet.dts + shift
                new.mux(packet)
        return out.getvalue()

    start_of(loaded(stored(copied(0, 0)), RandomSpan(500))[0], decoded(copied(0, 0)))
    if kind == "opus":
        for span in loaded(stored(*[copied(0, 50_001)] * 4), RandomSpan(500)):
            start_of(span, decoded(copied(0, 0)))
        return
    with pytest.raises(anyrec.DataError, match="do not begin at 0"):
        loaded(stored(copied(3, 1001)), RandomSpan(500))


def test_wild_headers_and_other_formats_are_refused(stored):
    flac = encoded(1000, kind="flac")
    rf64 = encoded(1000, kind="rf64")
    for data, cause in [
        (encoded(1000, rate=1), "at 1 Hz"),
        (flac[:21] + b"\xff" * 5 + flac[26:], "68,719,476,735 samples"),
        (flac[:22] + b"\xf0" * 4 + flac[26:], "RandomSpan"),
        (encoded(1000, format="AIFF"), "no WAV, FLAC, MP3 or Ogg"),
        (rf64[:28] + bytes(8) + rf64[36:], "states no length"),
        (b"", "no WAV"),
        ("a.wav", "follows no path"),
    ]:
        with pytest.raises(anyrec.DataError, match=cause):
            loaded(stored(data), Resample(16000))


def test_pad_fills_the_last_axis_of_sounds_and_where_it_is_told(stored):
    files = encoded(30, channels=2), encoded(50, channels=2)
    ds = stored(*files, mel=[np.ones((4, 2)), np.ones((4, 3))])
    pad = {"audio": 0, "mel": {"value": -1, "axis": -1}}
    batch = next(iter(Loader(ds, 2, ops={"audio": Resample(16000)}, pad=pad)))
    assert np.array_equal(batch["audio"][0], np.pad(decoded(files[0]), [(0, 0), (0, 20)]))
    assert batch["mel"][:, 0].tolist() == [[1, 1, -1], [1, 1, 1]]
    assert (batch["audio_length"].tolist(), batch["mel_length"].tolist()) == ([30, 50], [2, 3])


def test_buckets_take_seconds_from_the_headers_once(stored, monkeypatch):
    ds = stored(encoded(4000, 8000), encoded(4000, kind="flac"), b"bad", encoded(16000, kind="mp3"))
    assert Buckets(ds, "audio", 2).describe() == Buckets(ds, [0.5, 0.25, 0, 1], 2).describe()
    many = ds.select([0] * 50)
    Buckets(many, "audio", 2)
    opened = []
    monkeypatch.setattr(soundfile, "SoundFile", lambda file, real=soundfile.SoundFile: opened.append(1) or real(file))
    Buckets(many, "audio", 2)
    assert len(opened) < 10


def test_a_state_of_buckets_by_file_size_goes_on_in_that_order(stored):
    ds = stored(*(encoded(4000 - 100 * at, kind=["wav", "flac", "mp3"][at % 3]) for at in range(12)))
    old = Loader(ds, 2, sampler=Buckets(ds, list(map(len, ds.column("audio"))), 2), with_index=True)
    batches = iter(old)
    next(batches)
    resumed = Loader(ds, 2, sampler=Buckets(ds, "audio", 2), with_index=True)
    resumed.load_state_dict(old.state_dict())
    assert [batch["index"].tolist() for batch in resumed] == [batch["index"].tolist() for batch in batches]


@pytest.fixture
def speech(stored):
    lengths = np.random.default_rng(0).integers(100, 1000, 41)
    return stored(*map(encoded, lengths)), lengths


def filling(ds, **options):
    buckets = Buckets(ds, "audio", 6, total=2000 / 16000)
    return Loader(ds, 6, sampler=buckets, ops={"audio": Resample(16000)}, pad={"audio": 0}, with_index=True, **options)


def test_batches_fill_up_to_a_total_on_any_ranks(speech):
    ds, lengths = speech
    loader = filling(ds)
    first, second = ([batch["index"].tolist() for batch in loader] for _ in range(2))
    assert len(first) == len(second) == len(loader) < 1.3 * lengths.sum() / 2000 + 1
    assert sorted(map(sorted, first)) != sorted(map(sorted, second))
    assert sorted(np.concatenate(first)) == list(range(41))
    assert all(len(batch) <= 6 and len(batch) * lengths[batch].max() <= 2000 for batch in first + second)
    steps = zip(*(filling(ds, rank=rank, world_size=4) for rank in range(4)), strict=True)
    assert [batch["index"].tolist() for step in steps for batch in step if not batch["padding"].any()] == first

    loader = filling(ds)
    next(iter(loader))
    resumed = filling(ds)
    resumed.load_state_dict(loader.state_dict())
    assert [batch["index"].tolist() for batch in resumed] == first[1:]
    with pytest.raises(anyrec.UsageError, match="longest"):
        Buckets(ds, lengths, 6, total=500)


def test_stand_ins_keep_the_total(stored):
    batches = list(filling(stored(*map(encoded, [1900, 1800, 1700, 300, 200]), b"bad", b""), on_error="skip"))
    assert sum(batch["padding"].sum() for batch in batches) == 2
    assert all(batch["audio"].size <= 2000 for batch in batches)


@pytest.mark.slow
def test_spans_repeat_on_threads_workers_and_ranks_and_after_a_resume(speech):
    def loader(batch_size=4, **options):
        ops = {"audio": [Resample(8000), RandomSpan(40)]}
        return Loader(speech[0], batch_size, shuffle=True, drop_last=True, ops=ops, **options)

    def spans(batches):
        return np.concatenate([batch["audio"] for batch in batches])

    expected = spans(loader(threads=1))
    assert np.array_equal(spans(loader(threads=3)), expected)
    assert np.array_equal(spans(loader(workers=2)), expected)
    steps = zip(*(loader(2, rank=rank, world_size=2) for rank in range(2)))
    assert np.array_equal(spans(batch for step in steps for batch in step), expected)
    stopped, resumed = loader(), loader()
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert np.array_equal(spans(resumed), expected[4:])


def test_the_speech_recipe_gives_what_soundfile_and_soxr_give(tmp_path):
    write_speech(tmp_path / "speech.tar")
    with tarfile.open(tmp_path / "speech.tar") as tar:
        expected = {f"utterance {n}": decoded(tar.extractfile(f"{n}.flac").read(), 16000)[0] for n in range(8)}
    ds = anyrec.open(tmp_path / "speech.tar")
    buckets = Buckets(ds, "flac", batch_size=64, total=5)
    for batch in Loader(ds, 64, sampler=buckets, ops={"flac": Resample(16000, mono=True)}, pad={"flac": 0}):
        for wave, length, text in zip(batch["flac"], batch["flac_length"], batch["text"]):
            np.testing.assert_allclose(wave[:length], expected.pop(text), atol=1e-6)
            assert not wave[length:].any()
    assert not expected


def test_pad_asks_for_the_axis_of_features_that_a_function_made(stored):
    ds = stored(encoded(800), encoded(800))
    steps = {"audio": [Resample(16000, mono=True), lambda sound, rng: sound.reshape(-1, 80)]}
    with pytest.raises(anyrec.UsageError, match="may have moved the time axis"):
        next(iter(Loader(ds, 2, ops=steps, pad={"audio": 0})))
    (batch,) = Loader(ds, 2, ops=steps, pad={"audio": {"value": 0, "axis": 0}})
    assert batch["audio_length"].tolist() == [10, 10]
