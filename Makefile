PYTHON ?= python3
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install
export PATH := $(CURDIR)/$(BIN):$(PATH)
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup
# Each module is compiled at its first import, and must not be again in every process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-long test-slow test-gpu lint bench docs pins

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/ofax demo $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) $(ARGS)

test-long: install
	$(PYTEST) -m long $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

test-gpu: install
	$(BIN)/pytest -m gpu $(ARGS)
	$(BIN)/python benchmarks/speed.py --cases train-large generate

bench: install
	$(BIN)/python benchmarks/speed.py $(ARGS)

docs: install
	$(BIN)/python -m ofax.cli.reference > docs/commands.md
	$(BIN)/python -m ofax.cli.keywords > ofax/keywords.new && mv ofax/keywords.new ofax/keywords.py

# Records what is installed. Run it in an environment that has passed .ci/run.
# Each build of torch brings its own CUDA packages, so those are left to it.
pins:
	echo "# Versions that pass the tests together. 'make pins' writes this file." > constraints.txt
	$(BIN)/pip freeze --exclude-editable --exclude uv | grep == | grep -Ev '^(nvidia-|cuda-|triton=)' | sed 's/+.*//' >> constraints.txt
