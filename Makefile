PYTHON ?= python3
MODEL ?= models/SmolLM2-135M-Instruct.yaml
PEERS ?= build/peers
BIN := .venv/bin
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
CPU_TORCH := $(shell grep '^torch==' constraints.txt)+cpu
PIP := $(BIN)/pip install --no-compile --disable-pip-version-check --constraint constraints.txt
TWO_PROCESSES := --numprocesses 2 --dist loadgroup --no-loadscope-reorder # tests/conftest.py gives the order.
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/*)
# Tests use these clients, whose own requirements would downgrade ours.
OLD_CLIENTS := text-generation==0.7.0 google-jetstream==0.2.2

.PHONY: install run test test-slow test-install test-floors test-arm test-granite test-tool-loop bench bench-peers gpu gpu-wheels lint generated

install: .venv/installed

# Without an NVIDIA GPU, torch's CPU build saves several GB. It is looked for where pip looks, and then at PyTorch's.
.venv/torch: constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
	  echo "Installing torch's CPU build."; \
	  $(PIP) --no-deps '$(CPU_TORCH)' 2>/dev/null \
	    || $(PIP) --no-deps --retries 1 --index-url $(TORCH_INDEX) '$(CPU_TORCH)' \
	    || echo "That build could not be had, so the larger one with CUDA is taken."; \
	fi
	touch $@

.venv/serving: $(BUILD_INPUTS) | .venv/torch
	@echo "Installing what serving needs, and compiling the kernels for this CPU."
	$(PIP) --editable '.[audio,vision]' --config-settings cmake.define.AVIARY_THIS_CPU=ON
	touch $@

# The emulated AVX-512 and AMX kernels let any machine test those paths' logic.
.venv/installed: $(BUILD_INPUTS) | .venv/torch
	$(PIP) --quiet --editable '.[test]' --config-settings cmake.define.AVIARY_EMULATE_AVX512=ON
	$(PIP) --quiet --no-deps --upgrade --target .venv/clients $(OLD_CLIENTS)
	$(BIN)/python -m compileall -qq -j0 aviary .venv/lib || true # Some packages ship files that are not valid Python.
	touch $@

# Python compiles the few modules that serving imports, and must be free to keep them.
run: export PYTHONDONTWRITEBYTECODE =
run: $(if $(wildcard .venv/installed),.venv/installed,.venv/serving)
	$(BIN)/aviary run --model $(MODEL)

test: install
	$(BIN)/pytest $(TWO_PROCESSES) -m 'not slow'

test-slow: install
	$(BIN)/pytest $(TWO_PROCESSES) -m slow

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

# Every feature beside its best peer, as one table. BENCH takes options, such as `--only lora`.
bench: install
	@$(BIN)/python -m benchmarks.features --peers $(PEERS) $(BENCH)

bench-peers:
	benchmarks/install-peers $(PEERS)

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
