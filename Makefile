PYTHON ?= python3
# The release that CI tests. Any from 2.8 should do.
TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN := .venv/bin
# pip compiles nothing below, so Python must keep what it compiles, or each process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-slow lint figures

# With so few users, three seeds resolve a margin of 2%. The default of 1% usually takes six.
demo: .venv/installed
	$(BIN)/rampup scale ncf --margin 2%

# One more process than two cores, since the cluster tests spend minutes waiting.
test: .venv/installed
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# The other tests start more ranks than most machines have GPUs, so they run on the CPU.
test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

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

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
