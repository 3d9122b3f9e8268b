import pickle
import shutil
import traceback
import uuid

import numpy as np
import pytest

import anyrec
from tests.helpers import FIXTURES, FORMATS, assert_same, cli, files_in, flip_bit
from tests.servers import http_server


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("anyrec.storage.filesystems.FIRST_WAIT", 0.001)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def bucket(s3):
    s3.mkdir(url := f"s3://test-{uuid.uuid4().hex}")
    return url


@pytest.fixture
def web(tmp_path):
    with http_server(tmp_path) as server:
        yield server


def epoch(ds):
    return list(anyrec.Loader(ds, 5, shuffle=True))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", FORMATS)
def test_s3_takes_and_gives_every_format(bucket, tmp_path, tree, suffix):
    cli("pack", tree, local := tmp_path / f"a{suffix}")
    cli("pack", tree, url := f"{bucket}/data/a{suffix}")
    assert "--overwrite" in cli("convert", local, url, status=2).err
    for place in (url, f"{bucket}/data", f"{bucket}/d*/*{suffix}"):
        assert_same(epoch(anyrec.open(place)), epoch(anyrec.open(local)))
    assert_same(pickle.loads(pickle.dumps(anyrec.open(url))).by_key("dog/1.png"), anyrec.open(local)[5])
    cli("verify", url)
    cli("extract", url, tmp_path / "back")
    assert files_in(tmp_path / "back") == files_in(tree)


@pytest.mark.parametrize(
    "case", ["recordio/insightface_classic/train.rec", "lmdb/basicsr/data.lmdb", "mat/dloc_short_names"]
)
def test_other_peoples_layouts_open_from_s3(s3, bucket, case):
    folder = "/".join(case.split("/")[:2])
    s3.put(str(FIXTURES / folder), f"{bucket}/{folder}", recursive=True)
    assert_same(epoch(anyrec.open(f"{bucket}/{case}")), epoch(anyrec.open(FIXTURES / case)))


@pytest.mark.slow
def test_forked_workers_read_from_s3(bucket, tree):
    torch = pytest.importorskip("torch")
    cli("pack", tree, f"{bucket}/a.rec")
    ds = anyrec.open(f"{bucket}/a.rec")
    batches = torch.utils.data.DataLoader(ds, 4, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert torch.cat([batch["label"] for batch in batches]).tolist() == ds.column("label").tolist()


@pytest.mark.slow
def test_shards_on_s3_open_only_when_all_are_there(bucket, tree):
    url = f"{bucket}/a.rec"
    assert not cli("pack", tree, url, "--shard", "1/2", "--json").json["committed"]
    with pytest.raises(anyrec.DataError, match=r"incomplete.*\[0\]"):
        anyrec.open(url)
    assert cli("pack", tree, url, "--shard", "0/2", "--json").json["committed"]
    assert anyrec.open(url).keys == list(files_in(tree))
    cli("pack", tree / "dog", url, "--shards", 3, status=2)
    cli("pack", tree / "dog", url, "--shards", 3, "--overwrite")
    assert len(anyrec.open(url)) == 4


@pytest.mark.parametrize("suffix", [".rec", ".lmdb"])
def test_overwriting_on_s3_spares_other_objects(s3, bucket, tree, suffix):
    s3.pipe(notes := f"{bucket}/a{suffix}/notes/todo.txt", b"mine")
    assert "holds notes" in cli("pack", tree, f"{bucket}/a{suffix}", "--overwrite", status=2).err
    assert s3.cat(notes) == b"mine"


@pytest.mark.slow
def test_an_object_that_arrives_among_shards_during_the_run_is_spared(s3, bucket, tree, monkeypatch):
    notes, put = f"{bucket}/a.rec/notes.txt", s3.put_file
    monkeypatch.setattr(s3, "put_file", lambda local, path: (put(local, path), s3.pipe(notes, b"mine")))
    cli("pack", tree, f"{bucket}/a.rec", "--shards", 2)
    assert s3.cat(notes) == b"mine"


@pytest.mark.parametrize("side", ["a.idx", "property"])
def test_a_side_file_on_s3_is_replaced_only_on_request(s3, bucket, tree, side):
    s3.pipe(f"{bucket}/{side}", b"mine")
    assert f"{side} exists" in cli("pack", tree, f"{bucket}/a.rec", "--dialect", "insightface", status=2).err
    assert s3.cat(f"{bucket}/{side}") == b"mine"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".rec", ".lmdb"])
def test_overwriting_on_s3_leaves_nothing_of_another_layout(s3, bucket, tree, suffix):
    url, foreign = f"{bucket}/a{suffix}", "insightface" if suffix == ".rec" else "folder"
    s3.pipe(f"{url}.backup", b"mine")
    for source, options in [(tree, ["--dialect", foreign]), (tree / "dog", ["--shards", 2]), (tree, [])]:
        cli("pack", source, url, "--overwrite", *options)
        assert anyrec.open(url).keys == list(files_in(source))
    assert len(s3.find(url)) == 1
    assert s3.cat(f"{url}.backup") == b"mine"


def test_the_litter_of_an_upload_to_a_file_system_stops_no_rerun(tmp_path, tree):
    (path := tmp_path / "a.lmdb").mkdir()
    (path / ".data.mdb.tmp").write_bytes(b"cut short")
    cli("pack", tree, path.as_uri(), "--overwrite")
    assert list(files_in(path)) == ["data.mdb"]
    assert len(anyrec.open(path)) == 12


def test_an_object_that_changes_is_an_error(s3, bucket, web, numbered, tmp_path):
    numbered(9)
    cli("convert", path := tmp_path / "numbered.rec", f"{bucket}/a.rec")
    opened = [anyrec.open(url, checksums=False) for url in (f"{bucket}/a.rec", f"{web.url}/numbered.rec")]
    flip_bit(path, 700)
    s3.put(str(path), f"{bucket}/a.rec")
    for ds in opened:
        with pytest.raises(anyrec.StorageError, match="changed"):
            ds[0]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".rec", ".h5", ".lmdb"])
def test_reads_are_merged_and_fetch_little_else(web, tmp_path, suffix):
    with anyrec.Writer(tmp_path / f"a{suffix}") as writer:
        for at in range(200):
            writer.write({"x": np.full(10_000, at)})
    ds = anyrec.open(f"{web.url}/a{suffix}")
    assert ds[7]["x"][0] == 7
    assert sum(end - start for _, start, end in web.ranges) < 8e6
    web.ranges.clear()
    assert sorted(np.concatenate([batch["x"][:, 0] for batch in epoch(ds)])) == list(range(200))
    assert len(web.ranges) < 20


def test_failed_throttled_and_short_replies_are_tried_again(web, numbered):
    local, ds = numbered(9), anyrec.open(f"{web.url}/numbered.rec")
    ds[0]
    web.faults += [500, 429, "short", "hang up", "another range"]
    assert_same(ds[5], local[5])
    assert not web.faults
    web.always = 503
    for action in (lambda: ds[5], lambda: anyrec.open(f"{web.url}/numbered.rec")):
        with pytest.raises(anyrec.StorageError, match="6 tries failed.*503"):
            action()


def test_a_server_that_ignores_ranges_is_refused(web, numbered):
    numbered(9)
    ds = anyrec.open(f"{web.url}/numbered.rec")
    web.always = "no ranges"
    for action in (lambda: ds[5], lambda: anyrec.open(f"{web.url}/numbered.rec")):
        with pytest.raises(anyrec.Error, match="ignores range requests"):
            action()


def test_credentials_show_nowhere(web, numbered, tmp_path, cache):
    numbered(9)
    url = f"{web.url.replace('//', '//me:hunter2@')}/numbered.rec?signature=sesame"
    ds = anyrec.open(url, cache=True)
    texts = [repr(ds), cli("info", url, "--json").out, cli("cache", "list").out, str(files_in(cache))]
    texts += [cli("info", url.replace("numbered", "absent"), status=1).err, cli("pack", tmp_path, url, status=2).err]
    for web.always in (403, 500, "no ranges", "hang up"):
        with pytest.raises(anyrec.Error) as raised:
            anyrec.open(url)
        texts += traceback.format_exception(raised.value)
    assert not [text for text in texts if "hunter2" in text or "sesame" in text]
    assert ds.keys[0] == "0.jpg"


def test_any_fsspec_protocol_serves(tmp_path, tree):
    cli("pack", tree, url := f"file://{tmp_path}/new/a.lmdb")
    assert len(anyrec.open(url)) == len(anyrec.open(tmp_path / "new/a.lmdb")) == 12
    shutil.rmtree(tmp_path / "new")
    assert "no such" in cli("info", url, status=1).err
    assert "nonsense" in cli("info", "nonsense://a.rec", status=2).err
