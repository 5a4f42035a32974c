# Each target sets up what it needs, in build/ and .venv/.
MAKEFLAGS += --no-print-directory
PYTHON ?= python3
TESTS ?= .
FORMATS ?= program model npy
# Under sanitizers these would take long and reach no new code.
EXCEPT ?= x86-64|nvrtc|scale
SECONDS ?= 60
SEEDS ?= 0:1000
JOBS ?= $(shell nproc)

VENV_PYTHON = .venv/bin/python
STAGED = PYTHONPATH=$(CURDIR)/build/python
C_FILES = $(shell find include src runner python tests examples -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
# Kernel templates compile only behind a generated header, which KERNEL_UNITS gives the CUDA ones.
TIDY_FILES = $(wildcard src/*/*.c runner/*.c python/extension/*.c examples/*.c tests/simulator/*.c)
KERNEL_UNITS = build/kernel-units

.PHONY: build venv test sanitize tsan fuzz check-wheel check-aarch64 lint format elementary \
  operators opinfo random-programs planted-faults bench gpu-check clean

build: venv
	cmake -S . -B build -DPython_EXECUTABLE=$(CURDIR)/$(VENV_PYTHON) --log-level=WARNING $(CMAKE_FLAGS)
	cmake --build build --parallel $(JOBS)

venv: .venv/requirements.txt

# Written last, so that an interrupted install starts again.
.venv/requirements.txt: pyproject.toml
	test -x $(VENV_PYTHON) || $(PYTHON) -m venv .venv
	$(VENV_PYTHON) -m pip install --quiet 'pip>=25.1'
	$(VENV_PYTHON) -m pip install --group dev
	$(VENV_PYTHON) -m pip freeze > $@

test: build
	ctest --test-dir build --parallel $(JOBS) --output-on-failure $(CTEST_FLAGS)
	$(STAGED) BALUN_CACHE_DIR=$(CURDIR)/build/kernel-cache $(VENV_PYTHON) -m pytest -q -n $(JOBS)

CONFIGURE = cmake -S . -DBALUN_PYTHON=OFF --log-level=WARNING $(CMAKE_FLAGS)
SANITIZING_CC = $(CURDIR)/tests/sanitize/cc

# The simulator's kernels are those of `make test`, so the two share a cache.
sanitize:
	CC=gcc $(CONFIGURE) -B build-sanitize -DBALUN_SANITIZE=address,undefined
	cmake --build build-sanitize --parallel $(JOBS)
	mkdir -p -m 700 build/kernel-cache && ln -sfn ../build/kernel-cache build-sanitize/kernel-cache
	CC='$(SANITIZING_CC) address,undefined' UBSAN_OPTIONS=print_stacktrace=1 \
	  ctest --test-dir build-sanitize --parallel $(JOBS) --output-on-failure \
	  -R '$(TESTS)' -E '$(EXCEPT)'

tsan:
	CC=gcc $(CONFIGURE) -B build-tsan -DBALUN_SANITIZE=thread
	cmake --build build-tsan --parallel $(JOBS) --target test_concurrency
	CC='$(SANITIZING_CC) thread' TSAN_OPTIONS=halt_on_error=1 build-tsan/tests/test_concurrency

fuzz:
	CC=clang $(CONFIGURE) -B build-fuzz -DBALUN_SANITIZE=fuzzer-no-link,address,undefined
	cmake --build build-fuzz --parallel $(JOBS) --target $(FORMATS:%=fuzz_%)
	for format in $(FORMATS); do \
	  mkdir -p build-fuzz/corpus/$$format && \
	  build-fuzz/tests/fuzz/fuzz_$$format -dict=tests/fuzz/dictionary.txt -timeout=10 \
	    -malloc_limit_mb=512 -max_len=8192 -len_control=0 -max_total_time=$(SECONDS) \
	    -artifact_prefix=build-fuzz/$$format- $(FUZZ_FLAGS) \
	    build-fuzz/corpus/$$format build-fuzz/tests/fuzz/seeds/$$format || exit; \
	done

check-wheel: venv
	tests/install/check_wheel.sh $(CURDIR)/$(VENV_PYTHON)

# Kernels are compiled by the cross compiler too, which runs natively.
check-aarch64:
	cmake -S . -B build-aarch64 --toolchain cmake/aarch64-qemu.cmake -DBALUN_PYTHON=OFF \
	  --log-level=WARNING $(CMAKE_FLAGS)
	cmake --build build-aarch64 --parallel $(JOBS)
	CC=aarch64-linux-gnu-gcc \
	  ctest --test-dir build-aarch64 --parallel $(JOBS) --output-on-failure -R '$(TESTS)'

lint: build
	clang-format --dry-run --Werror $(C_FILES)
	tests/lint/check_layers.sh
	printf '%s\n' $(TIDY_FILES) | xargs -P $(JOBS) -n 1 clang-tidy -p build --quiet
	rm -rf $(KERNEL_UNITS) && mkdir $(KERNEL_UNITS) && build/tests/write_kernel_units $(KERNEL_UNITS)
	ls $(KERNEL_UNITS)/*.c | xargs -P $(JOBS) -I {} \
	  clang-tidy --quiet --config-file=tests/lint/cpu.clang-tidy {} --
	ls $(KERNEL_UNITS)/*.cpp | xargs -P $(JOBS) -I {} \
	  clang-tidy --quiet --config-file=tests/lint/kernels.clang-tidy {} --
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy

format: venv
	clang-format -i $(C_FILES)
	.venv/bin/ruff format

elementary: build
	BALUN_TEST_EXHAUSTIVE=1 build/tests/test_cpu_math $(FUNCTIONS)

operators: build
	build/tests/test_operator_manual --write

opinfo: build
	$(STAGED) $(VENV_PYTHON) tests/pytorch/opinfo.py --jobs $(JOBS) $(OPINFO_FLAGS)

random-programs: build
	$(STAGED) $(VENV_PYTHON) tests/random_programs/run.py $(SEEDS) --jobs $(JOBS) --coverage

planted-faults: venv
	$(VENV_PYTHON) tests/random_programs/plant.py

bench: build
	build/bin/balun bench --strict --fit $(BENCH_FLAGS)

# Needs no .venv and no network: see docs/cuda.md.
gpu-check:
	PYTHON=$(PYTHON) tests/gpu/check.sh $(STAGES)

clean:
	rm -rf build build-gpu build-aarch64 build-sanitize build-tsan build-fuzz
