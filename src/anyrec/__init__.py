"""Open LMDB, RecordIO, HDF5, tar, Parquet and other datasets in place, and load batches from them for training.

`open` returns a `Dataset`, and a `Loader` makes batches of it. `Writer` writes a dataset from your own samples.

Example:
    >>> ds = anyrec.open("train.lmdb")
    >>> for batch in anyrec.Loader(ds, 4, shuffle=True, ops={"image": anyrec.ops.RandomResizedCrop(224)}):
    ...     images, labels = batch["image"], batch["label"]
    >>> images.shape
    (4, 224, 224, 3)
"""

from importlib import import_module
from typing import TYPE_CHECKING

from anyrec import ops, roles, samplers
from anyrec.dataset import Dataset, concat, zip
from anyrec.errors import (
    DataError,
    DeniedError,
    Error,
    ExistsError,
    FormatError,
    MissingKeyError,
    NotFoundError,
    OutOfRangeError,
    PositionTypeError,
    RefusedError,
    StorageError,
    UsageError,
    WorkerError,
)
from anyrec.formats.base import Format
from anyrec.formats.dialect import Container, Dialect, Evidence, Strength
from anyrec.formats.record_sources import RecordSource
from anyrec.formats.records import Records
from anyrec.formats.variables import Variable, Variables
from anyrec.loading.loader import Loader
from anyrec.opening import arrays, open
from anyrec.ops import Op
from anyrec.schema import Field, Options, Picture
from anyrec.sources.base import Source
from anyrec.storage.file import File
from anyrec.storage.naming import Naming
from anyrec.writer import Writer

__all__ = [
    "AuditReport",
    "Container",
    "DataError",
    "Dataset",
    "DeniedError",
    "Dialect",
    "Error",
    "Evidence",
    "ExistsError",
    "ExtractReport",
    "Field",
    "File",
    "Format",
    "FormatError",
    "Loader",
    "MissingKeyError",
    "Naming",
    "NotFoundError",
    "Op",
    "Options",
    "OutOfRangeError",
    "Picture",
    "PositionTypeError",
    "RecordSource",
    "Records",
    "RefusedError",
    "RepairReport",
    "Source",
    "StorageError",
    "Strength",
    "UsageError",
    "Variable",
    "Variables",
    "VerifyReport",
    "WorkerError",
    "WriteReport",
    "Writer",
    "arrays",
    "audit",
    "concat",
    "convert",
    "extract",
    "open",
    "ops",
    "pack",
    "repair",
    "roles",
    "samplers",
    "verify",
    "zip",
]

# These names would slow `import anyrec`, so each is imported from its module at its first use.
_LAZY = {
    "AuditReport": "anyrec.tools.audit",
    "ExtractReport": "anyrec.tools.extract",
    "RepairReport": "anyrec.formats.base",
    "VerifyReport": "anyrec.tools.verify",
    "WriteReport": "anyrec.jobs.job",
    "audit": "anyrec.tools.audit",
    "convert": "anyrec.tools.convert",
    "extract": "anyrec.tools.extract",
    "pack": "anyrec.tools.pack",
    "repair": "anyrec.tools.repair",
    "verify": "anyrec.tools.verify",
}

if TYPE_CHECKING:  # which must not see `__getattr__`, or it would accept any misspelt name
    from anyrec import dropin as dropin
    from anyrec import torch as torch
    from anyrec.formats.base import RepairReport
    from anyrec.jobs.job import WriteReport
    from anyrec.tools.audit import AuditReport, audit
    from anyrec.tools.convert import convert
    from anyrec.tools.extract import ExtractReport, extract
    from anyrec.tools.pack import pack
    from anyrec.tools.repair import repair
    from anyrec.tools.verify import VerifyReport, verify

    __version__: str
else:

    def __getattr__(name):
        if name in _LAZY:
            return getattr(import_module(_LAZY[name]), name)
        if name in ("torch", "dropin"):
            return import_module(f"anyrec.{name}")
        if name == "__version__":
            return import_module("importlib.metadata").version("anyrec")
        raise AttributeError(f"module 'anyrec' has no attribute {name!r}")

    def __dir__():
        # `help` gets each name that is listed, and torch may not be installed.
        return sorted({*globals(), *_LAZY, "dropin", "__version__"})
