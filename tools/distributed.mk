.PHONY: test-distributed

# The tests of several cards, the slow ones included.
test-distributed: $(VENV)/.ready
	TEST_SWEEPS=1 $(BIN)/pytest -q tests/distributed
