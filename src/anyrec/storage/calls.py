"""Calls to a file system that end at once when nobody waits for them any more."""

import inspect
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from anyrec.storage.filesystems import CONNECTIONS
from anyrec.threads import is_pool_thread, result_of

Result = TypeVar("Result")
Span = tuple[int, int]
Replies = dict[Span, bytes | Exception]

HUB_THREADS = 16


def get_info(system: Any, path: str) -> dict[str, Any]:
    """Return the file system's description of a path."""
    if _is_async(system.info):
        return dict(_on_loop(system, system._info(path)))
    return dict(_on_thread(lambda: system.info(path)))


def get_ranges(system: Any, path: str, spans: Sequence[Span]) -> Replies:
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
                replies[start, end] = _read_unbuffered(system, path, start, end)
        except Exception as error:
            replies[start, end] = error
            break
    return replies


def _read_unbuffered(system: Any, path: str, start: int, end: int) -> bytes:
    """Read a range without fsspec's megabytes of readahead."""
    from fsspec.caching import BaseCache, MMapCache

    with system.open(path, "rb") as stream:
        # Not every `open` takes `cache_type`, so the cache is swapped after it.
        cache = getattr(stream, "cache", None)
        is_blockcache = isinstance(cache, MMapCache)  # which the user has asked for
        if isinstance(cache, BaseCache) and not is_blockcache:
            stream.cache = BaseCache(stream.blocksize, stream._fetch_range, stream.size)
        stream.seek(start)
        return bytes(stream.read(end - start))
