# Each target sets up what it needs, in build/ and .venv/.
MAKEFLAGS += --no-print-directory
PYTHON ?= python3
TESTS ?= .
JOBS ?= $(shell nproc)

VENV_PYTHON = .venv/bin/python
STAGED = PYTHONPATH=$(CURDIR)/build/python
C_FILES = $(shell find include src runner python tests examples -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
# Kernel templates compile only behind a generated header, which KERNEL_UNITS gives the CUDA ones.
TIDY_FILES = $(wildcard src/*/*.c runner/*.c python/extension/*.c examples/*.c tests/simulator/*.c)
KERNEL_UNITS = build/kernel-units

.PHONY: build venv test check-wheel check-aarch64 lint format operators opinfo bench gpu-check clean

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
	ctest --test-dir build --parallel $(JOBS) --output-on-failure
	$(STAGED) BALUN_CACHE_DIR=$(CURDIR)/build/kernel-cache $(VENV_PYTHON) -m pytest -q -n $(JOBS)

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

operators: build
	build/tests/test_operator_manual --write

opinfo: build
	$(STAGED) $(VENV_PYTHON) tests/pytorch/opinfo.py --jobs $(JOBS) $(OPINFO_FLAGS)

bench: build
	build/bin/balun bench --strict --fit $(BENCH_FLAGS)

# Needs no .venv and no network: see docs/cuda.md.
gpu-check:
	PYTHON=$(PYTHON) tests/gpu/check.sh $(STAGES)

clean:
	rm -rf build build-gpu build-aarch64
