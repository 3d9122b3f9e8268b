"""Checks the arguments that `pack` and `convert` share."""

from collections.abc import Mapping
from typing import Any

from anyrec.codecs.images import ENCODINGS
from anyrec.tools import arguments
from anyrec.tools.output.options import WriteOptions
from anyrec.tools.output.recode import Recoding

MAX_QUALITY = 100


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
