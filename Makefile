PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install quickstart test lint reference benchmark gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements/no-deps.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps --requirement requirements/no-deps.txt
	touch $@

quickstart: install
	$(BIN)/robustlit train quickstart

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	$(BIN)/python -m robustlit.config.reference > docs/config.md

benchmark: install
	$(BIN)/python -m pip install --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks

gpu-check: install
	$(BIN)/python -m benchmarks.gpu
