"""The writer, which makes a dataset appear whole or not at all."""

import logging
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn, Self, cast

from anyrec.errors import DataError, Error, StorageError, UsageError, with_location, wrap_os_errors
from anyrec.formats.base import WritableFormat
from anyrec.formats.registry import formats, naming, sink_for
from anyrec.keywords import given_roles
from anyrec.layouts.names import MAIN_LABEL
from anyrec.opening import open_source
from anyrec.roles import Role
from anyrec.schema import Array, Key, Options
from anyrec.storage.local import absolute
from anyrec.storage.paths import Location
from anyrec.storage.urls import local_path
from anyrec.writing.copying import appendable_manifest, check_label, joined_info, link_target, stored_batches
from anyrec.writing.draft import DatasetInfo, Draft
from anyrec.writing.journal import Journal
from anyrec.writing.samples import Samples, with_ints
from anyrec.writing.staging import Staging, wrap_write_errors
from anyrec.writing.values import as_column, as_dict, class_names

log = logging.getLogger("anyrec")

ErrorHandler = Callable[[DataError], None]


class BaseWriter:
    """The life of a draft, from taking its destination's lock to moving it into place."""

    def __init__(
        self,
        path: Location,
        info: DatasetInfo,
        *,
        overwrite: bool = False,
        append: bool = False,
        dialect: str | None = None,
        format: str | None = None,
        job: str | None = None,
    ) -> None:
        if overwrite and append:
            raise UsageError("overwrite and append exclude each other")
        self.path = Path(absolute(local_path(path)))
        self.skipped: list[str] = []
        self.finished = False
        self._info = info
        self._job = job
        self._may_replace = overwrite or append
        self._name_with_suffix = self.path.name
        if format is not None:
            self._name_with_suffix = f".{format}"
        self._sink = sink_for(self._name_with_suffix, dialect)
        if append:
            self.path = link_target(self.path, naming())
        self._lock = threading.RLock()
        self._staging = Staging(self.path, naming())
        self._open_files = ExitStack()
        self._draft: Draft | None = None
        self._old_count = 0  # of the dataset that is appended to
        with wrap_os_errors(self.path):
            recovered_job = self._staging.acquire()
        self._closed = False
        with self._guard(fatal=BaseException):
            if job is not None and recovered_job == job and self.path.exists():
                self.finished = True  # only the move into place was left
                self._release()
            elif append and self.path.exists():
                self._begin_appending(dialect)
            else:
                self._begin()

    @property
    def done(self) -> int:
        """The number of samples given to `write` or `skip` so far, those of a resumed run included."""
        if self._draft is None:
            return 0
        with self._lock:
            return self._draft.count + self._draft.skipped - self._old_count

    def write(self, sample: Mapping[str, Any], key: Key | None = None, *, index_key: int | None = None) -> None:
        """Add a sample that will read back equal, or raise a DataError and leave the writer as it was.

        Args:
            sample: The values by field name. They are copied, so their memory may be reused.
            key: What `Dataset.by_key` finds the sample by: an int, text or bytes. By default its position.
            index_key: The sample's number in a RecordIO index. By default its int key, or else its position.
        """
        with self._lock:
            try:
                if type(sample) is not dict:
                    sample = as_dict(sample)
                self._add(Samples({name: [value] for name, value in sample.items()}, [key], [index_key]))
            except DataError as error:
                raise self._located(error, key) from None

    def write_batch(self, columns: Mapping[str, Any], keys: Sequence[Key | None] | Array | None = None) -> None:
        """Add samples as `write` would, but faster. If one is refused, the DataError names it and none is added.

        Args:
            columns: By field name, an array, tensor or list with a value for each sample, as in a `Loader`'s batch.
            keys: A key for each sample. By default their positions.

        Example:
            >>> with anyrec.Writer("table.parquet") as writer:
            ...     writer.write_batch({"x": np.zeros((3, 8), "f4"), "text": ["a", "b", "c"]}, keys=[7, 8, 9])
            >>> anyrec.open("table.parquet").by_key(8)["text"]
            'b'
        """
        with self._lock:
            try:
                samples = _given_samples(columns, keys)
            except Exception as error:
                raise with_location(error, str(self.path)) from None
            refusal = self._refusal(samples)
            if refusal:  # the shortest start of the batch that is refused ends with the bad sample
                at = bisect_left(range(1, len(samples)), True, key=lambda n: bool(self._refusal(samples[:n], True)))
                refusal = self._refusal(samples[: at + 1], True) or refusal
                raise self._located(refusal, samples.keys[at], at) from None

    def skip(self, reason: str) -> None:
        """Count a sample as done without writing it.

        Args:
            reason: What `skipped` will say about it.
        """
        with self._lock, self._guard():
            self._active_draft().skip(str(reason))

    def close(self) -> None:
        """Finish the dataset and move it into place."""
        with self._lock:
            if not self._closed:
                self._finish()

    def abort(self, cause: BaseException | None = None) -> None:
        """Stop, and leave the destination as it was.

        Args:
            cause: The error that ended the work. A job's draft is kept, unless a rerun would fail the same way.
        """
        with self._lock:
            if self._closed:
                return
            is_resumable = self._job is not None and not isinstance(cause, DataError | UsageError)
            has_commits = self._draft is not None and bool(self._journal.state.get("count"))
            self._release(keep=is_resumable and has_commits)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self.abort(error)
            return
        self.close()
        if not self.finished:
            raise StorageError(f"{self.path} was not written, because of an earlier error")

    def _begin(self, old_versions: list[Any] | None = None) -> None:
        staging = self._staging
        staging.check_free(self._sink.names(self.path.name), overwrite=self._may_replace)
        task = [self._job, self._sink.dialect, old_versions]
        self._journal = self._journal_for(task)
        self._open_files.callback(self._journal.close)
        self._draft = Draft(self._sink, staging.out / self.path.name, staging.work, self._journal, self._info)
        self._open_files.callback(self._draft.close)
        if self._draft.count:
            log.warning("resuming after %s samples", f"{self._draft.count:,}")

    def _journal_for(self, task: list[Any]) -> Journal:
        """Return the journal that an earlier run of the same task left if its draft can be resumed, or a new one."""
        if self._job and self._staging.journal.exists():
            journal = Journal(self._staging.journal)
            if journal.state.get("task") == task and journal.is_intact():
                return journal
            if journal.state.get("count"):
                log.warning("the sources or options changed since the interrupted run; starting over")
            journal.close()
        self._staging.reset()
        journal = Journal(self._staging.journal)
        journal.state["task"] = task
        return journal

    def _begin_appending(self, dialect: str | None) -> None:
        """Start with a copy of the old samples, so that the old dataset stays whole until the new one is."""
        old = open_source(self.path, Options(as_stored=True))
        manifest = appendable_manifest(old, self.path, dialect)
        self._info = joined_info(old, self.path, self._info)
        self._sink = sink_for(self._name_with_suffix, manifest.dialect)
        origin = old.info.origins[0]
        self._begin([file.version for file in origin.files])
        numbers = cast(WritableFormat[Any], formats()[origin.format]).index_keys(origin.data, manifest)
        for batch in stored_batches(old, self._active_draft().count, numbers):
            self._write_each(batch, _reraise)
        self._old_count = len(old)

    def _write_each(self, samples: Samples, on_error: ErrorHandler) -> None:
        """Add the samples at once, or else in halves, which finds the bad ones."""
        try:
            if self._add(samples, may_decline=True):
                return
        except DataError as error:
            if len(samples) == 1:
                on_error(self._located(error, samples.keys[0]))
                return
        self._write_each(samples[: len(samples) // 2], on_error)
        self._write_each(samples[len(samples) // 2 :], on_error)

    def _refusal(self, samples: Samples, is_trial: bool = False) -> DataError | None:
        """Add the samples, or return why not."""
        try:
            self._add(samples, is_trial=is_trial)
        except DataError as error:
            return error
        return None

    def _located(self, error: DataError, key: Key | None, at: int = 0) -> DataError:
        where = f"key {key!r}"
        if key is None:
            where = f"sample {self._active_draft().count + at}"
        located = with_location(error, f"{self.path}, {where}")
        vars(located).update(vars(error))
        return cast(DataError, located)

    def _add(self, samples: Samples, *, may_decline: bool = False, is_trial: bool = False) -> bool:
        draft = self._active_draft()
        try:
            if self._old_count and self._info.classes:
                for label in samples.columns.get(MAIN_LABEL, ()):
                    check_label(label, len(self._info.classes))
            return not samples.keys or draft.add(samples, may_decline=may_decline, is_trial=is_trial)
        except DataError:
            raise
        except BaseException:
            with self._guard():  # only now, as entering it for each sample is slow
                raise

    def _finish(self) -> None:
        draft = self._active_draft()
        names = self._sink.names(self.path.name)
        with self._guard(fatal=BaseException):
            self.skipped = self._journal.skipped()
            if not draft.count:
                message = f"no samples were written to {self.path}"
                if self.skipped:
                    message += f" ({len(self.skipped)} were skipped, first {self.skipped[0]})"
                raise DataError(message)
            draft.finish()
            self._open_files.close()
            self._staging.check_free(names, overwrite=self._may_replace)
            self._staging.publish(names, self._job)
            self.finished = True
            self._release()

    def _release(self, *, keep: bool = False) -> None:
        self._closed = True
        try:
            self._open_files.close()
        finally:
            self._staging.release(keep=keep)

    def _active_draft(self) -> Draft:
        if self._closed or self._draft is None:
            raise UsageError(f"the writer of {self.path} is closed")
        return self._draft

    @contextmanager
    def _guard(self, fatal: type[BaseException] = StorageError) -> Iterator[None]:
        """End the writer if a write fails halfway, as that has spoilt the draft's open block."""
        try:
            with wrap_write_errors(self.path):
                yield
        except BaseException as error:
            if isinstance(error, fatal) or not isinstance(error, Error):
                self.abort(error)
            raise


class Writer(BaseWriter):
    """Write a dataset that appears when the writer closes, and not at all if the `with` block raises.

    Every sample has the same fields. Threads may share a writer: samples are stored in the order in which their
    `write` calls get their turn.

    Args:
        path: A local destination. Its suffix names the format: `.lmdb`, `.rec`, `.h5`, `.mat`, `.tar` or `.parquet`.
        overwrite: Replace a dataset that is there. It stays whole until the new one is complete.
        append: Add to the dataset that is there, which anyrec must have written. Its samples are copied first.
        classes: The classes' names, in the order of their labels.
        masks: The fields besides `mask` whose images hold class ids, and not colours.
        roles: What fields are to the ops, such as {"gt": "mask"}; see `anyrec.roles`.
        dialect: Another tool's layout to write, such as `"insightface"`. By default anyrec's own.
        format: The format for a name without a suffix, such as `"lmdb"`.
        job: A text that names the input and all else that shapes the result. A writer with the same `job` as an
            interrupted one goes on from its last commit, and `done` then says how many samples to pass over.

    Attributes:
        path: The destination, as an absolute path.
        finished: Whether the dataset is in place. It is true from the start if an interrupted `job` got that far.
        skipped: The reasons that were given to `skip`, once the writer has closed.

    Example:
        >>> with anyrec.Writer("pets.rec", classes=["cat", "dog"]) as writer:
        ...     writer.write({"image": np.zeros((8, 8, 3), np.uint8), "label": 1}, key="rex")
        >>> int(anyrec.open("pets.rec").by_key("rex")["label"])
        1
    """

    def __init__(
        self,
        path: Location,
        *,
        overwrite: bool = False,
        append: bool = False,
        classes: Sequence[str] | None = None,
        masks: Sequence[str] = (),
        roles: Mapping[str, Role] | None = None,
        dialect: str | None = None,
        format: str | None = None,
        job: str | None = None,
    ) -> None:
        names = None
        if classes is not None:
            names = class_names(classes)
        info = DatasetInfo(names, given_roles(roles, masks))
        super().__init__(path, info, overwrite=overwrite, append=append, dialect=dialect, format=format, job=job)


class BatchWriter(BaseWriter):
    """The writer of anyrec's own tools, which know a whole `DatasetInfo` and have their samples in batches."""

    def write_each(self, samples: Samples, on_error: ErrorHandler) -> None:
        """Write the samples, and call `on_error` in turn for each that is refused."""
        with self._lock:
            self._write_each(samples, on_error)


def _given_samples(columns: Mapping[str, Any], keys: Any) -> Samples:
    if not isinstance(columns, Mapping) or not columns:
        raise DataError(f"a batch is a dict with one or more named columns, not {str(columns)[:80]}")
    columns = {name: as_column(column, f"the column {name!r}") for name, column in columns.items()}
    lengths = {name: len(column) for name, column in columns.items()}
    unset = [None] * max(lengths.values())
    if keys is None:
        keys = unset
    keys = list(with_ints(as_column(keys, "keys")))
    if {*lengths.values()} != {len(keys)}:
        raise DataError(f"the batch has {len(keys)} samples, but its columns have the lengths {lengths}")
    return Samples(columns, keys, unset)


def _reraise(error: DataError) -> NoReturn:
    raise error
