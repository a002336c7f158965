.PHONY: check-surface check-adapter

# PYTORCH_NPU is a checkout of Ascend/pytorch. USAGE, a table of the names that projects use, is optional.
check-surface: $(VENV)/.ready
	$(if $(PYTORCH_NPU),,$(error set PYTORCH_NPU to a checkout of Ascend/pytorch))
	$(BIN)/python tools/check_surface.py '$(PYTORCH_NPU)' $(if $(USAGE),'$(USAGE)')

# Lists the checks in the vendor's source that tools/adapter_checks.tsv does not account for.
check-adapter: $(VENV)/.ready
	$(if $(and $(PYTORCH_NPU),$(OP_PLUGIN)),,$(error set PYTORCH_NPU and OP_PLUGIN to the vendor's two checkouts))
	$(BIN)/python tools/list_adapter_checks.py '$(PYTORCH_NPU)' '$(OP_PLUGIN)'
