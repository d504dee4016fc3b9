PYTHON ?= python3
RUN ?= cutlass-sweep
OUT ?= report.html
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
	--system-certs --constraint constraints.txt
COMPILE := $(BIN)/python -m compileall -q src  # uv leaves out an editable package

# The shell reads these from the environment, so that a path is never taken for a command.
override RUN := $(value RUN)
override OUT := $(value OUT)
export RUN OUT

.PHONY: report data test test-quick lint lab notebooks profiles benchmarks fuzz constraints

report: .venv/.package
	$(BIN)/analysis-utils report -o "$$OUT" -- "$$RUN"

# The tidy table of each bundled run.
data: .venv/.package
	for file in data/raw/*; do \
		name=$$(basename "$$file"); name=$${name%%.*}; \
		[ "$$name" = README ] || $(BIN)/analysis-utils table "$$file" -o "data/processed/$$name.parquet" || exit; \
	done

# nbval needs all cells of a notebook on one worker. The workers fill the cores, so BLAS must not.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

test: .venv/.extra-test
	$(PYTEST)

test-quick: .venv/.extra-test
	$(PYTEST) -m "not slow"

lint: .venv/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: .venv/.package
	$(BIN)/jupyter-lab notebooks

# Store fresh outputs in the notebooks, for nbval to compare against.
notebooks: .venv/.package
	$(BIN)/jupyter-nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

# Needs the public tables: see docs/models.md.
profiles: .venv/.extra-benchmarks
	$(BIN)/python benchmarks/build_profiles.py
	$(BIN)/python benchmarks/build_fused.py

benchmarks: .venv/.extra-benchmarks
	$(INSTALL) torch transformers peft diffusers
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit; done

fuzz: .venv/.extra-test
	$(INSTALL) atheris
	$(BIN)/python tests/fuzz/fuzz_readers.py -max_total_time=600

constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --extra dask --extra dev --extra benchmarks \
		 --universal --python-version 3.11 \
		--system-certs --no-header --no-annotate --quiet --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/.package: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

.venv/.extra-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	$(COMPILE)
	touch $@ .venv/.package
