PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev .venv/moto/installed
	$(BIN)/pytest -n auto

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml $(wildcard kernel/*) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml $(wildcard kernel/*) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed

# The tests' S3 server has an environment of its own, since it and s3fs want different releases of botocore.
.venv/moto/installed: | $(BIN)/pip
	$(PYTHON) -m venv .venv/moto
	.venv/moto/bin/pip install --quiet 'moto[s3]' flask flask-cors
	touch $@
