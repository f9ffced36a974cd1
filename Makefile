PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

define DEMO_PROMPT
Rewrite this function with a docstring and type hints:

def moving_average(values, window):
    averages = []
    for start in range(len(values) - window + 1):
        averages.append(sum(values[start:start + window]) / window)
    return averages
endef
export DEMO_PROMPT

.PHONY: demo test test-gpu lint

# Two ranks, unless there is exactly one GPU.
demo: $(VENV)/installed
	@$(BIN)/draftwood generate "$$DEMO_PROMPT" --temperature 0 --max-tokens 200 $$(test -t 1 && echo --show-drafts) \
		--tp-size $$($(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')

# The tests start some 200 processes, which would each compile the sources where Python may not write bytecode.
test: $(VENV)/installed-dev
	$(BIN)/python -m compileall -q draftwood tests/support
	$(BIN)/python -m pytest -q --numprocesses 3 --dist loadfile

# The tests that `make test` runs under Triton's interpreter, and those that need real GPUs.
test-gpu: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q tests/cuda --only-on-gpus

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Draftwood needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps dflash==0.1.0 specforge==0.2.0  # The tests' oracles. Their pins clash with ours.
	touch $@
