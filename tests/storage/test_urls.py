"""URLs of any spelling, in any place: each works or is refused clearly, and none shows its credentials."""

import json
import logging
import os
import pickle
import shutil
import traceback
import uuid
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest

import anyrec
from tests.helpers import FIXTURES, assert_same, cli, files_in
from tests.servers import DENIED, PAGE, http_server


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("anyrec.storage.filesystems.FIRST_WAIT", 0.001)
    monkeypatch.setattr("anyrec.storage.filesystems.TRIES", 2)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def web(tmp_path):
    with http_server(tmp_path) as server:
        server.host = server.url.removeprefix("http://")
        yield server


def assert_discreet(*texts):
    assert not [text for text in texts if "hunter" in text or "sesame" in text]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["my data.rec", 'it\'s (a) "b".rec', "a@2x.rec", "é,x.rec"])
@pytest.mark.parametrize("user", ["", "me:hunter2@", "me@lab:hunter 2@"])
def test_odd_urls_open_and_show_no_secret(web, numbered, cache, caplog, name, user):
    caplog.set_level(logging.DEBUG, "anyrec")
    numbered(3, name)
    url = f"http://{user}{web.host}/{name}?to=a@b/c&token=open sesame'sesame/"
    ds = anyrec.open(url, cache=True)
    assert ds.keys == ["0.jpg", "1.jpg", "2.jpg"]
    report = cli("info", url, "--json")
    assert report.json["files"][0]["path"] == f"{web.url}/{name}"
    texts = [repr(ds), report.out, cli("verify", url).out, str(files_in(cache))]
    assert all(target.endswith("sesame/") for target in web.targets)
    for web.always in (403, 404, 500, "no ranges", "hang up"):
        with pytest.raises(anyrec.Error) as raised:
            anyrec.open(url)
        texts += traceback.format_exception(raised.value)
    assert_discreet(*texts, caplog.text)


URLS = [
    "http://me:hunter2@{host}/no such.rec?token=open sesame",
    "http://me:hunter/hunter2@{host}/a.rec?token=sesame",
    "HTTP://{host}/a.rec?token=sesame",
    "http://[me/a.rec?token=sesame",
    "http:///a.rec?token=sesame",
    "s3://me:hunter2@no-bucket/a.rec",
    "s3://no-bucket/a b.rec?X-Amz-Signature=sesame",
    "nonsense://me:hunter2@place/a.rec?token=sesame",
    "zip://a.rec::http://me:hunter2@{host}/a.zip?token=sesame",
]
COMMANDS = """
    URL
    info URL
    info a.rec --index URL
    info a.rec --dialect URL
    info a.rec --fields URL
    info a.rec --mode URL
    info a.rec --sample-axis URL
    info a.rec --storage-option URL
    verify URL --json
    verify a.rec --shard URL
    bench URL
    bench a.rec --threads=URL
    view URL
    view a.rec --sheet URL
    audit a.rec URL
    audit a.rec --html URL
    audit a.rec a.rec URL
    index URL
    index a.rec URL
    extract URL out
    extract a.rec URL
    repair URL out.rec
    repair a.rec URL
    pack URL out.rec
    pack tree URL
    pack tree out.rec --root URL
    pack tree out.rec --with mask=URL
    pack tree out.rec --with URL
    pack tree out.rec --classes-from URL
    convert URL out.rec
    convert a.rec URL
    convert a.rec URL --append
    convert a.rec out.rec --exclude URL
    cache URL
    cache build URL
    cache build a.rec --folder URL
    cache list --folder URL
    cache clear --folder URL
"""


@pytest.mark.slow
@pytest.mark.parametrize("url", URLS)
def test_every_command_refuses_a_bad_url_in_every_place(s3, web, numbered, tree, tmp_path, monkeypatch, url):
    numbered(3, "a.rec")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "500")
    web.always = 404
    before = sorted(os.listdir())
    for command in COMMANDS.strip().splitlines():
        words = [word.replace("URL", url.format(host=web.host)) for word in command.split()]
        result = cli(*words, status=pytest.approx(1.5, abs=0.5))
        assert_discreet(f"{command}: {result.out}{result.err}")
        assert sorted(os.listdir()) == before, command


def test_file_urls_serve_as_local_paths(numbered, tree, tmp_path):
    numbered(3, "a.rec")
    url = tmp_path.as_uri()
    cli("pack", f"{url}/tree", f"{url}/b.rec", "--own-classes")
    cli("extract", f"{url}/b.rec", f"{url}/out")
    cli("repair", f"{url}/a.rec", f"{url}/c.rec")
    cli("index", f"{url}/a.rec", f"{url}/other.idx")
    cli("view", f"{url}/a.rec", "--sheet", f"{url}/sheet.png")
    cli("cache", "build", f"{url}/a.rec", "--folder", f"{url}/kept")
    assert {"b.rec", "out", "c.rec", "other.idx", "sheet.png", "kept"} <= set(os.listdir(tmp_path))


@pytest.mark.parametrize("kind", [str, Path])
def test_the_library_makes_no_folder_of_a_url(numbered, tmp_path, monkeypatch, kind):
    numbered(3, "a.rec")
    monkeypatch.chdir(tmp_path)
    url = kind("s3://bucket/my data.rec?token=sesame")
    for action in (lambda: anyrec.Writer(url), lambda: anyrec.open("a.rec", cache=url)):
        with pytest.raises(anyrec.UsageError, match="local") as raised:
            action()
        assert_discreet(str(raised.value))
    assert not Path("s3:").exists()


def test_a_signed_url_and_its_redirect_are_sent_as_written(web, tmp_path):
    with h5py.File(tmp_path / "a~ b.h5", "w") as file:
        file["x"] = np.arange(5)
    first = "/link%2Fa.h5?scope=a%2Fb&signature=c%7Ed+e%3D"
    second = "/a%7E b.h5?scope=e%2Ff&signature=g%7Eh"
    web.answer = lambda request, _: (302, b"", {"Location": second}) if request.path == first else None
    assert len(anyrec.open(web.url + first)) == 5
    assert set(web.targets) == {first, second.replace(" ", "%20")}


def test_storage_options_reach_every_request_and_show_nowhere(web, numbered, cache, tmp_path):
    local = numbered(4)
    url = f"{web.url}/numbered.rec"
    web.answer = lambda request, _: None if request.headers["Authorization"] == "Bearer sesame" else DENIED
    headers = {"Authorization": "Bearer sesame"}
    ds = anyrec.open(url, storage_options={"headers": headers}, cache=True)
    assert_same(pickle.loads(pickle.dumps(ds))[3], local[3])
    option = f"--storage-option=headers={json.dumps(headers)}"
    texts = [repr(ds)]
    for words in (
        ["info", url, "--json"],
        ["extract", url, tmp_path / "out"],
        ["cache", "build", url],
        ["verify", url],
        ["convert", url, tmp_path / "converted.h5"],
        ["repair", url, tmp_path / "repaired.rec"],
    ):
        texts.append(cli(*words, option).out)
    texts.append(cli("info", url, "--storage-option", "key=a", "secret=sesame", status=2).err)
    assert_discreet(*texts, str(files_in(cache)), str(files_in(tmp_path)))
    with pytest.raises(PermissionError):
        anyrec.open(url)


@pytest.mark.slow
def test_a_public_bucket_opens_without_credentials(s3, numbered, tmp_path, monkeypatch):
    numbered(3)
    s3.mkdir(bucket := f"s3://test-{uuid.uuid4().hex}", acl="public-read")
    for path in tmp_path.glob("numbered.*"):
        s3.put_file(str(path), f"{bucket}/{path.name}", ACL="public-read")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, os.devnull)
    url = f"{bucket}/numbered.rec"
    assert "--storage-option anon=true" in cli("info", url, "--storage-option", "anon=false", status=1).err
    assert cli("info", url, "--storage-option", "anon=true", "--json").json["count"] == 3
    assert anyrec.open(url, storage_options={"anon": True})[2]["label"] == 2


@pytest.fixture
def faces(tmp_path):
    shutil.copytree(FIXTURES / "recordio/insightface_classic", tmp_path / "faces")
    return anyrec.open(tmp_path / "faces/train.rec")


@pytest.mark.parametrize("answer", [PAGE, DENIED])
@pytest.mark.parametrize("name", ["train.idx", "train.rec.anyrec"])
def test_an_error_for_a_sidecar_is_not_its_absence(web, faces, name, answer):
    web.answer = lambda _, path: answer if path.name == name else None
    with pytest.raises(anyrec.StorageError, match=f"{name} may belong"):
        anyrec.open(f"{web.url}/faces/train.rec")


@pytest.mark.parametrize("answer", [PAGE, DENIED])
def test_a_foreign_file_opens_where_all_else_gets_an_error_but_ours_does_not(web, faces, numbered, caplog, answer):
    numbered(3)
    web.answer = lambda _, path: None if path.suffix == ".rec" else answer
    assert anyrec.open(f"{web.url}/faces/train.rec").keys == faces.keys
    assert "train.idx" in caplog.text
    with pytest.raises(anyrec.Error, match="numbered.rec.anyrec"):
        anyrec.open(f"{web.url}/numbered.rec")


def test_data_served_as_html_is_data_and_a_page_is_not(web, numbered):
    numbered(3)
    web.content_type = "text/html"
    ds = anyrec.open(f"{web.url}/numbered.rec")
    assert ds[1]["label"] == 1
    web.answer = lambda *_: PAGE
    with pytest.raises(anyrec.StorageError, match="web page"):
        ds[2]


@pytest.mark.timeout(60)
@pytest.mark.parametrize("query", ["", "?token=a/sesame"])
def test_a_listed_folder_opens_whole_or_not_at_all(web, numbered, tmp_path, query):
    def listing(request, path):
        if not request.path.endswith(query):
            return DENIED
        if path.is_dir():
            links = [f'<a href="{entry.name}{"/" * entry.is_dir()}">' for entry in path.iterdir()]
            return 200, "".join(links).encode(), PAGE[2]
        return None

    (tmp_path / "set/0").mkdir(parents=True)
    (tmp_path / "set/1").mkdir()
    numbered(2, "set/0/a.rec")
    numbered(3, "set/1/a.rec")
    web.answer = listing
    assert len(anyrec.open(f"{web.url}/set{query}")) == 5
    web.answer = lambda request, path: (500,) if path.name == "1" else listing(request, path)
    with pytest.raises(anyrec.StorageError, match="500") as raised:
        anyrec.open(f"{web.url}/set{query}")
    assert_discreet(str(raised.value))


@pytest.mark.parametrize("chain", ["zip://faces/train.rec::file://{}/a.zip", "simplecache::file://{}/faces/train.rec"])
def test_a_chained_url_finds_its_sidecars(faces, tmp_path, chain):
    shutil.make_archive(tmp_path / "a", "zip", tmp_path, "faces")
    url = chain.format(tmp_path)
    assert_same(anyrec.open(url)[1], faces[1])
    assert cli("info", url, "--json").json["bytes"] == cli("info", tmp_path / "faces", "--json").json["bytes"]


def test_a_buffering_file_system_fetches_only_what_is_asked(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.ones((1000, 1000), "u1"), chunks=(1, 1000))
    content = (tmp_path / "a.h5").read_bytes()
    fetched = []

    class Handle(fsspec.spec.AbstractBufferedFile):
        def _fetch_range(self, start, end):
            fetched.append(end - start)
            return content[start:end]

    class Buffering(fsspec.AbstractFileSystem):
        def info(self, path, **_):
            return {"name": path, "size": len(content), "type": "file", "ETag": "one"}

        def _open(self, path, mode="rb", **_):
            return Handle(self, path, mode)

    fsspec.register_implementation("buffering", Buffering, clobber=True)
    ds = anyrec.open("buffering://a.h5")
    ds[0]
    fetched.clear()
    assert ds.read([0, 500])["x"].all()
    assert fetched == [1000, 1000]


def test_the_program_tells_its_version():
    assert cli("--version").out == f"anyrec {anyrec.__version__}\n"


@pytest.mark.parametrize(("command", "option"), [("audit", "--html"), ("view", "--sheet")])
def test_a_report_does_not_replace_its_dataset(numbered, tmp_path, command, option):
    numbered(3, "a.rec")
    (tmp_path / "link").symlink_to(path := tmp_path / "a.rec")
    assert "part of the dataset" in cli(command, path, option, tmp_path / "link", "--overwrite", status=2).err
    assert len(anyrec.open(path)) == 3


def test_an_audit_reads_the_other_dataset_with_the_options_that_fit_it(numbered, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(12).reshape(4, 3)
    with anyrec.Writer(tmp_path / "b.h5") as writer:
        writer.write({"x": np.arange(50, 54)})
    assert cli("audit", tmp_path / "a.h5", tmp_path / "b.h5", "--sample-axis", 1, "--json").json["count"] == 3
