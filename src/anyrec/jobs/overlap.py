"""Finds where a job's destination meets its sources, or what an earlier run left there."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from anyrec.errors import ExistsError, UsageError
from anyrec.formats.registry import manifest_at, naming, sink_for
from anyrec.jobs import upload
from anyrec.jobs.inputs import OpenSpec
from anyrec.jobs.plan import OutputPlan, plain_location
from anyrec.metadata import Manifest
from anyrec.redaction import url_name
from anyrec.sources.facts import Origin
from anyrec.storage.file import File
from anyrec.storage.local import absolute
from anyrec.storage.paths import is_same_entry
from anyrec.storage.urls import is_url


def is_within(location: str | Path, place: str | Path) -> bool:
    """Tell whether replacing the file or folder `place` changes what is at `location`, however they are spelled."""
    location = plain_location(str(location))
    place = plain_location(str(place))
    if is_url(location) or is_url(place):
        return _object_key(location).startswith(_object_key(place))
    path = Path(absolute(location))
    real = Path(os.path.realpath(path))
    # Only a link at `place` is replaced, so it is not followed.
    entry = _entry(Path(absolute(place)))
    links = [_entry(step) for step in (path, *path.parents) if step.name.casefold() == entry.name.casefold()]
    return any(is_same_entry(step, entry) for step in (real, *real.parents, *links))


def _entry(path: Path) -> Path:
    """Return the real path of a folder's entry, which may itself be a link."""
    return Path(os.path.realpath(path.parent), path.name)


def _object_key(url: str) -> str:
    last_link = url_name(url).rpartition("::")[2]
    return last_link.replace("s3a://", "s3://").replace("gcs://", "gs://").rstrip("/") + "/"


class Overlap:
    """The sources of a conversion, seen from the datasets that it writes."""

    def __init__(self, inputs: OpenSpec, datasets: Sequence[str]) -> None:
        self._inputs = inputs
        self._datasets = datasets
        self._files = {location: inputs.files_at(location) for location in inputs.locations}
        files = [file for found in self._files.values() for file in found]
        self._kept = [file for file in files if not self._is_replaced(file)]
        self.is_in_place = len(self._kept) < len(files)

    def _is_replaced(self, file: File) -> bool:
        return any(is_within(file.location, dataset) for dataset in self._datasets)

    def lasting_inputs(self) -> object:
        """Describe the inputs, less the content of those that are replaced."""
        names = tuple(map(url_name, self._inputs.locations))
        exclusions = self._inputs.exclusions
        if exclusions is not None:
            exclusions = exclusions._replace(name="")  # the same list must not be applied again from another path
        versions = [(file.name, file.version) for file in self._kept]
        return replace(self._inputs, locations=names, exclusions=exclusions), versions

    def check(self, origins: Sequence[Origin], written: Sequence[str]) -> None:
        """Refuse to harm a source, unless it is replaced as a whole. `written` are the datasets and their sidecars."""
        for location, files in self._files.items():
            replaced = list(filter(self._is_replaced, files))
            if 0 < len(replaced) < len(files):
                raise UsageError(
                    f"the source {url_name(location)} takes in the destination, {replaced[0].name}, among other "
                    "files. Name a destination outside it, or list the sources one by one"
                )
        kept = [origin for origin in origins if not self._is_replaced(origin.data)]
        needed = [sidecar.location for origin in kept for sidecar in origin.files[1:]]
        if self._inputs.exclusions and os.path.isabs(self._inputs.exclusions.name):
            needed.append(self._inputs.exclusions.name)
        for location in needed:
            if any(is_within(location, place) for place in written):
                raise UsageError(
                    f"{url_name(location)} belongs to the sources, and would be replaced; "
                    "name a destination in another folder"
                )


def check_no_older_split(plan: OutputPlan, sources: Sequence[str]) -> None:
    """Refuse to write splits beside one from an earlier run, which would pass for new and share their samples.

    It may be the only copy of its samples, so it is not removed. `sources` are the data files that are read.
    """
    older = _older_splits(plan)
    written = list(map(plan.location, plan.datasets))
    is_in_place = _any_within(sources, written)
    splits_a_split = bool(sources) and all(_any_within([source], [*written, *older]) for source in sources)
    for split in older:
        is_source = _any_within(sources, [split])
        if splits_a_split and not (is_source and is_in_place):
            continue  # one split is divided further, so the others share nothing with its parts
        raise ExistsError(
            f"{url_name(split)} is from an earlier --split of this destination, and would pass for one of the new "
            "splits, with which it may share samples. Move or delete it, or name another destination"
        )


def unused_sidecars(plan: OutputPlan) -> list[str]:
    """Return the shared sidecars that anyrec wrote with the old dataset, and that none needs once it is replaced."""
    name = plan.datasets[0]
    manifest = manifest_at(plan.location(name))
    if manifest is None or manifest.shard or manifest.is_native:
        return []
    others = set(neighbours(plan)) - set(plan.datasets)
    suffix = os.path.splitext(name)[1].lower()
    if any(other.lower().endswith(suffix) for other in others):
        return []
    try:
        old = sink_for(name, manifest.dialect).names(name)
    except UsageError:  # the old dataset is not of the format that its name says
        return []
    shared = others.intersection(old, naming().shared_sidecars)
    return [plan.location(sidecar) for sidecar in shared if sidecar not in plan.names]


def _older_splits(plan: OutputPlan) -> list[str]:
    stem, suffix = os.path.splitext(plan.name)
    older = []
    for name in sorted(set(neighbours(plan)) - set(plan.datasets)):
        if name.startswith(f"{stem}_") and name.endswith(suffix):
            manifest = manifest_at(plan.location(name)) or Manifest()
            if manifest.split == plan.name:
                older.append(plan.location(name))
    return older


def neighbours(plan: OutputPlan) -> list[str]:
    """Return the names of all that lies in the destination's folder."""
    if is_url(plan.destination):
        return upload.names_in(plan.folder)
    if os.path.isdir(plan.folder):
        return os.listdir(plan.folder)
    return []


def _any_within(locations: Sequence[str], places: Sequence[str]) -> bool:
    return any(is_within(location, place) for location in locations for place in places)
