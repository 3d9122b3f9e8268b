"""Files on a server, read by concurrent, merged range requests."""

import enum
import inspect
import io
import logging
import re
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, TypeVar

import xxhash

from anyrec.errors import DeniedError, NotFoundError, StorageError
from anyrec.lazy import cached_property
from anyrec.redaction import links_of, url_name
from anyrec.storage import workarounds
from anyrec.storage.file import File, Stream
from anyrec.storage.filesystems import CONNECTIONS, StorageOptions, file_system, is_http, with_retries
from anyrec.threads import is_pool_thread, result_of

MERGED_GAP = 128 << 10  # fetching this much that nobody wants costs less than another request
REQUEST_BYTES = 4 << 20
ROUND_BYTES = 256 << 20
STREAM_BUFFER = 256 << 10
HUB_THREADS = 16
ABSENT_NAME = "anyrec-absent-4f1c9e7b"
CONTENT_TAGS = ("ETag", "etag", "generation", "blob_id")
TIME_TAGS = ("Last-Modified", "LastModified", "last_modified", "mtime", "updated", "created")

Result = TypeVar("Result")
Span = tuple[int, int]
Replies = dict[Span, bytes | Exception]

log = logging.getLogger("anyrec")


class Answer(enum.Enum):
    """What a server does when it is asked for a file."""

    FILE = "sends a file"
    ABSENT = "finds nothing"
    DENIED = "denies access"
    PAGE = "sends a web page"


def info_of(url: str, storage_options: StorageOptions = None) -> Mapping[str, Any]:
    """Return the server's description of a file or folder, with retries."""
    system, path = file_system(url, storage_options)

    def ask() -> Any:
        if _is_async(system.info):
            return _on_loop(system, system._info(path))
        return _on_thread(lambda: system.info(path))

    return dict(with_retries(url, ask, storage_options))


def _path_and_rest(url: str) -> tuple[str, str]:
    """Cut a URL where the file's name ends. A query or the rest of a chain may follow."""
    end = 0
    for link in links_of(url):
        if "://" in link:
            path = link
            if is_http(link):
                path = re.split("[?#]", link)[0]
            end += len(path)
            return url[:end], url[end:]
        end += len(f"{link}::")
    return url, ""


def joined_url(url: str, name: str) -> str:
    """Return the URL of a name in a folder. A signed URL keeps its query."""
    path, rest = _path_and_rest(url)
    return f"{path.rstrip('/')}/{name}{rest}"


class RemoteFile(File):
    """A file at a URL. After each read the server is asked whether it has changed."""

    remote = True

    def __init__(self, url: str, info: Mapping[str, Any], storage_options: StorageOptions = None) -> None:
        self.location = url
        self.name = url_name(url)
        self.size = int(info["size"])
        self.storage_options = storage_options
        self._stamp = _stamp(info)
        self.version = _version(url, info)
        self._siblings: dict[str, File | None] = {}
        self._hidden: set[str] = set()

    @property
    def basename(self) -> str:
        return _path_and_rest(self.location)[0].rpartition("/")[2]

    def sibling(self, name: str) -> File | None:
        if name not in self._siblings:
            self._siblings[name] = self._find_sibling(name)
        return self._siblings[name]

    def may_hide(self, name: str) -> bool:
        return self.sibling(name) is None and name in self._hidden

    def _find_sibling(self, name: str) -> File | None:
        url = self._sibling_url(name)
        answer, info = self._ask_for(url)
        if answer is Answer.FILE:
            return RemoteFile(url, info, self.storage_options)
        if answer is Answer.ABSENT:
            return None
        if answer is not self._answer_for_absent:
            raise StorageError(
                f"{url_name(url)} may belong to {self.basename}, but the server {answer.value} for it, "
                "which it does not for a missing file. Have the server give it, or download the dataset"
            )
        log.warning("going on without %s: the server %s for it, as for a missing file", url_name(url), answer.value)
        self._hidden.add(name)
        return None

    @cached_property
    def _answer_for_absent(self) -> Answer:
        """The answer for a missing file. S3 may deny it, a signed URL always does, and sites send pages."""
        return self._ask_for(self._sibling_url(ABSENT_NAME))[0]

    def _sibling_url(self, name: str) -> str:
        path, rest = _path_and_rest(self.location)
        return f"{path.rpartition('/')[0]}/{name}{rest}"

    def _ask_for(self, url: str) -> tuple[Answer, Mapping[str, Any]]:
        try:
            info = info_of(url, self.storage_options)
        except NotFoundError:
            return Answer.ABSENT, {}
        except DeniedError:
            return Answer.DENIED, {}
        if info.get("page"):
            return Answer.PAGE, info
        if info["type"] == "file":
            return Answer.FILE, info
        return Answer.ABSENT, info

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_RemoteStream(self), STREAM_BUFFER)

    def _read(self, offsets: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
        parts: list[list[bytes]] = [[] for _ in offsets]
        for requests in _rounds(_requests(offsets, sizes)):
            replies = self._fetch(list(requests))
            for (first, _), segments, data in zip(requests, requests.values(), replies, strict=True):
                for start, end, number in segments:
                    parts[number].append(data[start - first : end - first])
        self._check_unchanged()
        return list(map(b"".join, parts))

    def _fetch(self, spans: list[Span]) -> list[bytes]:
        system, path = file_system(self.location, self.storage_options)
        found: dict[Span, bytes] = {}

        def fetch_missing() -> None:
            workarounds.collect_if_due()
            failure = None
            replies = _get_ranges(system, path, [span for span in spans if span not in found])
            for (start, end), reply in replies.items():
                if isinstance(reply, Exception):
                    failure = reply
                elif len(reply) != end - start:
                    failure = OSError(f"a reply has {len(reply)} bytes for a range of {end - start}")
                else:
                    found[start, end] = reply
            if failure:
                self._check_unchanged()
                raise failure

        with_retries(self.location, fetch_missing, self.storage_options)
        return [found[span] for span in spans]

    def _check_unchanged(self) -> None:
        info = info_of(self.location, self.storage_options)
        if info.get("page"):
            raise StorageError(f"{self.name}: the server now sends a web page in its place; see what that says")
        if _stamp(info) != self._stamp:
            raise StorageError(f"{self.name} changed after it was opened; open it again once nothing writes to it")


class _RemoteStream(Stream):
    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._while_open = ExitStack()
        self._while_open.enter_context(workarounds.paused())

    def close(self) -> None:
        self._while_open.close()
        super().close()


def _version(url: str, info: Mapping[str, Any]) -> str:
    if any(map(info.get, CONTENT_TAGS)):
        return _stamp(info)
    if any(map(info.get, TIME_TAGS)):
        # The name lacks the query, which may be all that tells two files apart.
        return _stamp(info) + xxhash.xxh3_64_hexdigest(url.encode())
    return _stamp(info) + secrets.token_hex()  # nothing shows a change, so nothing is reused


def _stamp(info: Mapping[str, Any]) -> str:
    """Return the size and the best tag that the server gives."""
    tags = filter(None, map(info.get, CONTENT_TAGS + TIME_TAGS))
    return f"{info['size']}:{next(tags, '')}"


Subrange = tuple[int, int, int]  # a start, an end, and the number of the range that it is part of


def _segments(offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Subrange]:
    for number, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        for start in range(offset, offset + size, REQUEST_BYTES):
            yield start, min(start + REQUEST_BYTES, offset + size), number


def _requests(offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[tuple[Span, list[Subrange]]]:
    """Plan the requests. Near ranges share one, and a long range takes several."""
    first = last = 0
    merged: list[Subrange] = []
    for segment in sorted(_segments(offsets, sizes)):
        start, end, _ = segment
        if merged and start >= last and (start - last > MERGED_GAP or end - first > REQUEST_BYTES):
            yield (first, last), merged
            merged = []
        if not merged:
            first = start
        last = max(last, end)
        merged.append(segment)
    if merged:
        yield (first, last), merged


def _rounds(requests: Iterator[tuple[Span, list[Subrange]]]) -> Iterator[dict[Span, list[Subrange]]]:
    """Group the requests, to bound the memory that the gaps take."""
    chosen = {}
    size = 0
    for (start, end), segments in requests:
        chosen[start, end] = segments
        size += end - start
        if size >= ROUND_BYTES:
            yield chosen
            chosen = {}
            size = 0
    if chosen:
        yield chosen


def _get_ranges(system: Any, path: str, spans: Sequence[Span]) -> Replies:
    """Return the bytes or the error of each span. After many errors in a row, the rest are not asked for."""
    if _is_async(system.cat_file):
        return _on_loop(system, _concurrently(system, path, spans))
    if system.protocol == "hf":  # of other blocking file systems, it is unknown whether threads can share them
        return _on_threads(system, path, list(spans))
    return _on_thread(lambda: _in_turn(system, path, spans))


def _is_async(method: Callable[..., Any]) -> bool:
    """Tell whether a method wraps a coroutine. `async_impl` would not do: wrappers inherit it without having any."""
    return inspect.iscoroutinefunction(inspect.unwrap(method))


def _on_loop(system: Any, request: Coroutine[Any, Any, Result]) -> Result:
    import asyncio

    return result_of(asyncio.run_coroutine_threadsafe(request, system.loop))


def _on_thread(request: Callable[[], Result]) -> Result:
    if not is_pool_thread():
        return request()
    return result_of(_started(request))


def _on_threads(system: Any, path: str, spans: list[Span]) -> Replies:
    waiting = iter(spans)
    try:
        futures = [_started(lambda: _in_turn(system, path, waiting)) for _ in spans[:HUB_THREADS]]
        return {span: reply for future in futures for span, reply in result_of(future).items()}
    finally:
        spans.clear()  # which ends the threads that are left behind


def _started(request: Callable[[], Result]) -> Future[Result]:
    """Run a blocking call on a daemon thread, which can be left behind though not cancelled."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return future


async def _concurrently(system: Any, path: str, spans: Sequence[Span]) -> Replies:
    import asyncio

    replies: Replies = {}
    waiting = iter(spans)
    failures_in_a_row = 0

    async def fetch() -> None:
        nonlocal failures_in_a_row
        for start, end in waiting:
            try:
                replies[start, end] = await system._cat_file(path, start=start, end=end)
                failures_in_a_row = 0
            except Exception as error:
                replies[start, end] = error
                failures_in_a_row += 1
            if failures_in_a_row >= CONNECTIONS:
                return

    await asyncio.gather(*(fetch() for _ in spans[:CONNECTIONS]))
    return replies


def _in_turn(system: Any, path: str, spans: Iterable[Span]) -> Replies:
    from fsspec import AbstractFileSystem

    replies: Replies = {}
    has_own_way = type(system).cat_file is not AbstractFileSystem.cat_file
    for start, end in spans:
        try:
            if has_own_way:
                replies[start, end] = system.cat_file(path, start=start, end=end)
            else:
                replies[start, end] = workarounds.read_unbuffered(system, path, start, end)
        except Exception as error:
            replies[start, end] = error
            break
    return replies
