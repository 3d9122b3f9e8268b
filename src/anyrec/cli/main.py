"""Runs the command line, and prints its errors. Commands import their tools late, so that each starts quickly."""

import gc
import io
import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import anyrec
from anyrec.advice import spelled
from anyrec.cli import cache, output, reading, writing
from anyrec.display.text import escaped
from anyrec.errors import Error, UsageError, wrap_os_errors
from anyrec.jobs.arguments import absolute
from anyrec.layouts.decide import Choice, ChoiceError
from anyrec.redaction import secrets_in, url_name, without
from anyrec.system import shell_line


def without_secrets(message: str) -> str:
    """Return the message without the credentials in the command line's URLs and storage options."""
    secrets: list[str] = []
    is_storage_option = False
    for word in sys.argv[1:]:
        if word.startswith("--"):
            is_storage_option = word.startswith("--storage")
            word = word.partition("=")[2]
        if is_storage_option and "://" not in word.partition("=")[0]:
            secrets.append(word.partition("=")[2])
        if "://" in word:
            message = message.replace(word, url_name(word))
            secrets += secrets_in(word)
    escaped = [repr(secret)[1:-1] for secret in secrets]
    return without(message, secrets + escaped)


class DiscreetGroup(TyperGroup):
    """Applies `without_secrets` to Typer's usage errors."""

    def make_context(self, *arguments: Any, **options: Any) -> Any:
        with _discreetly():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: Any) -> Any:
        with _discreetly():
            return super().invoke(ctx)


@contextmanager
def _discreetly() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Typer's versions take their error types from different modules
        message = vars(error).get("message")
        if isinstance(message, str):
            vars(error)["message"] = without_secrets(message)
        raise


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
    return shell_line(["anyrec", *words])


def _values(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        return (f"{name}={item}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return map(str, value)
    return iter([str(value)])


app = typer.Typer(
    cls=DiscreetGroup,
    help="Open, pack, index, convert and check LMDB, RecordIO, HDF5 and MATLAB datasets.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS = (
    reading.info,
    writing.index,
    writing.pack,
    writing.convert,
    writing.extract,
    reading.verify,
    writing.repair,
    reading.bench,
    reading.view,
    reading.audit,
)
for command in COMMANDS:
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        output.say(f"anyrec {anyrec.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. It exits with 2 after a wrong call, and with 1 after any other error."""
    gc.freeze()  # or the collector walks all that was imported, also at the end
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a pipe on Windows has a code page, which lacks most names
    logging.basicConfig(format="anyrec: %(message)s")
    try:
        with wrap_os_errors("the output"):
            app(prog_name="anyrec", windows_expand_args=False)  # which would also expand quoted globs and patterns
    except Error as error:
        for line in f"anyrec: {without_secrets(message_of(error))}".split("\n"):
            output.note(line)
        if isinstance(error, UsageError):
            sys.exit(2)
        sys.exit(1)
