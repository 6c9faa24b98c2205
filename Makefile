# Each target makes its own environment in .venv. It needs Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo study install test test-all test-pages lint docs wheel-check heads-check

demo: install
	$(BIN)/python train.py --flagfile=configs/demo.flags

study: install
	$(BIN)/python examples/demo_study.py

install: .venv/.installed

test: .venv/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

test-all: test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow

# It needs Chromium, and leaves its pictures in runs/pages.
test-pages: .venv/.installed-dev
	$(BIN)/python -m pytest -q --noconftest tests/pages

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

wheel-check: .venv/.installed-dev
	bash .ci/check-wheel $(abspath $(BIN))/python

heads-check: .venv/.installed-dev
	bash .ci/check-heads $(abspath $(BIN))/python

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch $@ .venv/.installed
