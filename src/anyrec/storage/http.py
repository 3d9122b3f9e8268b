"""HTTP for fsspec, made strict. fsspec's own takes any failure for a missing file, and any reply for the range."""

import codecs
import re
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from anyrec.errors import UsageError
from anyrec.redaction import url_name

PAGE_START = 16  # bytes that tell a web page from a file served with the wrong type
_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_ERRORS: dict[int, type[OSError]] = {
    401: PermissionError,
    403: PermissionError,
    404: FileNotFoundError,
    410: FileNotFoundError,
}
_listing_query = ContextVar("listing_query", default="")


def exact_url(url: str) -> yarl.URL:
    """Escape only what cannot be sent. A signature covers the URL's text, so existing escapes must stay."""
    parts = urlsplit(url)
    origin = yarl.URL(f"{parts.scheme}://{parts.netloc}")
    target = parts.path
    if "/../" in target:
        target = yarl.URL(url).raw_path
    if parts.query:
        target += f"?{parts.query}"
    escaped = quote(_LONE_PERCENT.sub("%25", target), safe="%/?:@!$&'()*+,;=[]", errors="surrogateescape")
    return yarl.URL(str(origin).rstrip("/") + escaped, encoded=True)


class ExactRequest(aiohttp.ClientRequest):
    """Treats the URL of a redirect as `exact_url` treats the first."""

    def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
        super().__init__(method, exact_url(str(url)), **options)


class StrictHttp(HTTPFileSystem):  # type: ignore[misc]
    """An HTTP file system that tells failures from missing files, and checks that each reply is the range."""

    def encode_url(self, url: str) -> yarl.URL:
        return exact_url(url + _listing_query.get())

    async def _ask(self, url: str, start: int, end: int) -> Any:
        headers = {**self.kwargs.get("headers", {}), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        session = await self.set_session()
        reply = await session.get(self.encode_url(url), **(self.kwargs | {"headers": headers}))
        if reply.status >= HTTPStatus.BAD_REQUEST and reply.status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            reply.release()
            raise _ERRORS.get(reply.status, OSError)(f"HTTP {reply.status} {reply.reason}")
        return reply

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """Ask by GET, since a signed URL allows no other method. A web page counts as a directory."""
        async with await self._ask(url, 0, 1) as reply:
            info = {"name": url, "size": 0, "type": "file"}
            info |= {name: reply.headers.get(name) for name in ("ETag", "Last-Modified")}
            if reply.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return info
            if await self._is_page(url, reply):
                return info | {"type": "directory", "page": True}
            found = _RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if found:
                await reply.read()  # which keeps the connection
                return info | {"size": int(found[2])}
            if reply.content_length != 0:
                raise _ignores_ranges(url)
            return info

    async def _is_page(self, url: str, reply: Any) -> bool:
        if reply.content_type != "text/html":
            return False
        if reply.status != HTTPStatus.PARTIAL_CONTENT:
            return True
        async with await self._ask(url, 0, PAGE_START) as longer:
            start = await longer.read()
        return start.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in (b"<", b"")

    async def _cat_file(self, url: str, start: int, end: int, **_: Any) -> bytes:
        async with await self._ask(url, start, end) as reply:
            found = _RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status == HTTPStatus.OK and reply.content_type == "text/html":
                raise OSError("a web page came in place of the data")
            if reply.status == HTTPStatus.OK:
                raise _ignores_ranges(url)
            if not found or int(found[1]) != start:
                raise OSError("the reply holds another range")
            return bytes(await reply.read())

    async def _find(self, path: str, *arguments: Any, **options: Any) -> Any:
        """List a folder. A query is sent with each request, and the names found are then relative to the folder."""
        folder, mark, query = path.partition("?")
        if not query or not options.get("detail") or options.get("withdirs"):  # the last is a glob
            return await super()._find(path, *arguments, **options)
        _listing_query.set(mark + query)  # for this task only
        found = await super()._find(folder, *arguments, **options)
        return {name.removeprefix(folder): info for name, info in found.items()}

    async def _ls_real(self, url: str, detail: bool = True, **options: Any) -> Any:
        try:
            return await super()._ls_real(url, detail, **options)
        except FileNotFoundError:
            raise
        except OSError as error:  # for which fsspec would leave the folder out of a search
            raise aiohttp.ClientError(str(error)) from None


def _ignores_ranges(url: str) -> UsageError:
    return UsageError(
        f"the server of {url_name(url)} ignores range requests, so it cannot be read in place; download the file"
    )
