"""Tells URLs from local paths, and expands the braces by which WebDataset names shards."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from anyrec.errors import UsageError
from anyrec.redaction import links_of, url_name
from anyrec.system import path_in_url, slashed

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+_-]+(://|::)")
_COLLAPSED_URL = re.compile(r"([A-Za-z][A-Za-z0-9+_:-]+:)/(?!/)")  # what `Path` makes of one

MAX_NAMES = 1_000_000
_BRACES = re.compile(r"\{(?:(\d{1,9})\.\.(\d{1,9})|([^{}]*,[^{}]*))\}")


def is_url(location: str | os.PathLike[str]) -> bool:
    """Tell whether a location is a URL, even one that has been through `Path`."""
    return bool(_URL.match(restored_url(location)))


def restored_url(location: str | os.PathLike[str]) -> str:
    """Return the location as text. `Path("s3://a/b")` drops a slash, which is put back. A path gets `/`."""
    text = os.fspath(location)
    if not _URL.match(text):
        text = slashed(text)
    found = _COLLAPSED_URL.match(text)
    if not found or os.path.isdir(found[1]):
        return text
    scheme = found[1]
    rest = text[found.end() :]
    if scheme == "file:":
        return f"file:///{rest}"
    return f"{scheme}//{rest}"


def with_root_replaced(url: str, roots: Mapping[str, str]) -> str:
    """Return the URL with another start, if it lies in one of these folders. Of a chain, the last link counts."""
    link = links_of(url)[-1]
    for old, new in roots.items():
        if f"{link}/".startswith(f"{old}/"):
            return url.removesuffix(link) + new + link.removeprefix(old)
    return url


def local_path(location: str | os.PathLike[str]) -> Path:
    """Return the path, for an argument that has to be on this machine. Of URLs, only file:// is."""
    text = restored_url(location)
    if text.startswith("file://"):
        return Path(path_in_url(text))
    if is_url(text):
        raise UsageError(f"{url_name(text)} is a URL, but this takes a local path; use one, and copy the files")
    return Path(os.path.expanduser(text))


def expanded(pattern: str) -> list[str]:
    """Return the names that a pattern stands for. Without braces, that is itself."""
    found = _BRACES.search(pattern)
    if not found:
        return [pattern]
    ends = expanded(pattern[found.end() :])
    if found[3] is not None:
        words = found[3].split(",")
    else:
        numbers = range(int(found[1]), int(found[2]) + 1)[: MAX_NAMES + 1]
        width = len(found[1]) if found[1].startswith("0") else 0
        words = [f"{number:0{width}d}" for number in numbers]
    if not 0 < len(words) * len(ends) <= MAX_NAMES:
        raise UsageError(f"the braces {found[0]} must count upwards, and give at most {MAX_NAMES:,} names")
    return [pattern[: found.start()] + word + end for word in words for end in ends]
