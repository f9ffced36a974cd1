PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# nvidia-smi is also installed on machines with no driver or no device.
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU ' && echo yes)

# vLLM pins a torch of its own, which constraints.txt would replace. So an environment that has vLLM keeps it, GPU or not.
ifneq ($(HAS_GPU)$(wildcard $(VENV)/lib/python*/site-packages/vllm),)
INSTALLED := $(VENV)/installed-cuda
TO_RUN := --editable '.[cuda]'
TO_DEVELOP := --editable '.[cuda,dev]'
TO_TEST_CLIENTS := --editable '.[cuda,clients]'
else
INSTALLED := $(VENV)/installed
TO_RUN := --constraint constraints.txt --editable .
TO_DEVELOP := --constraint constraints.txt --editable '.[dev]'
TO_TEST_CLIENTS := --constraint constraints.txt --editable '.[clients]'
endif

define DEMO_PROMPT
Rewrite this function with a docstring and type hints:

def moving_average(values, window):
    averages = []
    for start in range(len(values) - window + 1):
        averages.append(sum(values[start:start + window]) / window)
    return averages
endef
export DEMO_PROMPT

.PHONY: demo test test-rest test-all test-gpu bench-gpu lint

# Two ranks, unless there is exactly one GPU.
demo: $(INSTALLED)
	@$(BIN)/draftwood generate "$$DEMO_PROMPT" --temperature 0 --max-tokens 200 $$(test -t 1 && echo --show-drafts) \
		--tp-size $$($(BIN)/python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')

# The quick tier, the others, and both. tests/conftest.py says which tests are quick.
test: SELECTION := -m quick --numprocesses 2
test-rest: SELECTION := -m 'not quick' --numprocesses 3
test-all: SELECTION := --numprocesses 3
test-rest test-all: $(INSTALLED)-clients

# The tests start some 200 processes, which would each compile the sources where Python may not write bytecode.
test test-rest test-all: $(INSTALLED)-dev
	$(BIN)/python -m compileall -q draftwood tests/support
	$(BIN)/python -m pytest -q --dist loadfile $(SELECTION)

# Without a GPU it fails before it installs anything.
test-gpu: $(if $(HAS_GPU),$(INSTALLED)-dev)
	$(if $(HAS_GPU),,$(error make test-gpu needs an NVIDIA GPU, and `nvidia-smi -L` lists none))
	$(BIN)/python -m tests.gpu

# A Python that can already import the benchmark is used as it is, so that this needs neither a network nor Ray.
ifeq ($(HAS_GPU) $(filter bench-gpu,$(MAKECMDGOALS)),yes bench-gpu)
READY_PYTHON := $(shell for python in $(BIN)/python $(PYTHON); do \
	$$python -c 'import benchmarks.gpu_rank' >/dev/null 2>&1 && echo $$python && break; done)
endif
bench-gpu: $(if $(HAS_GPU),$(if $(READY_PYTHON),,$(INSTALLED)))
	$(if $(HAS_GPU),,$(error make bench-gpu needs an NVIDIA GPU, and `nvidia-smi -L` lists none))
	status=0; for model in Qwen3.5 Kimi; do \
		$(or $(READY_PYTHON),$(BIN)/python) -m benchmarks.gpu_rank $$model || status=1; done; exit $$status

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Draftwood needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install $(TO_RUN)
	touch $@

$(INSTALLED)-dev: $(INSTALLED)
	$(BIN)/python -m pip install $(TO_DEVELOP)
	$(BIN)/python -m pip install --no-deps dflash==0.1.0 specforge==0.2.0 trl==1.20.0  # The tests' oracles and chat templates. Their pins clash with ours.
	touch $@

$(INSTALLED)-clients: $(INSTALLED)-dev
	$(BIN)/python -m pip install $(TO_TEST_CLIENTS)
	touch $@
