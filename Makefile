PYTHON ?= python3
BIN := .venv/bin

LOWEST := .venv/lowest
QUICK := -n auto -m 'not slow'
# The environment of the lowest releases has only the extra `test`.
NEED_DEV = $(shell grep -rlE '^(import|from) (torch|matio|selenium)' tests --include 'test_*.py')

.PHONY: demo test test-quick test-lowest test-install lint docs

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev .venv/moto/installed
	$(BIN)/pytest -n auto

test-quick: .venv/installed-dev .venv/moto/installed
	$(BIN)/pytest $(QUICK)

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest $(QUICK) $(NEED_DEV:%=--ignore=%)

test-install:
	$(PYTHON) -m venv --clear .venv/fresh
	.venv/fresh/bin/pip install --quiet git+file://$(CURDIR)
	cd / && $(CURDIR)/.venv/fresh/bin/python $(CURDIR)/examples/demo.py

docs: .venv/installed-dev
	$(BIN)/python docs/api.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed

$(LOWEST)/installed: pyproject.toml .ci/lowest.py | .venv/moto/installed
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt --editable '.[test]'
	ln -s ../moto $(LOWEST)/moto
	touch $@

# The tests' S3 server has an environment of its own, since it and s3fs want different releases of botocore.
.venv/moto/installed: | $(BIN)/pip
	$(PYTHON) -m venv .venv/moto
	.venv/moto/bin/pip install --quiet 'moto[s3]' flask flask-cors
	touch $@
