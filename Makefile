# Every target but test-gpu sets itself up inside the checkout. ARGS goes to the program that it runs.
PYTHON ?= python3
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
ARGS ?=
# Test files that run at once. Many tests mostly wait, so this may exceed the cores.
JOBS ?= 4

PYTHON_VERSION := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
# Unless PYTHON is given, .venv takes conda-forge's build of that version. It is optimised by
# profiling, as pyenv's and some others are not, which saves the tests an eighth of their work.
OPTIMISED_PYTHON := $(and $(CONDA),$(filter file,$(origin PYTHON)),build/python-$(PYTHON_VERSION)/bin/python)

# The install is editable, so only these call for another. The folder stands for a deleted file.
BUILD_INPUTS := pyproject.toml $(shell find native)

# With this, each build of the native core compiles only what no earlier one has.
SHARE_OBJECTS := OBJECT_CACHE="$(CURDIR)/build/objects" \
	CMAKE_CXX_COMPILER_LAUNCHER="$(CURDIR)/.ci/compile-once"
UV := build/tools/bin/uv
# uv does not read pip's settings, and a machine may keep its build of torch in such a folder.
LOCAL_WHEELS = $(sort $(shell build/tools/bin/pip config list | \
	sed -nE "s/\\\\n/ /g; s/^[^=]*\.find-links='(.*)'/\1/p"))
INSTALL = $(SHARE_OBJECTS) $(UV) pip install --quiet --python $(@D) $(LOCAL_WHEELS:%=--find-links %) \
	--reinstall-package aiocoll

.PHONY: demo test test-quick test-versions test-torch-2.14 test-frameworks test-gpu gpu-wheels
.PHONY: wheel lint bench chaos sanitize sanitize-quick dev test-setup clean

demo: .venv-demo/.installed
	.venv-demo/bin/aiocoll run -n 2 examples/train_digits.py

test:
	@$(MAKE) --no-print-directory --jobs test-setup
	@PYTHONPATH=tests .venv/bin/python -m components
	.venv/bin/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-setup: dev .venv/.compiled $(if $(CONDA),.conda/.installed)
	@:

QUICK_PACKAGES := hypothesis ml_dtypes psutil 'pytest>=9' pytest-timeout pytest-xdist trio uvloop
QUICK_TESTS = -m pytest -n $(JOBS) --dist loadfile @tests/quick.txt $(ARGS)
test-quick: .venv-quick/.installed
	.venv-quick/bin/python $(QUICK_TESTS)

# 3.14t is free-threaded. "minimum" is the oldest Python with the oldest dependencies.
VERSIONS ?= 3.11 3.12 3.13 3.14 minimum
# Too long for the quick tests, but forks, exits and buffers differ between versions.
VERSION_TESTS := $(addprefix tests/library/,core/test_core_processes.py matching operations/test_against_numpy.py)
test-versions: $(VERSIONS:%=build/venv-%/.installed)
	@failed=; for version in $(VERSIONS); do \
		echo "The quick tests on $$version"; \
		build/venv-$$version/bin/python $(QUICK_TESTS) $(VERSION_TESTS) || failed="$$failed $$version"; \
	done; \
	test -z "$$failed" || { echo "The quick tests failed on$$failed" >&2; exit 1; }

test-frameworks: dev .venv/frameworks/.installed
	.venv/bin/python -m pytest tests/frameworks $(ARGS)

# That release has another adapter. On x86-64 Linux it is a CUDA build, of about 5 GB.
test-torch-2.14: .venv-torch-2.14/.installed
	.venv-torch-2.14/bin/python -m pytest tests/torch_api $(ARGS)

# It needs no network. PYTHON must have CuPy or a CUDA build of torch, and gpu-wheels has the rest.
test-gpu:
	$(PYTHON) tests/gpu/run_on_gpus.py $(ARGS)

# The Python and the CPU of the machine with the GPU.
GPU_PYTHON ?= 3.12
GPU_CPU ?= x86_64
gpu-wheels: build/python-$(GPU_PYTHON)/bin/python
	$< tests/gpu/gather_wheels.py --cpu $(GPU_CPU)

# An old GCC, and not zig, which would link a C++ runtime of its own into the module.
# native/python/exit.hpp needs the system's, which torch and pthread_exit use too.
WHEEL_PYTHON ?= $(PYTHON_VERSION)
wheel: build/python-$(WHEEL_PYTHON)/bin/python build/gcc/.installed build/tools/.auditwheel | build/objects
	rm -rf build/wheel
	CXX="$(CURDIR)/build/gcc/bin/x86_64-conda-linux-gnu-g++" $(SHARE_OBJECTS) \
		$(UV) build --quiet --wheel --python $< --out-dir build/wheel/built
	PATH="$(CURDIR)/build/tools/bin:$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 \
		--wheel-dir build/wheel/repaired build/wheel/built/*.whl
	$< -m venv build/wheel/venv
	cd build/wheel && export PATH="$$PWD/venv/bin" && \
		pip install --quiet --only-binary :all: repaired/*.whl && \
		aiocoll run -n 2 ../../.ci/installed_job.py
	mkdir -p dist && cp build/wheel/repaired/*.whl dist

lint: dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache --no-logo
	.venv/bin/python tests/native/cross_compile.py

bench: dev .conda/.installed .venv/peers/.installed .venv/baseline/.installed
	PYTHONPATH=tests/bench:tests .venv/bin/python -m benchmarks --mpi-prefix .conda $(ARGS)

chaos: dev
	PYTHONPATH=tests/chaos:tests .venv/bin/python -m chaos $(ARGS)

sanitize:
	tests/native/run $(ARGS)

# Unoptimised, since compiling is much of the time. These two seeds have 3 and 4 ranks.
sanitize-quick:
	OPTIMIZE=0 tests/native/run 2 2

dev: .venv/.installed

clean:
	rm -rf .conda .gpu-wheels .venv .venv-demo .venv-quick .venv-torch-2.14 build dist

$(addsuffix /bin/python,.venv-demo .venv-torch-2.14 build/tools):
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/bin/python: | $(OPTIMISED_PYTHON)
	$(or $(OPTIMISED_PYTHON),$(PYTHON)) -m venv --without-pip .venv

.venv-quick/bin/python:
	$(PYTHON) -m venv --without-pip .venv-quick

.venv-demo/.installed: $(BUILD_INPUTS) | .venv-demo/bin/python
	.venv-demo/bin/python -m pip install --quiet --editable . scikit-learn
	@touch $@

.venv-quick/.installed: $(BUILD_INPUTS) | .venv-quick/bin/python $(UV) build/objects
	$(INSTALL) --editable '.[prometheus]' $(QUICK_PACKAGES)
	@touch $@

build/venv-%/.installed: $(BUILD_INPUTS) | build/python-%/bin/python $(UV) build/objects
	$(UV) venv --quiet --clear --python $(firstword $|) $(@D)
	$(INSTALL) --editable '.[prometheus]' $(QUICK_PACKAGES)
	@touch $@

# --resolution does not reach what the build needs, so constraints do. The tests' own packages are current.
build/venv-minimum/.installed: $(BUILD_INPUTS) | build/python-3.11/bin/python $(UV) build/objects
	$(UV) venv --quiet --clear --python $(firstword $|) $(@D)
	$(@D)/bin/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
		< pyproject.toml | sed 's/>=/==/' > $(@D)/build-constraints.txt
	$(SHARE_OBJECTS) $(UV) pip install --python $(@D) --reinstall-package aiocoll \
		--resolution lowest-direct --build-constraints $(@D)/build-constraints.txt --editable '.[prometheus]'
	$(UV) pip install --quiet --python $(@D) $(QUICK_PACKAGES)
	@touch $@

$(UV): | build/tools/bin/python
	$(@D)/python -m pip install --quiet uv

build/tools/.auditwheel: | $(UV)
	$(UV) pip install --quiet --python $(@D) auditwheel patchelf
	@touch $@

build/objects:
	mkdir -p $@

.venv-torch-2.14/.installed: $(BUILD_INPUTS) requirements-dev.txt | .venv-torch-2.14/bin/python
	sed 's/^torch==.*/torch==2.14.1/' requirements-dev.txt > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --requirement $(@D)/requirements.txt --editable .
	@touch $@

# One command, so that the native core compiles while the rest downloads.
.venv/.installed: $(BUILD_INPUTS) requirements-dev.txt plugins/mpi/pyproject.toml \
		| .venv/bin/python $(UV) build/objects
	$(INSTALL) --requirement requirements-dev.txt pip --editable . --editable plugins/mpi
	@touch $@

# uv makes no bytecode, and most of it is never needed. This makes what is, once. Otherwise many
# ranks would at the same time, within a test's time limit.
.venv/.compiled: requirements-dev.txt | .venv/.installed
	.venv/bin/python tests/compile_imports.py
	@touch $@

# Off the path, so that the tests run the same with them and without them.
.venv/peers/.installed: tests/bench/requirements.txt
.venv/frameworks/.installed: tests/frameworks/requirements.txt
.venv/peers/.installed .venv/frameworks/.installed: | .venv/.installed
	rm -rf $(@D)
	.venv/bin/python -m pip install --quiet --no-deps --target $(@D) --requirement $^
	@touch $@

# The commit that the table gpu_stubs compares with. A shallow clone or an archive lacks it.
BASELINE := 0175fc2
.venv/baseline/.installed: | .venv/.installed
ifeq ($(shell git cat-file -t $(BASELINE) 2>/dev/null),commit)
	rm -rf $(@D) && mkdir -p $(@D)/source
	git archive $(BASELINE) | tar -x -C $(@D)/source
	.venv/bin/python -m pip install --quiet --no-deps --target $(@D) $(@D)/source entrypoints
	rm -rf $(@D)/source
	@touch $@
else
	@echo "Commit $(BASELINE) is not in the history here, so gpu_stubs compares with nothing." >&2
endif

# $(call from_conda_forge,FOLDER,PACKAGES)
define from_conda_forge
$(if $(CONDA),,$(error $(1) is installed from conda-forge: install micromamba, mamba or conda))
$(CONDA) $(if $(wildcard $(1)/conda-meta),install,create) --quiet --yes \
	--prefix "$(CURDIR)/$(1)" --override-channels --channel conda-forge $(2) >&2
endef

# Two installs would queue for conda's lock, and the build waits for that Python.
.conda/.installed: | $(OPTIMISED_PYTHON)
	$(call from_conda_forge,.conda,"openmpi>=5" "ucc=1.8" "ucx>=1.22")
	@touch $@

# Its specs file would have the module look for libraries in this folder, on every user's machine.
# Unless it is pinned, libstdc++ is the newest, with symbols that old systems lack.
build/gcc/.installed:
	$(call from_conda_forge,build/gcc,gxx_impl_linux-64=10 libstdcxx-ng=10 sysroot_linux-64=2.17)
	rm -f build/gcc/lib/gcc/*/*/specs
	@touch $@

.PRECIOUS: build/python-%/bin/python
build/python-%/bin/python:
	$(call from_conda_forge,build/python-$*,python=$(*:t=) $(if $(filter %t,$*),python-freethreading) pip)
