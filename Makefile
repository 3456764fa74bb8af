VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
RECIPE = pyproject.toml constraints.txt scripts/setup.sh
export VENV PYTHON

.PHONY: demo test test-gpu lint setup test-setup

demo: setup
	$(BIN)/deepcontrol demo

test: test-setup
	$(BIN)/pytest

test-gpu: test-setup
	$(BIN)/pytest -m gpu

lint: test-setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.ready-run
test-setup: $(VENV)/.ready-test

$(VENV)/.ready-%: $(RECIPE)
	scripts/setup.sh $*
	touch $@
