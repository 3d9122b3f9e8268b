"""fsspec's file systems, with retries, and with errors that hold no credentials."""

import os
import random
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from anyrec.errors import Error, NotFoundError, StorageError, UsageError

Result = TypeVar("Result")

CONNECTIONS = 64
TRIES = 6
FIRST_WAIT = 0.2  # seconds; each later one is twice as long
PATIENCE = 60  # seconds for which a server may be silent
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class DeniedError(StorageError, PermissionError):
    """The server refuses these credentials."""


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def file_system(url: str) -> tuple[Any, str]:
    """And the URL's path in it. Each process has its own, as connections do not survive a fork."""
    try:
        import fsspec

        if is_http(url) or url.startswith("s3://"):
            system = _shared("http" if is_http(url) else "s3", os.getpid())
            return system, system._strip_protocol(url)
        return tuple(fsspec.core.url_to_fs(url, use_listings_cache=False))
    except ImportError as error:
        raise UsageError(f"reading {url} needs anyrec[remote], or that protocol's fsspec package ({error})") from None
    except ValueError as error:
        raise UsageError(f"{url} cannot be opened: {error}") from None


@cache
def _shared(protocol: str, process: int) -> Any:
    import aiohttp
    import fsspec

    from anyrec.storage.http import StrictHttp

    if protocol == "http":
        timeout = aiohttp.ClientTimeout(sock_connect=PATIENCE, sock_read=PATIENCE)
        return StrictHttp(skip_instance_cache=True, client_kwargs={"timeout": timeout, "trust_env": True})
    settings = {"max_pool_connections": CONNECTIONS} | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return fsspec.filesystem("s3", config_kwargs=settings, use_listings_cache=False, skip_instance_cache=True)


def persistently(url: str, request: Callable[[], Result]) -> Result:
    """Tries again after any failure that may pass."""
    for attempt in range(TRIES):
        time.sleep(attempt and FIRST_WAIT * 2 ** (attempt - 1) * random.uniform(0.5, 1.5))
        try:
            return request()
        except Error:
            raise
        except FileNotFoundError:
            raise NotFoundError(f"{url}: no such object; check the URL") from None
        except Exception as error:
            cause = _described(error, url)
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise DeniedError(f"{url}: access is denied ({cause}); check the credentials") from None
    raise StorageError(f"{url}: {TRIES} tries failed, the last with {cause}; check the server and the network")


def _described(error: Exception, url: str) -> str:
    text = f"{type(error).__name__}: {error}"
    for secret in filter(None, [url.partition("?")[2], *map(os.environ.get, _SECRET_VARIABLES)]):
        text = text.replace(secret, "...")
    return text
