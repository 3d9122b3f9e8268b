"""A dialect is one community's convention: which records are samples, their order and their fields."""
