"""The options of `pack` and `convert` that decide what is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anyrec.codecs.images import ENCODINGS
from anyrec.tools import arguments
from anyrec.tools.output.recode import Recoding

MAX_QUALITY = 100


@dataclass(frozen=True)
class WriteOptions:
    """The options that decide what is written. A run resumes only under the same ones."""

    dialect: str | None = None
    recoding: Recoding = field(default_factory=Recoding)
    shuffle: bool = False
    seed: int = 0
    splits: Mapping[str, float] = field(default_factory=dict)
    shards: int | None = None
    renumber: bool = False
    skip_errors: bool = False


def write_options(given: Mapping[str, Any], shards: int | None) -> WriteOptions:
    """Return what is written, from the arguments of either function."""
    encoding = given["encoding"]
    if isinstance(encoding, str):
        encoding = encoding.lower().lstrip(".").replace("jpeg", "jpg")
    arguments.check_choice("encoding", encoding, (None, *ENCODINGS))
    arguments.check_choice("color", given["color"], (None, "RGB", "L"))
    recoding = Recoding(
        resize=arguments.count("resize", given["resize"]),
        center_crop=bool(given["center_crop"]),
        quality=arguments.count("quality", given["quality"], MAX_QUALITY),
        encoding=encoding,
        color=given["color"],
        independent=arguments.names("independent", given["independent"]),
    )
    return WriteOptions(
        dialect=given["dialect"],
        recoding=recoding,
        shuffle=bool(given["shuffle"]),
        seed=arguments.whole_number("seed", given["seed"]),
        splits=arguments.shares(arguments.split_or_shares(given["split"])[1]),
        shards=shards,
        renumber=bool(given["renumber"]),
        skip_errors=arguments.skips_errors(given["on_error"]),
    )
