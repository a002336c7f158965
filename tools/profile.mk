.PHONY: host-fallbacks dtypes score-dtypes

# WHEEL is a wheel of torch_npu for the installed torch. It is read, and never installed.
host-fallbacks: $(VENV)/.ready
	$(if $(WHEEL),,$(error set WHEEL to a wheel of torch_npu))
	$(BIN)/python tools/list_host_fallbacks.py '$(WHEEL)'

# PYTORCH_NPU is a clone of Ascend/pytorch with its branch ci-test, and OP_PLUGIN a checkout of Ascend/op-plugin.
# TRACES, a file that keeps the slow step's result, is optional.
dtypes: host-fallbacks
	$(if $(and $(PYTORCH_NPU),$(OP_PLUGIN)),,$(error set PYTORCH_NPU and OP_PLUGIN))
	PYTHONPATH=tests $(BIN)/python tools/derive_dtypes.py '$(PYTORCH_NPU)' '$(OP_PLUGIN)' '$(WHEEL)' $(if $(TRACES),--traces '$(TRACES)')

score-dtypes: $(VENV)/.ready
	PYTHONPATH=tests $(BIN)/python tools/score_dtypes.py

.PHONY: calls

# The calls that `drynpu record` makes.
calls: $(VENV)/.ready
	PYTHONPATH=tests $(BIN)/python tools/list_calls.py
