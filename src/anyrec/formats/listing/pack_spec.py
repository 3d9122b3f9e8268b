"""What the user says about the files to pack."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from anyrec.formats.listing.lists import Spelling
from anyrec.roles import Role
from anyrec.schema import Options


@dataclasses.dataclass(frozen=True)
class PackSpec:
    """A folder, an archive or a list of files, and how to read it. It can be sent to another machine."""

    source: Path
    root: Path | None = None  # what a list's paths are relative to
    field: str | None = None  # of the listed files
    companions: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # a folder for each further field
    roles: Mapping[str, Role] = dataclasses.field(default_factory=dict)
    suffixes: tuple[str, ...] = ()
    spelling: Spelling = dataclasses.field(default_factory=Spelling)
    fields: tuple[str, ...] = ()  # by default, all
    options: Options = Options()  # noqa: RUF009
    mix_splits: bool = False
    outputs: tuple[str, ...] = ()  # real paths, which are no part of the source
    known_classes: tuple[str, ...] | None = None  # their numbers are kept
    new_classes: bool = True  # whether others may follow them
    number_labels: bool = False  # whether a list's text labels are class names
