"""What the dialects with keys like `FIELD-NUMBER` and a stated count have in common."""

from collections.abc import Mapping

from anyrec.formats.lmdb.dialects.bookkeeping import with_other_records
from anyrec.formats.lmdb.dialects.ordering import check_count
from anyrec.formats.lmdb.dialects.template import complete, sorted_by
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.record_sources import Part, PartsSource
from anyrec.formats.template_source import TemplateSource
from anyrec.layouts.templates import Template
from anyrec.sources.base import Source


def numbered_template(db: Lmdb, count: int | None, first: int) -> Template:
    """Return `count` samples from number `first` on, be they there or not. Without a count, up to the last."""
    template = sorted_by(db, "{field:name}-{index:d}")
    if count is None:
        count = int(template.keys.at(len(template) - 1)) + 1 - first
    check_count(db, count, len(db), "count")
    return complete(db, template.numbered(range(first, first + count)))


class _ByFirstRecord(TemplateSource):
    """Takes the key of a sample's first record for the sample's."""

    key = PartsSource.key
    find = PartsSource.find


def numbered_source(db: Lmdb, template: Template, parts: Mapping[str, Part], renamed: Mapping[str, str]) -> Source:
    """Return the samples, with images in RGB."""
    source = _ByFirstRecord(db, template, parts, renamed)
    source.set_default_mode("RGB")
    return with_other_records(db, source)
