"""What became of a job's shards, as their writers or their manifests say."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from anyrec.errors import DataError, NotFoundError, wrap_os_errors
from anyrec.formats.manifests import manifest_at
from anyrec.formats.registry import one_file
from anyrec.layouts.names import role_by_name
from anyrec.metadata.manifest import FieldMeta, Manifest
from anyrec.redaction import url_name
from anyrec.storage.durable import replacing
from anyrec.tools.output.plan import OutputShard, empty_shard_name


class ShardResult(NamedTuple):
    """How many samples a shard holds, and why others were left out."""

    samples: int
    skipped: list[str]


def result_from_manifest(manifest: Manifest, name: str) -> ShardResult:
    """Return the result of a shard that an earlier run finished."""
    skipped = []
    if manifest.skipped:
        skipped.append(f"{manifest.skipped} samples of {name}, in an earlier run")
    return ShardResult(manifest.count, skipped)


def skipped_in(results: Sequence[ShardResult]) -> list[str]:
    """Return the messages of all samples that these shards left out."""
    return [message for result in results for message in result.skipped]


def mark_empty_shard(shard: Path, manifest: Manifest) -> None:
    """Leave a manifest in the place of a shard whose samples were all skipped."""
    with wrap_os_errors(shard), replacing(shard.with_name(empty_shard_name(shard.name))) as stream:
        stream.write(manifest.dump())


def shard_manifest(location: str) -> Manifest | None:
    """Return the manifest of a dataset or shard, be it an empty one, or None if there is none."""
    if os.path.isfile(os.path.dirname(location)):  # a single dataset where the shards' folder would be
        return None
    manifest = manifest_at(location)
    if manifest is not None:
        return manifest
    try:
        note = one_file(empty_shard_name(location))
        return Manifest.parse(note.read(), note.name)
    except (NotFoundError, ValueError):
        return None


def nothing_left(dataset: str, skipped: Sequence[str]) -> DataError:
    """Return the error for a dataset or split whose samples were all skipped."""
    example = ""
    if skipped:
        example = f", such as {skipped[0]}"
    return DataError(f"no samples were written to {url_name(dataset)}: all were skipped{example}; mend the sources")


def fields_to_widen(manifests: Mapping[OutputShard, Manifest]) -> dict[OutputShard, set[str]]:
    """Find the image fields that hold one mode in a shard's split, but several in all splits together.

    They must be read as RGB, as they would be from one dataset. Shards of one split agree when they are opened.
    """
    images = []
    for shard, manifest in manifests.items():
        images += [(shard, entry) for entry in manifest.fields if _can_be_widened(entry)]
    modes: defaultdict[str, set[str]] = defaultdict(set)
    modes_in_split: defaultdict[tuple[int, str], set[str]] = defaultdict(set)
    for shard, entry in images:
        modes[entry.name].update(entry.modes)
        modes_in_split[shard.split, entry.name].update(entry.modes)
    narrow = defaultdict(set)
    for shard, entry in images:
        name = entry.name
        own_modes = modes_in_split[shard.split, name]
        if len(modes[name]) > 1 and len(own_modes) == 1 and own_modes != {"RGB"}:
            narrow[shard].add(name)
    return dict(narrow)


def _can_be_widened(entry: FieldMeta) -> bool:
    return entry.kind == "picture" and (entry.as_field().role or role_by_name(entry.name, entry.as_field())) != "mask"
