"""Makes the shards that anyrec wrote behave as the one dataset that they are."""

import re
from collections import defaultdict
from collections.abc import Sequence

from anyrec.errors import DataError
from anyrec.sources.opened import Opened


def check_complete(parts: Sequence[Opened]) -> None:
    """`parts` are all that a folder holds."""
    by_folder = defaultdict(list)
    for part in parts:
        if shard := part.manifest.get("shard"):
            by_folder[re.sub(r"/[^/]*(/data\.mdb)?$", "", part.origins[0].files[0].name)].append(shard)
    for folder, shards in by_folder.items():
        if len({written for _, _, written in shards}) > 1:
            raise DataError(f"{folder} mixes the shards of two runs; wait for the later one, or run it again")
        count = shards[0][1]
        if (numbers := sorted(number for number, _, _ in shards)) != list(range(count)):
            raise DataError(
                f"{folder} is incomplete: of its {count} shards, {sorted(set(range(count)) - set(numbers))[:10]} are "
                "missing, or others are there twice. Finish writing or copying it; a glob opens those that are there"
            )


def agree_on_modes(parts: Sequence[Opened]) -> None:
    """Pictures of mixed modes come as RGB, also from a shard that happens to hold only one mode."""
    fields = [(part, field) for part in parts if "shard" in part.manifest for field in part.manifest["fields"]]
    modes = defaultdict(set)
    for part, field in fields:
        modes[part.manifest["shard"][2], field["name"]].update(field["modes"])
    for part, field in fields:
        if len(modes[part.manifest["shard"][2], field["name"]]) > 1:
            part.widen(field["name"])
