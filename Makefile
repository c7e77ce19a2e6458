# Each target makes .venv first, with the tested versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test test-hub test-slow lint bench

demo: .venv/run.installed
	$(BIN)/python rteafor.py --dataset demo

test: .venv/test.installed
	$(BIN)/python -m pytest

test-hub: .venv/test.installed
	$(BIN)/python -m pytest -m hub

test-slow: .venv/test.installed
	$(BIN)/python -m pytest -m slow

lint: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy .

# For example: make bench FLAGS="--device cuda --model random-bart-large"
bench: .venv/bench.installed
	$(BIN)/python -m bench.speed training $(FLAGS)
	$(BIN)/python -m bench.speed search $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	touch $@
