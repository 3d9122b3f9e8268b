"""Reads records that are `tf.train.Example` or `SequenceExample` messages."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from anyrec.codecs.protobuf import example
from anyrec.errors import DataError, FormatError
from anyrec.formats.dialect import Dialect, Evidence, Strength, mostly
from anyrec.formats.members import role_of_pictures, usual_mode
from anyrec.formats.record_sources import RecordsBase
from anyrec.formats.tfrecord.features import Description, Feature, Use
from anyrec.formats.tfrecord.format import TfRecord
from anyrec.schema import Array, Columns, DecodeOptions, Options, columns_of, evenly_spaced
from anyrec.sources.base import Fields, Source
from anyrec.sources.facts import DialectHints, SourceInfo, is_named_by
from anyrec.sources.options import Declared
from anyrec.threads import Pool

PROBES = 32


class Agreement:
    """What the files that are opened together hold, so that all of them read a feature alike."""

    def __init__(self, shards: Sequence[TfRecord]) -> None:
        self.descriptions: dict[str, Description] = {}  # by folder
        self.files: defaultdict[str, list[bytes]] = defaultdict(list)  # some strings of each feature
        filled = [shard for shard in shards if shard.uses]
        probed = [filled[at] for at in evenly_spaced(len(filled), PROBES)]
        for shard in probed:
            self._probe(shard, evenly_spaced(len(shard), PROBES // len(probed)))
        self.uses: defaultdict[str, set[Use]] = defaultdict(set)
        for shard in filled:
            for use in shard.uses:
                self.uses[use.name].add(use._replace(row=0))
                if use.size and use.kind in ("text", "bytes") and not self.files[use.name]:
                    self._probe(shard, np.array([use.row]))

    def _probe(self, shard: TfRecord, rows: Array) -> None:
        for row in rows:
            with suppress(DataError):
                for name, held in example(shard.read(np.array([row]))[0]).items():
                    for values in held[:4] if isinstance(held, tuple) else [held]:
                        if isinstance(values, list):
                            self.files[name] += values[:4]

    def description_of(self, shard: TfRecord) -> Description:
        """Return what TFDS says of a shard's folder."""
        folder = posixpath.dirname(shard.file.name)
        if folder not in self.descriptions:
            self.descriptions[folder] = Description(shard.file)
        return self.descriptions[folder]


class Examples(Dialect):
    """Takes the features for the fields. One that always has a single value gives that value."""

    name = "example"

    def detect(self, container: TfRecord) -> Evidence | None:
        if mostly(partial(example, thorough=True), container.probes.values()):
            return Evidence(Strength.FITS, "records are Example messages")
        return None

    def open(self, container: TfRecord, options: Options) -> Source:
        agreement = container.agreement or Agreement([container])
        description = agreement.description_of(container)
        own = {use.name for use in container.uses}
        features = {}
        for stored, uses in sorted(agreement.uses.items()):
            name = description.field_of(stored)
            is_here = stored in own or any(use.optional for use in uses)
            if name is None or not is_here:
                continue
            try:
                features[name] = Feature(list(uses), description.features.get(name), agreement.files[stored], options)
            except FormatError as error:
                if any(is_named_by(name, wanted, None) for wanted in options.fields or [name]):
                    raise FormatError(f"{container.file.name}: {error}") from None
        return Declared(_ExampleSource(container, features, description), options)


class _ExampleSource(RecordsBase):
    def __init__(self, container: TfRecord, features: dict[str, Feature], description: Description) -> None:
        super().__init__(container, None)
        self._features = features
        self.schema = {name: feature.field for name, feature in features.items()}
        images = {name: features[name].files for name, field in self.schema.items() if field.kind == "picture"}
        decoding = {name: DecodeOptions(usual_mode(files)) for name, files in images.items()}
        roles = {
            name: role_of_pictures(name, feature.files) for name, feature in features.items() if feature.holds_images
        }
        described: dict[str, Any] = {}
        for name, feature in features.items():
            stated = description.features.get(name)
            if stated and stated.kind == "LabeledImage":
                roles[name] = "mask"
            if stated and name in images and stated.shape[-1:] == (3,):
                decoding[name] = DecodeOptions("RGB")
            if feature.holds_images and name not in images:
                image = {"_type": "Image", "mode": usual_mode(feature.files), "exif": False}
                described[name] = [image | {"mask": roles.pop(name) == "mask"}]
            elif stated and stated.classes:
                described[name] = {"_type": "ClassLabel", "names": stated.classes}
        # Other shards have a part in the types, and so in what the cache holds.
        version = repr([self.schema, [str(feature.encoding) for feature in features.values()]])
        hints = DialectHints(decoding, roles, sidecars=description.files, find_version=lambda: version)
        self.info = SourceInfo(features=described, hints=hints)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        wanted = [(name, feature) for name, feature in self._features.items() if fields is None or name in fields]

        def decode(record: bytes) -> dict[str, Any]:
            held = example(record)
            return {name: feature(held) for name, feature in wanted if feature.name in held}

        return columns_of(self.decoded(positions, decode), fields)
