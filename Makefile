# Each command makes and fills its own virtual environment.
PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
FRAMEWORKS := .venv-frameworks/bin
# The lower bounds of pyproject.toml, which `make test-python OLDEST=1` tests.
OLDEST_PINS := cloudpickle==3.0.0 numpy==1.24.0 prometheus-client==0.20.0 pyarrow==16.0.0 rich==13.0.0

.PHONY: demo test lint test-frameworks test-python bench soak

demo: .venv/demo.stamp
	$(BIN)/python examples/flights.py

test: lint
	$(BIN)/pytest

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-frameworks: .venv-frameworks/frameworks.stamp
	$(FRAMEWORKS)/pytest tests/frameworks

# The core tests under another interpreter, without torch: make test-python PYTHON=python3.13
test-python:
	venv=.venv-$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])') \
	&& $(PYTHON) -m venv $$venv \
	&& $$venv/bin/pip install -q -e '.[test,demo]' $(if $(OLDEST),$(OLDEST_PINS)) \
	&& $$venv/bin/pytest -q

bench: .venv/bench.stamp
	$(BIN)/python benchmarks/cost.py
	$(BIN)/python benchmarks/loader.py
	$(BIN)/python benchmarks/run_cost.py
	$(BIN)/python benchmarks/measuring.py
	$(BIN)/python benchmarks/scrape.py
	$(BIN)/python benchmarks/diagnosis.py

soak: .venv/bench.stamp
	$(BIN)/python benchmarks/soak.py

%/bin/python:
	$(PYTHON) -m venv $*

.venv/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[demo]'
	touch $@

.venv/test.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e '.[test,lint,demo]'
	touch $@

.venv/bench.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e '.[bench]'
	touch $@

.venv-frameworks/frameworks.stamp: pyproject.toml | $(FRAMEWORKS)/python
	$(FRAMEWORKS)/pip install -q $(TORCH) -e '.[test-frameworks,keras,lightning,ray,tensorboard,transformers]'
	touch $@
