"""How formats name their files, which is all that finding, replacing and uploading a dataset need to know."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import chain
from typing import NamedTuple, Self

from anyrec.lazy import cached_property


class Sidecar(NamedTuple):
    """A file that belongs to one data file: `train.rec` has `train.idx` for Sidecar(".rec", "{stem}.idx")."""

    data_suffix: str
    template: str  # may use the data file's {name}, and its {stem} without the suffix


@dataclass(frozen=True)
class Naming:
    """The names of a format's files.

    Args:
        suffixes: Regular expressions for the suffixes of data files, without the dot. Case does not count.
        archives: Regular expressions for the whole names of data files that count in a folder only if it has no others.
        sidecars: The files that belong to one data file, and are replaced with it.
        shared_sidecars: The names of files that describe all data files in their folder.
        other_files: Regular expressions for the names of further files that hold no samples.
        folder_data: The names of data files whose folder is the dataset.
        folder_files: The names of all else that such a folder may hold.
        locks: Those among them that say nothing about the data.

    Example:
        >>> anyrec.Naming(suffixes=("toy",)).is_data("train.toy")
        True
    """

    suffixes: tuple[str, ...] = ()
    sidecars: tuple[Sidecar, ...] = ()
    shared_sidecars: tuple[str, ...] = ()
    other_files: tuple[str, ...] = ()
    folder_data: tuple[str, ...] = ()
    folder_files: tuple[str, ...] = ()
    locks: tuple[str, ...] = ()
    archives: tuple[str, ...] = ()

    @classmethod
    def of_all(cls, namings: Iterable["Naming"]) -> Self:
        """Return the naming that covers all of `namings`."""
        parts = list(namings)
        merged = {}
        for field in fields(cls):
            merged[field.name] = tuple(chain.from_iterable(getattr(part, field.name) for part in parts))
        return cls(**merged)

    def is_data(self, path: str) -> bool:
        """Tell whether the file at `path` is named like a data file."""
        return any(pattern.fullmatch(path) for pattern in self._data_names) and not self.is_sidecar(path)

    @cached_property
    def _data_names(self) -> list[re.Pattern[str]]:
        """Each stands alone, as it may have flags or numbered groups of its own."""
        return [re.compile(kind, re.IGNORECASE) for kind in (rf".*\.({'|'.join(self.suffixes)})", *self.archives)]

    def archive_kind(self, path: str) -> str | None:
        """Return the one of `archives` that the file at `path` is named like."""
        return next((kind for kind in self.archives if re.fullmatch(kind, path, re.IGNORECASE)), None)

    def is_sidecar(self, path: str) -> bool:
        """Tell whether the file at `path` only goes with a data file, as an index does."""
        name = path.rpartition("/")[2]
        return name in self.shared_sidecars or bool(re.fullmatch("|".join(self.other_files), name))

    def sidecars_of(self, path: str) -> list[str]:
        """Return the paths of the files that belong to the data file at `path` alone."""
        return [
            sidecar.template.format(name=path, stem=path.removesuffix(sidecar.data_suffix))
            for sidecar in self.sidecars
            if path.lower().endswith(sidecar.data_suffix)
        ]

    def is_in_dataset_folder(self, name: str) -> bool:
        """Tell whether a file called `name` belongs in the folder of a database or of a set of shards."""
        return name in (*self.folder_data, *self.folder_files, *self.shared_sidecars)

    def dataset_path(self, data_file: str) -> str:
        """Return the path by which users know the dataset of `data_file`: that of its folder, or its own."""
        folder, _, name = data_file.rpartition("/")
        if folder and name in self.folder_data:
            return folder
        return data_file
