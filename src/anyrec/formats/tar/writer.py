"""Writes WebDataset's tar files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from anyrec.codecs.image_files import file_type
from anyrec.formats.tar.reader import BLOCK, END_BYTES, MARK, header_of
from anyrec.layouts.names import recording_role
from anyrec.metadata import Manifest
from anyrec.schema import Kind
from anyrec.writing.fields import EncodedColumn
from anyrec.writing.journal import Journal
from anyrec.writing.sink import EncodedBatch, Places, SidecarSink, Store

_USUAL = {("label", "cls"), ("text", "txt")}


class TarSink(SidecarSink):
    """Writes a member for each field. Numbers and objects are copies for other tools of what the sidecar has."""

    def __init__(self, path: Path, work: Path, journal: Journal) -> None:
        super().__init__(path, work, journal)
        self._data = journal.open_file(path)

    def inline_fields(self, kinds: Mapping[str, Kind]) -> list[str]:
        return [name for name, kind in kinds.items() if kind not in ("number", "object")]

    def prepare(self, batch: EncodedBatch, inline: Sequence[str]) -> Store:
        parts: list[bytes] = []
        size = 0
        places: dict[str, tuple[list[int], list[int]]] = {name: ([], []) for name in inline}
        for at, key in enumerate(batch.keys):
            stem = _stem(key)
            for name, column in batch.columns.items():
                kind, content = _content(name, column, at, is_inline=name in places)
                header = header_of(f"{stem}.{_suffix(name, kind)}", len(content))
                padding = bytes(-len(content) % BLOCK)
                if name in places:
                    places[name][0].append(size + len(header))
                    places[name][1].append(len(content))
                parts += header, content, padding
                size += len(header) + len(content) + len(padding)

        def store() -> dict[str, Places]:
            start = self._data.append(b"".join(parts))
            return {name: ([start + offset for offset in offsets], sizes) for name, (offsets, sizes) in places.items()}

        return store

    def finish(self, manifest: Manifest) -> None:
        if any(field.mask or field.role or field.turned for field in manifest.fields):
            self._data.append(header_of(MARK, 0))
        self._data.append(bytes(END_BYTES))
        super().finish(replace(manifest, data_bytes=self._data.size))


def _stem(key: bytes) -> str:
    """Spell a key without the dots at which WebDataset would cut it, and so that it cannot lead out of a folder."""
    stem = quote(key, safe="/ ,+=@()").replace(".", "%2E")
    if "" in stem.split("/"):
        stem = stem.replace("/", "%2F")
    if stem.startswith("__"):  # which WebDataset passes over
        return "%5F" + stem[1:]
    return stem


def _suffix(name: str, kind: str) -> str:
    spelled = quote(name, safe="", errors="surrogatepass")
    if (name, kind) in _USUAL or (name == "image" and kind not in ("bin", "npy", "txt", "json", "msgpack")):
        return kind
    if spelled == kind or spelled.endswith(f".{kind}") or (kind == "bin" and recording_role(f".{name}")):
        return spelled
    return f"{spelled}.{kind}"


def _content(name: str, column: EncodedColumn, at: int, *, is_inline: bool) -> tuple[str, bytes]:
    """Return the suffix by which WebDataset decodes a value, and its bytes."""
    value = column.values[at]
    if not is_inline:
        if name == "label" and isinstance(value, int | np.integer):
            return "cls", b"%d" % value
        try:
            return "json", json.dumps(value, default=_listed).encode()
        except (TypeError, ValueError):
            if column.data:
                return "msgpack", column.data[at]
            return "txt", str(value).encode()
    data = column.data[at]
    if isinstance(value, str):
        return "txt", data
    if isinstance(value, np.ndarray):
        return "npy", data
    return file_type(data) or "bin", data


def _listed(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuU" + "f" * (value.itemsize <= 8):
        return value.tolist()
    raise TypeError
