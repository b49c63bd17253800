# Each target installs what it needs into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
TESTS ?= tests
# Packages are compiled as they are first imported. Without that cache, each process starts several times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint notebooks benchmark

demo: $(VENV)/.installed
	$(BIN)/jaxops run demo/model --signature classify --inputs demo/inputs.npz

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile $(TESTS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

notebooks: $(VENV)/.installed-test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -q -n 2 --nbmake notebooks

benchmark: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# These two ask for the `tensorflow` wheel, which would clash with `tensorflow-cpu`.
$(VENV)/.installed-test: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[test,lint]'
	$(INSTALL) --no-deps 'tf-keras==2.22.*' tf2jax
	touch $@ $(VENV)/.installed
