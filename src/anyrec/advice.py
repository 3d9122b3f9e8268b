"""Turns a refusal into calls that are known to work, spelled for whatever the user called."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar, get_args

from anyrec.errors import Error
from anyrec.layouts.decide import Choice, ChoiceError, Mixing, listed
from anyrec.redaction import url_name
from anyrec.sources.base import Source
from anyrec.storage.urls import restored_url

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Trial = Callable[[Choice], Source]

MAX_CALLS = 5
MAX_TRIALS = 24
MAX_CALL_CHARACTERS = 1000
MAX_FOLLOW_UPS = 2  # a choice of split may leave the axis open


def tried(choices: Sequence[Choice], trial: Trial) -> list[tuple[Choice, str]]:
    """Return the choices that open, with what each gives. `trial` opens the whole input with some keywords."""
    calls: dict[tuple[str, str], tuple[Choice, str]] = {}
    for choice in choices[:MAX_TRIALS]:
        for whole, source in _working(choice, trial, MAX_FOLLOW_UPS, every=not calls):
            is_far_fetched = bool(calls) and len(source) == 1 and "split" not in whole
            if len(repr(whole)) <= MAX_CALL_CHARACTERS and not is_far_fetched:
                gives = _summary(source, whole)
                calls.setdefault((gives, repr((whole.get("split"), source.location(0)))), (whole, gives))
        if len(calls) >= MAX_CALLS:
            break
    return list(calls.values())[:MAX_CALLS]


def _working(choice: Choice, trial: Trial, follow_ups: int, *, every: bool) -> Iterator[tuple[Choice, Source]]:
    """Try a choice. Where it leaves another question open, try the likeliest answer, or with `every` the best two."""
    try:
        source = trial(choice)
    except ChoiceError as error:
        answers = error.choices[:MAX_TRIALS] if follow_ups else ()
    except Error:
        return
    else:
        if len(source):
            yield choice, source
        return
    wanted = 1 + every
    for answer in answers:
        kind = Mixing if Mixing in (type(choice), type(answer)) else dict
        for found in _working(kind({**choice, **answer}), trial, follow_ups - 1, every=False):
            yield found
            wanted -= 1
        if wanted <= 0:
            return


def _summary(source: Source, choice: Choice) -> str:
    text = f"{len(source)} sample{'s' * (len(source) != 1)}"
    if source.info.classes:
        text += f" in {len(source.info.classes)} classes ({', '.join(source.info.classes[:2])}, ...)"
    if isinstance(choice, Mixing):
        text += ", with all splits mixed"
    return f"{text}: {listed(f'{name} ({field})' for name, field in source.schema.items())}"


def spelled(error: ChoiceError, spell: Callable[[Choice], str]) -> ChoiceError:
    """Return the error with a line for each of its calls, as `spell` writes it."""
    lines = "".join(f"\n  {spell(choice)}\n    gives {gives}" for choice, gives in error.calls)
    advice = f"Choose a call (the likeliest is first):{lines}"
    if not lines:
        advice = "Say what the samples are with the options pattern, table, split, fields or sample_axis"
    whole = type(error)(f"{error.problem}. {advice}", error.choices)
    vars(whole).update(vars(error))
    return whole


def advises(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Have a public function's refusals show calls of that function, with the caller's own arguments.

    It also refuses a keyword that the `Unpack` of the function's `**options` lacks, as Python would.
    """
    signature = inspect.signature(function)
    known = set(signature.parameters)
    if "options" in known:
        (kind,) = get_args(signature.parameters["options"].annotation)
        known ^= {"options", *kind.__annotations__}

    @functools.wraps(function)
    def run(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for name in keywords.keys() - known:
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        try:
            return function(*arguments, **keywords)
        except ChoiceError as error:
            given = signature.bind(*arguments, **keywords).arguments
            given |= given.pop("options", {})
            raise spelled(error, lambda choice: python_call(function.__name__, {**given, **choice})) from None

    return run


def python_call(function: str, arguments: Choice) -> str:
    """Return the code that calls one of anyrec's functions."""
    required = [name for name in ("source", "dest") if name in arguments]
    words = [_code(arguments[name]) for name in required]
    for name, value in arguments.items():
        if name == "storage_options":
            words.append("storage_options=...")  # which may hold credentials
        elif name not in required:
            words.append(f"{name}={_code(value)}")
    return f"anyrec.{function}({', '.join(words)})"


def _code(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = restored_url(value)
    if isinstance(value, str):
        return repr(url_name(value))
    if isinstance(value, Sequence):
        return f"[{', '.join(map(_code, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name!r}: {_code(item)}" for name, item in value.items()) + "}"
    if isinstance(value, int | float | None):
        return repr(value)
    return "..."
