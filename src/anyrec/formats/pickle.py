"""A file that is one pickle, as InsightFace's verification sets (`lfw.bin` and the like) are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyrec.codecs import unpickle
from anyrec.errors import DataError, FormatError, with_location
from anyrec.formats.array_source import as_file
from anyrec.formats.base import Format, RepairRequest, Salvage
from anyrec.formats.dialect import Container, Dialect, Evidence, Strength
from anyrec.schema import Array, Column, Columns, DecodeOptions, Field, Options, Picture
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, SourceInfo
from anyrec.storage.file import File
from anyrec.storage.naming import Naming
from anyrec.threads import Pool

SIDES = ("image_a", "image_b")


class _PairSource(Source):
    def __init__(self, name: str, images: list[bytes], same: Array) -> None:
        self._name = name
        self._images = images
        self._same = same
        self.schema = {**dict.fromkeys(SIDES, Field("picture")), "same": Field("number", "bool")}
        self.info = SourceInfo(hints=DialectHints(decoding=dict.fromkeys(SIDES, DecodeOptions("RGB"))))

    def __len__(self) -> int:
        return len(self._same)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None:
            fields = list(self.schema)
        return {name: self._values(name, positions) for name in fields}

    def _values(self, name: str, positions: Array) -> Column:
        if name not in SIDES:
            return self._same[positions]
        side = SIDES.index(name)
        return [Picture(self._images[2 * position + side]) for position in positions]

    def location(self, position: int) -> str:
        return f"{self._name}, pair {position}"


class PairsDialect(Dialect):
    """A list of image files, two for each pair, and a list of flags that say which pairs show one person."""

    name = "pairs"

    def detect(self, container: Any) -> Evidence:
        return Evidence(Strength.FALLBACK, "a pickle in a .bin file")

    def open(self, container: Any, options: Options) -> Source:
        file = container.file
        try:
            value = unpickle.loads(file.read(), options.allow)
        except DataError as error:
            raise with_location(error, file.name) from None
        match value:
            case [[*images], list() | np.ndarray() as same] if len(images) == 2 * len(same):
                if all(isinstance(image, bytes | np.ndarray) for image in images):
                    return _PairSource(file.name, list(map(as_file, images)), np.array(same, bool))
        raise FormatError(f"{file.name} is a pickle, but not of (images, same) with two images for each flag")


class Pickle(Container):
    """A pickle has no parts, so its dialect reads it whole."""

    format = "pickle"


class PickleFormat(Format[Pickle]):
    """Pickles in `.bin` files. That suffix has many uses, so folders are not searched for them."""

    name = Pickle.format
    naming = Naming()

    def has_signature(self, start: bytes) -> bool:
        return False

    def may_be(self, file: File, start: bytes) -> bool:
        return file.name.endswith(".bin") and start.startswith((b"\x80", b"("))

    def open(self, file: File) -> Pickle:
        return Pickle(file)

    def dialects(self) -> Sequence[Dialect]:
        return [PairsDialect()]

    def salvage(self, file: File, request: RepairRequest) -> Salvage:
        raise FormatError(f"{file.name} is one pickle, of which no part can be saved")
