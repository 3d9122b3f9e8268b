"""Paths, keys and saved states are the same on all systems, and no name leads out of its folder."""

import io
import json
import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import anyrec
from anyrec.storage.urls import local_path
from tests.helpers import picture_file, sha
from tests.layout_files import calls

pytestmark = pytest.mark.portable
only_windows = pytest.mark.skipif(os.name != "nt", reason="needs Windows")

# The separator sorts between "-" and "0" as a slash, and after both as a backslash.
NAMES = [f"{folder}/{stem}.ppm" for folder in ("cat", "cat-2", "cat0", "Dog", "猫") for stem in ("a", "B", "10", "9")]
PINNED = {
    "pets": "ff21d6b6519f5039",
    "pets.zip": "140b056158298980",
    "pets.tar": "378d47c37b9ba62d",
    "shards": "61427b5624ff6ebd",
    "shards/*.tar": "61427b5624ff6ebd",
    "list.csv": "fd1a31b924cd0ab8",
}


def ppm(number):
    """Its bytes depend on no library, and hold those that Windows' text mode changes."""
    return b"P6 2 1 255\n\r\n\x1a" + bytes([number] * 3)


def write_tar(path, files):
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@pytest.fixture
def root(tmp_path):
    files = {name: ppm(number) for number, name in enumerate(NAMES)}
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3
            archive.writestr(member, data)
        archive.extractall(tmp_path / "pets")
    write_tar(tmp_path / "pets.tar", files)
    (tmp_path / "shards").mkdir()
    for number in range(11):
        write_tar(tmp_path / f"shards/part-{number}.tar", {f"{number}.ppm": ppm(number), f"{number}.cls": b"1"})
    rows = "".join(f"pets\\{name},{number}\r\n".replace("/", "\\") for number, name in enumerate(NAMES))
    (tmp_path / "list.csv").write_bytes(f"path,label\r\n{rows}".encode())
    return tmp_path


def described(dataset):
    loader = anyrec.Loader(dataset, batch_size=3, shuffle=True, seed=1)
    batches = iter(loader)
    first = next(batches)
    state = loader.state_dict()
    order = [batch["image"].tolist() for batch in (first, *batches)]
    return sha(json.dumps([list(dataset.keys), dataset.classes, order, state], sort_keys=True).encode())[:16]


@pytest.mark.parametrize("name", PINNED)
def test_keys_orders_and_states_are_those_of_linux(root, name):
    assert described(anyrec.open(root / name)) == PINNED[name]


@pytest.mark.parametrize("name", ["pets", "pets.tar", "shards/*.tar"])
def test_each_spelling_of_a_path_gives_the_same(root, name, monkeypatch):
    monkeypatch.chdir(root / "shards")
    monkeypatch.setenv("HOME", str(root))
    monkeypatch.setenv("USERPROFILE", str(root))
    path = root / name
    url = f"{root.as_uri()}/{name}"
    for location in (str(path), path.as_posix(), url, Path(url), f"file://{path}", Path("..", name), Path("~", name)):
        assert described(anyrec.open(location)) == PINNED[name], location


@only_windows
def test_a_drive_and_the_long_prefix_are_no_url_or_glob(root):
    for location in (rf"\\?\{root}\shards\*.tar", f"{root.as_posix()}/shards/*.tar".replace(":/", "://")):
        assert described(anyrec.open(location)) == PINNED["shards"]


@only_windows
def test_the_host_in_a_file_url_is_that_of_a_share():
    for url in ("file://host/share/a", "file:////host/share/a"):
        assert local_path(url) == Path(r"\\host\share\a")


def test_a_listed_name_that_no_file_can_have_is_one_bad_sample(root):
    (root / "list.csv").write_text("path\npets/cat/a.ppm\npets/cat/a?.ppm\n")
    with pytest.raises(anyrec.DataError, match="line 3"):
        anyrec.open(root / "list.csv")[1]


def test_letter_case_counts_in_a_glob(root):
    write_tar(root / "shards/PART-11.tar", {"11.ppm": ppm(11), "11.cls": b"1"})
    assert len(anyrec.open(root / "shards/part-*.tar")) == 11


@pytest.mark.parametrize("name", ["pets", "pets.zip"])
def test_a_pattern_may_have_backslashes(root, name):
    wanted = described(anyrec.open(root / name, pattern="{label}/{key}.ppm"))
    assert described(anyrec.open(root / name, pattern=r"{label}\{key}.ppm")) == wanted


def test_a_table_is_found_by_a_native_path(root):
    (root / "tables").mkdir()
    (root / "tables/ages.csv").write_bytes("path,age\r\n猫\\a.ppm,3\r\nDog\\9.ppm,5\r\n".encode())
    for table in (root / "tables/ages.csv", Path("tables/ages.csv")):
        for name in ("pets", "pets.tar"):
            assert list(anyrec.open(root / name, table=table).column("age")) == [3, 5]


def test_partitions_are_columns(tmp_path):
    arrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    parquet.write_to_dataset(arrow.table({"x": [1, 2], "year": [2020, 2021]}), tmp_path / "t", ["year"])
    for location in (tmp_path / "t", tmp_path / "t/*/*.parquet"):
        assert list(anyrec.open(location).column("year")) == [2020, 2021]


def test_companions_are_found_by_their_paths(root):
    for name in NAMES:
        (root / "notes" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "notes" / name).with_suffix(".txt").write_bytes(name.encode())
    anyrec.pack(root / "pets", root / "out.tar", with_={"note": root / "notes"})
    assert {sample["note"].decode() for sample in anyrec.open(root / "out.tar")} == set(NAMES)


def linking(folder, name, kind):
    """Write `data/main.h5`, which refers to `name`, and the files that it may mean."""
    (folder / "data/sub").mkdir(parents=True)
    for path in ("secret.h5", "data/sub/part.h5", "data/moved.h5"):
        with h5py.File(folder / path, "w") as file:
            file["x"] = np.arange(3)
    name = name.format(folder=folder, drive=folder.drive)
    with h5py.File(folder / "data/main.h5", "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(name, "x")
        else:
            layout = h5py.VirtualLayout((3,), "i8")
            layout[:] = h5py.VirtualSource(name, "x", (3,))
            file.create_virtual_dataset("x", layout)
    return folder / "data/main.h5"


@pytest.mark.parametrize("kind", ["link", "virtual"])
@pytest.mark.parametrize("name", [r"..\secret.h5", r"sub\..\..\secret.h5", "{folder}/secret.h5", r"{folder}\secret.h5"])
def test_hdf5_reads_nothing_outside_its_folder(tmp_path, name, kind):
    with pytest.raises(anyrec.FormatError, match="only files in its own folder"):
        anyrec.arrays(linking(tmp_path, name, kind))["x"][:]


@only_windows
@pytest.mark.parametrize("name", ["{drive}secret.h5", "./{folder}/secret.h5"])
def test_hdf5_follows_no_drive_in_a_relative_name(tmp_path, name):
    with pytest.raises(anyrec.FormatError, match="only files in its own folder"):
        anyrec.arrays(linking(tmp_path, name, "link"))["x"][:]


@pytest.mark.parametrize("kind", ["link", "virtual"])
@pytest.mark.parametrize("name", [r"sub\part.h5", "{folder}/data/sub/part.h5", r"Q:\old\moved.h5", "/old/moved.h5"])
def test_hdf5_follows_the_links_of_any_system(tmp_path, name, kind):
    assert anyrec.arrays(linking(tmp_path, name, kind))["x"][:].tolist() == [0, 1, 2]


AWKWARD = {
    "outside": [r"..\..\up.png", "../up.png", r"\root.png", "C:drive.png", "a/.. /.. /up.png"],
    "streams": ["a.png:stream.png", "a.png", 'b<>"|?*\t.png'],
    "devices": ["NUL/a.png", "com1.png", "aux/a.png", "CON .png", "conin$.png"],
    "endings": ["a./b.png", "a /b.png", "a/b.png", "c" * 300 + ".abcdef. g"],
    "case of files": ["a.png", "A.png", "SAMPLES.CSV/a.png"],
    "case of folders": ["cat/a.png", "Cat/b.png"],
    "accents": ["\u00e9/a.png", "e\u0301/b.png"],
    "file and folder": ["a.png/b.png", "a.png", "c.png", "c.png/d.png"],
    "bytes": [b"\xff.png", b"\xfe.png"],
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_extracted_files_stay_inside_and_keep_their_keys(tmp_path, kind):
    files = {key: picture_file(number) for number, key in enumerate(AWKWARD[kind])}
    with anyrec.Writer(tmp_path / "in.rec") as writer:
        for key, data in files.items():
            writer.write({"image": data}, key=key)
    folder = tmp_path / "a/b/out"
    report = anyrec.extract(tmp_path / "in.rec", folder)
    pictures = [path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes() in files.values()]
    assert [folder in path.parents for path in pictures] == [True] * len(files)
    if report.table:
        anyrec.pack(folder / report.table, tmp_path / "again.rec")
    else:
        anyrec.pack(folder, tmp_path / "again.rec", pattern="{key}")
    again = anyrec.open(tmp_path / "again.rec", mode="encoded")
    assert {key: again[at]["image"] for at, key in enumerate(again.keys)} == files


def test_another_spelling_of_the_source_is_no_destination(root):
    if not (root / "PETS.TAR").exists():
        pytest.skip("letter case counts on this disk")
    with pytest.raises(anyrec.UsageError, match="is the source"):
        anyrec.pack(root / "pets.tar", root / "PETS.TAR", overwrite=True)
    with pytest.raises(anyrec.UsageError, match="takes in the destination"):
        anyrec.convert(root / "shards/*.tar", root / "SHARDS/Part-1.tar", overwrite=True)


@pytest.fixture
def two_splits(tmp_path):
    folder = tmp_path / "R&D (new)"
    folder.mkdir()
    for name in ("train-0", "train-1", "test-0"):
        write_tar(folder / f"{name}.tar", {f"{name}.ppm": ppm(0), f"{name}.cls": b"1"})
    return folder


def test_the_call_in_a_refusal_can_be_pasted(two_splits):
    with pytest.raises(anyrec.Error) as caught:
        anyrec.open(two_splits)
    assert len(eval(calls(caught.value)[0])) == 2


@pytest.mark.slow
def test_the_command_in_a_refusal_can_be_pasted(two_splits):
    refusal = subprocess.run([sys.executable, "-m", "anyrec", "info", two_splits], capture_output=True, text=True)
    command = next(line for line in refusal.stderr.splitlines() if line.startswith("  anyrec info"))
    result = subprocess.run(f'"{sys.executable}" -m {command} --json', shell=True, capture_output=True, check=True)
    assert json.loads(result.stdout)["count"] == 2
