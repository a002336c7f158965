.PHONY: test-distributed

# The tests of several cards, the slow ones included.
test-distributed: $(VENV)/.ready
	TEST_SLOW_DISTRIBUTED=1 $(BIN)/pytest -q tests/distributed
