"""Files on a server, read by concurrent, merged range requests."""

import enum
import io
import logging
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import xxhash

from anyrec.errors import DeniedError, NotFoundError, StorageError
from anyrec.lazy import cached_property
from anyrec.redaction import links_of, url_name
from anyrec.storage import workarounds
from anyrec.storage.file import File, Stream
from anyrec.storage.filesystems import StorageOptions, file_system, is_http, with_retries
from anyrec.storage.workarounds import Span, get_info, get_ranges

MERGED_GAP = 128 << 10  # fetching this much that nobody wants costs less than another request
REQUEST_BYTES = 4 << 20
ROUND_BYTES = 256 << 20
STREAM_BUFFER = 256 << 10
ABSENT_NAME = "anyrec-absent-4f1c9e7b"
CONTENT_TAGS = ("ETag", "etag", "generation", "blob_id")
TIME_TAGS = ("Last-Modified", "LastModified", "last_modified", "mtime", "updated", "created")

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
    return with_retries(url, lambda: get_info(system, path), storage_options)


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

    def close(self) -> None:
        pass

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
            replies = get_ranges(system, path, [span for span in spans if span not in found])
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


Segment = tuple[int, int, int]  # a start, an end, and the number of the range that it is part of
Request = tuple[Span, list[Segment]]


def _segments(offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Segment]:
    for number, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
        for start in range(offset, offset + size, REQUEST_BYTES):
            yield start, min(start + REQUEST_BYTES, offset + size), number


def _requests(offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[Request]:
    """Plan the requests. Near ranges share one, and a long range takes several."""
    first = last = 0
    merged: list[Segment] = []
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


def _rounds(requests: Iterator[Request]) -> Iterator[dict[Span, list[Segment]]]:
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
