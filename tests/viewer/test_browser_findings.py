"""What the viewer and the audit's page say is so, in headless Chromium."""

import json
import pickle
import socket
import socketserver
import threading
import time
import unicodedata
from contextlib import ExitStack, suppress
from fractions import Fraction
from itertools import combinations
from urllib.parse import urlsplit

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyrec
from anyrec.roles import Boxes, Points
from anyrec.viewer.app import start
from tests.browsing import Keys, click, follow, press, submit, texts
from tests.helpers import data_file, encoded, flip_bit, picture_file, pixels, write, write_lmdb
from tests.servers import http_server

pytestmark = pytest.mark.slow


@pytest.fixture
def show(browser):
    """Serves a dataset from this process, and opens a page of it."""
    with ExitStack() as stack:

        def serve(path, page="", **options):
            server, address = start(anyrec.open(path, **options), 0)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            browser.get(address.replace("/?", f"/{page}?"))
            return address

        yield serve


def keys(browser):
    return texts(browser, ".tile small", "innerText")


def notice(browser):
    return " ".join(" ".join(texts(browser, ".notice")).split())


def chart(browser):
    cells = texts(browser, ".card:has(.chart a) tr > :not(:last-child)")
    return {name: int(count.replace(",", "")) for name, count in zip(cells[::2], cells[1::2])}


def arrays(path, **columns):
    with h5py.File(path, "w") as file:
        file.update(columns)
    return path


def assert_distinct_colours(browser):
    fills = texts(browser, ".legend rect", "getAttribute('fill')")
    colours = np.array([list(bytes.fromhex(fill[1:])) for fill in fills])
    gaps = np.abs(colours[:, None] - colours).sum(2)
    assert gaps[np.triu_indices(len(colours), 1)].min() > 100


@pytest.mark.parametrize("ids", [(2, 7, 15), (24000, 26000, 26010)])
def test_regions_are_named_in_colours_that_differ(browser, show, tmp_path, ids):
    mask = np.repeat(np.array(ids, np.uint16), 32)[None].repeat(64, 0)
    sample = {"image": picture_file(0, size=(64, 96)), "mask": encoded(mask)}
    show(write(tmp_path / "a.rec", [sample], classes=[f"c{at}" for at in range(16)]), "sample/0")
    assert texts(browser, ".names text") == [f"c{at}" if at < 16 else str(at) for at in ids]
    assert [float(x[:-1]) // 33.4 for x in texts(browser, ".names text", "getAttribute('x')")] == [0, 1, 2]
    assert_distinct_colours(browser)


def test_boxes_are_named_and_a_cut_legend_says_so(browser, show, tmp_path):
    boxes = np.array([[1, 1, 10, 10], [12, 2, 30, 20]], np.float32)
    mask = np.arange(24 * 32).reshape(24, 32) // 6
    samples = [{"image": picture_file(0), "boxes": boxes, "classes": np.array([0, 34])}]
    show(write(tmp_path / "a.rec", samples, classes=[f"c{at}" for at in range(40)]), "sample/0")
    assert texts(browser, ".names text") == ["c0", "c34"]
    assert_distinct_colours(browser)
    show(
        write(tmp_path / "b.rec", [{"image": picture_file(0), "boxes": boxes, "mask": mask}], classes=["a"]), "sample/0"
    )
    assert not texts(browser, ".card:first-child .names text")
    assert "and 28 smaller classes" in texts(browser, ".legend")[0]


def test_colour_masks_floats_and_channels(browser, show, tmp_path):
    mask = np.zeros((24, 32, 3), np.uint8)
    mask[:, 16:] = (128, 64, 128)
    sample = {"image": np.float32(pixels(0) / 255), "segmentation": encoded(mask), "features": np.ones((3, 9, 20))}
    show(write(tmp_path / "a.rec", [sample]), "sample/0")
    script = """return [...document.querySelectorAll('.frame img')].map(image => {
        const canvas = new OffscreenCanvas(32, 24).getContext('2d');
        canvas.drawImage(image, 0, 0, 32, 24);
        return [...canvas.getImageData(0, 0, 32, 24).data]})"""
    picture, overlay = np.reshape(browser.execute_script(script), (2, 24, 32, 4))[..., :3]
    assert (picture == pixels(0)).all()
    assert (overlay[:, :16] == picture[:, :16]).all()
    assert np.abs(overlay - (0.45 * picture + 0.55 * mask))[:, 16:].max() < 2
    assert texts(browser, ".names text") == ["#804080"]
    assert texts(browser, "figcaption") == ["channel 0", "channel 1", "channel 2"]


@pytest.mark.parametrize(
    "odd", [b"\x80\x04broken", pickle.dumps({"x": 1}), pickle.dumps({"x": 1, "label": Fraction(1)})]
)
def test_the_overview_counts_exactly_beside_a_bad_record(browser, show, tmp_path, odd):
    records = {b"%05d" % at: pickle.dumps({"x": at, "label": 7 if at == 1 else at % 2}) for at in range(3000)}
    show(write_lmdb(tmp_path / "a.lmdb", records | {b"01502": odd}), "overview")
    assert chart(browser) == {"0": 1499, "1": 1499, "7": 1}
    assert notice(browser) == "1 sample has no readable label, and is not counted."
    click(browser, "7")
    assert keys(browser) == ["00001"]


@pytest.mark.parametrize(
    "labels",
    [
        np.random.default_rng(0).normal(5, 0.01, 50).astype(np.float32),
        np.array([0.1, 0.3, np.nan, 0.7, np.inf, 0.3]),
        np.arange(50) % 3 == 0,
        np.arange(50.0)[:, None] % 3,
    ],
    ids=["floats", "edges", "bools", "column"],
)
def test_each_bar_leads_to_its_samples(browser, show, tmp_path, labels):
    show(arrays(tmp_path / "a.h5", x=np.arange(len(labels)), label=labels), "overview")
    counts = {name: count for name, count in chart(browser).items() if count}
    assert sum(counts.values()) == len(labels)
    overview = browser.current_url
    for name in (*list(counts)[:2], *list(counts)[2:][-2:]):
        click(browser, name)
        assert len(keys(browser)) == counts[name]
        browser.get(overview)


def test_every_class_can_be_found(browser, show, tmp_path):
    labels = [*range(249), *range(40)]
    show(
        write(tmp_path / "a.rec", [{"label": at} for at in labels], classes=[f"c{at}" for at in range(250)]), "overview"
    )
    click(browser, "All 250 classes")
    press(browser, Keys.ARROW_RIGHT)
    assert list(chart(browser)) == [f"c{at}" for at in range(200, 250)]
    click(browser, "Smallest first")
    assert next(iter(chart(browser).items())) == ("c249", 0)
    submit(browser, "name", "C248")
    click(browser, "c248")
    assert keys(browser) == ["248"]


@pytest.fixture
def words(tmp_path):
    """A scene-text set, whose keys all hold "age"."""
    labels = ["word"] * 200
    labels[3], labels[70], labels[90], labels[95] = "Village", "AGE", unicodedata.normalize("NFD", "Việt"), "17"
    records = {b"num-samples": b"200"}
    for at, label in enumerate(labels, 1):
        records |= {b"image-%09d" % at: picture_file(at % 5), b"label-%09d" % at: label.encode()}
    return write_lmdb(tmp_path / "a.lmdb", records)


def test_a_search_finds_the_words(browser, show, words):
    show(words)
    for typed, count in (("age", 2), ("Việt", 1), ("17", 1), ("image-00000019", 10)):
        submit(browser, "text", typed)
        assert len(keys(browser)) == count
    submit(browser, "text", "absent")
    assert notice(browser) == "No sample matches."


def test_the_filter_stays_and_its_end_is_named(browser, show, words):
    show(words)
    submit(browser, "text", "age")
    assert "No more matches" in notice(browser)
    for _ in range(4):
        press(browser, "r")
        assert keys(browser)
    submit(browser, "text", "age")
    press(browser, "j", Keys.ENTER)
    press(browser, Keys.ARROW_RIGHT)
    assert texts(browser, "main h1 small") == ["sample 70"]
    press(browser, Keys.ARROW_RIGHT)
    assert (texts(browser, "main h1 small"), notice(browser)) == (["sample 70"], "No more matches after this one.")
    press(browser, "r")
    assert texts(browser, "main h1 small") in (["sample 3"], ["sample 70"])
    press(browser, Keys.ESCAPE)
    assert texts(browser, "[name=text]", "value") == ["age"]
    assert texts(browser, ".tile b")[-1] == "AGE"
    submit(browser, "text", "word")
    follow(browser, browser.back)
    time.sleep(0.2)  # the browser restores a form after the page has loaded
    assert (texts(browser, "[name=text]", "value"), texts(browser, ".tile b")[-1]) == (["age"], "AGE")


def test_a_search_that_stops_says_how_far_it_came(browser, show, words, monkeypatch):
    monkeypatch.setattr("anyrec.viewer.labels.TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("anyrec.viewer.labels.BATCH_SIZE", 50)
    show(words)
    submit(browser, "text", "age")
    assert notice(browser) == "Searched samples 0 to 49 of 200 so far. Search on"
    click(browser, "Search on")
    assert texts(browser, ".tile b") == ["AGE"]


def test_texts_and_keys_are_shown_as_written(browser, show, tmp_path):
    labels = ["می\u200cخواهم", "東京\u3000駅", "two  spaces", "two spaces", "tab\there"]
    stored = [*labels[:4], b"\xff\n"]
    show(write(tmp_path / "a.rec", [{"label": label} for label in labels], stored))
    grid = browser.current_url
    shown = keys(browser)
    assert shown[:4] == texts(browser, ".tile b", "innerText")[:4] == labels[:4]
    for at, (key, label) in enumerate(zip(shown, texts(browser, ".tile b", "innerText"))):
        browser.get(grid)
        submit(browser, "to", key)
        assert (texts(browser, ".key", "innerText"), texts(browser, "main h1 small")) == ([key], [f"sample {at}"])
        press(browser, "o")
        click(browser, label)
        assert keys(browser) == [key]


class Tunnel(socketserver.BaseRequestHandler):
    """Forwards a port, as `ssh -L` does."""

    def handle(self):
        def copy(source, target):
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            threading.Thread(target=copy, args=(self.request, far), daemon=True).start()
            copy(far, self.request)


def test_a_dataset_at_a_url_through_a_forwarded_port(browser, show, numbered, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    numbered(9)
    with http_server(tmp_path) as web, socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as tunnel:
        address = show(f"{web.url}/numbered.rec?signature=hush")
        tunnel.target, tunnel.daemon_threads = urlsplit(address).port, True
        threading.Thread(target=tunnel.serve_forever, args=(0.01,), daemon=True).start()
        browser.get(address.replace(f":{tunnel.target}", f":{tunnel.server_address[1]}"))
        submit(browser, "to", "7.jpg")
        assert texts(browser, ".frame img", "naturalWidth") == [32]
        press(browser, "o")
        assert len(chart(browser)) == 9
        assert "hush" not in browser.page_source
        assert urlsplit(browser.current_url).port == tunnel.server_address[1]
        tunnel.shutdown()


def test_the_audits_page_names_sides_and_counts(browser, tmp_path):
    train = write(tmp_path / "train.rec", [{"image": picture_file(at // 2)} for at in range(260)])
    flip_bit(data_file(train), 100)
    test = write(tmp_path / "test.rec", [{"image": picture_file(5)}])
    anyrec.audit(train, test, html=tmp_path / "a.html")
    browser.get((tmp_path / "a.html").as_uri())
    assert texts(browser, ".pair > small")[:2] == ["in train.rec", "in test.rec"]
    assert "129 groups, of which 29 are not shown" in texts(browser, "main")[0]
    assert "removes 131 of the 260 samples, and keeps 129" in notice(browser)


def hub_file(path, rows, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), path)
    return path


def named(*names):
    return {"_type": "ClassLabel", "names": names}


def stored(file):
    return {"bytes": file, "path": None}


IMAGE = {"_type": "Image"}


def test_each_field_has_its_own_class_names(browser, show, tmp_path):
    image = stored(picture_file(0))
    row = {"image": image, "mask": stored(encoded(np.ones((24, 32), np.uint8))), "scene_category": 1}
    path = hub_file(tmp_path / "a.parquet", [row], image=IMAGE, mask=IMAGE, scene_category=named("beach", "street"))
    show(path, "sample/0")
    assert (texts(browser, ".names text"), texts(browser, ".value")) == (["1"], ["street"])

    row = {"image": image, "label": 1, "boxes": [[1.0, 1, 9, 9]], "classes": [1], "more": {"pose": [1, 0]}}
    features = {"image": IMAGE, "label": named("day", "night"), "more": {"pose": [named("sits", "runs")]}}
    show(hub_file(tmp_path / "b.parquet", [row], **features), "sample/0")
    assert (texts(browser, ".names text"), texts(browser, ".value")) == (["1"], ["night", "1"])
    show(hub_file(tmp_path / "c.parquet", [row], classes=[named("cat", "dog")], **features), "sample/0")
    assert texts(browser, ".names text") == ["dog"]
    assert texts(browser, ".card:last-child details li", "innerText") == ["0 runs", "1 sits"]


@pytest.mark.parametrize("column", ["labels", "fine_label", "species"])
def test_a_class_column_of_any_name_with_two_equal_names(browser, show, tmp_path, column):
    rows = [{"image": stored(picture_file(at % 3)), "kingdom": 0, column: at} for at in range(4)]
    features = {"image": IMAGE, "kingdom": named("all"), column: named("crane", "Robin", "jay", "crane")}
    show(path := hub_file(tmp_path / "a.parquet", rows, **features), "overview")
    counts = {"crane (0)": 1, "Robin": 1, "jay": 1, "crane (3)": 1}
    assert chart(browser) == counts
    click(browser, "crane (3)")
    assert (keys(browser), texts(browser, ".tile b")) == (["3"], ["crane (3)"])
    for box, typed, found in (("label", "Crane", ["0", "3"]), ("label", "robin", ["1"]), ("text", "ROBIN", ["1"])):
        press(browser, "g")
        submit(browser, box, typed)
        assert keys(browser) == found
    assert anyrec.audit(path, html=tmp_path / "a.html").classes == counts
    browser.get((tmp_path / "a.html").as_uri())
    assert texts(browser, ".pair .bad") == ["the labels differ"]


def test_an_id_has_one_colour_in_every_tile(browser, show, tmp_path):
    halves = [(24000, 24000), (26000, 26000), (24000, 26000)]
    masks = [np.repeat(np.uint16(ids), 16)[None].repeat(32, 0) for ids in halves]
    show(write(tmp_path / "a.rec", [{"gt": mask} for mask in masks]), roles={"gt": "mask"})
    script = """return [...document.images].map(image => {
        const canvas = new OffscreenCanvas(32, 32).getContext('2d');
        canvas.drawImage(image, 0, 0);
        return [0, 31].map(x => [...canvas.getImageData(x, 0, 1, 1).data])})"""
    (one, _), (other, _), both = browser.execute_script(script)
    assert both == [one, other]
    assert np.abs(np.subtract(one, other)).sum() > 100


def rectangles(browser):
    sides = [texts(browser, ".frame rect", f"getAttribute('{side}')") for side in ("x", "y", "width", "height")]
    return np.array(sides, float).T * (32, 24, 32, 24)


@pytest.mark.parametrize(
    ("role", "box"),
    [
        (Boxes("xyxy"), [8, 6, 24, 12]),
        (Boxes("xywh"), [8, 6, 16, 6]),
        (Boxes("cxcywh", relative=True), [0.5, 0.375, 0.5, 0.25]),
    ],
)
def test_boxes_in_lists_have_names_that_do_not_cover_each_other(browser, show, tmp_path, role, box):
    sample = {"image": picture_file(0), "rects": [box] * 3, "labels": ["person", "bicycle", "backpack"]}
    show(write(tmp_path / "a.rec", [sample]), "sample/0", roles={"rects": role})
    np.testing.assert_allclose(rectangles(browser), [[8, 6, 16, 6]] * 3)
    assert texts(browser, ".names text") == sample["labels"]
    for one, other in combinations(texts(browser, ".names text", "getBoundingClientRect().toJSON()"), 2):
        assert one["bottom"] <= other["top"]


def test_visible_points_and_instances_are_drawn(browser, show, tmp_path):
    things = np.zeros((2, 24, 32), bool)
    things[0, :12, :16] = things[1, 12:] = True
    sample = {"image": picture_file(0), "joints": np.float32([[[8, 6, 2], [3, 3, 0]]]), "things": things}
    show(write(tmp_path / "a.rec", [sample]), "sample/0", roles={"joints": Points(), "things": "instances"})
    np.testing.assert_allclose(rectangles(browser), [[8, 6, 0, 0]], atol=0.5)
    assert texts(browser, ".legend span small") == ["25.0%", "25.0%", "50.0%"]


def test_the_audits_page_shows_each_group_once(browser, tmp_path):
    copies = [pixels(0, (64, 64)).copy() for _ in range(50)]
    for at, copy in enumerate(copies):
        copy[0, at] = 0
    others = [pixels(1 + at // 2) for at in range(40)]
    anyrec.audit(write(tmp_path / "a.rec", [{"image": image} for image in copies + others]), html=tmp_path / "a.html")
    browser.get((tmp_path / "a.html").as_uri())
    notes = texts(browser, ".pair > small")
    assert len(notes) == 21
    assert [note.partition(" ·")[0] for note in notes if note != "the same"] == ["2 of 50 samples"]
    assert texts(browser, ".card:has(.figure)")[:2] == ["21groups of duplicates", "20pairs of exact duplicates"]


@pytest.mark.parametrize("said", [lambda at: f"Is it {at}?", lambda at: [f"{at}"], lambda at: np.array([7, at])])
def test_all_captions_of_a_picture_stay(browser, tmp_path, said):
    samples = [{"image": picture_file(at // 5), "said": said(at % 5), "id": f"q{at}"} for at in range(20)]
    path = write(tmp_path / "a.rec", [*samples, samples[8] | {"id": "again"}])
    report = anyrec.audit(path, html=tmp_path / "a.html")
    assert [entry["position"] for entry in report.exclude] == [20]
    browser.get((tmp_path / "a.html").as_uri())
    assert "removes 1 of the 21 samples" in notice(browser)
    assert "One picture with several texts, which all stay 4 groups" in texts(browser, "h2")
    anyrec.convert(path, tmp_path / "clean.rec", exclude=report)
    clean = anyrec.audit(tmp_path / "clean.rec")
    assert (clean.ok, clean.count) == (True, 20)


def test_a_table_with_embeddings_shows_its_texts_and_is_searched_by_key(browser, show, tmp_path):
    rows = [{"embedding": np.arange(384.0), "title": f"A film of kind {kind}", "label": kind} for kind in "ABC"]
    show(write(tmp_path / "a.rec", rows, ["1001", "1002", "10020"]))
    assert "A film of kind B" in texts(browser, ".tile pre")[1]
    submit(browser, "text", "1002")
    assert keys(browser) == ["1002"]
    press(browser, "g")
    submit(browser, "label", "c")
    assert keys(browser) == ["10020"]


def test_the_hubs_objects_are_drawn(browser, show, tmp_path):
    row = {"image": stored(picture_file(0)), "label": 0, "objects": {"bbox": [[8.0, 6, 16, 6]], "category": [1]}}
    features = {"image": IMAGE, "label": named("day", "night"), "objects": {"category": [named("cat", "dog")]}}
    show(hub_file(tmp_path / "a.parquet", [row], **features), "sample/0", roles={"objects": Boxes("xywh")})
    np.testing.assert_allclose(rectangles(browser), [[8, 6, 16, 6]])
    assert (texts(browser, ".names text"), texts(browser, ".value")[0]) == (["dog"], "day")
