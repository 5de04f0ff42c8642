PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint

demo: $(VENV)/.has-package
	$(VENV)/bin/caffe-repro demo

test: $(VENV)/.has-test
	$(VENV)/bin/pytest

lint: $(VENV)/.has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-package: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e ".[$*]"
	touch $@
