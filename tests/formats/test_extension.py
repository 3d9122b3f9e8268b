"""Dialects and formats that other packages add."""

import doctest
import json
import multiprocessing
import re
import subprocess
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import anyrec
from tests import toy_format
from tests.helpers import ROOT, flip_bit, picture_file, pixels, python, write_lmdb

PLUGIN = """
import anyrec

class Shout(anyrec.Dialect):
    name, formats = "shout", ("lmdb",)

    def detect(self, records):
        return anyrec.Evidence(anyrec.Strength.MARKED, "it shouts") if "!" in records else None

    def open(self, records, options):
        return anyrec.RecordSource(records, lambda record: {"text": record.decode().upper()}, records.keys.find("a"))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a module and its entry points known to new processes."""

    def install(name, code, entry_points):
        site = tmp_path / "site"
        info = site / f"{name}-1.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (site / f"{name}.py").write_text(code)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(entry_points)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    return install


def test_a_dialect_arrives_by_entry_point(tmp_path, install):
    install("shout", PLUGIN, "[anyrec.dialects]\nshout = shout:Shout\nbroken = absent:Nothing\nodd = json:loads\n")
    path = write_lmdb(tmp_path / "a.lmdb", {b"!": b"", b"a": b"hi"})
    assert (
        python("import anyrec, sys; ds = anyrec.open(sys.argv[1]); print(ds.dialect, *ds)", path)
        == "shout {'text': 'HI'}\n"
    )


def test_a_dialects_own_failure_names_the_record(tmp_path):
    exec(PLUGIN, plugin := {})
    ds = anyrec.open(write_lmdb(tmp_path / "a.lmdb", {b"a": b"\xff"}), dialect=plugin["Shout"]())
    with pytest.raises(anyrec.DataError, match="key 'a'.*UnicodeDecodeError"):
        ds[0]


TOY = Path(toy_format.__file__).read_text()
TOY_ENTRY = "[anyrec.formats]\ntoy = toy:ToyFormat\n"


@pytest.fixture
def toys(tmp_path, install):
    """A folder of two toy files. Sample i has the key `ki`, the label i and the image of seed i."""
    install("toy", TOY, TOY_ENTRY)
    folder = tmp_path / "toys"
    folder.mkdir()
    for name, numbers in {"0.toy": range(6), "1.toy": range(6, 10)}.items():
        parts = [toy_format.SIGNATURE]
        for number in numbers:
            key = b"k%d" % number
            body = bytes([number]) + picture_file(number)
            parts += [toy_format.HEADER.pack(len(key), len(body), zlib.crc32(body)), key, body]
        (folder / name).write_bytes(b"".join(parts))
    return folder


def run(*arguments, status=0):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == status, done.stderr
    return done


def report(*arguments, status=0):
    return json.loads(run("-m", "anyrec", *arguments, "--json", status=status).stdout)


def assert_holds(ds, numbers):
    assert list(ds.keys) == [f"k{number}" for number in numbers]
    for sample, number in zip(ds, numbers, strict=True):
        assert sample["label"] == number
        assert np.array_equal(sample["image"], pixels(number))


def use_toys(folder):
    """Runs in a process that has the format installed."""
    ds = anyrec.open(f"{folder}/0.toy")
    assert (ds.format, ds.dialect) == ("toy", "labelled")
    assert_holds(ds, range(6))
    assert ds.by_key("k4")["label"] == 4
    assert_holds(anyrec.open(folder), range(10))
    assert_holds(anyrec.open(f"{folder}/1*.toy"), range(6, 10))
    assert_holds(anyrec.open(folder, cache=True), range(10))

    batches = list(anyrec.Loader(anyrec.open(folder), 4, shuffle=True))
    labels = np.concatenate([batch["label"] for batch in batches]).tolist()
    assert sorted(labels) == list(range(10)) != labels
    assert np.array_equal(np.concatenate([batch["image"] for batch in batches]), list(map(pixels, labels)))

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        worker.submit(assert_holds, anyrec.open(folder).select([7, 2]), [7, 2]).result()


def test_a_toy_format_opens_loads_caches_and_reaches_workers(toys):
    done = run("-c", "import sys, tests.formats.test_extension as test; test.use_toys(sys.argv[1])", toys)
    assert not done.stderr


def test_the_commands_handle_a_toy_format(toys, tmp_path):
    info = report("info", toys)
    assert (info["format"], info["dialect"], info["evidence"]) == ("toy", "labelled", "all toys are alike")
    assert (info["count"], info["first"]["key"]) == (10, "k0")
    verified = report("verify", toys)
    assert (verified["ok"], verified["checked"]) == (True, 10)
    report("convert", toys, tmp_path / "copy.lmdb")
    assert_holds(anyrec.open(tmp_path / "copy.lmdb"), range(10))


def test_a_damaged_toy_is_verified_and_repaired(toys, tmp_path):
    path = toys / "0.toy"
    flip_bit(path, path.read_bytes().index(picture_file(2)) + 50)
    path.write_bytes(path.read_bytes()[:-10])
    cut, flipped = report("verify", path, status=1)["findings"]
    assert "is cut short" in cut["problem"]
    assert flipped["key"] == "k2"
    assert report("repair", path, tmp_path / "saved.rec")["lost"] == ["key 'k2'"]
    assert_holds(anyrec.open(tmp_path / "saved.rec"), [0, 1, 3, 4])


def test_a_toys_cache_lasts_until_its_version_changes(toys, install, tmp_path):
    cache = tmp_path / "samples"

    def first_label():
        code = "import anyrec, sys; print(anyrec.open(sys.argv[1], cache=sys.argv[2])[0]['label'])"
        return int(python(code, toys / "0.toy", cache))

    assert first_label() == 0
    built = sorted(cache.rglob("*"))
    assert first_label() == 0
    assert sorted(cache.rglob("*")) == built
    changed = TOY.replace("        return body\n", "        return b'\\7' + body[1:]\n")
    install("toy", changed.replace("version = 1", "version = 2"), TOY_ENTRY)
    assert first_label() == 7


def test_the_format_in_the_docstring_works_as_a_plugin(tmp_path, install):
    code = doctest.script_from_examples(anyrec.Format.__doc__)
    install("lines", f"import anyrec\n{code}", "[anyrec.formats]\nlines = lines:LinesFormat\n")
    path = tmp_path / "a.lines"
    path.write_text("#lines\nfive\nsix\n")
    shown = python("import anyrec, sys; ds = anyrec.open(sys.argv[1]); print(*ds.keys, *ds)", path)
    assert shown == "0 1 {'text': 'five'} {'text': 'six'}\n"


def test_a_plugin_cannot_replace_what_is_built_in(tmp_path, install):
    install("shout", PLUGIN.replace('"shout"', '"raw"'), "[anyrec.dialects]\nshout = shout:Shout\n")
    install("toy", TOY.replace('"toy"', '"lmdb"'), TOY_ENTRY)
    path = write_lmdb(tmp_path / "a.lmdb", {b"!": b"", b"a": b"hi"})
    done = run("-c", "import anyrec, sys; print(anyrec.open(sys.argv[1:])[1])", path, path)
    assert done.stdout == "{'data': b'hi'}\n"
    assert re.findall(r"plugin (\S+) is ignored", done.stderr) == ["toy:ToyFormat", "shout:Shout"]


def test_each_pattern_for_archives_has_its_own_flags_and_groups():
    naming = anyrec.Naming(suffixes=("toy",), archives=(r"(?i).*\.box", r"(\d)-\1"))
    assert list(filter(naming.is_data, ["a.BOX", "a.toy", "1-1", "1-2", "a.txt"])) == ["a.BOX", "a.toy", "1-1"]
