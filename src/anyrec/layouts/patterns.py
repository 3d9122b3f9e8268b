"""The language of `pattern=`, which says what parts of a name stand for the sample and for the field."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from anyrec.errors import UsageError
from anyrec.keys import as_bytes

Match = re.Match[bytes]

_TOKEN = re.compile(r"\{(\w+)(?::([^{}]*))?\}|\*|[^{}*]+|.")
_LABEL = re.compile(r"\{label[:}]")
_SPECS = {"": ".+?", "d": "[0-9]+", "w": "[A-Za-z0-9]+", "name": "[^/]+?", "long": ".+"}


class _Piece(NamedTuple):
    role: str  # "field", "sample", "literal" or "any". A label is a part of the sample's name.
    expression: str


class Pattern:
    """A pattern such as `{person}/{field}/{index}`.

    `{field}` names the field, and all other parts in braces name the sample. `{label}` is its class too.
    Each matches as little as it can.
    `{x:d}` matches only digits, `{x:w}` letters and digits, `{x:name}` no slash, and `{x:a|b}` one of these texts.
    `{x:long}` matches as much as it can. `*` matches what belongs to neither.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        pieces = list(_pieces(text))
        roles = [piece.role for piece in pieces]
        if "sample" not in roles or roles.count("field") > 1:
            raise UsageError(
                f"pattern={text!r} needs a part for the sample, such as {{key}}, and at most one {{field}}"
            )
        if len(_LABEL.findall(text)) > 1:
            raise UsageError(f"pattern={text!r} has several {{label}}; name the others differently")
        self.has_field = "field" in roles
        if not self.has_field:
            pieces.append(_Piece("field", ""))
        runs = groupby(pieces, lambda piece: piece.role in ("field", "any"))
        expression = "".join(_grouped(list(run)) for _, run in runs)
        regex = re.compile(as_bytes(expression), re.DOTALL)
        self.match = regex.fullmatch
        self.has_label = "label" in regex.groupindex
        self._groups = [number for number in range(1, regex.groups + 1) if number not in regex.groupindex.values()]

    def sample(self, found: Match) -> bytes:
        """Return the parts of a matched name that stand for the sample, with a slash between them."""
        return b"/".join(map(found.group, self._groups))

    def parts(self, found: Match) -> list[bytes]:
        """Return the parts of a matched name that stand for the sample."""
        return list(map(found.group, self._groups))

    def with_parts(self, found: Match, parts: list[bytes]) -> bytes:
        """Return the name that the same field has in the sample with these parts."""
        name = found.string
        for group, part in reversed(list(zip(self._groups, parts, strict=True))):
            name = name[: found.start(group)] + part + name[found.end(group) :]
        return name


def as_literal(text: str) -> str:
    """Return a pattern's piece that matches this text."""
    return re.sub("[{}]", "*", text)


def _pieces(text: str) -> Iterator[_Piece]:
    for token in _TOKEN.finditer(text):
        name, spec = token.groups("")
        if token[0] in "{}":
            raise UsageError(f"pattern={text!r} has a stray brace; write it like '{{field}}/{{index}}'")
        if token[0] == "*":
            yield _Piece("any", "[^/]*?")
        elif not name:
            yield _Piece("literal", re.escape(token[0]))
        elif name == "field":
            yield _Piece("field", _expression(spec, text))
        elif name == "label":
            yield _Piece("sample", f"(?P<label>{_expression(spec, text)})")
        else:
            yield _Piece("sample", _expression(spec, text))


def _expression(spec: str, text: str) -> str:
    if "|" in spec:
        return "(?:" + "|".join(map(re.escape, spec.split("|"))) + ")"
    if spec not in _SPECS:
        raise UsageError(f"pattern={text!r}: after a colon comes d, w, name, long or a list like a|b, not {spec!r}")
    return _SPECS[spec]


def _grouped(run: list[_Piece]) -> str:
    """Return the expression of neighbouring pieces, in which one group spans all that name the sample."""
    expressions = [piece.expression for piece in run]
    for at, piece in enumerate(run):
        if piece.role == "field":
            expressions[at] = f"(?P<field>{piece.expression})"
    samples = [at for at, piece in enumerate(run) if piece.role == "sample"]
    if samples:
        expressions[samples[0]] = "(" + expressions[samples[0]]
        expressions[samples[-1]] += ")"
    return "".join(expressions)
