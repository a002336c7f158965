.PHONY: check-surface

# PYTORCH_NPU is a checkout of Ascend/pytorch. USAGE, a table of the names that projects use, is optional.
check-surface: $(VENV)/.ready
	$(if $(PYTORCH_NPU),,$(error set PYTORCH_NPU to a checkout of Ascend/pytorch))
	$(BIN)/python tools/check_surface.py '$(PYTORCH_NPU)' $(if $(USAGE),'$(USAGE)')
