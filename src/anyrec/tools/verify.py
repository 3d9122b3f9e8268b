"""Finds damage in a dataset's structure and samples."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from anyrec.advice import advises
from anyrec.errors import DataError, UsageError
from anyrec.formats.registry import container_of, format_of
from anyrec.formats.variables import Variable, Variables
from anyrec.jobs import arguments, cluster
from anyrec.jobs.arguments import OpenOptions, Shard
from anyrec.jobs.inputs import OpenSpec, Sources, open_spec
from anyrec.keys import printable
from anyrec.keywords import open_options
from anyrec.schema import Options
from anyrec.sources.base import bad_samples
from anyrec.sources.sameness import files_fingerprint
from anyrec.storage.file import File
from anyrec.threads import Pool
from anyrec.tools.recordings import Played

Finding = dict[str, Any]


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` found. `convert` takes it as `exclude`.

    Attributes:
        ok: Whether nothing was found.
        checked: The number of samples that were read.
        count: The number of samples in the dataset, or None if it does not open.
        fingerprint: Identifies the dataset's files, so that `exclude` is applied to no others.
        findings: Each has a `problem`, and one about a sample also its `position` and `key`.
        exclude: The `position` and `key` of each bad sample.
        unchecked: A line for each field whose files could not be decoded here.

    Example:
        >>> anyrec.verify(ds[:5])
        VerifyReport(ok=True, checked=5, count=5, fingerprint='...', findings=[], exclude=[], unchecked=[])
    """

    ok: bool
    checked: int
    count: int | None
    fingerprint: str | None
    findings: list[Finding]
    exclude: list[dict[str, Any]]
    unchecked: list[str] = field(default_factory=list)


@advises
def verify(
    source: Sources,
    *,
    shards: int | None = None,
    shard: Shard | None = None,
    scheduler: str | None = None,
    dialect: str | None = None,
    split: str | None = None,
    **options: Unpack[OpenOptions],
) -> VerifyReport:
    """Check the structure, the index and the checksums, and that every sample decodes, as `anyrec verify` does.

    Damage is reported, not raised. Of a view, its own samples are checked, and the structure of its whole files.

    Args:
        source: A file, folder, glob or URL, or a Dataset, or a list of either that is joined.
        shards: Split the work into this many shards.
        shard: Do only shard `i` of `n`, counted from 0, given as `(i, n)` or "i/n".
        scheduler: The address of a Dask cluster that runs the shards, 16 by default.
        dialect: Read the source's files in this dialect instead of detecting one.
        split: The split to read, such as "train".
        **options: How the source is read, as in `anyrec.open`: `fields`, `mode`, `masks`, `roles`, `exif`,
            `sample_axis`, `pattern`, `table`, `allow`, `index` and `storage_options`. A Dataset takes only
            `fields`, `masks` and `roles`.

    Returns:
        A report with `ok`, the number of samples `checked`, and the `findings`.

    Example:
        >>> report = anyrec.verify("train.lmdb")
        >>> report.ok, report.checked, report.findings
        (True, 12, [])
    """
    sharding = arguments.sharding(shards, shard, scheduler)
    reading = open_options(split=split, **options)
    spec = open_spec(source, reading, dialect)
    spec.check_reads_checksums()
    total = sharding.shards or 1
    own = [number for number in range(total) if sharding.only_shard in (None, number)]
    results = cluster.run(partial(_verify_shard, spec, total), own, sharding.scheduler)

    by_problem = {finding["problem"]: finding for result in results for finding in result.findings}
    checked = sum(result.checked for result in results)
    # A view may hold a sample twice, so that one problem stands for several positions.
    exclude = [sample for result in results for sample in result.exclude]
    unchecked = sorted({line for result in results for line in result.unchecked})
    whole = replace(results[0], checked=checked, exclude=exclude, unchecked=unchecked)
    return replace(whole, ok=not by_problem, findings=list(by_problem.values()))


def _verify_shard(spec: OpenSpec, shards: int, shard: int) -> VerifyReport:
    files = [file for location in spec.locations for file in spec.files_at(location)]
    own_files = files[shard::shards]
    problems = [problem for file in own_files for problem in _structure_problems(file, spec.options_of(file))]
    try:
        source = spec.source()
    except UsageError:
        # Arrays whose sample axis is unknown can still be read through.
        containers = _array_containers(own_files)
        if spec.has_options or len(containers) < len(own_files):
            raise
        return _report_of([*problems, *_variable_problems(containers, None)])
    except DataError as error:
        return _report_of([*problems, str(error)])

    if source.info.left_out and shard == 0:
        problems += _variable_problems(_array_containers(files), set(source.info.left_out))
    report = _report_of(problems)
    positions = np.arange(len(source) * shard // shards, len(source) * (shard + 1) // shards)
    played = Played(source)
    for position, problem in bad_samples(played, positions):
        sample = {"position": position, "key": printable(source.key(position))}
        report.exclude.append(sample)
        report.findings.append(sample | {"problem": str(problem)})
    report = replace(report, unchecked=list(played.unchecked))
    return replace(report, checked=len(positions), count=len(source), fingerprint=files_fingerprint(source))


def _report_of(problems: Iterable[str]) -> VerifyReport:
    """Return one shard's report of problems that concern no sample. `ok` is settled for all shards together."""
    findings = [{"problem": problem} for problem in problems]
    return VerifyReport(ok=False, checked=0, count=None, fingerprint=None, findings=findings, exclude=[])


def _structure_problems(file: File, options: Options) -> Iterator[str]:
    try:
        file_format = format_of(file)
        yield from file_format.check(file_format.open(file), options)
    except DataError as error:
        yield str(error)


def _array_containers(files: Sequence[File]) -> list[Variables]:
    return [container for container in map(container_of, files) if isinstance(container, Variables)]


def _variable_problems(containers: Sequence[Variables], names: Collection[str] | None) -> Iterator[str]:
    """Read the variables of these names, or all, and describe each that fails."""
    with Pool() as pool:
        for container in containers:
            for name, variable in container.leaves():
                if variable.kind == "object" or (names is not None and name not in names):
                    continue
                try:
                    _read_through(variable, pool)
                except DataError as error:
                    yield str(error)


def _read_through(variable: Variable, pool: Pool) -> None:
    tiles = None
    if variable.shape:
        tiles = variable.tiles(0, variable.dtype, pool)
    if tiles is None:
        variable[...]
        return
    for _ in tiles:
        pass
