"""The program. Commands import their jobs when they run, so that each starts quickly."""

import logging
import sys

import typer

from anyrec.cli import looking, output, reading, speed, writing
from anyrec.cli.options import with_groups
from anyrec.errors import Error, UsageError, accessing

app = typer.Typer(
    help="Open, pack, index, convert and check LMDB, RecordIO, HDF5 and MATLAB datasets.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS = (
    *(reading.info, writing.index, writing.pack, writing.convert, writing.extract),
    *(reading.verify, writing.repair, speed.bench, looking.view, looking.audit),
)
for command in COMMANDS:
    app.command()(with_groups(command))
app.add_typer(speed.cache, name="cache")


def main() -> None:
    logging.basicConfig(format="anyrec: %(message)s")
    try:
        with accessing("the output"):
            app(prog_name="anyrec")
    except Error as error:
        output.note(f"anyrec: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
