# Each command makes and fills its own virtual environment.
PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
FRAMEWORKS := .venv-frameworks/bin
FLOORS := .venv-oldest/bin
# There are more workers than two cores need, because many tests wait for a program or a server.
WORKERS ?= 4
# pip builds the C files as it installs the project.
PROJECT := pyproject.toml $(wildcard pipestats/*/*.c)
PARALLEL := -n $(WORKERS) --dist worksteal

.PHONY: demo test test-system test-pure lint test-frameworks test-oldest test-python bench soak

demo: .venv/demo.stamp
	$(BIN)/python examples/flights.py

test: lint
	$(BIN)/pytest $(PARALLEL) -m 'not system'

test-system: .venv/test.stamp
	$(BIN)/pytest $(PARALLEL) -m system

# The tests of the code that has a compiled twin, as they run where there is no C compiler.
test-pure: .venv/test.stamp
	PIPESTATS_PURE_PYTHON=1 $(BIN)/pytest -q $(PARALLEL) -m 'not system' \
		tests/wrap tests/measure tests/fields tests/aggregators/test_faults.py tests/integrations/test_torch.py

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-frameworks: .venv-frameworks/frameworks.stamp
	$(FRAMEWORKS)/pytest tests/frameworks

# The tests of torch, the trainers and Ray, on Python 3.10 with every library at its lower bound.
test-oldest: .venv-oldest/oldest.stamp
	$(FLOORS)/pytest -q \
		$$(grep -rlE '^(torch = )?pytest.importorskip\("torch' tests --exclude-dir=frameworks --include='*.py') \
		$(patsubst %,tests/frameworks/test_%.py,distributed keras lightning problems ray tensorboard transformers)

# The core and system tests under another interpreter, without torch: make test-python PYTHON=python3.13
test-python: build/oldest.txt
	venv=.venv-$$($(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])') \
	&& $(PYTHON) -m venv $$venv \
	&& $$venv/bin/pip install -q -e '.[test,demo]' $(if $(OLDEST),-c $<) \
	&& $$venv/bin/pytest -q $(PARALLEL)

bench: .venv/bench.stamp .venv-frameworks/frameworks.stamp
	$(BIN)/python benchmarks/cost.py
	$(BIN)/python benchmarks/loader.py
	$(FRAMEWORKS)/python benchmarks/run_cost.py
	$(BIN)/python benchmarks/measuring.py
	$(BIN)/python benchmarks/lines.py
	$(BIN)/python benchmarks/fields.py $(WHYLOGS_PYTHON)
	$(BIN)/python benchmarks/scrape.py
	$(BIN)/python benchmarks/everything_cost.py
	$(BIN)/python benchmarks/diagnosis.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/data_problems.py
	$(BIN)/python benchmarks/worker_problems.py
	$(BIN)/python benchmarks/problems.py
	$(BIN)/python benchmarks/slowdowns.py --real

soak: .venv/bench.stamp
	$(BIN)/python benchmarks/soak.py

%/bin/python:
	$(PYTHON) -m venv $*

.venv/demo.stamp: $(PROJECT) | $(BIN)/python
	$(BIN)/pip install -q -e '.[demo]'
	touch $@

.venv/test.stamp: $(PROJECT) | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e '.[test,lint,demo]'
	touch $@

.venv/bench.stamp: $(PROJECT) | $(BIN)/python
	$(BIN)/pip install -q $(TORCH) -e '.[bench]'
	touch $@

.venv-frameworks/frameworks.stamp: $(PROJECT) | $(FRAMEWORKS)/python
	$(FRAMEWORKS)/pip install -q $(TORCH) -e '.[test-frameworks,dask,keras,lightning,ray,spark,tensorboard,transformers]'
	touch $@

# The lower bounds of pyproject.toml, as pins.
build/oldest.txt: pyproject.toml
	mkdir -p build
	grep -oE '"[A-Za-z][^" ]*>=[0-9.]+' $< | sed -E 's/"|\[.*\]//g; s/>=/==/' >$@

# torch comes from conda-forge, because PyPI's old builds bring gigabytes of CUDA libraries.
# Lightning 2.1 imports pkg_resources, which later releases of setuptools lack.
.venv-oldest/oldest.stamp: build/oldest.txt
	rm -rf $(@D)
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge python=3.10 pip 'setuptools<80' \
		"py$$(grep ^torch== $<)=cpu_generic*" "$$(grep ^numpy== $<)"
	grep -v ^torch== $< >$(@D)/pins.txt
	$(FLOORS)/pip install -q -c $(@D)/pins.txt tensorboard \
		-e '.[test,keras,lightning,ray,tensorboard,torch,transformers]'
	touch $@
