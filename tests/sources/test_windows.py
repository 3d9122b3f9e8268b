"""Windows of consecutive steps, against plain readers of each layout."""

import pickle
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyrec
from anyrec import ops
from anyrec.imaging import series
from tests.array_files import write_h5
from tests.example_files import write_demonstrations
from tests.helpers import ROOT, assert_same, encoded, palette_picture, picture_file, pixels, write, write_lmdb

LENGTHS = [5, 1, 7, 4]
OFFSETS = {"step": [-2, 0, 3]}


def noise(seed, *shape, dtype="float32"):
    return (np.random.default_rng(seed).random(shape) * 255).astype(dtype)


def by_hand(episodes, offsets):
    """Each episode is a dict of arrays with a row for each step."""
    for episode in episodes:
        length = len(episode[next(iter(offsets))])
        for step in range(length):
            sample = {name: values[step] for name, values in episode.items()}
            for name, own in offsets.items():
                sample[name] = np.stack([episode[name][min(max(step + at, 0), length - 1)] for at in own])
                sample[f"{name}_padding"] = np.array([not 0 <= step + at < length for at in own])
            yield sample


def assert_gives(ds, wanted):
    wanted = list(wanted)
    assert len(ds) == len(wanted)
    order = np.random.default_rng(0).integers(0, len(ds), 2 * len(ds))
    batch = ds.read(order)
    assert batch.keys() == wanted[0].keys() == ds.schema.keys()
    for name in batch:
        np.testing.assert_array_equal(batch[name], [wanted[at][name] for at in order])
        np.testing.assert_array_equal([sample[name] for sample in ds], [sample[name] for sample in wanted])


def runs(lengths=LENGTHS):
    return [{"episode": np.full(n, 9 - at), "step": 100 * at + np.arange(n)} for at, n in enumerate(lengths)]


def table(path, episodes):
    columns = {name: np.concatenate([own[name] for own in episodes]) for name in episodes[0]}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({name: list(values) for name, values in columns.items()}), path)
    return path


@pytest.fixture
def steps(tmp_path):
    return anyrec.open(table(tmp_path / "steps.parquet", runs()))


def demos(lengths=LENGTHS * 3):
    return [
        {"actions": noise(at, n, 7), "rewards": noise(at, n), "obs/camera": noise(at, n, 12, 16, 3, dtype="uint8")}
        for at, n in enumerate(lengths)
    ]


@pytest.fixture
def robomimic(tmp_path):
    arrays = {f"data/demo_{at}/{name}": values for at, demo in enumerate(demos()) for name, values in demo.items()}
    lists = {"train": ["demo_10", "demo_2", "demo_3"], "valid": ["demo_0"], "stale": ["demo_99"]}
    path = write_h5(
        tmp_path / "demo.hdf5", arrays | {f"mask/{name}": np.array(own, "S") for name, own in lists.items()}
    )
    with h5py.File(path, "a") as file:
        for demo in file["data"].values():
            demo.attrs["num_samples"] = len(demo["actions"])
    return path


def counted(episodes):
    return [own | {"num_samples": np.full(len(own["actions"]), len(own["actions"]))} for own in episodes]


@pytest.mark.parametrize("cache", [False, True])
def test_robomimics_groups_are_episodes(robomimic, cache):
    offsets = {"actions": range(4), "obs/camera": [-1, 0]}
    ds = anyrec.open(robomimic, cache=cache)
    assert len(ds) == 12
    assert_gives(ds.windows(offsets), by_hand(counted(demos()), offsets))
    assert_gives(ds[::-2].windows(offsets), by_hand(counted(demos())[::-2], offsets))
    assert ds.windows(offsets).schema["obs/camera"] == anyrec.Field("array", "uint8", (2, 12, 16, 3), role="video")


def test_robomimics_lists_are_splits(robomimic):
    assert anyrec.open(robomimic, split="train").keys == ["demo_2", "demo_3", "demo_10"]
    ds = anyrec.open(robomimic, split="val").windows({"rewards": [1]})
    assert_gives(pickle.loads(pickle.dumps(ds)), by_hand(counted(demos())[:1], {"rewards": [1]}))
    with pytest.raises(anyrec.DataError, match="demo_99"):
        anyrec.open(robomimic, split="stale")
    with pytest.raises(anyrec.UsageError, match="no split 'test'"):
        anyrec.open(robomimic, split="test")


@pytest.mark.parametrize("reader", ["by hand", pytest.param("robomimic", marks=pytest.mark.slow)])
def test_the_recipe_gives_robomimics_sequences(reader, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_demonstrations("lift.hdf5")
    (code,) = re.findall(r"(?s)## A robot policy.*?```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text())
    names = {"anyrec": anyrec, "ops": ops, "Loader": anyrec.Loader}
    exec(code, names)
    fields = names["fields"]
    with h5py.File(path) as file:
        episodes = [{name: file[f"data/demo_{at}/{name}"][:] for name in fields} for at in (1, 2)]
    wanted = list(by_hand(episodes, dict.fromkeys(fields, range(-1, 9))))
    if reader == "robomimic":
        module = pytest.importorskip("robomimic.utils.dataset")
        seen = ["robot0_eef_pos", "agentview_image"]
        module.ObsUtils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": seen[:1], "rgb": seen[1:]}})
        options = {"get_pad_mask": True, "load_next_obs": False, "filter_by_attribute": "train"}
        theirs = module.SequenceDataset(path, seen, ["actions"], frame_stack=2, seq_length=9, **options)
        for at, sample in enumerate(wanted):
            sample.update({f"obs/{name}": theirs[at]["obs"][name] for name in seen})
            sample.update(actions=theirs[at]["actions"], actions_padding=~theirs[at]["pad_mask"][:, 0])
    assert_gives(names["ds"], wanted)


def test_each_match_of_a_pattern_is_an_episode(robomimic):
    ds = anyrec.open(robomimic, pattern="data/demo_{index}/{field}", sample_axis=0)
    assert_gives(ds.windows({"actions": [-1, 2]}), by_hand(demos(), {"actions": [-1, 2]}))


def test_fields_of_other_lengths_come_whole_and_have_no_windows(tmp_path):
    arrays = {f"demo_{n}/{name}": noise(n, n + more, 2) for n in (2, 3, 4) for name, more in [("act", 0), ("obs", 1)]}
    ds = anyrec.open(write_h5(tmp_path / "a.h5", arrays))
    assert_same(ds.windows({"act": [0]})[2]["obs"], arrays["demo_3/obs"])
    with pytest.raises(anyrec.DataError, match="demo_2.*'act' has 2, 'obs' has 3"):
        ds.windows({"act": [0], "obs": [0]})


@pytest.mark.parametrize("options", [{"sample_axis": 0}, {"sample_axis": "file"}, {"sample_axis": 0, "cache": True}])
def test_alohas_files_are_episodes(options, tmp_path):
    episodes = demos([5, 8, 7])
    for at, episode in enumerate(episodes):
        write_h5(tmp_path / f"episode_{at + 9}.hdf5", episode)
    ds = anyrec.open(tmp_path / "*.hdf5", fields=list(episodes[0]), **options)
    assert_gives(ds.windows({"actions": range(6)}), by_hand(episodes, {"actions": range(6)}))


def test_the_wells_trajectories_are_episodes(tmp_path):
    fields = {"t0_fields/density": noise(0, 3, 6, 8, 10), "t1_fields/velocity": noise(1, 3, 6, 8, 10, 2)}
    path = write_h5(tmp_path / "a.h5", fields | {"dimensions/time": np.arange(6.0)})
    offsets = dict.fromkeys(fields, range(3))
    wanted = list(by_hand([{name: fields[name][at] for name in fields} for at in range(3)], offsets))
    assert_gives(anyrec.open(path, fields=list(fields)).steps(*fields).windows(offsets), wanted)
    with h5py.File(path, "a") as file:
        file.attrs["n_trajectories"] = 3
    ds = anyrec.open(path, fields=["t0_fields", "t1_fields"]).windows(offsets)
    assert_gives(ds, wanted)
    assert len(ds.filter(lambda columns: ~columns["t0_fields/density_padding"].any(axis=1))) == 3 * 4


def test_lerobots_episode_index_divides_a_file(tmp_path):
    episodes = [{"episode_index": np.full(n, at), "action": noise(at, n, 6)} for at, n in enumerate(LENGTHS)]
    table(tmp_path / "data/chunk-000/file-000.parquet", episodes[:3])
    table(tmp_path / "data/chunk-000/file-001.parquet", episodes[3:])
    ds = anyrec.open(tmp_path / "data").windows({"action": range(-1, 4)})
    assert_gives(ds, by_hand(episodes, {"action": range(-1, 4)}))


def test_an_episode_goes_on_in_the_next_shard_but_not_in_another_dataset(tmp_path):
    (whole,) = runs([8])
    halves = [{name: values[part] for name, values in whole.items()} for part in (slice(3), slice(3, 8))]
    paths = [table(tmp_path / f"{at}.parquet", [half]) for at, half in enumerate(halves)]
    assert_gives(anyrec.open(paths).windows(OFFSETS, "episode"), by_hand([whole], OFFSETS))
    assert_gives(anyrec.open(paths).windows(OFFSETS), by_hand(halves, OFFSETS))
    assert_gives(anyrec.concat(list(map(anyrec.open, paths))).windows(OFFSETS, "episode"), by_hand(halves, OFFSETS))


def test_files_may_number_their_episodes_alike(tmp_path):
    ds = anyrec.open([table(tmp_path / f"{at}.parquet", runs()) for at in range(2)])
    assert_gives(ds.windows(OFFSETS, "episode"), by_hand(runs() * 2, OFFSETS))


def test_views_keep_the_true_neighbours(steps):
    wanted = list(by_hand(runs(), OFFSETS))
    order = np.random.default_rng(0).permutation(len(steps))
    assert_gives(steps.select(order).windows(OFFSETS, "episode"), [wanted[at] for at in order])
    assert_gives(steps.filter(episode=[9, 7]).windows(OFFSETS, "episode"), by_hand(runs()[::2], OFFSETS))
    assert_gives(steps[:3].windows(OFFSETS), by_hand(runs([3]), OFFSETS))
    assert_gives(steps.windows(OFFSETS, steps.column("episode"))[::2], wanted[::2])


@pytest.mark.parametrize("within", [None, "episode"])
@pytest.mark.parametrize("positions", [[0, 1, 3], [0, 1, 1, 2], [4, 5, 0]])
def test_gaps_and_repeats_are_refused(steps, positions, within):
    with pytest.raises(anyrec.UsageError, match="steps.parquet.*only after windows"):
        steps.select(positions).map(dict).windows(OFFSETS, within)


def test_mixed_episodes_are_refused_until_they_are_sorted(steps, tmp_path):
    mixed = steps.with_columns(robot=np.arange(len(steps)) % 2)
    with pytest.raises(anyrec.UsageError, match="sorted by episode"):
        mixed.windows(OFFSETS, "robot")
    anyrec.convert(mixed.select(np.argsort(mixed.column("robot"), kind="stable")), tmp_path / "sorted.h5")
    assert anyrec.open(tmp_path / "sorted.h5").windows({"step": [0, 1]}, "robot")[0]["step"].tolist() == [0, 2]


def test_episodes_whose_length_changes_are_an_error():
    lengths = [3]
    ds = anyrec.Dataset.from_sequence([0]).map(lambda _: {"x": np.arange(lengths[0])}).steps("x")
    lengths[0] = 2
    with pytest.raises(anyrec.DataError, match="had 3 steps"):
        ds[2]


def test_a_split_can_keep_episodes_together(robomimic):
    ds = anyrec.open(robomimic).windows({"actions": [0, 1]})
    assert np.bincount(ds.episodes()).tolist() == LENGTHS * 3
    assert anyrec.open(robomimic).episodes().tolist() == list(range(12))
    for part in ds.split([0.5, 0.5], groups=ds.episodes()):
        assert set(np.bincount(part.episodes())) <= set(LENGTHS)
        assert part.column("actions_padding").sum() == part.episodes().max() + 1


def test_a_function_runs_once_for_each_step(steps):
    calls = []

    def doubled(sample):
        calls.append(sample["step"])
        return sample | {"twice": 2 * sample["step"]}

    ds = steps.map(doubled).windows({"step": [0, 1], "twice": [-1, 0]}, steps.column("episode"))
    calls.clear()
    assert ds.read([2, 3])["twice"].tolist() == [[2, 4], [4, 6]]
    assert sorted(calls) == [1, 2, 3, 4]
    assert ds.map(lambda sample: sample["step"].sum())[2] == 5


@pytest.mark.parametrize(
    "offsets", [{}, {"step": []}, {"step": 3}, {"step": [0.1]}, {"step": [2**63]}, {"other": [0]}, ["step"]]
)
def test_bad_offsets_are_refused(steps, offsets):
    with pytest.raises(anyrec.UsageError):
        steps.windows(offsets)


@pytest.fixture
def film(tmp_path):
    mask = np.arange(24 * 32, dtype=np.uint8).reshape(24, 32) % 5
    samples = [
        {"image": picture_file(at), "mask": encoded(mask + at), "action": noise(at, 4), "note": f"step {at}"}
        for at in range(10)
    ]
    return anyrec.open(write(tmp_path / "film.rec", samples))


CLIPS = {"image": [-1, 0, 1], "mask": [-1, 0, 1], "action": range(5), "note": [0, 1]}
STEPS = {("image", "mask"): [ops.RandomCrop(9), ops.RandomFlip()]}


def batches(ds, **options):
    return list(anyrec.Loader(ds, 2, shuffle=True, seed=3, ops=STEPS, **options))


def test_all_steps_of_a_window_take_the_same_ops(film):
    ds = film.windows(CLIPS)
    assert ds[9]["note"] == ["step 9", "step 9"]
    loaded = batches(ds)
    for at, offset in enumerate(CLIPS["image"]):
        shifted = film.select(np.clip(np.arange(10) + offset, 0, 9))
        for batch, single in zip(loaded, batches(shifted), strict=True):
            for name in ("image", "mask"):
                np.testing.assert_array_equal(batch[name][:, at], single[name])


def test_a_batch_decodes_each_picture_once(film, monkeypatch):
    decoded = []
    decode = series.pixels_of
    monkeypatch.setattr(series, "pixels_of", lambda picture: decoded.append(picture) or decode(picture))
    first, second = film.windows({"image": range(4)}).__getitems__([0, 1])
    assert len(decoded) == 5
    first["image"][:] = 0
    np.testing.assert_array_equal(second["image"][0], pixels(1))


def test_a_window_can_become_a_mask(tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", [{"gt": encoded(palette_picture())}] * 2))
    assert_same(ds.windows({"gt": [0]}).with_roles(gt="mask")[0]["gt"][0], ds.with_roles(gt="mask")[0]["gt"])


def test_pictures_of_two_sizes_are_an_error(tmp_path):
    ds = anyrec.open(write(tmp_path / "a.rec", [{"image": picture_file(0, size=(8, side))} for side in (8, 9)]))
    with pytest.raises(anyrec.DataError, match="a.rec.*differ"):
        ds.windows({"image": [0, 1]})[0]


@pytest.mark.parametrize("suffix", ["rec", "h5", "parquet", "tar"])
def test_windows_can_be_converted(film, suffix, tmp_path):
    ds = film.windows({"image": [-1, 0], "mask": [-1, 0], "action": range(5)})
    anyrec.convert(ds, tmp_path / f"copy.{suffix}")
    copy = anyrec.open(tmp_path / f"copy.{suffix}")
    assert_gives(copy, ds)
    assert copy.schema["image"].role == "video"


def test_order_and_draws_repeat_on_ranks_and_after_a_resume(film):
    ds = film.windows(CLIPS)[:8]
    wanted = batches(ds, threads=1)
    assert_same(batches(ds, threads=3), wanted)
    for rank in range(2):
        for batch, other in zip(batches(ds, rank=rank, world_size=2), wanted[rank::2], strict=True):
            assert_same(batch["image"], other["image"])
    loader = anyrec.Loader(ds, 2, shuffle=True, seed=3, ops=STEPS)
    next(iter(loader))
    resumed = anyrec.Loader(pickle.loads(pickle.dumps(ds)), 2, shuffle=True, seed=3, ops=STEPS)
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), wanted[1:])


@pytest.mark.slow
def test_workers_give_the_same_windows(film, tmp_path):
    anyrec.convert(film, tmp_path / "film.parquet")
    for ds in (film.windows(CLIPS), anyrec.open(tmp_path / "film.parquet").windows(CLIPS)):
        assert_same(batches(ds, workers=2), batches(ds, workers=0))


def test_shuffled_blocks_give_every_window_once(robomimic, steps):
    for ds in (anyrec.open(robomimic).windows({"rewards": [-1, 2]}), steps.windows(OFFSETS, "episode")):
        seen = []
        for batch in anyrec.Loader(ds, 4, shuffle="blocks", with_index=True):
            positions = batch.pop("index")
            assert_same(batch, ds.read(positions))
            seen += positions.tolist()
        assert sorted(seen) == list(range(len(ds)))


def test_a_field_that_may_be_as_long_by_chance_must_be_settled(tmp_path):
    episode = {"act": noise(0, 4, 7), "pose": noise(1, 4, 4), "reward": noise(2, 4)}
    arrays = {f"demo_{at}/{name}": values for at in range(3) for name, values in episode.items()}
    ds = anyrec.open(write_h5(tmp_path / "a.h5", arrays))
    with pytest.raises(anyrec.UsageError, match="'pose', 'reward'.*whole="):
        ds.windows({"act": [0, 1]})
    sample = pickle.loads(pickle.dumps(ds.steps("act", whole=["pose"]).windows({"act": [0, 1]})))[1]
    assert_same(sample["pose"], episode["pose"])
    assert sample["reward"] == episode["reward"][1]
    assert_same(ds.steps("act", whole=[])[1]["pose"], episode["pose"][1])
    for whole in ("pose", ["act"], ["nothing"]):
        with pytest.raises(anyrec.UsageError):
            ds.steps("act", whole=whole)


def test_a_field_that_is_too_short_in_one_episode_does_not_turn_constant():
    episodes = [{"act": np.zeros((n, 2)), "pose": np.eye(4), "reward": np.zeros(min(n, 5))} for n in (4, 5, 6)]
    with pytest.raises(anyrec.UsageError, match=r"\['reward'\]"):
        anyrec.Dataset.from_sequence(episodes).steps("act")


@pytest.mark.parametrize("is_stored", [False, True])
def test_windows_keep_a_field_that_the_schema_lacks(is_stored, tmp_path):
    samples = [{"step": at} for at in range(500)]
    samples[101]["rare"] = 7
    ds = anyrec.Dataset.from_sequence(samples)
    if is_stored:
        records = {b"%04d" % at: pickle.dumps(sample) for at, sample in enumerate(samples)}
        ds = anyrec.open(write_lmdb(tmp_path / "a.lmdb", records))
    assert "rare" not in ds.schema
    windows = list(ds.windows({"step": [0, 1]}))
    assert [at for at, sample in enumerate(windows) if "rare" in sample] == [101]
    assert windows[101]["step"].tolist() == [101, 102]


def test_the_slices_of_a_volume_are_images(tmp_path):
    volume = noise(0, 2, 5, 12, 12, 3)
    ds = anyrec.open(write_h5(tmp_path / "a.h5", {"x": volume}), sample_axis=0, roles={"x": "volume"})
    batch = next(iter(anyrec.Loader(ds.steps("x"), 5, shuffle=False, ops={"x": ops.CenterCrop(2)})))
    assert_same(batch["x"], volume[0, :, 5:7, 5:7])


@pytest.mark.parametrize("function", [None, dict])
def test_steps_may_lack_an_optional_field(function, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"step": 0, "note": "a"}\n{"step": 1}\n{"step": 2}\n')
    ds = anyrec.open(tmp_path / "a.jsonl")
    if function:
        ds = ds.map(function)
    assert "note" not in ds.windows({"step": [0, 1]})[1]
    assert ds.windows({"note": [0, 1]})[1]["note"] == [None, None]
