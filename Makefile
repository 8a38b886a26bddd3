# Each target builds the virtual environment that it needs, with uv. `.python-version` selects the interpreter.
UV := .venv-uv/bin/uv
# Supported by the core dependencies, but not yet by CatBoost, TensorFlow and ONNX Runtime.
CORE_PYTHON ?= 3.15
PYPI_PEER := unifiedig==0.1.6
SUITES ?= $(filter-out gpu_%,$(patsubst benchmarks/suite_%.py,%,$(wildcard benchmarks/suite_*.py)))
DEVICE ?= cuda
GPU_VENV ?= .venv-gpu
PYTEST_OPTIONS := -n 2 --dist worksteal

# uv installs no bytecode. Without a cache, each of the many test subprocesses would recompile its libraries.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-core test-gpu lint bench

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: lint
	.venv/bin/pytest $(PYTEST_OPTIONS)

test-quick: .venv/ready
	.venv/bin/pytest $(PYTEST_OPTIONS) @tests/quick.txt

# Tests the built wheel, installed outside the checkout with the core dependencies only.
test-core: $(UV)
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	$(UV) build --quiet --out-dir "$$directory"; \
	$(UV) venv --quiet --python $(CORE_PYTHON) "$$directory/venv"; \
	$(UV) pip install --quiet --python "$$directory/venv" "$$directory"/*.whl hypothesis pytest pytest-xdist; \
	"$$directory/venv/bin/pytest" $(PYTEST_OPTIONS) @tests/core.txt

# `make test-gpu DEVICE=cpu GPU_VENV=.venv` runs the same code on a machine without a GPU.
test-gpu: $(GPU_VENV)/ready
	$(GPU_VENV)/bin/pytest tests/gpu tests/solvers/trees/test_cuda.py --device $(DEVICE)
	DEVICE=$(DEVICE) $(GPU_VENV)/bin/python -m benchmarks gpu_trees gpu_networks

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv-bench/ready .venv-peer/ready
	PEER_PYTHON=.venv-peer/bin/python .venv-bench/bin/python -m benchmarks $(SUITES)

$(UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv/ready: PACKAGES = -e ".[test]"
.venv-demo/ready: PACKAGES = -e ".[demo]"
.venv-bench/ready: PACKAGES = -e ".[bench]"
.venv-gpu/ready: PACKAGES = -e ".[cuda,text]" captum cupy-cuda13x hypothesis "jax[cuda13]" pytest xgboost
# The `unifiedig` on PyPI has our import name, so it needs a separate environment. It unpickles our models.
.venv-peer/ready: PACKAGES = $(PYPI_PEER) captum catboost cloudpickle jax lightgbm pyarrow torch xgboost-cpu

%/ready: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear $*
	$(UV) pip install --quiet --python $* $(PACKAGES)
	touch $@
