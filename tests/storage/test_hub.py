"""hf:// URLs, against a Hub that is played by a mock transport."""

import hashlib
import io
import pickle
import re
import tarfile
import threading

import numpy as np
import pytest
from PIL import Image

import anyrec

client = pytest.importorskip("huggingface_hub", "1.0")
_http = pytest.importorskip("huggingface_hub.utils._http")
httpx = getattr(_http, "httpx2", None) or _http.httpx

ROOT = "hf://datasets/owner/name"
OPTIONS = {"endpoint": "http://hub.invalid", "token": False}
ROUTE = re.compile(r"(?:/api)?/datasets/owner/name(?:/(revision|tree|resolve)/(refs/pr/1|[^/]+)/?(.*))?")


class Hub:
    """One repository."""

    def __init__(self):
        self.commits = {}
        self.branches = {}
        self.requests = []
        self.sent = 0
        self.refusals = {}  # by a part of the path
        self.on_request = lambda action: None

    def push(self, files, branch="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit

    def answer(self, request):
        self.requests.append(request)
        for part, (status, code) in self.refusals.items():
            if part in request.url.path:
                return httpx.Response(status, headers={"X-Error-Code": code})
        route = ROUTE.fullmatch(request.url.path)
        if not route:
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, path = route.groups()
        commit = self.branches.get(revision or "main", revision)
        if commit not in self.commits:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        self.on_request(action)
        files = self.commits[commit]
        if action == "resolve" and "range" not in request.headers:
            return httpx.Response(200, content=files[path])
        if action == "resolve":
            first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
            self.sent += last + 1 - first
            return httpx.Response(206, content=files[path][first : last + 1])
        if action == "tree":
            return self.listing(files, path, request.url.params["recursive"].lower() == "true")
        return httpx.Response(200, json={"id": "owner/name", "sha": commit})

    def listing(self, files, folder, is_recursive):
        entries = {name.rpartition("/")[0]: {"type": "directory", "oid": "0"} for name in files if "/" in name}
        for name, content in files.items():
            entries[name] = {"type": "file", "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        start = f"{folder}/".lstrip("/")
        names = [name for name in entries if name.startswith(start)]
        if not names:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        shown = [name for name in names if is_recursive or "/" not in name.removeprefix(start)]
        return httpx.Response(200, json=[entries[name] | {"path": name} for name in shown])


@pytest.fixture
def hub():
    hub = Hub()
    client.HfFileSystem.clear_instance_cache()
    client.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    client.set_client_factory(_http.default_client_factory)
    client.HfFileSystem.clear_instance_cache()


def tar_of(labels, padding=1):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for label in labels:
            for suffix, content in (("cls", b"%d" % label), ("bin", b"\xff" * padding)):
                member = tarfile.TarInfo(f"{label:04}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def shards(first):
    return {"data/0.tar": tar_of([first, first + 1]), "data/1.tar": tar_of([first + 2, first + 3])}


def opened(source):
    return anyrec.open(source, storage_options=OPTIONS)


def labels(ds):
    return [sample["label"] for sample in ds]


@pytest.mark.parametrize(
    "paths", [[""], ["/data/"], ["/data/*.tar"], ["/data/{0..1}.tar"], ["/data/0.tar", "/data/1.*"]]
)
@pytest.mark.parametrize("branch", ["", "@v1", "@refs/pr/1"])
def test_all_files_stay_at_the_commit_that_was_opened(hub, paths, branch):
    def push(first):
        hub.push(shards(first), branch[1:] or "main")

    hub.push(shards(70))
    push(10)
    hub.on_request = lambda action: action in ("tree", "resolve") and push(50)
    urls = [ROOT + branch + path for path in paths]
    ds = opened(urls)
    client.HfFileSystem.clear_instance_cache()  # as in another process
    for copy in (ds, pickle.loads(pickle.dumps(ds))):
        assert labels(copy) == [10, 11, 12, 13]
        assert copy.source.location(3).startswith(f"{ROOT}{branch}/data/1.tar")
    assert labels(opened(urls)) == [50, 51, 52, 53]


def test_a_chain_is_pinned(hub, tmp_path):
    hub.push(shards(10))
    options = {"hf": OPTIONS, "simplecache": {"cache_storage": str(tmp_path)}}
    ds = anyrec.open(f"simplecache::{ROOT}/data/0.tar", storage_options=options)
    hub.push(shards(50))
    assert labels(pickle.loads(pickle.dumps(ds))) == [10, 11]


def test_an_image_folder_is_pinned(hub):
    def pictures(shade):
        stream = io.BytesIO()
        Image.new("RGB", (2, 2), (shade,) * 3).save(stream, "PNG")
        return {"cat/a.png": stream.getvalue(), "dog/a.png": stream.getvalue()}

    hub.push(pictures(1))
    ds = opened(ROOT)
    hub.push(pictures(2))
    assert np.all(ds[1]["image"] == 1)


def test_convert_reads_one_commit(hub, tmp_path):
    hub.push(shards(10))
    hub.on_request = lambda action: action == "resolve" and hub.push(shards(50))
    anyrec.convert(f"{ROOT}/data", tmp_path / "a.rec", storage_options=OPTIONS)
    assert labels(anyrec.open(tmp_path / "a.rec")) == [10, 11, 12, 13]


def test_the_index_and_a_saved_state_outlast_a_commit_that_leaves_the_file_alone(hub):
    content = tar_of(range(40), padding=20_000)
    hub.push({"a.tar": content})
    state = anyrec.Loader(opened(f"{ROOT}/a.tar"), batch_size=4).state_dict()
    hub.push({"a.tar": content, "README.md": b"news"})
    hub.sent = 0
    ds = opened(f"{ROOT}/a.tar")
    assert hub.sent < len(content)
    assert anyrec.Loader(ds, batch_size=4).state_dict() == state


def test_ranges_are_read_in_parallel(hub):
    hub.push({"a.tar": tar_of(range(8), padding=200_000)})
    ds = anyrec.open(f"{ROOT}/a.tar", fields=["label"], storage_options=OPTIONS)
    together = threading.Barrier(4, timeout=5)
    hub.on_request = lambda action: action == "resolve" and together.wait()
    assert list(ds.read([0, 2, 4, 6])["label"]) == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("part", "status", "code"),
    [("/resolve/", 403, "GatedRepo"), ("/resolve/", 401, "GatedRepo"), ("/", 403, "GatedRepo"), ("/", 401, "")],
)
def test_a_refusal_is_reported_at_once(hub, part, status, code):
    hub.push(shards(10))
    hub.refusals[part] = status, code
    with pytest.raises(anyrec.StorageError, match=rf"(?s)^{ROOT}/data/0.tar: access is denied.*hf auth login"):
        opened(f"{ROOT}/data/0.tar")
    assert sum(part in request.url.path for request in hub.requests) == 1
    hub.refusals.clear()
    assert labels(opened(f"{ROOT}/data/0.tar")) == [10, 11]


def test_a_missing_token_is_reported_at_once(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: None)
    with pytest.raises(anyrec.StorageError, match=r"(?s)access is denied.*hf auth login"):
        anyrec.open(ROOT, storage_options=OPTIONS | {"token": True})


@pytest.mark.parametrize("url", ["hf://datasets/owner/other/a.tar", f"{ROOT}@v9/a.tar", "hf://datasets"])
def test_a_missing_repository_is_reported_at_once(hub, url):
    with pytest.raises(anyrec.Error, match=r"no (such )?repository"):
        opened(url)
    assert len(hub.requests) <= 1
