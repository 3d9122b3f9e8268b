"""fsspec's file systems, with retries, with errors that hold no credentials, and with the Hub pinned to a commit."""

import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from anyrec.errors import DeniedError, Error, NotFoundError, StorageError, UsageError
from anyrec.redaction import has_unclear_host, links_of, redacted, secrets_in, url_name, without
from anyrec.storage.urls import expanded, restored_url, with_root_replaced
from anyrec.threads import sleep

Result = TypeVar("Result")
StorageOptions = Mapping[str, Any] | None  # fsspec's; they may hold credentials

CONNECTIONS = 64
TRIES = 6
FIRST_WAIT = 0.2  # seconds; each later one is twice as long
TIMEOUT_SECONDS = 60  # for which a server may be silent
COMMITS = "anyrec_commits"  # the storage option that `hub.pinned` adds
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")

_systems: list[tuple[object, Any]] = []  # a list, as options cannot be hashed


def is_http(url: str) -> bool:
    """Tell whether the URL is one of HTTP or HTTPS."""
    return url.lower().startswith(("http://", "https://"))


def file_system(url: str, storage_options: StorageOptions = None) -> tuple[Any, str]:
    """Return the URL's file system, and its path there. Equal options share connections within a process."""
    name = url_name(url)
    if any(map(has_unclear_host, links_of(url))):
        raise UsageError(f"{name} has no clear host; write / ? # in a password as %2F %3F %23, and a later @ as %40")
    try:
        return _file_system(url, dict(storage_options or {}))
    except ImportError as error:
        raise UsageError(f"reading {name} needs anyrec[remote], or that protocol's fsspec package ({error})") from None
    except (ValueError, TypeError) as error:
        raise _malformed(url, _described(error, url, storage_options)) from None
    except Exception as error:  # some file systems connect, or read an archive, when they are made
        cause = _described(error, url, storage_options)
        raise StorageError(f"{name} cannot be opened ({cause}); check the URL and the server") from None


def _file_system(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    import fsspec

    url = with_root_replaced(url, options.pop(COMMITS, {}))
    if is_http(url):
        return _shared(_http, options), url
    if url.startswith("s3://"):
        if "@" in url.split("/")[2]:
            raise ValueError("S3 takes credentials as the storage options key and secret, not in the URL")
        system = _shared(_s3, options)
        return system, system._strip_protocol(url)
    return tuple(fsspec.core.url_to_fs(url, **{"use_listings_cache": False} | options))


def _shared(create: Callable[[dict[str, Any]], Any], options: dict[str, Any]) -> Any:
    key = (os.getpid(), create, options)  # connections do not survive a fork
    for known, system in _systems:
        if known == key:
            return system
    system = create(options)
    _systems.append((key, system))
    return system


def _http(options: dict[str, Any]) -> Any:
    import aiohttp

    from anyrec.storage.http import ExactRequest, StrictHttp

    timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
    client = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False, "request_class": ExactRequest}
    client |= options.get("client_kwargs", {})
    return StrictHttp(**options | {"client_kwargs": client, "skip_instance_cache": True})


def _s3(options: dict[str, Any]) -> Any:
    import fsspec

    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    config = {"max_pool_connections": CONNECTIONS} | configured | options.get("config_kwargs", {})
    ours = {"config_kwargs": config, "use_listings_cache": False, "skip_instance_cache": True}
    return fsspec.filesystem("s3", **options | ours)


def with_retries(url: str, request: Callable[[], Result], storage_options: StorageOptions = None) -> Result:
    """Try again after any failure that may pass. The options are only needed to keep them out of errors."""
    name = url_name(url)
    for attempt in range(TRIES):
        if attempt:
            sleep(FIRST_WAIT * 2 ** (attempt - 1) * random.uniform(0.5, 1.5))
        try:
            return request()
        except Error:
            raise
        except FileNotFoundError:
            raise NotFoundError(f"{name}: no such object; check the URL") from None
        except Exception as error:
            cause = _described(error, url, storage_options)
            if is_denial(error):
                raise DeniedError(f"{name}: access is denied ({cause}); {_advice_on_denial(url)}") from None
            if isinstance(error, TypeError) or type(error).__name__.startswith(("InvalidU", "ParamValidation")):
                raise _malformed(url, cause) from None
    raise StorageError(f"{name}: {TRIES} tries failed, the last with {cause}; check the server and the network")


def is_denial(error: BaseException | None) -> bool:
    """Tell whether a file system's error means that credentials are missing, or do not suffice."""
    name = type(error).__name__
    if isinstance(error, PermissionError) or "Credentials" in name or name == "LocalTokenNotFoundError":
        return True
    response = getattr(error, "response", None)
    return getattr(response, "status_code", getattr(error, "status", None)) in (401, 403)


def _advice_on_denial(url: str) -> str:
    if "hf://" in url:
        return "check the URL, log in with `hf auth login`, and for a gated repository ask for access on its page"
    if not url.startswith(("s3://", "s3a://")):
        return "check the credentials"
    return (
        "check the credentials. For a public bucket, pass storage_options={'anon': True}, "
        "or --storage-option anon=true to a command"
    )


def _malformed(url: str, cause: str) -> UsageError:
    return UsageError(f"{url_name(url)} cannot be opened ({cause}); check the URL and the storage options")


def _described(error: Exception, url: str, storage_options: StorageOptions) -> str:
    text = str(error).replace(url, url_name(url))
    variables = [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    secrets = [*secrets_in(url), *variables, *_texts_in(storage_options)]
    return f"{type(error).__name__}: {without(redacted(text), secrets)}"


def _texts_in(value: object) -> Iterator[str]:
    """Yield each text in nested options, and its words, as a server may quote the token of "Bearer TOKEN"."""
    if isinstance(value, str):
        yield from (value, *value.split(), *secrets_in(value))
    elif isinstance(value, Mapping):
        yield from _texts_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)


def pinned(locations: Iterable[str | os.PathLike[str]], storage_options: StorageOptions) -> StorageOptions:
    """Return the options, with the present commit of each repository among the locations that has none in them yet.

    The commits travel with the options, so the URLs stay as the user wrote them.
    """
    options = dict(storage_options or {})
    commits = dict(options.get(COMMITS, {}))
    urls = [url for url in map(restored_url, locations) if "hf://" in url]
    for url in chain.from_iterable(map(expanded, urls)):
        *outer, link = links_of(url)
        if not link.startswith("hf://") or with_root_replaced(link, commits) != link:
            continue
        own = options
        if outer:  # a chain has its options by protocol
            own = options.get("hf", {})
        system, _ = file_system(link, own | {"skip_instance_cache": True})  # a used one remembers what was missing
        commits |= with_retries(url, partial(_commit_of, system, link), options)
    if not commits:
        return storage_options
    return options | {COMMITS: commits}


def _commit_of(system: Any, url: str) -> dict[str, str]:
    """Map the start of the URL, which names the repository, to one that also names its commit."""
    from huggingface_hub import HfApi, constants

    try:
        found = system.resolve_path(url)
    except (ValueError, NotImplementedError):
        raise UsageError(f"{url} names no repository; write hf://datasets/OWNER/NAME/PATH") from None
    except FileNotFoundError as error:
        if is_denial(error.__cause__):
            raise PermissionError(error.__cause__) from None
        raise NotFoundError(f"{url}: no such repository or revision; check the URL, and your token's rights") from None
    if not hasattr(found, "revision"):  # a bucket has no commits
        return {}
    api = HfApi(system.endpoint, system.token)
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    commit = api.repo_info(found.repo_id, revision=found.revision, repo_type=found.repo_type, timeout=timeout).sha
    root = url.rstrip("/").removesuffix(found.path_in_repo).rstrip("/")
    return {root: f"{root.partition('@')[0]}@{commit}"}
