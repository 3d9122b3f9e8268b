"""Keeps inflated chunks and decoded images in memory, for the neighbours that need them too."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from anyrec.system import at_fork
from anyrec.threads import resting

ENTRY_BYTES = 1 << 10  # what a value takes beyond its elements
HELD_BYTES = 256 << 20  # by all files together

_all: "weakref.WeakSet[Kept]" = weakref.WeakSet()


class _Entry:
    def __init__(self) -> None:
        self.making = threading.Lock()
        self.value: Any = None
        self.size = 0


class Kept:
    """The values that were used last, within a budget of bytes. Threads that want the same one make it once."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, (self._budget,)

    def clear(self) -> None:
        """Forget all values. No other thread may be at work."""
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._size = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Return a value that others share, and that must thus stay unchanged."""
        with self._lock:
            entry = self._entries.get(key) or self._entries.setdefault(key, _Entry())
            self._entries.move_to_end(key)
        if entry.size:
            return entry.value
        with resting():
            entry.making.acquire()
        try:
            if not entry.size:
                self._add(key, entry, make())
        finally:
            entry.making.release()
        return entry.value

    def _add(self, key: Hashable, entry: _Entry, value: Any) -> None:
        with self._lock:
            entry.value = value
            entry.size = ENTRY_BYTES + getattr(value, "nbytes", 0)
            if self._entries.get(key) is entry:
                self._size += entry.size
            while self._size > self._budget:
                self._size -= self._entries.popitem(last=False)[1].size


class Held(dict[Hashable, Any]):
    """What one file keeps for later reads. A value goes with the file, or when it is the oldest of all files'."""

    def keep(self, key: Hashable, value: Any, size: int) -> None:
        """Add a value of `size` bytes, if it fits at all."""
        if size < HELD_BYTES:
            self[key] = value
            _claims.get(object(), lambda: _Claim(weakref.ref(self), key, size))


class _Claim(NamedTuple):
    """A held value's part of the budget."""

    holder: "weakref.ref[Held]"
    key: Hashable
    nbytes: int

    def __del__(self) -> None:
        held = self.holder() or Held()
        held.pop(self.key, None)


_claims = Kept(HELD_BYTES)


def _clear_all() -> None:
    """Free the locks that the parent's other threads held."""
    for kept in _all:
        kept.clear()


at_fork(after_in_child=_clear_all)
