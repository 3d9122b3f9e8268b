"""Importing each kind of race registers its workloads."""

from benchmarks.breadth import (
    columns,
    commands,
    converting,
    dropins,
    first_opens,
    interfaces,
    opening,
    stored,
    tables,
    wide,
    writing,
)

__all__ = [
    "columns",
    "commands",
    "converting",
    "dropins",
    "first_opens",
    "interfaces",
    "opening",
    "stored",
    "tables",
    "wide",
    "writing",
]
