"""Sound and video in trees and in the Hub's columns: reading, copying and verifying them."""

import pickle
import sys
import tarfile

import numpy as np
import pyarrow.parquet as pq
import pytest

import anyrec
from anyrec import ops
from anyrec.storage.local import LocalFile
from anyrec.storage.stretch import Stretch, stream_of
from anyrec.threads import SERIAL
from tests.helpers import cli, picture_file
from tests.recording_files import hub_file, sound_file, tree, video_file, wave
from tests.video_files import all_frames, video

containers = pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
WORDS = {
    f"{word}/{word[0]}{at}.wav": sound_file(at + 2 * label) for label, word in enumerate(["no", "yes"]) for at in (0, 1)
}
AUDIO = {"wav": "audio"}


def is_wave(value, seed):
    return value.dtype == np.float32 and np.array_equal(value.ravel() * 32768, wave(seed))


def files_in(ds, field):
    return [sample[field] for sample in ds.with_roles(**{field: "fixed"})]


@containers
def test_class_folders_give_bytes_until_a_role_asks_for_more(tmp_path, kind):
    path = tree(tmp_path, kind, WORDS)
    plain = anyrec.open(path)
    assert plain.classes == ["no", "yes"]
    assert list(plain) == [{"wav": data, "label": at // 2} for at, data in enumerate(WORDS.values())]
    for ds in (anyrec.open(path, roles=AUDIO), plain.with_roles(**AUDIO), anyrec.open(path, roles=AUDIO, cache=True)):
        (batch,) = anyrec.Loader(ds, batch_size=4, shuffle=False)
        assert is_wave(np.asarray(batch["wav"][3]), 3)
        assert is_wave(ds[1]["wav"], 1)
        assert is_wave(ds.read([2, 0])["wav"][0], 2)
        assert is_wave(ds.column("wav")[3], 3)
        assert is_wave(ds.map(lambda sample: sample["wav"])[2], 2)
        assert is_wave(ds.as_tuple("wav", "label")[2][0], 2)
        assert is_wave(anyrec.concat([plain, ds])[1]["wav"], 1)
        assert is_wave(pickle.loads(pickle.dumps(ds))[1]["wav"], 1)
        assert files_in(ds, "wav") == list(WORDS.values())


@containers
@pytest.mark.parametrize("suffix", ["avi", "mp4"])
def test_class_folders_of_videos(tmp_path, kind, suffix):
    files = {f"UCF/{name}/v_{name}_{at}.{suffix}": video_file(at, suffix) for name in ("Bike", "Row") for at in (0, 1)}
    ds = anyrec.open(tree(tmp_path, kind, files), roles={suffix: "video"})
    assert ds.classes == ["Bike", "Row"]
    assert ds.read([0, 3])[suffix].shape == (2, 8, 32, 48, 3)
    assert np.allclose(ds[3][suffix][:, 0, 0, 0], 20 * np.arange(8), atol=5)


@containers
def test_the_lists_of_two_splits_never_number_the_classes_differently(tmp_path, kind):
    files = {f"UCF/{name}/v_{name}_{at}.avi": b"RIFF" for name in ("Bike", "Row") for at in (0, 1)}
    files["lists/trainlist01.txt"] = b"Bike/v_Bike_0.avi 1\r\nRow/v_Row_0.avi 2\r\n"
    files["lists/testlist01.txt"] = b"Bike/v_Bike_1.avi\r\nRow/v_Row_1.avi\r\n"
    path = tree(tmp_path, kind, files)
    for split in ("train", "test"):
        with pytest.raises(anyrec.Error, match=r"pattern='UCF/\{label\}/\{key\}'"):
            anyrec.open(path, split=split)
    train, test = (anyrec.open(path, split=split, pattern="UCF/{label}/{key}") for split in ("train", "test"))
    assert train.classes == test.classes == ["Bike", "Row"]
    assert train.column("label").tolist() == test.column("label").tolist() == [0, 1]
    assert train.column("label_").tolist() == [1, 2]


@containers
def test_a_table_names_the_files_beside_a_logo(tmp_path, kind):
    files = {f"audio/1-{at}-A.wav": sound_file(at) for at in range(4)} | {"logo.png": picture_file(0)}
    files["meta/esc.csv"] = b"filename,target\n1-2-A.wav,7\n1-0-A.wav,5\n"
    ds = anyrec.open(tree(tmp_path, kind, files), table="meta/esc.csv", roles=AUDIO)
    assert ds.column("target").tolist() == [7, 5]
    assert is_wave(ds[0]["wav"], 2)


@containers
def test_files_that_share_a_stem(tmp_path, kind):
    files = {"0.flac": sound_file(0, "flac"), "0.txt": b"zero", "1.flac": sound_file(1, "flac"), "1.txt": b"one"}
    sample = anyrec.open(tree(tmp_path, kind, files), roles={"flac": "audio"})[1]
    assert sample["text"] == "one"
    assert is_wave(sample["flac"], 1)


def test_a_list_of_recordings_opens_and_packs(tmp_path):
    path = tree(tmp_path, "folder", WORDS | {"list.csv": b"path,text\nyes/y1.wav,yes\n"}) / "list.csv"
    anyrec.pack(path, tmp_path / "a.rec", roles={"audio": "audio"})
    assert anyrec.open(path)[0] == {"audio": sound_file(3), "text": "yes"}
    assert is_wave(anyrec.open(tmp_path / "a.rec")[0]["audio"], 3)


def test_the_hubs_columns(tmp_path):
    path = hub_file(tmp_path, "Audio", [sound_file(0), None])
    assert anyrec.open(path)[0]["clip"] == {"bytes": sound_file(0), "path": "0.bin"}
    ds = anyrec.open(path, roles={"clip": "audio"})
    assert is_wave(ds[0]["clip"], 0)
    with pytest.raises(anyrec.DataError, match=r"row 1.*only a path"):
        ds[1]
    with pytest.raises(anyrec.DataError, match="only a path"):
        anyrec.convert(ds, tmp_path / "a.rec")
    path = hub_file(tmp_path, "Video", [video_file(0)])
    assert anyrec.open(path, roles={"clip": "video"})[0]["clip"].shape == (8, 32, 48, 3)


def lazily(path, **options):
    source = anyrec.open(path, **options).source
    return source.fetch(np.array([1, 0, 1]), None, SERIAL.lazily(source.schema))["wav"]


@containers
def test_a_large_file_stays_unread_unless_that_skips_its_checksum(tmp_path, kind):
    large = sound_file(1, length=300_000)
    path = tree(tmp_path, kind, {"0.wav": sound_file(0), "1.wav": large})
    assert isinstance(lazily(path)[0], bytes) == (kind == "zip")
    stretch, small, _ = lazily(path, checksums=False)
    assert small == sound_file(0)
    assert isinstance(stretch, Stretch)
    assert stretch.read() == large
    stream = stream_of(stretch)
    stream.seek(-100, 2)
    assert stream.read(200) == large[-100:]


@pytest.mark.parametrize("suffix", [".rec", ".lmdb", ".tar", ".parquet", ".h5"])
def test_copies_keep_the_files_and_the_role(tmp_path, suffix):
    files = list(WORDS.values())
    packed, converted, written = (tmp_path / f"{name}{suffix}" for name in "abc")
    anyrec.pack(tree(tmp_path, "folder", WORDS), packed, roles=AUDIO)
    anyrec.convert(hub_file(tmp_path, "Audio", files), converted, roles={"clip": "audio"})
    with anyrec.Writer(written, roles=AUDIO) as writer:
        for file in files:
            writer.write({"wav": file})
    for path, field in [(packed, "wav"), (converted, "clip"), (written, "wav")]:
        ds = anyrec.open(path)
        assert is_wave(ds[2][field], 2)
        assert files_in(ds, field) == files


def test_other_tools_can_tell_what_a_copy_holds(tmp_path):
    ds = anyrec.open(tree(tmp_path, "folder", WORDS), roles=AUDIO)
    anyrec.convert(ds, tmp_path / "a.tar")
    anyrec.convert(ds, tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert archive.extractfile("no/n0.wav").read() == sound_file(0)
    table = pq.read_table(tmp_path / "a.parquet")
    assert table["wav"][0].as_py() == {"bytes": sound_file(0), "path": None}
    assert b'"wav": {"_type": "Audio"}' in table.schema.metadata[b"huggingface"]


@pytest.mark.parametrize("roles", [{}, AUDIO])
def test_extracted_files_have_their_suffix_and_pack_again(tmp_path, roles):
    anyrec.pack(tree(tmp_path, "folder", WORDS), tmp_path / "a.rec", roles=roles)
    report = anyrec.extract(tmp_path / "a.rec", out := tmp_path / "out")
    assert {name: (out / name).read_bytes() for name in WORDS} == WORDS
    anyrec.pack(out / (report.table or ""), tmp_path / "b.rec")
    assert anyrec.open(tmp_path / "b.rec").schema == anyrec.open(tmp_path / "a.rec").schema


def bad_keys(source, **options):
    return [sample["key"] for sample in anyrec.verify(source, **options).exclude]


@containers
def test_verify_names_the_sounds_that_do_not_decode(tmp_path, kind):
    path = tree(tmp_path, kind, WORDS | {"yes/y0.wav": b"no sound at all"})
    assert bad_keys(path) == bad_keys(anyrec.open(path, roles=AUDIO)) == ["yes/y0"]
    anyrec.convert(path, tmp_path / "a.rec")
    assert bad_keys(tmp_path / "a.rec") == ["yes/y0"]


def test_verify_names_the_videos_that_do_not_decode(tmp_path):
    path = hub_file(tmp_path, "Video", [video_file(0), video_file(1)[:500]])
    (finding,) = anyrec.verify(path).findings
    assert "row 1, field 'clip'" in finding["problem"]


def test_verify_says_what_it_could_not_decode(tmp_path, monkeypatch):
    start = b"\0\0\0\x18ftyp"
    path = tree(tmp_path, "folder", {"0.mp4": start + b"isom", "0.m4a": start + b"M4A "})
    monkeypatch.setitem(sys.modules, "av", None)
    report = anyrec.verify(path)
    assert report.ok
    sounds, videos = report.unchecked
    assert ".m4a files" in sounds
    assert "anyrec[video]" in videos


def test_a_file_of_sound_alone_is_bad_only_as_a_video(tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "0.mp4", "w") as file:
        track = file.add_stream("aac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4000), "float32"), "fltp", "mono")
        silence.rate = 8000
        file.mux(track.encode(silence) + track.encode())
    report = anyrec.verify(tmp_path)
    assert report.ok and "only sound" in report.unchecked[0]
    assert "no video" in anyrec.verify(tmp_path, roles={"mp4": "video"}).findings[0]["problem"]


@pytest.mark.parametrize("muxing", [{}, {"movflags": "frag_keyframe+empty_moov"}])
def test_a_clip_of_a_long_mp4_reads_little_of_it(tmp_path, muxing, monkeypatch):
    pytest.importorskip("av")
    frames = np.random.default_rng(0).integers(0, 256, (200, 128, 128, 3), np.uint8)
    data = video(frames, muxing=muxing, qp="0", preset="ultrafast", g="25")
    ds = anyrec.open(tree(tmp_path, "folder", {"0.mp4": data}))
    sizes = sizes_read(monkeypatch)
    (batch,) = anyrec.Loader(ds, batch_size=1, ops={"mp4": ops.Frames(2, at="center")})
    assert 0 < sum(sizes) < len(data) / 2
    np.testing.assert_array_equal(batch["mp4"][0], all_frames(data)[99:101])


def sizes_read(monkeypatch):
    sizes = []
    read_many, read_into = LocalFile.read_many, LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_many", lambda *given: sizes.extend(given[2]) or read_many(*given))
    monkeypatch.setattr(LocalFile, "read_into", lambda *given: sizes.append(given[2]) or read_into(*given))
    return sizes


def test_a_look_at_the_samples_decodes_no_recording(tmp_path):
    path = tree(tmp_path, "folder", {"0.wav": sound_file(0)[:20], "1.wav": sound_file(1)})
    assert "20 bytes of audio/wav" in str(cli("info", path, "--roles", "wav=audio"))
    cli("view", path, "--roles", "wav=audio", "--sheet", tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").exists()


@containers
def test_a_span_of_a_long_file_reads_little_of_it(tmp_path, kind, monkeypatch):
    path = tree(tmp_path, kind, {"0.wav": sound_file(0, length=2_000_000)})
    ds = anyrec.open(path, checksums=kind != "zip")
    sizes = sizes_read(monkeypatch)
    (batch,) = anyrec.Loader(ds, batch_size=1, ops={"wav": ops.RandomSpan(1000)})
    assert 0 < sum(sizes) < 500_000
    assert (np.asarray(batch["wav"]) * 32768).astype(np.int16).tobytes() in wave(0, 2_000_000).tobytes()


@pytest.mark.parametrize("has_role", [False, True])
def test_ops_take_the_hubs_columns(tmp_path, has_role):
    sounds = anyrec.open(hub_file(tmp_path, "Audio", [sound_file(0)]), roles={"clip": "audio"} if has_role else None)
    (batch,) = anyrec.Loader(sounds, batch_size=1, ops={"clip": ops.RandomSpan(100)})
    assert batch["clip"].shape[-1] == 100
    videos = anyrec.open(hub_file(tmp_path, "Video", [video_file(0)]), roles={"clip": "video"} if has_role else None)
    first = [ops.Frames(8)] * (not has_role)
    (batch,) = anyrec.Loader(videos, batch_size=1, ops={"clip": [*first, ops.CenterCrop(16)]})
    assert batch["clip"].shape == (1, 8, 16, 16, 3)
