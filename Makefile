# Every target installs and builds what it needs first.

PYTHON ?= python3
RANKS ?= 2
# More options for examples/finetune.py, for pytest in test-oldest, the comparison or the soak.
ARGS ?=
# A directory on the drive to benchmark.
SWAP ?= build
# The directory for gpu-compare's results and logs.
RESULTS ?= build-gpu/compare
# How long each fuzzer runs.
SECONDS ?= 600
FUZZERS ?= config manifest header
# Where the comparison computes: cpu or cuda.
DEVICE ?= cpu
# The presets that `make sanitize` builds and runs.
SANITIZERS ?= asan tsan

BIN := $(CURDIR)/.venv/bin
TORCHRUN := $(BIN)/torchrun --nproc-per-node $(RANKS) --rdzv-backend c10d \
  --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1
JOBS := $(shell nproc)
BUILD := cmake --build build --parallel $(JOBS)
COMPARE := $(BIN)/python -m benchmarks.compare --device $(DEVICE)
# DeepSpeed, matplotlib, and those of their dependencies that are not in .venv.
PEERS := deepspeed einops hjson msgpack ninja py-cpuinfo \
  matplotlib contourpy cycler fonttools kiwisolver pillow pyparsing python-dateutil six
CXX_FILES = $(shell git ls-files -co --exclude-standard '*.h' '*.cpp' '*.cu')
# Without nvcc the CUDA headers are missing too.
TIDY_FILES = $(shell printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | \
  $(if $(shell command -v nvcc),cat,grep -Ev 'cuda/|nccl/|simulat'))

# Each version of Python has its own wheel.
PYTHON_TAG := $(shell $(PYTHON) -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
WHEEL_WORK := build/wheel-$(PYTHON_TAG)
OLDEST := build/oldest

.PHONY: build module train test test-oldest wheel bench compare peers deepspeed-parity
.PHONY: bench-hooks soak fuzz gpu-check gpu-compare offline-kit sanitize sanitize-build
.PHONY: foreign-checkpoints lint format clean
.NOTPARALLEL:

build: build/build.ninja
	$(BUILD)

module: build/build.ninja
	$(BUILD) --target _native

train: module
	$(TORCHRUN) examples/finetune.py $(ARGS)

test: build
	ctest --test-dir build --output-on-failure --parallel 3
	$(BIN)/python -m pytest -q

sanitize: sanitize-build
	for preset in $(SANITIZERS); do ctest --preset $$preset --parallel 3 || exit; done

sanitize-build: build/sanitizers-ready
	for preset in $(SANITIZERS); do \
	  cmake --preset $$preset && cmake --build --preset $$preset --parallel $(JOBS) || exit; done

wheel: $(WHEEL_WORK)/tools/ready
	$(WHEEL_WORK)/tools/bin/python scripts/build_wheel.py $(WHEEL_WORK) dist

# The Python tests, on the installed wheel and the oldest torch.
test-oldest: $(OLDEST)/ready wheel
	$(OLDEST)/bin/pip install -q --force-reinstall --no-deps dist/shardline-*-$(PYTHON_TAG)-*.whl
	$(OLDEST)/bin/pip check
	$(OLDEST)/bin/python -m pytest -q -rfEs $(ARGS)

bench: build/build.ninja build/peers/ready
	$(BUILD) --target limits _native
	build/benchmarks/limits $(SWAP)
	$(BIN)/python benchmarks/overlap.py --swap $(SWAP)
	$(BIN)/python benchmarks/interfaces.py --swap $(SWAP)
	$(BIN)/python benchmarks/checkpoints.py --swap $(SWAP)
	$(BIN)/python benchmarks/moments.py
	$(COMPARE) --swap $(SWAP) $(ARGS)

compare: module build/peers/ready
	$(COMPARE) --swap $(SWAP) $(ARGS)

# Also compiles DeepSpeed's operators, which takes minutes.
peers: module build/peers/ready
	$(COMPARE) --no-run

# One script, with DeepSpeed and with Shardline.
deepspeed-parity: module peers
	PYTHONPATH=$(CURDIR)/build/peers PATH=$(BIN):$$PATH DS_ACCELERATOR=cpu \
	  TORCH_EXTENSIONS_DIR=$(CURDIR)/build/peers/extensions $(TORCHRUN) scripts/deepspeed_parity.py

# Rewrites the DeepSpeed checkpoints in tests/data/foreign.
foreign-checkpoints: RANKS = 2
foreign-checkpoints: module build/peers/ready
	PYTHONPATH=$(CURDIR)/build/peers PATH=$(BIN):$$PATH DS_ACCELERATOR=cpu \
	  $(TORCHRUN) scripts/write_foreign_checkpoints.py

# What they find stays in build-fuzz: new inputs in corpus/, and failures as <fuzzer>-crash-*.
fuzz:
	scripts/install-packages $$(cat packages.txt) clang
	scripts/install-packages libclang-rt-$$(clang++ -dumpversion | cut -d. -f1)-dev
	cmake -B build-fuzz -G Ninja -DSHARDLINE_FUZZ=ON -DCMAKE_CXX_COMPILER=clang++
	cmake --build build-fuzz --parallel $(shell nproc)
	mkdir -p $(addprefix build-fuzz/corpus/,config manifest header)
	cp configs/*.yaml build-fuzz/corpus/config
	set -e; for name in $(FUZZERS); do \
	  build-fuzz/tests/fuzz/fuzz_$$name -max_total_time=$(SECONDS) -timeout=10 -max_len=8192 \
	    -artifact_prefix=build-fuzz/$$name- build-fuzz/corpus/$$name tests/fuzz/seeds/$$name; \
	done
bench-hooks: module
	$(TORCHRUN) benchmarks/hooks.py

# Predicted GPU iteration times, from the simulator in timed mode. It needs nvcc, but no GPU.
.PHONY: bench-simulated
bench-simulated: build/build.ninja
	$(BUILD) --target bench_simulated
	build/benchmarks/bench_simulated $(SWAP) build/simulated

# A long run, and models of ten times the size.
soak: module
	$(BIN)/python scripts/soak.py --swap $(SWAP) $(ARGS)

# Uses the torch that $(PYTHON) already has, and dist/offline-kit.tar.gz if that is there.
gpu-check: DEVICE = cuda
gpu-check:
	$(PYTHON) scripts/gpu_check.py --device $(DEVICE) $(ARGS)

# Like gpu-check, and $(PYTHON) needs transformers and peft too.
gpu-compare: DEVICE = cuda
gpu-compare: SWAP = build-gpu
gpu-compare:
	$(PYTHON) scripts/gpu_compare.py --device $(DEVICE) --swap $(SWAP) --output $(RESULTS) $(ARGS)

offline-kit: .venv/ready
	$(BIN)/python scripts/offline_kit.py

lint: build/build.ninja .venv/linters
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/python scripts/tidy.py build $(TIDY_FILES)

format: .venv/linters
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff format .

clean:
	rm -rf build build-fuzz build-gpu python/shardline/*.so

.venv/ready: packages.txt requirements-dev.txt
	scripts/install-packages $$(cat packages.txt)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements-dev.txt
	echo "$(CURDIR)/python" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/shardline.pth"
	printf '#!/bin/sh\nexec "%s" -m shardline "$$@"\n' "$(BIN)/python" > $(BIN)/shardline
	chmod +x $(BIN)/shardline
	touch $@

.venv/linters: .venv/ready
	scripts/install-packages clang-format clang-tidy git
	touch $@

# Where Clang's sanitizer libraries have no package of their own, they come with it.
build/sanitizers-ready: packages.txt
	scripts/install-packages $$(cat packages.txt) clang lld
	test -e "$$(clang++ -print-runtime-dir)"/libclang_rt.tsan-$$(uname -m).a || \
	  scripts/install-packages libclang-rt-dev
	mkdir -p $(@D) && touch $@

# Outside .venv, so that neither the tests nor transformers find DeepSpeed.
build/peers/ready: | .venv/ready
	$(BIN)/pip install --upgrade --no-deps --no-build-isolation --target $(@D) $(PEERS)
	touch $@

$(WHEEL_WORK)/tools/ready: packages.txt requirements-wheel.txt
	scripts/install-packages $$(cat packages.txt)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -r requirements-wheel.txt
	touch $@

$(OLDEST)/ready: requirements-oldest.txt
	$(if $(filter cp310 cp311,$(PYTHON_TAG)),,$(error torch 2.1 needs Python 3.10 or 3.11. Set PYTHON))
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -r requirements-oldest.txt
	touch $@

build/build.ninja: .venv/ready
	cmake -B build -G Ninja -DSHARDLINE_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache)
	touch $@
