"""Opening, joining and viewing."""

import pickle
import resource
import shutil

import numpy as np
import pytest

import anyrec
from tests.helpers import FIXTURES, cli, labelled, picture_file, python, write_rec, write_tree


def labels(ds):
    return [sample["label"] for sample in ds]


def shard(path, *values):
    path.parent.mkdir(exist_ok=True, parents=True)
    return write_rec(path, [labelled(value, 0, picture_file(value)) for value in values])


def doubled(sample):
    return sample | {"label": 2 * sample["label"], "name": "x"}


def test_folders_and_globs_join_in_natural_order_and_lists_as_given(tmp_path):
    paths = [shard(tmp_path / f"part_{number}.rec", number, number + 100) for number in (10, 2)]
    assert labels(anyrec.open(tmp_path)) == labels(anyrec.open(f"{tmp_path}/part_*")) == [2, 102, 10, 110]
    ds = anyrec.open(paths)
    assert ds.read([3, 0, 2])["label"].tolist() == [102, 10, 2]
    assert ds.column("label").tolist() == [10, 110, 2, 102]
    with pytest.raises(KeyError, match="several files"):
        ds.by_key(0)


def test_a_folder_that_mixes_splits_suggests_one(tmp_path):
    folder = FIXTURES / "recordio" / "im2rec_shards"
    with pytest.raises(anyrec.UsageError, match="split='train'"):
        anyrec.open(folder)
    assert len(anyrec.open(f"{folder}/*train*")) == len(anyrec.open(folder, split="train")) == 10
    shard(tmp_path / "interval_0.rec", 1), shard(tmp_path / "interval_1.rec", 2)
    assert len(anyrec.open(tmp_path)) == 2


def test_joins_refuse_other_class_numbers_and_other_fields(tmp_path, tree):
    cli("pack", tree, tmp_path / "a.rec")
    cli("pack", write_tree(tmp_path / "other", ["dog", "eel"]), tmp_path / "b.rec", "--own-classes")
    with pytest.raises(anyrec.DataError, match="0 is 'cat'.*'dog'"):
        anyrec.open([tmp_path / "a.rec", tmp_path / "b.rec"])
    with pytest.raises(anyrec.DataError, match="fields"):
        anyrec.open([tmp_path / "a.rec", FIXTURES / "lmdb/lsun/data.lmdb"])


@pytest.mark.slow
def test_more_files_than_a_process_may_hold_open(tmp_path):
    for number in range(400):
        write_rec(tmp_path / f"{number}.rec", [b"%d" % number])
    code = f"import anyrec, resource; resource.setrlimit({resource.RLIMIT_NOFILE}, (300, 300))\n"
    assert (
        python(code + f"print(sum(map(int, anyrec.open({str(tmp_path)!r}).column('data'))))") == f"{sum(range(400))}\n"
    )


def test_views_compose_and_pickle(numbered):
    view = numbered(10).select([7, -1, 2]).map(doubled).select([2, 0])
    for ds in (view, pickle.loads(pickle.dumps(view))):
        assert (labels(ds), ds.keys, ds.by_key("7.jpg")["label"]) == ([4, 14], ["2.jpg", "7.jpg"], 14)
        assert ds.read([1], fields=["name", "label"]) == {"name": ["x"], "label": [14]}
        assert ds.as_tuple("name", "label")[1] == ("x", 14)
    with pytest.raises(KeyError):
        view.by_key("9.jpg")


def test_map_is_lazy_and_may_return_anything(numbered):
    ds, calls = numbered(4), []
    ds.map(calls.append).select([1])
    assert not calls
    pairs = ds.as_tuple("image", "label").map(lambda pair: (pair[0][0, 0], pair[1] + 1))
    assert pairs[2][1] == 3
    assert ds.map(len)[0] == 2
    corners, numbers = next(iter(anyrec.Loader(pairs, 4)))
    assert (corners.shape, numbers.tolist()) == ((4, 3), [1, 2, 3, 4])


def test_select_takes_slices_and_masks(numbered):
    ds = numbered(5)
    assert labels(ds[1::2]) == labels(ds.select(np.arange(5) % 2 == 1)) == [1, 3]
    assert len(ds.select([])) == 0
    assert ds.read([]) == {"image": [], "label": []}
    with pytest.raises(IndexError):
        ds.select([5])
    with pytest.raises(anyrec.UsageError):
        ds.select([0.5])


def test_other_fields_are_not_decoded(tmp_path):
    path = write_rec(tmp_path / "a.rec", [labelled(1, 0, picture_file(0)), labelled(2, 0, picture_file(0)[:40])])
    assert anyrec.open(path).column("label").tolist() == labels(anyrec.open(path, fields=["label"])) == [1, 2]


def test_a_pickled_dataset_refuses_a_replaced_file(tmp_path):
    pickled = pickle.dumps(anyrec.open(shard(tmp_path / "a.rec", 1)))
    shard(tmp_path / "a.rec", 2)
    with pytest.raises(anyrec.StorageError, match="changed"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    ("name", "content", "error", "message"),
    [
        ("gone.rec", None, FileNotFoundError, "no such file"),
        ("*.rec", None, FileNotFoundError, "matches"),
        ("empty.rec", b"", ValueError, "empty"),
        ("empty.lmdb", b"", ValueError, "empty"),
        ("picture.mat", picture_file(0), ValueError, "not in a format"),
        ("pointer.h5", b"version https://git-lfs.github.com/spec/v1\n", ValueError, "git lfs pull"),
    ],
)
def test_bad_input(tmp_path, name, content, error, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=message) as caught:
        anyrec.open(tmp_path / name)
    assert isinstance(caught.value, anyrec.Error)
    result = cli("info", tmp_path / name, status=1)
    assert name in result.err
    assert result.err.count("\n") == 1
    assert not result.out


@pytest.mark.parametrize("options", [{"fields": ["x"]}, {"masks": ["x"]}, {"mode": "BGR"}, {"dialect": "dloc"}])
def test_bad_options(options):
    with pytest.raises(anyrec.UsageError):
        anyrec.open(FIXTURES / "recordio/detection/data.rec", **options)


def test_format_goes_by_content(tmp_path):
    assert anyrec.open(shutil.copy(FIXTURES / "mat/dloc_long_names/part0.mat", tmp_path / "a.rec")).format == "mat-v7.3"


def test_info(tmp_path, tree):
    cli("pack", tree, tmp_path / "a.lmdb")
    report = cli("info", tmp_path / "a.lmdb", "--json").json
    assert (report["format"], report["dialect"], report["count"]) == ("lmdb", "anyrec", 12)
    assert report["first"] == {"key": "cat/0.jpg", "fields": {"image": "uint8 [24, 32, 3]", "label": "0"}}
    assert "num-samples" in cli("info", FIXTURES / "lmdb/scene_text/data.lmdb").out
    cli("info", status=2)


def test_no_heavy_library_loads_that_the_file_does_not_need():
    code = "import anyrec, sys; anyrec.open(sys.argv[1])[0]; print(*sys.modules)"
    loaded = python(code, FIXTURES / "recordio/insightface_classic/train.rec").split()
    assert not {"torch", "h5py", "scipy", "PIL", "lmdb", "typer", "rich", "fsspec", "imagecodecs"} & set(loaded)
