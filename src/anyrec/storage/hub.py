"""Pins repositories of the Hugging Face Hub to a commit, so that a push changes no open dataset."""

import os
from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

from anyrec.errors import NotFoundError, UsageError
from anyrec.redaction import links_of
from anyrec.storage.braces import expanded
from anyrec.storage.filesystems import COMMITS, StorageOptions, file_system, is_denial, with_retries
from anyrec.storage.urls import restored_url, with_root_replaced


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
