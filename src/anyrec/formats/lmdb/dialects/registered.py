"""The built-in dialects of LMDB, and the sinks of those that can be written."""

from collections.abc import Sequence

from anyrec.formats.dialect import Dialect, Imposed
from anyrec.formats.lmdb.dialects.images import BasicSr, BasicSrSink, Segm
from anyrec.formats.lmdb.dialects.numbered import SceneText, SceneTextSink, StyleGan2
from anyrec.formats.lmdb.dialects.serialised import (
    Ase,
    Caffe,
    CaffeSink,
    Folder,
    FolderSink,
    SerialisedRecords,
    Tensorpack,
)
from anyrec.formats.lmdb.dialects.template import Images, KeyTemplate
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.lmdb.writer import LmdbDialectSink
from anyrec.formats.record_sources import Raw
from anyrec.schema import Options

DIALECTS = (
    Ase(),
    BasicSr(),
    Caffe(),
    Folder(),
    Images(),
    KeyTemplate(),
    Raw(),
    SerialisedRecords(),
    SceneText(),
    Segm(),
    StyleGan2(),
    Tensorpack(),
)
SINKS: tuple[type[LmdbDialectSink], ...] = (SceneTextSink, FolderSink, BasicSrSink, CaffeSink)


def candidates(db: Lmdb, options: Options) -> Sequence[Dialect]:
    """Return the dialects that detection chooses among."""
    if options.pattern:
        return [Imposed(KeyTemplate(), "the caller gave a pattern")]
    if db.sub_databases:
        return [Imposed(KeyTemplate(), "it has named databases")]
    return DIALECTS
