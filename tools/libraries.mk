.PHONY: test-libraries test-torchvision test-transformers

TORCHVISION ?= torch==2.14.1 torchvision==0.29.1
TORCHVISION_VENV ?= build/torchvision
TRANSFORMERS_MODELS ?= llama bert vit

# Real libraries on tiny models, and with TEST_WITH_MODELS=1 on pretrained ones too.
test-libraries: $(VENV)/.libraries
	$(BIN)/python -m pytest -q tests/libraries --ignore tests/libraries/test_torchvision.py --ignore tests/libraries/frameworks

# torchvision is built against one torch, so it gets an environment of its own. One that exists is used as it is.
test-torchvision: | $(TORCHVISION_VENV)/bin/pytest
	PYTHONPATH='$(CURDIR)/src' $(TORCHVISION_VENV)/bin/python -m pytest -q tests/libraries/test_torchvision.py

# transformers' own model tests, on the CPU and on npu. TRANSFORMERS is a checkout of huggingface/transformers.
test-transformers: $(VENV)/.libraries
	$(if $(TRANSFORMERS),,$(error set TRANSFORMERS to a checkout of huggingface/transformers))
	$(BIN)/python tools/run_transformers_tests.py '$(TRANSFORMERS)' $(TRANSFORMERS_MODELS) $(if $(RESULTS),--results '$(RESULTS)')

$(VENV)/.libraries: $(VENV)/.ready tests/libraries/requirements.txt
	$(BIN)/python -m pip install --quiet '$(TORCH)' --requirement tests/libraries/requirements.txt
	touch $@

$(TORCHVISION_VENV)/bin/pytest:
	$(PYTHON) -m venv $(TORCHVISION_VENV)
	$(TORCHVISION_VENV)/bin/pip install --quiet $(TORCHVISION) hypothesis pytest --editable .
