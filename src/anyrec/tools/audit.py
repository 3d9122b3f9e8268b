"""Finds duplicates, leaks between splits and undecodable samples."""

from contextlib import suppress
from dataclasses import replace
from typing import Unpack

from anyrec.advice import advises
from anyrec.errors import UsageError, wrap_os_errors
from anyrec.jobs import arguments
from anyrec.jobs.arguments import OpenOptions
from anyrec.jobs.inputs import Sources, as_dataset, open_spec
from anyrec.opening import open_options
from anyrec.schema import Options
from anyrec.sources.base import Source
from anyrec.storage.durable import replacing
from anyrec.storage.paths import Location
from anyrec.tools.auditing import findings
from anyrec.tools.auditing.findings import AuditReport


@advises
def audit(
    source: Sources,
    other: Sources | None = None,
    *,
    html: Location | None = None,
    overwrite: bool = False,
    dialect: str | None = None,
    other_dialect: str | None = None,
    split: str | None = None,
    **options: Unpack[OpenOptions],
) -> AuditReport:
    """Find duplicates, leaks between splits and undecodable samples, and give statistics, as `anyrec audit` does.

    Args:
        source: A file, folder, glob or URL, or a Dataset, or a list of either that is joined.
        other: A second dataset, such as the test split. Samples that both hold are leaks. It is read with the same
            options, but for `dialect`, `index`, `split` and `table`.
        html: Also write a page with charts, and the pairs side by side, to this local file.
        overwrite: Replace an existing `html` file.
        dialect: Read the source's files in this dialect instead of detecting one.
        other_dialect: The same for `other`.
        split: The split to read, such as "train".
        **options: How the source is read, as in `anyrec.open`: `fields`, `mode`, `masks`, `roles`, `exif`,
            `sample_axis`, `pattern`, `table`, `allow`, `index` and `storage_options`. A Dataset takes only
            `fields`, `masks` and `roles`.

    Returns:
        A report with `ok`, the `duplicates`, `leaks` and `undecodable` samples, and statistics of the `classes` and
        `fields`. `convert` takes it as `exclude`.

    Example:
        >>> anyrec.audit("train.lmdb", "test.rec").leaks
        []
        >>> len(anyrec.audit(ds[:8], ds[6:]).leaks)
        2
    """
    page = None
    if html is not None:
        page = arguments.absolute_path(html, arguments.named("html"))
        arguments.check_free(page, overwrite)
    reading = open_options(split=split, **options)
    if other is None:
        first = open_spec(source, reading, dialect).source()
        second = None
    else:
        first = open_spec(source, _options_for(source, reading, beside=other), dialect).source()
        other_options = _options_for(other, replace(reading, index=None, split=None, table=()), beside=source)
        second = _open_other(other, other_options, other_dialect)
    if page is not None:
        arguments.check_not_part_of(page, first)
        if second is not None:
            arguments.check_not_part_of(page, second)

    found = findings.audit(first, second)
    if page is not None:
        content = findings.html(found, first, second).encode(errors="backslashreplace")
        with wrap_os_errors(page), replacing(page) as stream:
            stream.write(content)
    return found


def _options_for(source: Sources, options: Options, *, beside: Sources) -> Options:
    """Where only one of the two is a Dataset, the options for opening files are meant for the other."""
    if as_dataset(source) is not None and as_dataset(beside) is None:
        return Options(**{name: getattr(options, name) for name in ("fields", "roles", "index", "split", "table")})
    return options


def _open_other(other: Sources, options: Options, dialect: str | None) -> Source:
    """Open the second dataset, without `sample_axis` if it has no use for that."""
    try:
        return open_spec(other, options, dialect, "other_dialect").source()
    except UsageError as error:
        if options.sample_axis:
            with suppress(UsageError):
                return open_spec(other, replace(options, sample_axis=None), dialect).source()
        raise UsageError(str(error)) from None  # whose calls are of `open`, as no keyword here is for `other` alone
