"""`pyarrow.deserialize`, which pyarrow 12 removed."""

from collections.abc import Sequence
from typing import Any

from anyrec.codecs import arrow


def deserialize(obj: Any, *, allow: Sequence[str] = ()) -> Any:
    """Arrays come back writable. An embedded pickle may name only safe globals, and those in `allow`."""
    return arrow.loads(bytes(memoryview(obj)), allow)
