"""LMDBs whose keys follow a template, such as `image-000001` beside `label-000001`."""

import re
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from anyrec.codecs.encodings import NUMBER, TEXT, encoding_of, infer_encoding
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.lmdb.dialects.bookkeeping import bookkeeping_rows, with_other_records
from anyrec.formats.lmdb.dialects.ordering import check_stated_counts, data_rows, sample_probes, sample_rows
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.record_values import value_source
from anyrec.formats.template_inference import infer_pattern
from anyrec.formats.template_source import template_source
from anyrec.layouts.decide import AmbiguousError, ChoiceError, listed, several_splits
from anyrec.layouts.templates import TEMPLATE_DIALECT, Template, apply_pattern
from anyrec.schema import Array, Options, evenly_spaced
from anyrec.sources.base import Source
from anyrec.storage.splits import is_split_name

_NUMBERED = re.compile(rb"([A-Za-z_./:# -]*)(\d+)([A-Za-z_./:# -]*(?:\.\w+)?)")


class KeyTemplate(Dialect):
    """Sorts the records into samples and fields by their keys, and tells each field's kind from its content."""

    name = TEMPLATE_DIALECT
    takes_pattern = True

    def detect(self, container: Lmdb) -> Evidence | None:
        if has_template(container):
            return Evidence(Strength.LOOKS, "the keys follow a template")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        pattern = options.pattern or _named_pattern(container, options) or _inferred_pattern(container)
        if not pattern:
            return with_other_records(container, value_source(container, sample_rows(container), options))
        template = complete(container, sorted_by(container, pattern))
        if template.pattern.has_field:
            if not options.pattern:
                template = _without_bookkeeping(container, template)
                check_stated_counts(container, len(template) * len(template.fields))
            return with_other_records(container, template_source(container, template, options.allow))
        rows = template.fields[""]
        source = value_source(container, rows[~np.isin(rows, bookkeeping_rows(container))], options)
        if not options.pattern:
            check_stated_counts(container, len(source))
        source.info = replace(source.info, inferred=[f"pattern={pattern!r}", *source.info.inferred])
        return with_other_records(container, source)


def _without_bookkeeping(db: Lmdb, template: Template) -> Template:
    """Leave out a sample such as `shape`, where `images_shape` and `labels_shape` lie beside `images_0`."""
    is_data = ~np.isin(list(template.fields.values()), [-1, *bookkeeping_rows(db)]).all(axis=0)
    if is_data.all():
        return template
    return template.select(np.flatnonzero(is_data))


def has_template(db: Lmdb) -> bool:
    """Tell whether the keys say more than that each record is a sample, in their own order."""
    try:
        return bool(_inferred_pattern(db)) or _has_bare_values_to_sort(db)
    except ChoiceError:
        return True


def _has_bare_values_to_sort(db: Lmdb) -> bool:
    """Tell whether values of no known encoding have bookkeeping among them, or numbers that are out of order."""
    if not infer_encoding(sample_probes(db)).is_plain:
        return False
    if len(bookkeeping_rows(db)):
        return True
    numbers, is_number = db.keys.as_numbers()
    return bool(is_number.all() and (np.diff(numbers) < 0).any())


def sorted_by(db: Lmdb, pattern: str) -> Template:
    """Return the records as a pattern sorts them."""
    arrays = db.remember_all(f"pattern {pattern}", lambda: apply_pattern(db.keys, pattern, db.file.name).to_arrays())
    return Template.from_arrays(db.keys, arrays)


def complete(db: Lmdb, template: Template) -> Template:
    """Leave out the samples of which a repair has saved only a part."""
    if not db.repaired:
        return template
    needed = [rows >= 0 for name, rows in template.fields.items() if not template.is_optional(name)]
    return template.select(np.flatnonzero(np.all([np.ones(len(template), bool), *needed], axis=0)))


def _inferred_pattern(db: Lmdb) -> str:
    def kind_of(row: int) -> Hashable:
        content = encoding_of(db.read(np.array([row]))[0]).content
        return content.replace(NUMBER, TEXT)

    def build() -> Array:
        return np.array([infer_pattern(db.keys, db.file.name, kind_of) or _numbering(db)])

    return str(db.remember("pattern", build)[0])


def _numbering(db: Lmdb) -> str:
    """Return the pattern of keys that differ only in a number without padding, such as `img_9` and `img_10`."""
    rows = data_rows(db)
    matches = [_NUMBERED.fullmatch(db.keys.at(row)) for row in rows[evenly_spaced(len(rows), 64)].tolist()]
    forms = {found and (found[1], found[3]) for found in matches}
    form = next(iter(forms), None)
    if "__keys__" in db or len(forms) > 1 or not form or not any(form):
        return ""
    if not np.ptp(np.diff(db.keys.bounds)[rows]):
        return ""
    pattern = b"{index:d}".join(form).decode()
    if len(sorted_by(db, pattern)) != len(rows):
        return ""
    return pattern


def _named_pattern(db: Lmdb, options: Options) -> str | None:
    """Return the pattern that makes fields of the named databases, or raise if they hold different samples."""
    chosen = [name for name in db.sub_databases if name in (options.fields or ())]
    names = chosen or db.sub_databases
    if not names:
        return None
    apart = [{"pattern": name + "/{key}"} for name in sorted(names, key=lambda name: "train" not in name)]
    if len(names) == 1 and not chosen:
        return apart[0]["pattern"]
    if sum(map(is_split_name, names)) > 1:
        raise several_splits(db.file.name, names, apart)
    pattern = "{field:" + "|".join(names) + "|}/{key}"
    template = sorted_by(db, pattern)
    counts = [np.count_nonzero(rows >= 0) for rows in template.fields.values()]
    if 10 * max(counts) < 9 * len(template):
        raise AmbiguousError(f"{db.file.name}: the named databases {listed(names)} have different keys", apart)
    return pattern
