PYTHON ?= python3
# The release that CI tests, and the oldest that is supported.
OLDEST_TORCH ?= torch==2.13.0
TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --quiet --no-compile
# The installer compiles nothing, so Python must keep what it compiles, or each process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu-report test test-gpu test-oldest test-slow lint figures

# With so few users, three seeds resolve a margin of 2%. The default of 1% usually takes six.
demo: .venv/installed
	$(BIN)/rampup scale ncf --margin 2%

# One more process than two cores, since the cluster tests spend minutes waiting.
test: .venv/installed
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

# The other tests start more ranks than most machines have GPUs, so they run on the CPU.
test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

# PARTS=ncf runs one alone. This installs nothing, so without a .venv it takes the Python that has rampup.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_report $(PARTS)

# The engine's tests, less those that need an extra which would bring a newer torch
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet $(OLDEST_TORCH) --editable ".[language,onnx]" hypothesis pytest pytest-timeout pytest-xdist
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses 2 --dist loadfile \
		tests/engine/torch tests/engine/training tests/loader/device -k "not (keras or built_in_workload or vision)"

# Every standard model at its published size, what each family learns from real data, and the longest jobs
test-slow: .venv/installed
	$(BIN)/pytest -m slow --timeout 3600 -s

figures: .venv/installed
	$(BIN)/pip install --quiet --editable ".[benchmarks]"
	rm -rf runs/figures
	$(BIN)/python benchmarks/everything.py

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) $(TORCH) --editable ".[dev]"
	touch $@
