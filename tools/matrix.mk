.PHONY: matrix test-oldest

# The whole suite on each build of torch, or on those that BUILDS names.
matrix:
	$(PYTHON) tools/run_matrix.py $(BUILDS)

# The device, the guard and the bundled API checks, on the oldest torch.
test-oldest:
	$(PYTHON) tools/run_matrix.py 2.7.1 -- tests/device tests/determinism/test_levels.py \
		tests/determinism/test_guard_and_caches.py tests/consistency/test_bundled_checks.py
