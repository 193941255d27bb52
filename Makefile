# Needs only Python 3.14 or newer and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --no-progress -c constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# uv compiles nothing ahead, so without saved bytecode each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint stubs benchmark-gpu

demo: $(VENV)/.installed
	$(BIN)/prefsmith demo

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

benchmark-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.gpu.run $(ARGS)

stubs: $(VENV)/.installed-dev
	$(BIN)/python scripts/generate_stub.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Python 3.14 or newer is needed: make PYTHON=python3.14")'
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check --quiet uv
	$(INSTALL) -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -e '.[dev]'
	touch $@
