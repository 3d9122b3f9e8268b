"""The viewer's pages and the contact sheet, without a browser."""

import io
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from werkzeug.test import Client

import anyrec
from anyrec.viewer.app import start
from tests.helpers import FIXTURES, PATHS, cli, picture_file, write


def client_of(ds):
    server, address = start(ds, 0)
    server.server_close()
    return lambda page: Client(server.app).get(f"{page}&{urlsplit(address).query}", follow_redirects=True)


@pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path).removeprefix(f"{FIXTURES}/"))
def test_every_dataset_has_its_pages_and_a_sheet(path):
    get = client_of(ds := anyrec.open(path))
    for page in (
        "/?",
        "/overview?",
        "/jump?to=%230",
        f"/sample/{len(ds) - 1}?",
        "/?label=1&text=0",
        "/?end=5",
        "/classes?",
        "/step?way=random&text=0",
    ):
        assert get(page).status_code == 200
    assert Image.open(io.BytesIO(ds._repr_png_())).width > 96


def test_a_slow_search_goes_on_from_page_to_page(numbered, monkeypatch):
    monkeypatch.setattr("anyrec.viewer.labels.TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("anyrec.viewer.labels.BATCH_SIZE", 10)
    get = client_of(numbered(30))
    assert "start=10" in get("/?text=25.jpg").text.split("data-follow")[0].rpartition("<a")[2]
    assert "/sample/25" in get("/?text=25.jpg&start=20").text


def test_a_sheet_shows_the_pictures(tmp_path):
    with anyrec.Writer(tmp_path / "a.h5") as writer:
        writer.write({"image": np.full((8, 8, 3), (200, 100, 10), np.uint8)})
    cli("view", tmp_path / "a.h5", "--sheet", sheet := tmp_path / "sheet.png")
    assert Image.open(sheet).getpixel((50, 50)) == (200, 100, 10)
    cli("view", tmp_path / "a.h5", "--sheet", sheet, status=2)


def page_of(tmp_path, sample, page="/sample/0?"):
    path = write(tmp_path / "a.rec", [{"image": picture_file(0)} | sample], classes=["sky", "cat", "dog"])
    return client_of(anyrec.open(path))(page).text


@pytest.mark.parametrize(("name", "is_named"), [("mask", True), ("instance_mask", False)])
def test_only_a_mask_of_classes_gets_their_names(tmp_path, name, is_named):
    assert ("dog" in page_of(tmp_path, {name: np.full((24, 32), 2, np.uint8)})) == is_named


def test_a_lone_box_is_not_named_by_the_samples_label(tmp_path):
    assert page_of(tmp_path, {"boxes": np.float32([[1, 1, 9, 9]]), "label": 2}).count("dog") == 1


@pytest.mark.parametrize(
    "boxes", [[], None, [[1, 2, 3]], [[1, 2, 3, 4], [1]], [{"x": 1}], np.ones((2, 6))], ids=range(6)
)
def test_what_is_no_box_is_not_drawn(tmp_path, boxes):
    page = page_of(tmp_path, {"boxes": boxes})
    assert 'class="frame"' in page
    assert "<rect" not in page


def test_heatmaps_may_have_their_channels_last(tmp_path):
    assert "1 more channel" in page_of(tmp_path, {"heatmaps": np.ones((64, 48, 17), np.float32)})


def test_lists_of_captions_are_searched(tmp_path):
    assert "/sample/0" in page_of(tmp_path, {"captions": ["a bird", "a red fox"]}, "/?text=fox")
