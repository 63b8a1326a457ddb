# Every target but test-gpu sets itself up inside the checkout. ARGS goes to the program that it runs.
PYTHON ?= python3
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
ARGS ?=
# Test files that run at once. Many tests mostly wait, so this may exceed the cores.
JOBS ?= 3

# The install is editable, so only these call for another. The folder stands for a deleted file.
BUILD_INPUTS := pyproject.toml $(shell find native)

.PHONY: demo test test-torch-2.14 test-frameworks test-gpu gpu-wheels lint bench chaos sanitize dev clean

demo: .venv-demo/.installed
	.venv-demo/bin/aiocoll run -n 2 examples/train_digits.py

test: dev $(if $(CONDA),.conda/.installed)
	@PYTHONPATH=tests .venv/bin/python -m components
	.venv/bin/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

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

build/python-%/bin/python:
	$(if $(CONDA),,$(error Python $* comes from conda-forge: install micromamba, mamba or conda))
	$(CONDA) create --quiet --yes --prefix "$(CURDIR)/build/python-$*" \
		--override-channels --channel conda-forge python=$* pip >&2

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
	tests/native/run

dev: .venv/.installed .venv/.mpi-installed

clean:
	rm -rf .conda .gpu-wheels .venv .venv-demo .venv-torch-2.14 build dist

.venv/bin/python .venv-demo/bin/python .venv-torch-2.14/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv-demo/.installed: $(BUILD_INPUTS) | .venv-demo/bin/python
	.venv-demo/bin/python -m pip install --quiet --editable . scikit-learn
	@touch $@

.venv-torch-2.14/.installed: $(BUILD_INPUTS) requirements-dev.txt | .venv-torch-2.14/bin/python
	sed 's/^torch==.*/torch==2.14.1/' requirements-dev.txt > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --requirement $(@D)/requirements.txt --editable .
	@touch $@

.venv/.requirements: requirements-dev.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --requirement $<
	@touch $@

.venv/.installed: $(BUILD_INPUTS) | .venv/.requirements
	.venv/bin/python -m pip install --quiet --editable .
	@touch $@

.venv/.mpi-installed: plugins/mpi/pyproject.toml | .venv/.installed
	.venv/bin/python -m pip install --quiet --no-deps --editable plugins/mpi
	@touch $@

# Off the path, so that the tests run the same with them and without them.
.venv/peers/.installed: tests/bench/requirements.txt
.venv/frameworks/.installed: tests/frameworks/requirements.txt
.venv/peers/.installed .venv/frameworks/.installed: | .venv/.requirements
	rm -rf $(@D)
	.venv/bin/python -m pip install --quiet --no-deps --target $(@D) --requirement $^
	@touch $@

# The commit that the table gpu_stubs compares with. A shallow clone or an archive lacks it.
BASELINE := 0175fc2
.venv/baseline/.installed: | .venv/.requirements
ifeq ($(shell git cat-file -t $(BASELINE) 2>/dev/null),commit)
	rm -rf $(@D) && mkdir -p $(@D)/source
	git archive $(BASELINE) | tar -x -C $(@D)/source
	.venv/bin/python -m pip install --quiet --no-deps --target $(@D) $(@D)/source entrypoints
	rm -rf $(@D)/source
	@touch $@
else
	@echo "Commit $(BASELINE) is not in the history here, so gpu_stubs compares with nothing." >&2
endif

.conda/.installed:
	$(if $(CONDA),,$(error UCC and Open MPI come from conda-forge: install micromamba, mamba or conda))
	$(CONDA) $(if $(wildcard .conda/conda-meta),install,create) --quiet --yes \
		--prefix "$(CURDIR)/.conda" --override-channels --channel conda-forge \
		"openmpi>=5" "ucc=1.8" "ucx>=1.22" >&2
	@touch $@
