import pytest

import anyrec
from tests.helpers import python, write_lmdb

PLUGIN = """
import anyrec

class Shout(anyrec.Dialect):
    name, formats = "shout", ("lmdb",)

    def detect(self, records):
        return anyrec.Evidence(anyrec.Strength.MARKED, "it shouts") if "!" in records else None

    def open(self, records, options):
        return anyrec.RecordSource(records, lambda record: {"text": record.decode().upper()}, records.keys.find("a"))
"""


def test_a_dialect_arrives_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "shout.py").write_text(PLUGIN)
    (info := tmp_path / "shout-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: shout\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[anyrec.dialects]\nshout = shout:Shout\nbroken = absent:Nothing\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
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
