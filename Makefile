PYTHON ?= python3
RUN ?= cutlass-sweep
OUT ?= report.html
BIN := .venv/bin
READY := .venv/.installed

# The shell reads these from the environment, so that a path is never taken for a command.
override RUN := $(value RUN)
override OUT := $(value OUT)
export RUN OUT

.PHONY: report test lint lab notebooks benchmarks fuzz constraints

report: $(READY)
	$(BIN)/analysis-utils report -o "$$OUT" -- "$$RUN"

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: $(READY)
	$(BIN)/jupyter-lab notebooks

# Store fresh outputs in the notebooks, for nbval to compare against.
notebooks: $(READY)
	$(BIN)/jupyter-nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

benchmarks: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[benchmarks]'
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit; done

fuzz: $(READY)
	$(BIN)/pip install --quiet atheris
	$(BIN)/python tests/fuzz/fuzz_readers.py -max_total_time=600

constraints:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
