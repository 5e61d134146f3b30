PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TENSORFLOW_VENV = .venv-tensorflow
ECOSYSTEM_VENV = .venv-ecosystem
AZURITE = $(VENV)/azurite/node_modules/.bin/azurite-blob
BUCKET_TESTS = tests/buckets tests/train/test_bucket.py
GPU_TESTS = tests/gpu tests/conformance/test_frameworks.py tests/watching/test_sample_losses.py

.PHONY: help demo test chaos bench freeze test-benchmarks test-gpu test-integrations test-reported test-stores test-tensorflow test-ecosystem
.PRECIOUS: %/bin/python

help:  ## list these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-17s%s\n", $$1, $$2}' Makefile

demo: $(VENV)/.has-digits  ## record an unedited script; then train, kill, resume and replay, and compare the weights
	$(BIN)/python launch/demo.py $(ARGS)

test: $(VENV)/.has-dev  ## lint, check types and imports, and run the tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q ledger tests benchmarks  # or each of the tests' many processes may do so again
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

chaos: $(VENV)/.has-dev  ## kill real ranks at random moments and check the ledger; ARGS=--help for options
	TORCH_CPP_LOG_LEVEL=ERROR $(BIN)/python -m tests.helpers.soak $(ARGS)

bench: $(VENV)/.has-bench  ## measure cost and scale beside other loaders; ARGS=--help for options
	$(BIN)/python -m benchmarks $(ARGS)

freeze: $(VENV)/.has-dev  ## write the runs and states that later releases must open; needs VERSION=X.Y.Z
	$(if $(VERSION),,$(error Give the release, as in make freeze VERSION=1.2.3))
	$(BIN)/python -m tests.released.jobs $(VERSION)
	$(BIN)/python -m tests.released.features $(VERSION)
	$(BIN)/python -m tests.released.watched $(VERSION)
	$(BIN)/python -m tests.released.frameworks tests/released/$(VERSION)/frameworks.json

test-integrations: $(VENV)/.has-dev  ## test the frameworks, object storage and the launch scripts
	$(BIN)/pytest -n 3 --dist worksteal tests/buckets tests/conformance tests/integrations $(ARGS)

test-benchmarks: $(VENV)/.has-dev  ## run every benchmark at toy sizes, and hold its rows against the docs
	$(BIN)/pytest tests/benchmarks $(ARGS)

# The check through NVML leaves CUDA unstarted, so that the tests can fork their ranks.
test-gpu: $(VENV)/.has-dev  ## run the CUDA tests, and time a step on the GPU through each interface
	LEDGER_TEST_GPU=1 PYTORCH_NVML_BASED_CUDA_CHECK=1 $(BIN)/pytest -n 4 $(GPU_TESTS) $(ARGS)
	$(BIN)/python -m benchmarks.gpu

test-reported: $(VENV)/.has-dev  ## audit jobs with the data bugs that people have reported, and the same jobs fixed
	$(BIN)/pytest tests/reported $(ARGS)

test-stores: $(VENV)/.has-dev $(VENV)/.has-stores $(AZURITE)  ## run the bucket tests against Azurite and a GCS emulator; needs npm
	LEDGER_TEST_STORE=azure LEDGER_TEST_AZURITE=$(abspath $(AZURITE)) $(BIN)/pytest -n 2 $(BUCKET_TESTS) $(ARGS)
	LEDGER_TEST_STORE=gcs $(BIN)/pytest -n 2 $(BUCKET_TESTS) $(ARGS)

test-tensorflow: $(TENSORFLOW_VENV)/.ready  ## test Keras on TensorFlow, in a large environment of its own
	KERAS_BACKEND=tensorflow $(TENSORFLOW_VENV)/bin/pytest tests/integrations/test_keras.py $(ARGS)

test-ecosystem: $(ECOSYSTEM_VENV)/.ready  ## test TRL, DeepSpeed, timm and other libraries, in a large environment of its own
	$(ECOSYSTEM_VENV)/bin/pytest tests/ecosystem $(ARGS)

%/bin/python:
	$(PYTHON) -m venv $*

# .has-EXTRA marks an environment that has the project with that extra.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e '.[$*]'
	touch $@

# Later versions need Node.js 22.
$(AZURITE): | $(BIN)/python
	npm install --prefix $(VENV)/azurite --ignore-scripts --no-audit --no-fund azurite@3.35.0

$(TENSORFLOW_VENV)/.ready: pyproject.toml constraints.txt | $(TENSORFLOW_VENV)/bin/python
	$(@D)/bin/python -m pip install -c constraints.txt -e '.[keras]' tensorflow pytest pytest-timeout hypothesis
	touch $@

# Without constraints.txt: torchvision fits only one version of torch, and this pair is newer than the one there.
# Mosaic Streaming's own requirements would replace transformers and numpy with older ones.
$(ECOSYSTEM_VENV)/.ready: pyproject.toml | $(ECOSYSTEM_VENV)/bin/python
	$(@D)/bin/python -m pip install torch==2.14.1 torchvision==0.29.1 -e '.[ecosystem]'
	$(@D)/bin/python -m pip install --no-deps mosaicml-streaming==0.13.0
	touch $@
