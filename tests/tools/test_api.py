"""The commands as functions, on paths and on Datasets."""

import asyncio
import inspect
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import typer
from PIL import Image

import anyrec
from anyrec.cli.main import app
from tests.helpers import FIXTURES, FORMATS, assert_same, cli, encoded, files_in, flip_bit, write_tree

COMMANDS = ["pack", "convert", "extract", "verify", "repair", "audit"]


@pytest.fixture(autouse=True)
def ds(tmp_path, monkeypatch):
    """Twelve images with masks in three classes, in a.rec."""
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(files_in(write_tree(Path("tree")))):
        mask = Path("masks", name).with_suffix(".png")
        mask.parent.mkdir(parents=True, exist_ok=True)
        mask.write_bytes(encoded(np.full((24, 32), number, np.uint8)))
    anyrec.pack("tree", "a.rec", with_={"parts": "masks"}, masks="parts")
    return anyrec.open("a.rec")


def image_files(path):
    dataset = anyrec.open(path, mode="encoded")
    return dict(zip(dataset.keys, dataset.column("image")))


def damage(key):
    flip_bit(Path("a.rec"), Path("a.rec").read_bytes().index(Path("tree", key).read_bytes()) + 200)


def assert_holds(path, view, **options):
    saved = anyrec.open(path, **options)
    assert saved.keys == view.keys
    assert saved.classes == view.classes
    assert_same(list(saved), list(view))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_its_keyword(name):
    command = typer.main.get_command(app).commands[name]
    flags = {option.opts[0] for option in command.params if option.param_type_name == "option"} - {"--json"}
    spelled = {"--with": "with_", "--storage-option": "storage_options"}
    parameters = inspect.signature(getattr(anyrec, name)).parameters
    keywords = {parameter.name for parameter in parameters.values() if parameter.kind is parameter.KEYWORD_ONLY}
    keywords.update(get_args(parameters["options"].annotation)[0].__annotations__)
    assert keywords == {spelled.get(flag, flag[2:].replace("-", "_")) for flag in flags}


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("keyword", ["feilds", "checksums", "options"])
def test_an_unknown_keyword_is_refused(name, keyword):
    arguments = ["a.rec"] if name in ("verify", "audit") else ["a.rec", "b.rec"]
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument '{keyword}'"):
        getattr(anyrec, name)(*arguments, **{keyword: None})


def test_reports_have_the_keys_of_the_json():
    for name, *arguments in [
        ("pack", "tree", "b.h5"),
        ("convert", "a.rec", "c.h5"),
        ("extract", "a.rec", "out"),
        ("repair", "a.rec", "d.rec"),
    ]:
        assert asdict(getattr(anyrec, name)(*arguments)) == cli(name, *arguments, "--overwrite", "--json").json
    assert asdict(anyrec.verify("a.rec")) == cli("verify", "a.rec", "--json").json
    assert asdict(anyrec.audit("a.rec")) == cli("audit", "a.rec", "--json").json


@pytest.mark.parametrize("function", [anyrec.pack, anyrec.convert])
@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("quality", 0),
        ("quality", 101),
        ("quality", 0.9),
        ("resize", -1),
        ("resize", (8, 8)),
        ("resize", True),
        ("threads", 0),
        ("seed", None),
        ("encoding", "gif"),
        ("color", "grey"),
        ("on_error", "ignore"),
        ("split", {"train": 0.5}),
        ("split", {"train": 1.5, "val": -0.5}),
        ("split", {"../up": 1}),
        ("split", [0.5, 0.5]),
        ("shards", 0),
        ("shard", (2, 2)),
        ("shard", 1),
        ("independent", 3),
    ],
)
def test_a_bad_argument_names_its_keyword_and_flag(function, keyword, value):
    source = {anyrec.pack: "tree", anyrec.convert: "a.rec"}[function]
    with pytest.raises(anyrec.UsageError, match=rf"{keyword}= \(--{keyword.replace('_', '-')}\)"):
        function(source, "b.rec", **{keyword: value})
    assert not list(Path().glob("*b*.rec*"))


def test_pack_keeps_class_numbers_in_line(ds):
    write_tree(Path("few"), classes=["dog", "sea lion"])
    with pytest.raises(anyrec.DataError, match="classes_from="):
        anyrec.pack("few", "b.rec")
    for classes_from in ("a.rec", Path("a.rec"), ds):
        anyrec.pack(Path("few"), Path("b.rec"), classes_from=classes_from, overwrite=True)
        assert anyrec.open("b.rec").column("label").tolist() == [1] * 4 + [2] * 4


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("options", [{}, {"cache": True}, {"mode": "L"}])
def test_a_view_is_saved_with_its_image_files(suffix, options):
    view = anyrec.open("a.rec", **options).filter(label=[0, 2])
    assert anyrec.convert(view, f"two{suffix}").samples == 8
    assert_holds(f"two{suffix}", view, **options)
    assert anyrec.open(f"two{suffix}").schema["parts"].mask
    assert image_files(f"two{suffix}") == {key: Path("tree", key).read_bytes() for key in view.keys}


def test_joins_and_tuples_are_saved(ds):
    first, second = ds.split([0.5, 0.5])
    anyrec.convert([second, first], "joined.lmdb")
    assert_holds("joined.lmdb", anyrec.concat([second, first]))

    zipped = anyrec.zip(ds, copy=anyrec.open("a.rec", fields="image"))
    anyrec.convert(zipped, "zipped.h5")
    assert_holds("zipped.h5", zipped)

    anyrec.convert(ds.as_tuple("image", "label"), "pairs.rec")
    anyrec.convert(ds, "fields.rec", fields=["image", "label"])
    for path in ("pairs.rec", "fields.rec"):
        assert_holds(path, anyrec.open("a.rec", fields=["image", "label"]))


def test_a_selection_of_numbered_samples_keeps_their_numbers():
    anyrec.convert("a.rec", "numbered.h5", renumber=True)
    for positions in ([7, 2], [0, 1]):
        view = anyrec.open("numbered.h5").select(positions)
        anyrec.convert(view, "b.lmdb", overwrite=True)
        assert_holds("b.lmdb", view)
    with pytest.raises(anyrec.DataError, match="renumber"):
        anyrec.convert(view.select([0, 0]), "c.rec")


def test_a_view_of_arrays_reads_back_as_it_was_given():
    view = anyrec.open(sorted((FIXTURES / "mat/dloc_short_names").glob("*.mat")))[::-1]
    anyrec.convert(view, "b.h5")
    assert_holds("b.h5", view)


def test_a_mapped_dataset_is_saved_as_the_writer_would(ds):
    view = ds.map(lambda sample: {"image": Image.fromarray(sample["image"][:8]), "label": sample["label"]})
    anyrec.convert(view, "b.rec")
    saved = anyrec.open("b.rec")
    assert saved.schema["image"].kind == "picture"
    assert saved.classes == ds.classes
    assert_same(saved[5]["image"], ds[5]["image"][:8])


def test_a_source_of_ones_own_is_saved_and_checked():
    class Squares(anyrec.Source):
        schema = {"square": anyrec.Field("number", "int64")}

        def __len__(self):
            return 4

        def fetch(self, positions, fields, pool):
            return {"square": positions**2}

    squares = anyrec.Dataset(Squares())
    anyrec.convert(squares, "b.rec")
    assert_holds("b.rec", squares)
    assert anyrec.verify(squares).ok
    assert anyrec.audit(squares).ok
    assert anyrec.extract(squares, "out").samples == 4


def test_a_view_may_replace_its_source(ds):
    view = ds.filter(label=1)
    samples = list(view)
    with pytest.raises(anyrec.ExistsError):
        anyrec.convert(view, "a.rec")
    anyrec.convert(view, "a.rec", overwrite=True)
    assert_same(list(anyrec.open("a.rec")), samples)
    for count in (3, 2):
        anyrec.convert(anyrec.open("a.rec")[1:], "a.rec", overwrite=True)
        assert len(anyrec.open("a.rec")) == count


def test_a_mapped_dataset_never_goes_on_from_another_functions_shards(ds):
    def interrupted(sample):
        if sample["parts"].max() == 10:
            raise KeyboardInterrupt
        return {"x": 1}

    with pytest.raises(KeyboardInterrupt):
        anyrec.convert(ds.map(interrupted), "b.rec", shards=3, threads=1)
    anyrec.convert(ds.map(lambda sample: {"x": 2}), "b.rec", shards=3)
    assert anyrec.open("b.rec").column("x").tolist() == [2] * 12
    with pytest.raises(anyrec.UsageError, match="shards="):
        anyrec.convert(ds.map(dict), "c.rec", shard=(0, 2))


def test_the_shards_of_one_view_meet_and_those_of_others_do_not():
    def view(**options):
        return anyrec.open("a.rec", cache=True, **options).filter(label=[0, 2])

    assert not anyrec.convert(view(mode="L"), "b.rec", shard=(0, 2)).committed
    assert not anyrec.convert(view(), "b.rec", shard=(1, 2)).committed
    assert anyrec.convert(pickle.loads(pickle.dumps(view())), "b.rec", shard="0/2").committed
    assert_holds("b.rec", view())


def test_a_view_is_written_on_a_cluster_even_from_a_notebook(ds):
    distributed = pytest.importorskip("distributed")
    view = ds[2:].map(lambda sample: {"label": sample["label"]})

    async def cell(address):
        return anyrec.convert(view, "b.rec", shards=2, scheduler=address)

    with distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", dashboard_address=None) as cluster:
        assert asyncio.run(cell(cluster.scheduler_address)).committed
    assert_holds("b.rec", view)


@pytest.mark.parametrize("options", [{"mode": "L"}, {"exif": False}, {"sample_axis": 0}, {"source_dialect": "raw"}])
def test_options_for_opening_do_not_go_with_a_dataset(ds, options):
    with pytest.raises(anyrec.UsageError, match=r"pass it to anyrec\.open"):
        anyrec.convert(ds, "b.rec", **options)


def test_exclude_takes_a_report_keys_or_a_file():
    damage("dog/1.png")
    ds = anyrec.open("a.rec")
    report = anyrec.verify(ds)
    Path("bad.txt").write_text("dog/1.png\n")
    for exclude in (report, asdict(report), report.exclude, anyrec.audit(ds), ["dog/1.png"], "bad.txt"):
        for source in ("a.rec", ds):
            anyrec.convert(source, "b.h5", exclude=exclude, overwrite=True)
            assert anyrec.open("b.h5").keys == [key for key in ds.keys if key != "dog/1.png"]
    with pytest.raises(anyrec.UsageError, match="another dataset"):
        anyrec.convert(ds[1:7], "c.h5", exclude=anyrec.verify(ds[:6]))


def test_views_are_verified_and_repaired():
    damage("dog/1.png")
    ds = anyrec.open("a.rec")
    assert anyrec.verify(ds.filter(label=0)).ok
    assert anyrec.verify(ds.filter(label=1)).exclude == [{"position": 1, "key": "dog/1.png"}]
    assert anyrec.repair(ds, "whole.rec").saved == 11
    assert anyrec.repair(ds.filter(label=1), "dogs.h5").lost == ["key 'dog/1.png'"]
    assert_holds("dogs.h5", ds.select([4, 6, 7]))
    with pytest.raises(anyrec.UsageError, match="never changes its source"):
        anyrec.repair(ds[:3], "a.rec", overwrite=True)
    with pytest.raises(anyrec.UsageError, match="checksums=False"):
        anyrec.verify(anyrec.open("a.rec", checksums=False))


def test_views_are_audited_and_extracted(ds):
    report = anyrec.audit(ds[:8], ds[6:], html="audit.html")
    assert [leak["a"]["key"] for leak in report.leaks] == ds.keys[6:8]
    assert "dog/2.jpg" in Path("audit.html").read_text()
    assert len(anyrec.audit(ds[:3], "a.rec", exif=False).leaks) == 3

    anyrec.extract(anyrec.open("a.rec", cache=True).filter(label=0), "cats", fields="image")
    assert files_in(Path("cats/cat")) == files_in(Path("tree/cat"))
