"""The commands that build, list and clear caches."""

from pathlib import Path
from typing import Annotated, Any

from rich.filesize import decimal
from typer import Argument, Context, Option, Typer

import anyrec
from anyrec.cli import output
from anyrec.cli.options import DialectFlag, Json, OpenFlags, SourceList, with_flags
from anyrec.jobs.arguments import absolute
from anyrec.storage.cache_folder import cache_folder, entries, remove_entries

FolderFlag = Annotated[Path | None, Option(help="The cache folder; by default $ANYREC_CACHE, or the user's own.")]

app = Typer(help="Build, list and clear caches.")


@app.command()
@with_flags(OpenFlags)
def build(
    sources: SourceList, dialect: DialectFlag = None, folder: FolderFlag = None, json: Json = False, **options: Any
) -> None:
    """Decode a dataset once, as cache=True would at its first use."""
    root = cache_folder(folder)
    count = len(anyrec.open(sources, dialect=dialect, cache=root, **options))
    if json:
        output.as_json({"samples": count, "folder": str(root)})
    else:
        output.say(f"cached {count:,} samples in {root}")


@app.command("list")
@with_flags()
def list_entries(folder: FolderFlag = None, json: Json = False) -> None:
    """Show what the cache folder holds."""
    root = cache_folder(folder)
    found = list(entries(root))
    if json:
        output.as_json({"folder": str(root), "entries": found})
        return
    if found:
        rows = [(entry["kind"], decimal(entry["bytes"]), ", ".join(entry["files"][:1])) for entry in found]
        output.table(rows, ("kind", "size", "made from"))
    output.say(f"{_total(found)} in {root}")


@app.command()
@with_flags()
def clear(
    sources: Annotated[list[str] | None, Argument(metavar="[SRC]", help="Only what was made from these.")] = None,
    folder: FolderFlag = None,
    json: Json = False,
) -> None:
    """Remove entries. They are made again when they are needed."""
    root = cache_folder(folder)
    removed = remove_entries(root, [absolute(source) for source in sources or ()])
    if json:
        output.as_json({"folder": str(root), "removed": removed})
    else:
        output.say(f"removed {_total(removed)} from {root}")


@app.callback(invoke_without_command=True)
def _by_default(context: Context) -> None:
    if context.invoked_subcommand is None:
        list_entries(folder=None, json=False)


def _total(found: list[dict[str, Any]]) -> str:
    size = sum(entry["bytes"] for entry in found)
    return f"{len(found)} entries of {decimal(size)}"
