"""HTTP for fsspec, made strict. fsspec's own takes any failure for a missing file, and any reply for the range."""

import re
from typing import Any

from fsspec.implementations.http import HTTPFileSystem

from anyrec.errors import UsageError

_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class StrictHttp(HTTPFileSystem):  # type: ignore[misc]
    async def _ask(self, url: str, start: int, end: int) -> Any:
        headers = {**self.kwargs.get("headers", {}), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        reply = await (await self.set_session()).get(self.encode_url(url), **(self.kwargs | {"headers": headers}))
        if reply.status >= 400 and reply.status != 416:
            reply.release()
            kinds: dict[int, type[OSError]] = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
            raise kinds.get(reply.status, OSError)(f"HTTP {reply.status} {reply.reason}")
        return reply

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """By GET, since a signed URL allows no other method."""
        async with await self._ask(url, 0, 1) as reply:
            found = _RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            is_page = reply.content_type == "text/html"
            if not (found or is_page or reply.status == 416 or reply.content_length == 0):
                raise _ignores_ranges(url)
            if found:
                await reply.read()  # which keeps the connection
            versions = {name: reply.headers.get(name) for name in ("ETag", "Last-Modified")}
            return {
                "name": url,
                "size": int(found[2]) if found else 0,
                "type": "directory" if is_page else "file",
            } | versions

    async def _cat_file(self, url: str, start: int, end: int, **_: Any) -> bytes:
        async with await self._ask(url, start, end) as reply:
            found = _RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status == 200:
                raise _ignores_ranges(url)
            if not found or int(found[1]) != start:
                raise OSError("the reply holds another range")
            return bytes(await reply.read())


def _ignores_ranges(url: str) -> UsageError:
    return UsageError(f"the server of {url} ignores range requests, so it cannot be read in place; download the file")
