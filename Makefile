PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venv-peers
PHOTOS ?= ../shared/data/imagenet

.PHONY: demo install install-dev peers test test-peers test-container lint benchmark lock

demo: install
	$(BIN)/shardwright demo

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

test: install-dev
	$(BIN)/python -m pytest

peers: $(PEERS)/.installed

# The tests that need the libraries which `throughput --loaders` compares.
test-peers: install-dev peers
	SHARDWRIGHT_PEER_PYTHON=$(abspath $(PEERS))/bin/python $(BIN)/python -m pytest tests/peers

# Needs root, buildah, debootstrap, and the package registries.
test-container: install-dev
	$(BIN)/python -m pytest -m container

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install-dev peers
	$(BIN)/python -m benchmarks.build --photos $(PHOTOS) --peer-python $(PEERS)/bin/python
	$(BIN)/python -m benchmarks.read --photos $(PHOTOS) --peer-python $(PEERS)/bin/python
	$(BIN)/python -m benchmarks.gcs --photos $(PHOTOS)
	$(BIN)/python -m benchmarks.scale

# Pins the versions anew from pyproject.toml. Needs uv.
LOCK = uv pip compile -q pyproject.toml --universal --python-version 3.11 --no-header --no-annotate
lock:
	$(LOCK) --extra dev -o requirements-dev.txt
	$(LOCK) -c requirements-dev.txt -o requirements.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shardwright needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt pyproject.toml setup.py $(wildcard shardwright/images/native/*) | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps -r requirements.txt
	$(BIN)/python -m pip install -q --no-deps -e .
	touch $@

$(VENV)/.installed-dev: requirements-dev.txt $(VENV)/.installed
	$(BIN)/python -m pip install -q --no-deps -r requirements-dev.txt
	touch $@

$(PEERS)/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install -q -r $<
	touch $@
