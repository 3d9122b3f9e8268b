"""Runs the command line. Commands import their tools when they run, so that each starts quickly."""

import logging
import sys
from typing import Annotated

import typer

import anyrec
from anyrec.cli import audit, bench, cache, output, reading, view, writing
from anyrec.cli.options import with_groups
from anyrec.cli.refusals import message_of
from anyrec.cli.secrets import DiscreetGroup, without_secrets
from anyrec.errors import Error, UsageError, wrap_os_errors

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
    bench.bench,
    view.view,
    audit.audit,
)
for command in COMMANDS:
    app.command()(with_groups(command))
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
    logging.basicConfig(format="anyrec: %(message)s")
    try:
        with wrap_os_errors("the output"):
            app(prog_name="anyrec")
    except Error as error:
        for line in f"anyrec: {without_secrets(message_of(error))}".split("\n"):
            output.note(line)
        if isinstance(error, UsageError):
            sys.exit(2)
        sys.exit(1)
