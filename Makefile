PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test sweeps test-models lint bench

demo: $(VENV)/.ready
	$(BIN)/drynpu run examples/finetune.py
	$(BIN)/drynpu run --as-rank 0/8 --steps 2 examples/pretrain.py
	$(BIN)/drynpu verify torch.utils.checkpoint.detach_variable

# Hundreds of processes start, and some machines forbid them to keep their bytecode.
test: $(VENV)/.ready
	$(BIN)/python -m compileall -q src
	$(BIN)/drynpu doctor
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# The sweeps whole, and the tests that are too slow for every commit.
sweeps: $(VENV)/.ready
	TEST_SWEEPS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'sweep or slow'

# The tests that can use pretrained models, with them.
test-models: $(VENV)/.ready
	TEST_WITH_MODELS=1 $(BIN)/pytest -q tests/install tests/determinism/test_models.py

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.ready
	status=0; for script in $$(grep -l __main__ benchmarks/*.py); do $(BIN)/python $$script || status=1; done; exit $$status

# Targets that bear on one part only.
-include tools/*.mk

# torch comes first and pinned, or pip would take the newest CUDA build.
$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
