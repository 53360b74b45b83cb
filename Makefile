PYTHON ?= python3
VENV = .venv
# Further requirements for pip, such as numpy==2.0.
PINS =
BIN := $(VENV)/bin
# Named after the interpreter's version, so that another PYTHON makes the environment again.
CREATED := $(VENV)/.python-$(shell $(PYTHON) -c "import platform; print(platform.python_version())")

.PHONY: demo test ecosystem lint bench gpu gpu-compile

demo: $(VENV)/.base
	$(BIN)/python examples/batch.py
	$(BIN)/python examples/stochastic.py
	$(BIN)/python examples/boosting.py

# Idle BLAS threads spin, and would take cores from the compiler.
test: export OPENBLAS_NUM_THREADS = 1
test: $(VENV)/.dev
	$(BIN)/python -m pytest -q --durations 10 -n auto --maxprocesses 4 --dist loadfile

# The libraries that users bring. Their tests are skipped without them.
ecosystem: $(VENV)/.ecosystem

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(WORKLOADS)

gpu: $(VENV)/.dev
# In one call, since installing PyTorch afterwards can replace JAX's cuDNN.
	$(BIN)/python -m pip install --quiet --editable ".[cuda]" torch
	$(BIN)/python -c "import jax; print(jax.devices('gpu'))"
# The benchmark shares the card with PyTorch, and tests with processes of their own.
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m benchmarks gpu
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -q

# CUDA takes 4 GB and may need another JAX, so it has an environment of its own.
gpu-compile:
	$(MAKE) .venv-cuda/.cuda VENV=.venv-cuda
	JAX_PLATFORMS=cpu .venv-cuda/bin/python -m benchmarks.gpu_compile

$(CREATED):
	$(PYTHON) -m venv $(if $(wildcard $(VENV)/.python-*),--clear) $(VENV)
	touch $@

$(VENV)/.base: $(CREATED) pyproject.toml
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.cuda: $(VENV)/.%: $(CREATED) pyproject.toml
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PINS)
	touch $@

# In one call, so that pip chooses versions that suit both.
$(VENV)/.ecosystem: $(CREATED) pyproject.toml
	$(BIN)/python -m pip install --quiet --editable ".[dev,ecosystem]" $(PINS)
	touch $@ $(VENV)/.dev
