PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEMO := exp/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: install demo test lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.16.0 --editable ".[host,dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python tools/train.py --config configs/dm3d/demo.py --out $(DEMO)
	$(BIN)/python tools/demo.py --out $(DEMO)/shipped

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
