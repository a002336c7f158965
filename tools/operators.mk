.PHONY: operator-table test-vendor-operators

operator-table: $(VENV)/.ready
	$(BIN)/python tools/write_operator_table.py

# The vendor's tests of the operators that drynpu has. OP_PLUGIN is a checkout of Ascend/op-plugin.
test-vendor-operators: $(VENV)/.ready
	$(if $(OP_PLUGIN),,$(error set OP_PLUGIN to a checkout of Ascend/op-plugin))
	$(BIN)/python tools/run_vendor_tests.py '$(OP_PLUGIN)/test/test_custom_ops' --implemented --min-rate 90
