"""Defines a tuple that also says which samples are padding, and reaches into the containers of a batch."""

import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Protocol, Self, runtime_checkable

PLAIN = frozenset([int, float, str, bytes])


@runtime_checkable
class _Movable(Protocol):
    to: Callable[..., Any]


class TupleBatch(tuple[Any, ...]):
    """Unpacks as the dataset's tuples do, and has `padding` as an attribute. To torch and jax that is its last leaf."""

    padding: Any

    @classmethod
    def of(cls, items: Iterable[Any], padding: Any) -> Self:
        """Make a batch, and introduce the class to the frameworks that are loaded by now."""
        if "torch.utils._pytree" in sys.modules:
            _register_with_torch()
        if "jax.tree_util" in sys.modules:
            _register_with_jax()
        batch = cls(items)
        batch.padding = padding
        return batch

    def to(self, *arguments: Any, **options: Any) -> Any:
        """Call `to` on every tensor. Lightning moves a batch so, and would otherwise rebuild it without `padding`."""
        return each(self, _Movable, lambda value: value.to(*arguments, **options))


def each(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Change the values of a kind inside containers, which keep their types. torch's pytree lacks most of these."""
    if isinstance(value, TupleBatch):
        return value.of(each(tuple(value), kind, change), each(value.padding, kind, change))
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        if PLAIN.issuperset(map(type, value)):  # such as tokens, which are many
            return value
        rebuild = getattr(value, "_make", type(value))  # a named tuple's constructor takes its items apart
        return rebuild([each(item, kind, change) for item in value])
    if isinstance(value, MutableMapping):
        mapping = copy(value)
        for name, item in list(value.items()):
            mapping[name] = each(item, kind, change)
        return mapping
    if isinstance(value, Mapping):
        return type(value)(each(dict(value), kind, change))  # type: ignore[call-arg]
    if is_dataclass(value) and not isinstance(value, type):
        record = copy(value)
        for field in fields(value):  # past a frozen class's guard
            object.__setattr__(record, field.name, each(getattr(value, field.name, None), kind, change))
        return record
    return value


def _flatten(batch: TupleBatch) -> tuple[list[Any], None]:
    return [*batch, batch.padding], None


def _unflatten(leaves: Iterable[Any]) -> TupleBatch:
    *items, padding = leaves
    return TupleBatch.of(items, padding)


@cache
def _register_with_torch() -> None:
    pytree = sys.modules["torch.utils._pytree"]
    register = getattr(pytree, "register_pytree_node", None) or pytree._register_pytree_node  # renamed in torch 2.2
    register(TupleBatch, _flatten, lambda leaves, _: _unflatten(leaves))


@cache
def _register_with_jax() -> None:
    sys.modules["jax.tree_util"].register_pytree_node(TupleBatch, _flatten, lambda _, leaves: _unflatten(leaves))
