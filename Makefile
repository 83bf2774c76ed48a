# Everything is installed into .venv/ and built in build/. No target needs root.
PYTHON ?= python3
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)
export UV_SYSTEM_CERTS := true
export UV_COMPILE_BYTECODE ?= true
# Kernels are built for the GPUs of this machine, or for Hopper if it has none.
export CUDAARCHS ?= $(if $(filter GPU,$(shell nvidia-smi -L 2>/dev/null)),,90)

BIN := .venv/bin
CONFIGURE := $(BIN)/cmake -S . -G Ninja -DPython_EXECUTABLE="$(VIRTUAL_ENV)/bin/python"
CXX_FILES = $(shell find src tests python bench examples -regextype egrep -regex '.*\.(h|cpp|cu|cuh)' 2>/dev/null)

.PHONY: install quickstart test test-long test-engines fuzz lint format settings configure clean
.NOTPARALLEL:

install: .venv/build.stamp
	SKBUILD_BUILD_DIR=build $(BIN)/python -m pip install --verbose --no-build-isolation --no-deps .

quickstart: install
	$(BIN)/blockdraft train --config examples/quickstart/config.yaml

test: install configure .venv/test.stamp
	$(BIN)/cmake --build build
	$(BIN)/ctest --test-dir build --output-on-failure --timeout 1800
	$(BIN)/pytest

test-long: test
	CUDAARCHS='80;89;90;100;120' $(CONFIGURE) -B build/architectures
	$(BIN)/cmake --build build/architectures --target blockdraft_kernels
	$(BIN)/uv pip install --no-deps --group quantisers
	$(BIN)/pytest -m long

# Our exports under the code of vLLM, SGLang and llama.cpp. It downloads several GB. With a GPU the first two serve them.
test-engines: install .venv/test.stamp
	$(MAKE) -f tests/engines/engines.mk ENGINES=build/engines
	ENGINES=build/engines $(BIN)/pytest tests/engines

FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 600
fuzz: .venv/build.stamp
	$(CONFIGURE) --fresh -B build/fuzz -DBLOCKDRAFT_FUZZ=ON -DBLOCKDRAFT_CUDA=OFF -DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DCMAKE_LINKER_TYPE=LLD
	$(BIN)/cmake --build build/fuzz --target fuzzers
	$(BIN)/python tests/fuzz/run.py build/fuzz/tests/fuzz $(FUZZ_SECONDS)

lint: configure .venv/lint.stamp
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python tools/generate_settings.py --check
	$(BIN)/python tools/check_layers.py
	$(BIN)/python tools/tidy.py

format: settings install .venv/lint.stamp
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/python tools/generate_stubs.py
	$(BIN)/python tools/command_reference.py

# The engine's TrainSettings, from python/blockdraft/settings/.
settings: .venv/build.stamp
	$(BIN)/python tools/generate_settings.py

configure: .venv/build.stamp
	$(CONFIGURE) -B build -DBLOCKDRAFT_TESTS=ON

clean:
	rm -rf build

.venv/bin/uv:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: set PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/build.stamp: pyproject.toml | .venv/bin/uv
	$(BIN)/uv pip install --group run --group pinned --group build
	touch $@

.venv/test.stamp: .venv/build.stamp
	$(BIN)/uv pip install --group run --group pinned --group test
	$(BIN)/uv pip install --no-deps --group reference
	touch $@

.venv/lint.stamp: .venv/build.stamp
	$(BIN)/uv pip install --group lint
	touch $@
