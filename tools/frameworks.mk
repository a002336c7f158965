.PHONY: test-frameworks framework-environments pin-frameworks

FRAMEWORKS ?= ray mmengine deepspeed llamafactory swift verl vllm_ascend
FRAMEWORK_TESTS := tests/libraries/frameworks
ENVIRONMENTS := build/frameworks
UV := $(ENVIRONMENTS)/uv/bin/uv

# What each file of pins is resolved from.
WANTS_ray := ray==2.61.0
WANTS_mmengine := mmengine-lite==0.10.7 packaging matplotlib opencv-python-headless
WANTS_deepspeed := deepspeed==0.20.3 transformers==5.8.0 setuptools
# transformers 5.6.0, the newest that it allows, fails in flash attention on any device.
WANTS_llamafactory := llamafactory==0.9.5 transformers==5.5.4
WANTS_swift := ms-swift==4.6.0 deepspeed==0.20.3 transformers==5.8.0 setuptools
WANTS_verl := verl==0.9.1 fastapi uvicorn
WANTS_vllm_ascend := vllm==0.27.1 transformers==5.14.1 decorator msgpack pandas pytest==8.4.2 pytest-asyncio pytest-mock scipy \
	setuptools setuptools-scm

# Its releases on PyPI do not mark which tests need a card.
VLLM_ASCEND_GIT ?= https://github.com/vllm-project/vllm-ascend
VLLM_ASCEND_COMMIT := 182b75ea84ff13ece27b57391331ef8935410aea

# Each framework in an environment of its own. FRAMEWORKS chooses some.
test-frameworks: $(VENV)/.ready framework-environments
	$(BIN)/python -m pytest -q -s $(FRAMEWORKS:%=$(FRAMEWORK_TESTS)/test_%.py)

framework-environments: $(FRAMEWORKS:%=$(ENVIRONMENTS)/%/.ready)

pin-frameworks: $(FRAMEWORKS:%=pin-framework-%)

pin-framework-%: | $(UV)
	printf '%s\n' $(WANTS_$*) | $(UV) pip compile --quiet - pyproject.toml --excludes $(FRAMEWORK_TESTS)/pins/left-out.txt \
		--python-version 3.11 --no-annotate --custom-compile-command 'make pin-frameworks' -o $(FRAMEWORK_TESTS)/pins/$*.txt

# pip chooses the build of torch, as everywhere else. uv links the one copy into every environment.
$(UV):
	$(PYTHON) -m venv $(ENVIRONMENTS)/uv
	$(ENVIRONMENTS)/uv/bin/pip download --quiet --dest $(ENVIRONMENTS)/torch '$(TORCH)'
	$(ENVIRONMENTS)/uv/bin/pip install --quiet uv==0.13.15

# LlamaFactory imports torchaudio, whose compiled parts are optional and need CUDA's libraries.
$(ENVIRONMENTS)/%/.ready: $(FRAMEWORK_TESTS)/pins/%.txt | $(UV)
	$(UV) venv --quiet --clear --python $(ENVIRONMENTS)/uv/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) --no-index --find-links $(ENVIRONMENTS)/torch torch
	$(UV) pip install --quiet --python $(@D) --no-deps --requirement $< --editable .
	rm -f $(@D)/lib/*/site-packages/torchaudio/lib/*.so
	$(AFTER_INSTALL)
	touch $@

# Its setup.py asks npu-smi for the chip. Its own kernels need CANN's compiler, so they are left out.
# vLLM imports torchvision, and 0.16 is the last that imports without compiled parts, which fit one torch alone.
$(ENVIRONMENTS)/vllm_ascend/.ready: AFTER_INSTALL = cd $(@D) && git init --quiet source \
	&& ../uv/bin/uv pip install --quiet --python . --no-deps torchvision==0.16.2 && rm lib/*/site-packages/torchvision/*.so \
	&& git -C source fetch --quiet --depth 1 '$(VLLM_ASCEND_GIT)' $(VLLM_ASCEND_COMMIT) \
	&& git -C source checkout --quiet FETCH_HEAD -- . ':!csrc' \
	&& COMPILE_CUSTOM_KERNELS=0 SETUPTOOLS_SCM_PRETEND_VERSION=0.27.1.dev0 bin/drynpu run \
		../uv/bin/uv pip install --quiet --python . --no-deps --no-build-isolation --editable source
