PYTHON ?= python3
BIN := .venv/bin

LOWEST := .venv/lowest
NEWEST := .venv/newest
WINE := .venv/wine
FRESH := $(CURDIR)/.venv/fresh
CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
export UV := $(CURDIR)/.venv/uv/bin/uv

TORCH = $(shell grep -o 'torch==[0-9.]*' pyproject.toml)

QUICK := -n auto -m 'not slow'
# Under Wine only these files need to import.
PORTABLE = -n auto -m portable $(shell grep -rl mark.portable tests --include 'test_*.py')
# What depends most on the releases of Python, and of the libraries that have left 3.11 behind.
NEWEST_FILES := tests/codecs tests/imaging tests/storage tests/writing tests/formats/test_archive*.py \
	tests/loading/test_loader.py tests/loading/test_workers.py tests/test_opening.py

.PHONY: demo dev test test-quick test-lowest test-newest test-wine test-install lint docs

demo:
	$(PYTHON) run.py demo

dev: .venv/installed-dev .venv/moto/installed

test: dev
	$(PYTHON) run.py test

test-quick: dev
	$(BIN)/pytest $(QUICK)

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest $(QUICK)

test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/pytest $(PORTABLE)
	$(NEWEST)/bin/pytest -n auto -m 'not slow and not portable' $(NEWEST_FILES)

test-wine: $(WINE)/installed
	.ci/wine run $(WINE) -m pytest $(PORTABLE)

# The wheel is built from the last commit too, so that no stray file gets into it.
test-install: | $(BIN)/pip
	rm -rf $(FRESH)
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(FRESH)/dist git+file://$(CURDIR)
	$(PYTHON) -m venv $(FRESH)/venv
	$(FRESH)/venv/bin/pip install --quiet $(FRESH)/dist/*.whl
	cd / && $(FRESH)/venv/bin/python $(CURDIR)/examples/demo.py
	$(FRESH)/venv/bin/pip uninstall --quiet --yes anyrec
	$(FRESH)/venv/bin/pip install --quiet --no-compile git+file://$(CURDIR) '$(TORCH)'
	cd / && $(FRESH)/venv/bin/python $(CURDIR)/.ci/readme.py

docs: .venv/installed-dev
	$(BIN)/python docs/api.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(LOWEST)/installed: pyproject.toml .ci/lowest.py | .venv/moto/installed
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt --editable '.[test]'
	ln -s ../moto $(LOWEST)/moto
	touch $@

$(UV):
	$(CREATE) $(CURDIR)/.venv/uv uv

$(NEWEST)/installed: pyproject.toml | $(UV)
	rm -rf $(NEWEST)
	$(CREATE) $(CURDIR)/$(NEWEST) python=3.14
	$(UV) pip install --quiet --python $(NEWEST)/bin/python --editable '.[test]'
	touch $@

$(WINE)/installed: pyproject.toml .ci/wine | $(UV)
	.ci/wine install $(WINE)
	touch $@

# The tests' S3 server has an environment of its own, since it and s3fs want different releases of botocore.
.venv/moto/installed: | $(BIN)/pip
	$(PYTHON) -m venv .venv/moto
	.venv/moto/bin/pip install --quiet 'moto[s3]' flask flask-cors
	touch $@
