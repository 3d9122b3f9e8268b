"""Spells the calls of a refusal as command lines."""

import shlex
import sys
from collections.abc import Iterator, Mapping

from anyrec.advice import spelled
from anyrec.display.text import escaped
from anyrec.errors import Error
from anyrec.layouts.decide import Choice, ChoiceError
from anyrec.redaction import url_name
from anyrec.tools.arguments import absolute


def message_of(error: Error) -> str:
    """Return an error's text, in which only the advice breaks lines."""
    if not isinstance(error, ChoiceError) or not error.calls:
        return escaped(str(error))
    error.problem = escaped(error.problem)
    return str(spelled(error, lambda choice: _command(choice, error.sources)))


def _command(choice: Choice, sources: list[str]) -> str:
    """Return the command that was run, with the choice in place of its own sources and flags."""
    flags = {"--" + name.replace("_", "-"): value for name, value in choice.items() if name != "source"}
    given = set(map(absolute, sources)) if "source" in choice else set()
    chosen = list(_values(choice.get("source", ())))
    words = []
    rest = iter(sys.argv[1:])
    for word in rest:
        if word in flags:
            next(rest, None)
        elif absolute(word) in given:
            words += chosen
            chosen = []
        elif word.partition("=")[0] not in flags:
            words.append(url_name(word))
    words += [word for flag, value in flags.items() for one in _values(value) for word in (flag, one)]
    return shlex.join(["anyrec", *words])


def _values(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        return (f"{name}={item}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return map(str, value)
    return iter([str(value)])
