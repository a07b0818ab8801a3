PYTHON ?= python3
MODEL ?= models/SmolLM2-135M-Instruct.yaml
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Tests use these clients, whose own requirements would downgrade ours.
OLD_CLIENTS := text-generation==0.7.0 google-jetstream==0.2.2

.PHONY: install run test test-slow test-install test-floors test-arm test-granite test-tool-loop gpu gpu-wheels lint generated

install: .venv/installed

# The emulated AVX-512 and AMX kernels let any machine test those paths' logic.
.venv/installed: pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[test]' --config-settings cmake.define.AVIARY_EMULATE_AVX512=ON
	$(PIP) --no-deps --upgrade --target .venv/clients $(OLD_CLIENTS)
	$(BIN)/python -m compileall -q aviary
	touch $@

run: install
	$(BIN)/aviary run --model $(MODEL)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

# Builds the committed code three times, and installs its dependencies afresh.
test-install: install
	tests/install/run.sh

# The lowest versions that pyproject.toml allows, and the newest on Python 3.13.
test-floors: install
	tests/install/floors.sh

# The Arm kernels' tests, under QEMU.
test-arm: install
	tests/arm/run.sh

# A real mixture of experts, from safetensors and from GGUF.
test-granite: install
	$(BIN)/pytest -s tests/weights/real_granite.py

# SmolLM3-3B reasons and uses a tool through each protocol. It downloads 6 GB.
test-tool-loop: install
	$(BIN)/pytest tests/outside/tool_loop.py

# The GPU tests and benchmark, with the Python that the machine has. They need neither Ray nor a download.
gpu:
	$(PYTHON) -m tests.gpu

# Wheels for a GPU machine that has torch but no network. `make gpu` installs them.
gpu-wheels: install
	$(BIN)/pip download --quiet --no-deps --constraint constraints.txt --requirement tests/gpu/wheels.txt --dest build/gpu-wheels

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tests fail when one of these files is stale.
generated: install
	$(BIN)/aviary schema > docs/model.schema.json
	$(BIN)/python -m tests.deploy.generate
	$(BIN)/python -m tests.deploy.chart
