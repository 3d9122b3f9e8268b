"""Saves what is sound of a damaged file. docs/damage.md has the rules."""
