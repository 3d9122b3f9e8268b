"""Windows of steps: anyrec against each dataset's own reader. Needs `the_well`, `robomimic` and `datasets`."""

import contextlib
import io
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import datasets
import h5py
import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from robomimic.utils import obs_utils
from robomimic.utils.dataset import SequenceDataset
from the_well.data import WellDataset

import anyrec
from anyrec.torch import Loader

TURNS = 5
rng = np.random.default_rng(0)


def pictures(*shape):
    return rng.integers(0, 256, (*shape, 3), np.uint8)


def make_well(folder):
    """Has the sizes of turbulent_radiative_layer_2D."""
    with h5py.File(folder / "layer.hdf5", "w") as file:
        file.attrs.update(dataset_name="layer", grid_type="cartesian", n_spatial_dims=2, n_trajectories=4)
        file.create_group("boundary_conditions")
        file.create_group("dimensions").attrs["spatial_dims"] = ["x", "y"]
        for name, side in {"time": 60, "x": 128, "y": 384}.items():
            file[f"dimensions/{name}"] = np.arange(side, dtype="f")
            file[f"dimensions/{name}"].attrs.update(sample_varying=False, time_varying=False)
        groups = {"scalars": [], "t0_fields": ["density", "pressure"], "t1_fields": ["velocity"], "t2_fields": []}
        for group, names in groups.items():
            file.create_group(group).attrs["field_names"] = names
            for name in names:
                file[group][name] = rng.random((4, 60, 128, 384, *[2] * (name == "velocity")), "f")
                file[group][name].attrs.update(dim_varying=[True, True], sample_varying=True, time_varying=True)


def well(folder):
    theirs = WellDataset(str(folder), n_steps_input=4, n_steps_output=1, return_grid=False, boundary_return_type=None)
    ds = anyrec.open(folder / "layer.hdf5", fields=["t0_fields", "t1_fields"])
    names = list(ds.schema)
    ds = ds.windows(dict.fromkeys(names, range(5)))
    ds = ds.filter(lambda columns: ~columns[f"{names[0]}_padding"].any(axis=1))

    def pairs(ours, other):
        channels = torch.cat([ours[name].reshape(*ours[name].shape[:4], -1) for name in names], -1)
        return [(channels, torch.cat([other["input_fields"], other["output_fields"]], 1))]

    return ds, theirs, pairs


def make_aloha(folder):
    for number in range(6):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            for name in ("action", "observations/qpos"):
                file[name] = rng.random((100, 14), "f")
            file.create_dataset("observations/images/top", data=pictures(100, 480, 640), chunks=(1, 480, 640, 3))


class Aloha(torch.utils.data.Dataset):
    """Opens an episode for each sample, as ACT's class does. That also makes floats of the pixels."""

    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, index):
        number, step = divmod(index, 100)
        with h5py.File(self.folder / f"episode_{number}.hdf5") as file:
            sample = {name: file[name][step] for name in ("observations/qpos", "observations/images/top")}
            rest = file["action"][step : step + 50]
        action = np.empty((50, 14), "f")
        action[: len(rest)] = rest
        action[len(rest) :] = rest[-1]
        return sample | {"action": action, "action_padding": np.arange(50) >= len(rest)}


def by_name(ours, other):
    return [(ours[name], other[name]) for name in other]


def aloha(folder):
    return anyrec.open(folder).windows({"action": range(50)}), Aloha(folder), by_name


def make_lerobot(folder):
    for number in range(50):
        vectors = {name: pa.array(list(rng.random((400, 14), "f"))) for name in ("action", "observation.state")}
        table = pa.table(vectors | {"episode_index": [number] * 400, "frame_index": range(400)})
        pq.write_table(table, folder / f"episode_{number:06d}.parquet")


class LeRobot(torch.utils.data.Dataset):
    """Asks a table of `datasets` for the step, and each column for its window, as LeRobotDataset does."""

    def __init__(self, folder, offsets):
        files = sorted(map(str, folder.glob("*.parquet")))
        table = datasets.Dataset.from_parquet(files, cache_dir=str(harness.WORK / "datasets"))
        self.table = table.with_format("numpy")  # which is quicker than LeRobot's own transform
        self.columns = {name: self.table.select_columns(name) for name in offsets}
        self.offsets = offsets

    def __getitem__(self, index):
        sample = self.table[index]
        first = index - sample["frame_index"]
        for name, offsets in self.offsets.items():
            wanted = index + np.array(offsets)
            found = wanted.clip(first, first + 399)
            sample[name] = self.columns[name][found.tolist()][name]
            sample[f"{name}_padding"] = found != wanted
        return sample


def lerobot(folder):
    offsets = {"action": range(50), "observation.state": [-1, 0]}
    return anyrec.open(folder).windows(offsets), LeRobot(folder, offsets), by_name


CAMERAS = ["agentview_image", "robot0_eye_in_hand_image"]
STATES = {"robot0_eef_pos": 3, "robot0_eef_quat": 4, "robot0_gripper_qpos": 2}


def make_robomimic(folder):
    with h5py.File(folder / "image.hdf5", "w") as file:
        for number in range(200):
            demo = file.create_group(f"data/demo_{number}")
            count = demo.attrs["num_samples"] = int(rng.integers(40, 60))
            demo.update(actions=rng.random((count, 7), "f"), rewards=rng.random(count, "f"))
            demo.update({f"obs/{name}": rng.random((count, size), "f") for name, size in STATES.items()})
            demo.update({f"obs/{name}": pictures(count, 84, 84) for name in CAMERAS})


def robomimic(folder):
    """With the cache that its image experiments use: all but the pictures is in memory."""
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": list(STATES), "rgb": CAMERAS}})
    seen = [*STATES, *CAMERAS]
    options = {"seq_length": 10, "hdf5_cache_mode": "low_dim", "load_next_obs": False}
    theirs = SequenceDataset(str(folder / "image.hdf5"), seen, ["actions", "rewards"], **options)
    names = ["actions", "rewards", *(f"obs/{name}" for name in seen)]
    ds = anyrec.open(folder / "image.hdf5", fields=names).windows(dict.fromkeys(names, range(10)))

    def pairs(ours, other):
        found = other | {f"obs/{name}": values for name, values in other["obs"].items()}
        return [(ours[name], found[name]) for name in names]

    return ds, theirs, pairs


def seconds(loader):
    start = time.process_time()
    for _ in loader:
        pass
    return time.process_time() - start


def race(title, make, readers, batch_size, count, target):
    folder = harness.WORK / "windows" / readers.__name__
    if not (folder.parent / f"{folder.name}.done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make(folder)
        (folder.parent / f"{folder.name}.done").touch()
    with contextlib.redirect_stdout(io.StringIO()):
        ds, theirs, pairs = readers(folder)
    order = np.resize(np.random.default_rng(0).permutation(len(ds)), count)
    ours = Loader(ds.select(order), batch_size, threads=1, workers=0)
    other = torch.utils.data.DataLoader(theirs, batch_size, sampler=order.tolist())
    for batches in zip(ours, other, strict=True):
        assert all(torch.equal(*pair) for pair in pairs(*batches))
    turns = [(seconds(other), seconds(ours)) for _ in range(TURNS)]
    slow, quick = (1000 * statistics.median(own) / len(order) for own in zip(*turns, strict=True))
    print(f"| {title} | {slow:.3f} | {quick:.3f} | {slow / quick:.1f}x | {target}x |", flush=True)


RACES = [
    ("five steps of the Well, against `WellDataset`", make_well, well, 8, 96, 3),
    ("ALOHA's 50 actions and a picture, against h5py", make_aloha, aloha, 8, 1200, 3),
    ("LeRobot's tables, against `datasets`", make_lerobot, lerobot, 64, 1024, 3),
    ("ten steps of robomimic with images, against `SequenceDataset`", make_robomimic, robomimic, 16, 2048, 1.5),
]

if __name__ == "__main__":
    os.environ["ANYREC_CACHE"] = str(harness.WORK / "cache")
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    print("| processor ms for a sample | theirs | anyrec | ratio | target |\n|---|---|---|---|---|")
    for arguments in RACES:
        race(*arguments)
