"""Scene-text recognition sets: CRNN, PARSeq, PaddleOCR, MMOCR and TextZoom."""

import json

from anyrec.containers.lmdb import Lmdb
from anyrec.dialects.base import Dialect, Evidence, Strength
from anyrec.dialects.lmdb_order import ascii_count, numbered_rows
from anyrec.errors import DataError
from anyrec.schema import Field, Options, Picture
from anyrec.sources.base import Source
from anyrec.sources.records import Part, PartsSource

PICTURES = ("image", "image_hr", "image_lr")


def _text_in_json(label: bytes) -> str:
    return str(json.loads(label)["text"])


def _is_json(label: bytes) -> bool:
    try:
        return label.startswith(b"{") and {"filename", "text"} <= json.loads(label).keys()
    except (ValueError, RecursionError):
        return False


def _present(db: Lmdb) -> list[str]:
    return [name for name in (*PICTURES, "label") if any(f"{name}-{n:09d}" in db for n in (0, 1, 2))]


class SceneText(Dialect):
    name = "scene_text"
    formats = ("lmdb",)

    def detect(self, container: Lmdb) -> Evidence | None:
        names = _present(container)
        if names and ascii_count(container, "num-samples") is not None:
            return Evidence(Strength.MARKED, f"num-samples, and numbered {' and '.join(names)} keys")
        return Evidence(Strength.FITS, "numbered image and label keys, without a count") if len(names) > 1 else None

    def open(self, container: Lmdb, options: Options) -> Source:
        if not (names := _present(container)):
            raise DataError(f"{container.file.name} has no image-000000001 or label-000000001; try without dialect=")
        count = ascii_count(container, "num-samples")
        first = 0 if f"{names[0]}-000000000" in container else 1  # some copies of the writer count from 0
        numbers = range(first, first + (len(container) // len(names) if count is None else count))
        parts = {}
        for name in names:
            rows = numbered_rows(container, name.encode() + b"-%09d", numbers)
            if name == "label":
                is_json = _is_json(container.get(f"label-{first:09d}") or b"")
                parts["text"] = Part(Field("text"), rows, _text_in_json if is_json else bytes.decode)
            else:
                parts[name] = Part(Field("picture"), rows, Picture)
        return PartsSource(container, parts, mode="RGB")
