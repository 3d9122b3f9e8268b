"""The datasets that a command reads, given as locations or already open."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from anyrec.codecs.image_files import check_is_whole, jpeg_header
from anyrec.codecs.images import file_of
from anyrec.dataset import Dataset, concat
from anyrec.errors import DataError, UsageError
from anyrec.imaging.decoder import decoded_apart
from anyrec.imaging.series import Series, sharing
from anyrec.jobs.arguments import absolute, check_are_fields
from anyrec.jobs.exclusions import Exclusions, not_excluded
from anyrec.layouts.decide import AmbiguousError, ChoiceError
from anyrec.layouts.names import MAIN_LABEL, main_label
from anyrec.lazy import cached_property
from anyrec.opening import files_of, open_source
from anyrec.roles import Role
from anyrec.schema import Absent, Array, Columns, Key, Options, Picture, roles_of
from anyrec.sources.base import Fields, Source, View, each_or_error, fingerprint, taken_apart
from anyrec.sources.facts import ReadCost
from anyrec.sources.mapped import Mapped
from anyrec.sources.options import carried_features
from anyrec.sources.sameness import opened_in, view_digest
from anyrec.sources.views import Selected, with_roles
from anyrec.storage.file import File
from anyrec.storage.filesystems import pinned
from anyrec.storage.paths import Location
from anyrec.threads import Pool
from anyrec.writing.copying import stored_kinds, stored_window, with_gaps_as_objects
from anyrec.writing.samples import KeyedSample, Samples
from anyrec.writing.values import is_pillow, storable

Sources = Location | Dataset | Sequence[Location] | Sequence[Dataset]
Loaded = KeyedSample | DataError
Parts = list[Samples | DataError]

JPEG_END = b"\xff\xd9"
_OPTIONS_OF_FILES = ("mode", "exif", "sample_axis", "pattern", "split", "table", "allow", "index", "storage_options")


class StoredView(View):
    """A dataset's chosen fields as dicts, with its images as their files hold them, even where it has a cache.

    Where a file has no keys, a selection keeps its samples' old positions as theirs.
    """

    def __init__(self, given: Source, fields: Sequence[str], roles: Sequence[tuple[str, Role]]) -> None:
        inner = given
        if given.info.is_mapped:
            inner = Mapped(given, _storable_sample)
        super().__init__(with_roles(inner, dict(roles)))
        self.given = given
        self._fields = fields
        self._roles = roles
        if fields:
            self.schema = {name: self.inner.schema[name] for name in fields}
        self.info = replace(self.inner.info, keyed=_has_keys_to_keep(given), find_tuple_fields=lambda: None)

    def parts(self) -> tuple[Any, ...]:
        return (self.given, self._fields, self._roles)

    def fetch(self, positions: Array, fields: Fields, pool: Pool) -> Columns:
        if fields is None and self._fields:
            fields = self._fields
        columns = self.inner.fetch(positions, fields, pool.for_files())
        for name, column in columns.items():
            if isinstance(column, list) and Series in map(type, column):  # which no one file holds
                columns[name] = decoded_apart(sharing(column), lambda at: self.location(positions[at]), pool)
        return columns

    @cached_property
    def cost(self) -> ReadCost:
        return self.inner.cost.of_fields(self.schema)


def _has_keys_to_keep(view: Source) -> bool:
    is_selection = any(isinstance(part, np.ndarray) for part in taken_apart(view))
    if view.info.keyed or is_selection:
        return True
    return any(view.key(position) != position for position in range(len(view)))  # a user's own Source may have some


def _storable_sample(sample: Any) -> Any:
    """Turn the Pillow images and tensors that a function returns into what the writer would make of them."""
    if isinstance(sample, Mapping):
        return {name: _storable_value(value) for name, value in sample.items()}
    if isinstance(sample, tuple):
        return tuple(map(_storable_value, sample))
    return _storable_value(sample)


def _storable_value(value: Any) -> Any:
    if is_pillow(value) or hasattr(value, "__array__"):
        return storable(value)
    return value


@dataclass(frozen=True)
class OpenSpec:
    """What to read. It can be sent to another machine, and its repr tells one job from another."""

    locations: tuple[str, ...]
    options: Options = Options()  # noqa: RUF009
    dialect: str | None = None
    exclusions: Exclusions | None = None
    view: StoredView | None = field(default=None, repr=False)  # the caller's Dataset, whose files the locations are
    view_digest: str | None = None
    run_id: str | None = None  # is drawn anew where nothing shows that an earlier run read the same samples

    def source(self) -> Source:
        """Return the samples as `anyrec.open` gives them."""
        if self.view is not None:
            return self.view
        return open_source(self.locations, self.options, self.dialect)

    def stored_source(self) -> Source:
        """Return the samples with every variable under its own name and type."""
        return replace(self, options=replace(self.options, as_stored=True)).source()

    @property
    def has_options(self) -> bool:
        """Whether anything is asked for beyond reading the locations as they are."""
        return self != OpenSpec(self.locations, Options(storage_options=self.options.storage_options))

    def files_at(self, location: str) -> list[File]:
        """Return the data files that one of the locations stands for."""
        if self.view is not None:
            return [origin.data for origin in self.view.info.origins if origin.data.location == location][:1]
        try:
            return files_of(location, self.options)
        except ChoiceError:
            self.stored_source()  # which refuses too, and has tried its advice
            raise

    def options_of(self, file: File) -> Options:
        """Return the options with which one of the data files is opened."""
        for opened in opened_in(self.view):
            if file in opened.info.files:
                return opened.recipe.options
        return self.options

    def check_reads_checksums(self) -> None:
        """Refuse a Dataset in which damage would go unseen."""
        if not all(opened.recipe.options.checksums for opened in opened_in(self.view)):
            raise UsageError("the dataset was opened with checksums=False, which hides damage; open it without")

    def open(self) -> "Input":
        """Return the samples to write."""
        source = self.stored_source()
        if source.info.left_out and self.view is None and not self.options.chooses_samples:
            raise DataError(
                f"{source.info.name}: {', '.join(source.info.left_out[:10])} cannot be carried, as no sample "
                f"holds it. Pass fields= (--fields {','.join(source.schema)}) to leave it out"
            )
        if not len(source):
            raise DataError(f"{source.info.name} holds no samples")
        if self.exclusions is not None:
            source = Selected(source, not_excluded(source, self.exclusions))
        return Input(source, self)


def open_spec(source: Sources, options: Options, dialect: str | None, dialect_keyword: str = "dialect") -> OpenSpec:
    """Return the spec of a command's source. A list is joined in its order."""
    dataset = as_dataset(source)
    if dataset is None:
        if not isinstance(dialect, str | None):
            raise UsageError(f"{dialect_keyword}= takes a name; give a Dialect to anyrec.open, and pass the Dataset")
        locations = tuple(absolute(part, "source") for part in _listed(source))
        options = replace(options, storage_options=pinned(locations, options.storage_options))
        return OpenSpec(locations, options, dialect)
    given = {dialect_keyword: dialect} | {keyword: getattr(options, keyword) for keyword in _OPTIONS_OF_FILES}
    for keyword, value in given.items():
        if value not in (None, ()):
            raise UsageError(
                f"{keyword}= applies when a file is opened, but the source is a Dataset; pass it to anyrec.open"
            )
    return _view_spec(dataset.source, options)


def as_dataset(source: Sources) -> Dataset | None:
    """Return the source as one Dataset, or None if it is given by locations."""
    parts = _listed(source)
    datasets = [part for part in parts if isinstance(part, Dataset)]
    if not datasets:
        return None
    if len(datasets) < len(parts):
        raise UsageError("source mixes Datasets with paths; open the paths first")
    if len(datasets) == 1:
        return datasets[0]
    return concat(datasets)


def _listed(source: Sources) -> list[Any]:
    if isinstance(source, Sequence) and not isinstance(source, str | bytes):
        return list(source)
    return [source]


def _view_spec(source: Source, options: Options) -> OpenSpec:
    fields = options.fields or ()
    check_are_fields(source.schema, fields, dict(options.roles))
    view = StoredView(source, fields, options.roles)
    locations = tuple(dict.fromkeys(origin.data.location for origin in source.info.origins))
    digest = view_digest(view)
    if digest is None:
        return OpenSpec(locations, view=view, run_id=secrets.token_hex())
    return OpenSpec(locations, view=view, view_digest=digest)


class Input:
    """A source's samples for a writer. They load in any order, so that a run can be split and resumed."""

    def __init__(self, source: Source, spec: OpenSpec | None = None) -> None:
        source, gaps = with_gaps_as_objects(source)
        self._source = source
        # A sample without its main image is damaged, but a further image may be optional.
        for name in list(source.schema)[1:]:
            if name in gaps and source.schema[name].kind == "picture":
                raise self.refusal(f"{source.info.name}: some samples lack the image {name!r}", [name])
        self._spec = spec
        self.schema = source.schema
        self.classes = source.info.classes
        label = main_label(source.schema) or MAIN_LABEL
        if source.info.origins and label != MAIN_LABEL and list(source.schema[label].classes or ()) != self.classes:
            self.classes = None  # they are those of a field that was left out, and a reader would give them to this one
        self.kinds = stored_kinds(source)
        self.features = carried_features(source)
        self.roles = roles_of(source.schema)
        self.masks = tuple(name for name, entry in source.schema.items() if entry.mask)
        fields = source.schema.values()
        self.item_bytes = source.cost.sample_bytes
        self.prefers_bulk_reads = source.cost.prefers_bulk_reads
        self.is_table = all(entry.kind == "number" or (entry.kind == "array" and entry.shape) for entry in fields)
        self.origins = source.info.origins

    def __len__(self) -> int:
        return len(self._source)

    def refusal(self, problem: str, fields: Sequence[str]) -> UsageError:
        """Return the error for fields that sound samples differ in, so that skipping would lose those."""
        rest = [name for name in self._source.schema if name not in fields]
        if not rest or len(rest) == len(self._source.schema):
            return UsageError(problem)
        error = AmbiguousError(problem)
        error.calls = [({"fields": rest}, f"{len(self)} samples, without {', '.join(fields)}")]
        return error

    def plan(self) -> object:
        """Return a value that changes with the list of samples, and with the options that shape one."""
        return self._spec, fingerprint(self._source), self._source.info.versions()

    def version(self, indices: Array) -> object:
        """Return a value that changes with these samples' content, as far as the plan does not."""
        return None

    def key(self, index: int) -> Key | None:
        """Return a sample's key, or None where the samples are only numbered."""
        if self._source.info.keyed:
            return self._source.key(index)
        return None

    def load(self, indices: Array, pool: Pool) -> Parts:
        """Return the samples, and the bad ones' errors. Chunks load in turn, as threads would fight over the GIL."""
        return each_or_error(lambda part: [self._samples(part, pool)], indices)

    def _samples(self, indices: Array, pool: Pool) -> Samples:
        return stored_window(self._source, indices, pool)

    def needs_check(self, parts: Parts) -> bool:
        """Tell whether `check` would have anything to look at."""
        columns = (column for part in parts if isinstance(part, Samples) for column in part.columns.values())
        lists = (column for column in columns if not isinstance(column, np.ndarray) or column.dtype == object)
        return any(issubclass(kind, Picture | Absent) for column in lists for kind in set(map(type, column)))

    def check(self, indices: Array, items: list[Loaded]) -> list[Loaded]:
        """Return a loaded chunk with errors in place of its bad samples. This heavy part runs on all cores."""
        for at, (index, item) in enumerate(zip(indices.tolist(), items, strict=True)):
            try:
                if not isinstance(item, DataError):
                    self._check_sample(index, item.sample)
            except DataError as error:
                items[at] = DataError(f"{self._source.location(index)}: {error}")
        return items

    def _check_sample(self, index: int, sample: Mapping[str, Any]) -> None:
        for at, (name, value) in enumerate(sample.items()):
            if value is Absent.FIELD and name in self._source.schema and name not in self.kinds:
                if not at:
                    raise DataError(f"it has no {name}")
                raise self.refusal(f"{self._source.location(index)} lacks the field {name!r}", [name])
            try:
                if isinstance(value, Picture):
                    self._check_picture(value)
            except DataError as error:
                raise DataError(f"its {name}: " * bool(at) + str(error)) from None

    def _check_picture(self, picture: Picture) -> None:
        """Refuse a file that is cut off, and make an ordinary one of any other."""
        if not isinstance(picture.data, bytes):
            return
        is_whole_jpeg = jpeg_header(picture.data) and picture.data.endswith(JPEG_END)
        if not is_whole_jpeg:
            check_is_whole(picture.data)
        picture.data = file_of(picture)
        picture.swapped = False
