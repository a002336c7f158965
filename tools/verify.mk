.PHONY: score-verify

# SUITE is the test folder of the PyTorch that VENV has. Results stay in build/, so a run can be taken up again.
SET ?= held-out
score-verify: $(VENV)/.ready
	$(if $(SUITE),,$(error set SUITE to the test folder of a PyTorch checkout))
	$(BIN)/python tools/score_verify.py '$(SUITE)' build/score-verify --set $(SET) $(if $(SAMPLE),--sample $(SAMPLE))
