"""Describes a source, and what reading it costs. A view passes each value on whole, so it can forget no part."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from anyrec.imaging.user_functions import UserFunction
from anyrec.metadata import Manifest
from anyrec.roles import Role
from anyrec.schema import DecodeOptions
from anyrec.storage.file import File

WITHOUT_FILES = "a custom source"  # what messages call one


def is_named_by(field: str, name: str, group: str | None) -> bool:
    """Tell whether `name` is the field's own name, or that of a group that holds it.

    `group` names the struct that holds all the fields, where their names leave it out.
    """
    return name in (field, group) or field.startswith(f"{name}/")


class Origin(NamedTuple):
    """One opened file, and what it was taken for."""

    name: str  # the dataset's path or URL, fit for messages
    format: str
    dialect: str
    evidence: str
    files: Sequence[File]  # the data file, then its sidecars
    samples: int
    has_user_code: bool = False  # which may give other samples of the same files tomorrow

    @property
    def data(self) -> File:
        """The data file."""
        return self.files[0]


def no_version() -> str:
    """Stand for `find_version` where the files' own versions show every change."""
    return ""


@dataclass(frozen=True)
class DialectHints:
    """What a dialect tells `open` about its source. Nothing above `open` needs it."""

    decoding: Mapping[str, DecodeOptions] = field(default_factory=dict)  # for fields with a default of their own
    roles: Mapping[str, Role] = field(default_factory=dict)  # for fields whose schema does not say
    group: str | None = None  # the struct whose members are the fields
    sidecars: Sequence[File] = ()  # further files that the samples depend on
    find_version: Callable[[], str] = no_version  # of the many files that they lie in, which takes a while
    digest: str | None = None  # tells these samples from others, where the data file's own digest does not
    numbers_classes: bool = False  # whether the labels come from names, so that `Options.classes` can renumber them
    follows_table: bool = False  # whether the samples are a table's rows already
    table_fields: Collection[str] = ()  # its columns, which no other file can change
    has_columns: bool = False  # whether a field lies ready in a few stretches, which the cache could only copy


def _distinct(lists: Iterable[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


def _none() -> None:
    return None


@dataclass(frozen=True)
class SourceInfo:
    """What is known of a source, beyond its schema.

    The class names and the tuple's fields are found on demand, since a mapped source must run its function for them.
    """

    origins: Sequence[Origin] = ()
    keyed: bool = False  # whether keys are more than positions
    holds_episodes: bool = False  # whether `windows` takes the rows of a sample for its steps
    left_out: Sequence[str] = ()  # data that is no part of the samples, which `convert` does not drop unasked
    beside: Sequence[str] = ()  # a folder's other files, which no copy of the samples replaces
    split: str | None = None  # the one that `split=` chose inside the files
    metadata: Sequence[str] = ()  # the records, variables or attributes that only describe the dataset
    inferred: Sequence[str] = ()  # a line for each thing that was worked out and not stated
    features: Mapping[str, Any] = field(default_factory=dict)  # the Hub's, of labels, nested images and other files
    manifest: Manifest | None = None  # of a single file that anyrec wrote
    maps: Sequence[UserFunction] = ()  # the user's functions that reading runs
    hints: DialectHints = field(default_factory=DialectHints)
    find_classes: Callable[[], list[str] | None] = _none
    find_tuple_fields: Callable[[], tuple[str, ...] | None] = _none

    @classmethod
    def of_all(cls, infos: Sequence["SourceInfo"]) -> Self:
        """Return what holds for several sources together. Classes and tuples depend on how they are joined."""
        finds = [info.hints.find_version for info in infos if info.hints.find_version is not no_version]
        return cls(
            origins=[origin for info in infos for origin in info.origins],
            keyed=any(info.keyed for info in infos),
            holds_episodes=all(info.holds_episodes for info in infos),
            left_out=_distinct(info.left_out for info in infos),
            beside=_distinct(info.beside for info in infos),
            split=next((info.split for info in infos if info.split), None),
            metadata=_distinct(info.metadata for info in infos),
            inferred=_distinct(info.inferred for info in infos),
            maps=[function for info in infos for function in info.maps],
            features={name: feature for info in reversed(infos) for name, feature in info.features.items()},
            hints=DialectHints(find_version=(lambda: " ".join(find() for find in finds)) if finds else no_version),
        )

    @property
    def is_mapped(self) -> bool:
        """Whether reading runs a user's function, so that no column is cheap."""
        return bool(self.maps)

    @property
    def classes(self) -> list[str] | None:
        """The class names by label, if there are any."""
        return self.find_classes()

    @property
    def tuple_fields(self) -> tuple[str, ...] | None:
        """The fields in a sample's order, where samples are tuples."""
        return self.find_tuple_fields()

    @property
    def name(self) -> str:
        """What messages call the source."""
        if not self.origins:
            return WITHOUT_FILES
        first, *others = self.origins
        if others:
            return f"{first.name} and {len(others)} more"
        return first.name

    @property
    def data_name(self) -> str:
        """What messages call the first data file."""
        if not self.origins:
            return WITHOUT_FILES
        return self.origins[0].data.name

    @property
    def files(self) -> list[File]:
        """All data files and sidecars."""
        return [file for origin in self.origins for file in origin.files]

    def versions(self) -> list[str]:
        """Return texts of which one changes whenever a file does. For a folder this takes a while."""
        return [*(file.version for file in self.files), self.hints.find_version()]


@dataclass(frozen=True)
class ReadCost:
    """What a reader needs in order to size its reads."""

    sample_bytes: int  # roughly what `fetch` returns for one sample
    samples_per_chunk: Mapping[str, int] = field(default_factory=dict)  # of fields whose samples are read together
    remote: bool = False
    holds_gil: bool = False  # whether reading is mostly Python's work, which threads cannot share
    encoded_bytes: int | None = None  # of a sample, where decoding makes more of them
    overlaps: bool = False  # whether samples are parts of the same arrays, whose chunks are worth keeping

    @classmethod
    def of_all(cls, costs: Sequence[Self], total: Callable[[Iterable[int]], int], chunks: Mapping[str, int]) -> Self:
        """Return the cost of joined sources, where `total` makes a sample's size of theirs."""
        return cls(
            total(cost.sample_bytes for cost in costs),
            chunks,
            any(cost.remote for cost in costs),
            all(cost.holds_gil for cost in costs),
            total(cost.order_bytes for cost in costs),
            any(cost.overlaps for cost in costs),
        )

    @property
    def order_bytes(self) -> int:
        """The size of a sample that orders are computed from. It rests on no estimate, so that they never change."""
        return self.encoded_bytes or self.sample_bytes

    @property
    def prefers_bulk_reads(self) -> bool:
        """Whether fetching many batches at once is much cheaper than fetching each."""
        return self.remote or bool(self.samples_per_chunk)

    def of_fields(self, names: Collection[str]) -> Self:
        """Return the cost where only these fields are read."""
        kept = {name: count for name, count in self.samples_per_chunk.items() if name in names}
        return replace(self, samples_per_chunk=kept)
