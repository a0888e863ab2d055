# The everyday commands. Each sets up whatever it needs; docs/internals/development.md has the variables.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kvsieve
VENV ?= $(CACHE)/venv
PYTHON := $(abspath $(VENV))/bin/python
TORCH := torch==2.11.0
ENGINES ?= sglang==1.0.1 vllm==0.36.0
ENGINE_VENVS ?= $(CACHE)/engines
KVSIEVE_CUDA ?= AUTO
# Each architecture lengthens the build, so only the wheel has them all unless KVSIEVE_CUDA_ARCHITECTURES is set.
ARCHITECTURES = -DKVSIEVE_CUDA_ARCHITECTURES='$(or $(KVSIEVE_CUDA_ARCHITECTURES),80 90a)'
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BUILD := build/cmake
LIBRARY := libkvsieve_ffi.so

PYTHON_PATH := $(or $(shell command -v $(PYTHON)),$(PYTHON))
export PATH := $(abspath $(dir $(PYTHON_PATH))):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# With paths relative to the checkout, ccache hits across checkouts.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

# `env` searches the PATH above, which make's own search for a command may not.
CMAKE := env cmake
CPP_FILES := $(shell find include src tests examples tools -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: help demo bench test test-cpp test-example test-python sanitize lint tidy tidy-files format wheel clean
.PHONY: test-python-first test-python-second test-engines check-peers environment library configure-tests googletest
.PHONY: test-wheel test-cards build-as-80 build-as-89
.PHONY: memcheck racecheck initcheck build-sanitizer
.PHONY: sanitize-cpu sanitize-threads sanitize-memory sanitize-python build-asan build-tsan

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-13s %s\n", $$1, $$2 }' Makefile

demo: library ## Run the main job on the best device here and check it
	$(PYTHON) -m kvsieve demo $(ARGS)

bench: library ## Time the benchmark suites (ARGS="--help")
	$(PYTHON) -m kvsieve bench $(ARGS)

# Each half of pytest keeps to one thread, and the linters run beside them.
test: test-cpp test-example ## Run all the tests and linters
	OMP_NUM_THREADS=1 $(MAKE) --no-print-directory -o environment -o library -o configure-tests -j3 \
	  test-python-first test-python-second lint

test-cpp: configure-tests ## Run the C++ unit tests
	$(CMAKE) --build $(BUILD)
	env ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

test-example: library ## Install the CMake package, then build and run the example against it
	$(CMAKE) --install $(BUILD) --prefix $(CURDIR)/build/install >/dev/null
	$(CMAKE) -S examples -B build/examples -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH=$(CURDIR)/build/install
	$(CMAKE) --build build/examples
	build/examples/pick_keys

test-python: library ## Run pytest (ARGS="-k hopper")
	$(PYTHON) -m pytest -q $(ARGS)

FIRST_HALF := $(addprefix tests/,attention bench cache compat contract)

test-python-first: library
	$(PYTHON) -m pytest -q $(FIRST_HALF) $(ARGS)

test-python-second: library
	$(PYTHON) -m pytest -q $(FIRST_HALF:%=--ignore=%) $(ARGS)

# Each engine pins a PyTorch of its own.
test-engines: library ## Test the SGLang and vLLM plug-ins against the installed engines (ENGINES=vllm==0.36.0)
	@set -e; for engine in $(ENGINES); do \
	  name=$${engine%%==*}; \
	  tools/make_engine_venv.sh $(ENGINE_VENVS)/$$name $$engine; \
	  $(ENGINE_VENVS)/$$name/bin/python -m pytest -q tests/engines/test_$$name*.py $(ARGS); \
	done

check-peers: library ## Compare the drop-ins' signatures with the peers' newest releases (ARGS=--installed)
	$(PYTHON) tools/peers/check.py $(ARGS)

# A card is the architecture of its code, its compute capability, its SMs and a block's shared bytes.
CARDS ?= A100 A40 RTX4090
CARD_A100 := 80 80 108 166912
CARD_A40 := 80 86 84 101376
CARD_RTX4090 := 89 89 128 101376

test-cards: $(CARDS:%=test-as-%) ## On an H100, run the GPU tests as each older card (CARDS=A100)

# The two tests that are left out compare the library's facts with PyTorch's, which are still the H100's.
.SECONDEXPANSION:
test-as-%: build-as-$$(firstword $$(CARD_$$*))
	KVSIEVE_AS_CARD='$(wordlist 2,4,$(CARD_$*))' PYTHONPATH=$(CURDIR)/build/$(<:build-%=%)/python:$(PYTHONPATH) \
	  $(PYTHON) -m pytest -q -k 'portable and not (follows_the_card or its_own_facts)' $(ARGS)

build-as-80 build-as-89: build-as-%: environment
	$(call build_apart,build/as-$*,-DKVSIEVE_AS_ARCHITECTURE=$*)

# Builds a library with other kernels in the folder $1, and copies the package beside it.
define build_apart
$(CMAKE) -S . -B $1 -G Ninja --log-level=WARNING -DKVSIEVE_PYTHON=ON -DKVSIEVE_CUDA=ON $2 \
  -DPython_EXECUTABLE=$(PYTHON_PATH) $(CMAKE_ARGS)
$(CMAKE) --build $1 --target kvsieve_ffi
rm -rf $1/python && cp -r python $1/ && cp $1/$(LIBRARY) $1/python/kvsieve/
endef

sanitize: memcheck racecheck initcheck ## Run the GPU kernels under compute-sanitizer

# Without PyTorch's caching, each tensor is a fresh allocation, whose ends the tools know. initcheck must see PyTorch's
# writes too.
memcheck: library
racecheck initcheck: build-sanitizer
racecheck initcheck: export PYTHONPATH := $(CURDIR)/build/sanitizer/python:$(PYTHONPATH)
memcheck racecheck: FILTER := --kernel-name kns=kvsieve
memcheck racecheck initcheck:
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $@ --error-exitcode 1 $(FILTER) \
	  $(PYTHON) -m pytest -q -m sanitizer -k 'hopper or portable' $(ARGS)

# These kernels draw no false reports.
build-sanitizer: environment
	$(call build_apart,build/sanitizer,-DKVSIEVE_FOR_SANITIZER=ON $(ARCHITECTURES))

sanitize-cpu: sanitize-memory sanitize-threads sanitize-python ## Test the CPU code under ASan, UBSan and TSan

sanitize-memory: build-asan
	UBSAN_OPTIONS=print_stacktrace=1 build/asan/kvsieve_tests --gtest_brief=1

sanitize-threads: build-tsan
	TSAN_OPTIONS=halt_on_error=1 build/tsan/kvsieve_tests --gtest_brief=1

# Quick files, and from the last four the tests of bad values and of the ends of tensors.
SANITIZED_FILES := */test_*arguments cache/test_* indexer/test_bad_values indexer/test_prefix_groups topk/test_minimax \
  prepare/test_indexer prepare/test_compressor attention/test_merge sparse/test_formula swap/test_steps \
  swap/test_properties distributed/test_merge topk/test_picks indexer/test_flat indexer/test_formats attention/test_paging
SANITIZED_TESTS := $(SANITIZED_FILES:%=tests/%.py) -k 'not (hopper or portable) and (sanitizer or clamped \
  or outside or falling or unaligned or not (picks.py or flat.py or formats.py or paging.py))'

# The package is copied beside its sanitised library. ASan's runtime must be loaded first, and needs the C++ runtime
# with it to follow exceptions. Python never frees all that it allocates. A report must get past pytest's capture.
sanitize-python: build-asan
	rm -rf build/asan/python && cp -r python build/asan/ && cp build/asan/$(LIBRARY) build/asan/python/kvsieve/
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=5:quarantine_size_mb=16 \
	  UBSAN_OPTIONS=print_stacktrace=1 OMP_WAIT_POLICY=passive \
	  PYTHONPATH=$(CURDIR)/build/asan/python $(PYTHON) -m pytest -q --capture=sys $(or $(ARGS),$(SANITIZED_TESTS))

build-asan: SANITIZER_ARGS := -DKVSIEVE_SANITIZE=address,undefined,float-cast-overflow -DKVSIEVE_PYTHON=ON \
  -DPython_EXECUTABLE=$(PYTHON_PATH)
build-tsan: SANITIZER_ARGS := -DKVSIEVE_SANITIZE=thread
build-asan build-tsan: build-%: googletest
	$(CMAKE) -S . -B build/$* -G Ninja --log-level=WARNING -DKVSIEVE_CUDA=OFF -DKVSIEVE_TESTS=ON $(SANITIZER_ARGS) \
	  -DCMAKE_PREFIX_PATH=$(CACHE)/googletest $(CMAKE_ARGS)
	$(CMAKE) --build build/$*

lint: environment tidy ## Run ruff, mypy, clang-format and clang-tidy
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	@echo clang-format --dry-run; clang-format --dry-run --Werror $(CPP_FILES)

format: environment ## Format all Python and C++ files
	$(PYTHON) -m ruff check --select I --fix .
	$(PYTHON) -m ruff format .
	@echo clang-format -i; clang-format -i $(CPP_FILES)

# auditwheel checks which system libraries the wheel needs, and tags it with the oldest manylinux that has them.
wheel: environment ## Build a manylinux wheel for every architecture into dist/
	rm -f build/wheel/*.whl dist/kvsieve-*.whl
	SKBUILD_BUILD_DIR=build/wheel $(PYTHON) -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir build/wheel .
	$(PYTHON) -m auditwheel repair --wheel-dir dist build/wheel/*.whl
	@test $$(cat dist/kvsieve-*.whl | wc -c) -lt 100000000 || { echo "The wheel is over 100 MB" >&2; exit 1; }

# The other folders of tests need the docs or other packages.
WHEEL_TESTS := $(addprefix tests/,contract indexer topk attention sparse cache prepare swap nn soak)
TORCHES ?= oldest newest
TORCH_oldest = $(shell sed -n 's/^dependencies = .*"torch>=\([0-9.]*\)".*/torch==\1/p' pyproject.toml)
TORCH_newest := torch

test-wheel: $(TORCHES:%=test-wheel-%) ## Test the wheel outside the checkout, on the oldest and the newest PyTorch

test-wheel-%: wheel
	tools/test_wheel.sh dist/kvsieve-*.whl $(CACHE)/wheel/$* '$(TORCH_$*)' $(or $(ARGS),$(WHEEL_TESTS))

clean: ## Remove what was built in this checkout
	rm -rf build dist python/kvsieve/$(LIBRARY) .mypy_cache .pytest_cache .ruff_cache
	find python tests -name __pycache__ -prune -exec rm -rf {} +

environment:
ifneq ($(origin PYTHON),command line)
	@tools/make_venv.sh $(VENV) $(TORCH)
endif

# `install` replaces the file, so a running process keeps the library that it loaded.
library: environment
	$(CMAKE) -S . -B $(BUILD) -G Ninja -DKVSIEVE_PYTHON=ON -DKVSIEVE_CUDA=$(KVSIEVE_CUDA) $(ARCHITECTURES) \
	  -DPython_EXECUTABLE=$(PYTHON_PATH) $(CMAKE_ARGS)
	$(CMAKE) --build $(BUILD) --target kvsieve_ffi
	@cmp -s $(BUILD)/$(LIBRARY) python/kvsieve/$(LIBRARY) || install $(BUILD)/$(LIBRARY) python/kvsieve/

googletest: environment
	@tools/provide_googletest.sh $(CACHE)/googletest

configure-tests: library googletest
	$(CMAKE) -S . -B $(BUILD) --log-level=WARNING -DKVSIEVE_TESTS=ON -DCMAKE_PREFIX_PATH=$(CACHE)/googletest

# clang-tidy reads the example and each .cpp file that this build compiles, again only when it or a header changes.
TIDY_FILES := $(wildcard examples/*.cpp) \
  $(shell sed -n 's|.*"file": "$(CURDIR)/\(.*\.cpp\)".*|\1|p' $(BUILD)/compile_commands.json 2>/dev/null)

tidy: configure-tests
	@$(MAKE) --no-print-directory --keep-going --output-sync -j$(JOBS) tidy-files

tidy-files: $(TIDY_FILES:%=build/tidy/%.passed)

build/tidy/%.passed: % $(filter %.h,$(CPP_FILES)) .clang-tidy
	@echo clang-tidy $<; clang-tidy --quiet -p $(BUILD) $<
	@mkdir -p $(@D) && touch $@
