"""LMDBs of no known convention, whose keys follow a template or whose values are bare image files."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from anyrec.codecs.encodings import IMAGE, NUMBER, TEXT, Encoding, encoding_of, infer_encoding
from anyrec.errors import DataError
from anyrec.formats.dialect import Dialect, Evidence, Strength
from anyrec.formats.lmdb.dialects.samples import (
    bookkeeping_rows,
    check_stated_counts,
    data_rows,
    metadata,
    sample_probes,
    sample_rows,
    with_other_records,
)
from anyrec.formats.lmdb.reader import Lmdb
from anyrec.formats.record_sources import Part, PartsSource, RecordsBase, with_info
from anyrec.formats.record_values import template_source, value_source, with_labels
from anyrec.keys import ByteKeys, as_bytes
from anyrec.layouts.decide import AmbiguousError, ChoiceError, listed
from anyrec.layouts.keys import Stored, record_pattern
from anyrec.layouts.patterns import TEMPLATE_DIALECT, Template, apply_pattern, text_of
from anyrec.layouts.splits import Splits, labels_of, largest_split, meant_splits, names_in, splits_among, training_first
from anyrec.schema import Array, Field, Key, Options, evenly_spaced
from anyrec.sources.base import Source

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
        is_stated = options.pattern or len(set(options.fields or ()) & set(container.sub_databases)) == 1
        if (options.split or not is_stated) and _split_names(container, options.split):
            return _one_split(container, options)
        pattern = options.pattern or _named_pattern(container, options) or _inferred_pattern(container)
        if not pattern:
            return with_other_records(container, value_source(container, sample_rows(container), options))
        return _samples(container, sorted_by(container, pattern), options)


def _samples(db: Lmdb, template: Template, options: Options, *, is_split: bool = False) -> Source:
    template = complete(db, template)
    if not options.pattern or not template.pattern.has_field:
        template = _without_bookkeeping(db, template)
    if not options.pattern and not is_split:
        check_stated_counts(db, len(template) * len(template.fields))
    source: RecordsBase
    if template.pattern.has_field:
        source = template_source(db, template, options.allow)
    else:
        source = value_source(db, template.fields[""], options)
        source = with_info(source, inferred=[f"pattern={template.pattern.text!r}", *source.info.inferred])
    source = with_other_records(db, source)
    if is_split:
        source = with_info(source, split=options.split)
    if not template.pattern.has_label:
        return source

    def build() -> dict[str, Array]:
        labels, classes = labels_of(template, _splits(db, options.split) if is_split else {}, db.keys, options.classes)
        return {"labels": labels, "classes": np.array(classes)}

    found = db.remember_all(f"labels {options.pattern, options.split, options.classes!a}", build)
    return with_labels(source, found["labels"], found["classes"].tolist(), db.file.name)


def _listed_splits(db: Lmdb) -> Mapping[Key, Sequence[Key]]:
    with suppress(DataError):  # the dialect that needs the record reports its damage
        stated = metadata(db, "__keys__")
        if isinstance(stated, dict) and all(isinstance(keys, list | tuple) for keys in stated.values()):
            return stated
    return {}


def _splits(db: Lmdb, split: str | None) -> Splits:
    """Return the splits that `__keys__` lists, or else those that the keys name."""
    stated = _listed_splits(db)
    if not stated:
        return splits_among(db.keys, split)
    rows = {text_of(as_bytes(name)): db.rows_named(map(as_bytes, keys), "__keys__") for name, keys in stated.items()}
    return {name: {row: text_of(db.keys.at(row)) for row in own.tolist()} for name, own in rows.items()}


def _split_names(db: Lmdb, split: str | None) -> list[str]:
    return list(map(str, db.remember(f"splits {split!a}", lambda: np.array(list(_splits(db, split)), str))))


def _one_split(db: Lmdb, options: Options) -> Source:
    meant = meant_splits(_split_names(db, options.split), options.split, db.file.name)

    def build() -> dict[str, Array]:
        splits = _splits(db, options.split)
        names = names_in(splits, meant, db.keys, options.pattern)
        pattern = options.pattern or _pattern_of(db, *largest_split(splits))
        template = apply_pattern(names, pattern or "{key}", db.file.name)
        if not pattern and _listed_splits(db):
            places = {row: position for position, row in enumerate(template.fields[""].tolist())}
            template = template.select(np.array([places[row] for split in meant for row in splits[split]]))
        return template.to_arrays() | {"names": names.blob, "name_bounds": names.bounds}

    arrays = db.remember_all(f"split {options.split, options.pattern!a}", build)
    template = Template.from_arrays(ByteKeys(arrays["names"], arrays["name_bounds"]), arrays)
    return _samples(db, template, options, is_split=True)


def _without_bookkeeping(db: Lmdb, template: Template) -> Template:
    """Leave out a sample such as `shape`, where `images_shape` and `labels_shape` lie beside `images_0`."""
    is_data = ~np.isin(list(template.fields.values()), [-1, *bookkeeping_rows(db)]).all(axis=0)
    if is_data.all():
        return template
    return template.select(np.flatnonzero(is_data))


def has_template(db: Lmdb) -> bool:
    """Tell whether the keys say more than that each record is a sample, in their own order."""
    try:
        return bool(_split_names(db, None) or _inferred_pattern(db)) or _has_bare_values_to_sort(db)
    except ChoiceError:  # which `open` raises again, unless a dialect with a marker reads the file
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
    def build() -> Array:
        return np.array([_pattern_of(db, db.keys, range(len(db))) or _numbering(db)])

    return str(db.remember("pattern", build)[0])


def _pattern_of(db: Lmdb, names: ByteKeys, rows: Sequence[int]) -> str:
    def stored_at(at: int) -> Stored:
        content = encoding_of(db.read(np.array([rows[at]]))[0]).content
        return Stored(content.replace(NUMBER, TEXT))

    return record_pattern(names, db.file.name, stored_at)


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
    apart = [{"pattern": name + "/{key}"} for name in training_first(names)]
    if len(names) == 1 and not chosen:
        return apart[0]["pattern"]
    pattern = "{field:" + "|".join(names) + "|}/{key}"
    template = sorted_by(db, pattern)
    counts = [np.count_nonzero(rows >= 0) for rows in template.fields.values()]
    if 10 * max(counts) < 9 * len(template):
        raise AmbiguousError(f"{db.file.name}: the named databases {listed(names)} have different keys", apart)
    return pattern


class Images(Dialect):
    """Each value is an image file."""

    name = "images"

    def detect(self, container: Lmdb) -> Evidence | None:
        encoding = infer_encoding(sample_probes(container))
        if encoding.content == IMAGE and not has_template(container):
            return Evidence(Strength.LOOKS, f"values are {encoding}")
        return None

    def open(self, container: Lmdb, options: Options) -> Source:
        encoding = infer_encoding(sample_probes(container))
        if encoding.content != IMAGE:
            encoding = Encoding(IMAGE)
        images = Part(Field("picture"), sample_rows(container), encoding.decoder())
        return with_other_records(container, PartsSource(container, {"image": images}))
