"""The real program's pages, in headless Chromium."""

import http.client
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import anyrec
from tests.browsing import Keys, WebDriverWait, press, texts
from tests.helpers import FIXTURES, cli, data_file, encoded, picture_file, pixels
from tests.recording_files import sound_file, tree, video_file

pytestmark = pytest.mark.slow

HOSTILE = "\"'><img src=x onerror=document.title=1><script>document.title=1</script>{{7*7}}"


@pytest.fixture
def view():
    with ExitStack() as stack:

        def serve(path):
            command = [sys.executable, "-m", "anyrec", "view", path]
            serve.process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(serve.process.send_signal, signal.SIGTERM)
            return serve.process.stdout.readline().strip()

        yield serve


@pytest.mark.parametrize("suffix", [".lmdb", ".rec", ".mat"])
def test_a_visit_by_keyboard(browser, view, tmp_path, suffix):
    keys = [HOSTILE, *(f"dir/{at}.png" for at in range(1, 130))]
    with anyrec.Writer(path := tmp_path / f"a{suffix}", classes=[HOSTILE, "dog"]) as writer:
        for at, key in enumerate(keys):
            mask = encoded((pixels(at, channels=1) // 90).astype(np.uint8))
            sample = {"image": picture_file(at), "mask": mask, "label": at % 2, "text": f"{HOSTILE} word{at}."}
            writer.write(sample | {HOSTILE: {"deep": [HOSTILE]}}, key)
    spoilt = picture_file(2)[::-1]  # everywhere, as an LMDB page can hold an outdated copy
    data_file(path).write_bytes(data_file(path).read_bytes().replace(picture_file(2), spoilt))
    browser.get(view(path))
    assert texts(browser, ".tile small") == keys[:60]
    assert texts(browser, ".tile b")[:3] == [HOSTILE, "dog", "damaged"]
    press(browser, Keys.ARROW_RIGHT)
    browser.get(browser.current_url)
    assert texts(browser, ".tile small") == keys[60:120]
    press(browser, Keys.ARROW_LEFT)
    press(browser, "j", Keys.ENTER)
    assert texts(browser, "main h1")[0].startswith(HOSTILE)
    assert len(texts(browser, ".legend span")) == 3
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth)") == [32, 32]
    assert HOSTILE in texts(browser, ".tree")[0]
    assert browser.title == f"a{suffix} · anyrec"
    press(browser, "g")
    press(browser, ":", "dir/2.png", Keys.ENTER)
    assert "checksum" in texts(browser, ".notice")[0]
    press(browser, Keys.ARROW_RIGHT)
    assert "word3." in texts(browser, "main")[0]
    press(browser, "g")
    press(browser, "/", "WORD7.", Keys.ENTER)
    assert texts(browser, ".tile small") == ["dir/7.png"]
    press(browser, "o")
    assert texts(browser, ".chart tr > :not(:last-child)")[:6] == [HOSTILE, "65", "dog", "65", "32 × 24", "129"]
    browser.find_element("link text", "dog").send_keys("")
    press(browser, Keys.ENTER)
    assert texts(browser, ".tile small") == keys[1:120:2]
    press(browser, "r")
    assert set(texts(browser, ".tile b")) == {"dog"}
    assert not browser.get_log("browser")


def test_arrays_are_heatmaps_and_boxes_are_drawn(browser, view):
    browser.get(view(FIXTURES / "mat/dloc_short_names").replace("/?", "/sample/3?"))
    assert len(texts(browser, ".planes img")) == 4 + 4 + 1
    assert len(texts(browser, "[alt='colour scale']")) == 3
    path = next(FIXTURES.glob("recordio/detection/*.rec"))
    counts = list(map(len, anyrec.open(path).column("boxes")))
    browser.get(view(path).replace("/?", f"/sample/{np.argmax(counts)}?"))
    assert len(texts(browser, ".frame rect")) == max(counts) > 0


def test_it_serves_only_this_machine_and_only_with_the_token(view, numbered, tmp_path):
    numbered(3)
    address = urlsplit(view(tmp_path / "numbered.rec"))
    assert {found.laddr.ip for found in psutil.Process(view.process.pid).net_connections()} == {"127.0.0.1"}

    def status(target, host=address.netloc):
        with closing(http.client.HTTPConnection(address.netloc)) as connection:
            connection.request("GET", target, headers={"Host": host})
            return connection.getresponse().status

    assert status(f"/?{address.query}") == status(f"/?{address.query}", "localhost:9") == 200
    assert {status(target) for target in ("/", "/sample/0", "/?token=", "/style?token=%C3%A9")} == {403}
    assert status(f"/?{address.query}", "rebound.example") == 403
    assert status(f"/sample/3?{address.query}") == status(f"/jump?to=no&{address.query}") == 404
    assert "--port" in cli("view", tmp_path / "numbered.rec", "--port", address.port, status=2).err


def test_sound_and_video_play_and_seek(browser, view, tmp_path):
    sound = sound_file(0, length=320_000)
    files = {"0.json": b"{}", "0.wav": sound, "0.webm": video_file(0, "webm", "libvpx")}
    browser.get(view(tree(tmp_path, "tar", files)))
    press(browser, "j", Keys.ENTER)
    WebDriverWait(browser, 20, 0.02).until(lambda _: all(texts(browser, "audio, video", "readyState")))
    assert texts(browser, "audio", "seekable.end(0)") == [20]
    assert texts(browser, "video", "videoWidth") == [48]
    address = urlsplit(texts(browser, "audio", "src")[0])
    with closing(http.client.HTTPConnection(address.netloc)) as connection:
        connection.request("GET", f"{address.path}?{address.query}", headers={"Range": "bytes=600000-600009"})
        response = connection.getresponse()
        assert (response.status, response.headers["Content-Type"]) == (206, "audio/wav")
        assert response.read() == sound[600000:600010]
