PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
IN_PARALLEL := --numprocesses=2 --dist=loadgroup --no-loadscope-reorder
export PATH := $(BIN):$(PATH)
# Tests start the same programs many times. Without cached bytecode, each start compiles its libraries again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo check lint test test-all vllm clients soak bench catalog docs servers chromium promtool

setup: .venv/installed

# pip, unlike uv, compiles bytecode, without which each Airflow task starts seconds later.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Slipway needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -q plugins include
	touch $@

demo: setup
	@sh examples/demo.sh

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(BIN)/pytest --quiet -m 'not models and not servers and not extended' --ignore=tests/test_installing.py --ignore=tests/quantizer --ignore=tests/predictor --ignore=tests/test_cuda.py

test: servers promtool
	$(BIN)/pytest -m 'not (extended or soak or vllm or clients)' $(IN_PARALLEL)

test-all: test chromium .clients/installed
	$(BIN)/pytest -m '(extended or vllm or clients) and not soak' $(IN_PARALLEL) --durations=25

# They skip unless SLIPWAY_TEST_VLLM names a `vllm` program that runs on a CPU.
vllm: setup
	$(BIN)/pytest -m 'vllm and not soak' $(IN_PARALLEL)

clients: setup .clients/installed
	$(BIN)/pytest -m clients

.clients/installed: tests/clients/requirements.txt tests/clients/package.json
	$(PYTHON) -m venv .clients
	.clients/bin/python -m pip install --quiet --no-compile --requirement $<
	cp tests/clients/package.json .clients
	npm install --prefix .clients --silent --no-package-lock --no-audit --no-fund --ignore-scripts
	touch $@

soak: setup
	$(BIN)/pytest -v -m soak

# make bench ONLY=quantizer
bench: setup
	$(BIN)/python -m benchmarks $(ONLY)

# make catalog ONLY="llama gemma3"
catalog: setup
	USE_HUB_KERNELS=0 OMP_NUM_THREADS=1 TQDM_DELAY=inf $(BIN)/python -m tools.catalog $(ONLY)

docs: setup
	$(BIN)/python -m tests.support.commands_page > docs/commands.md
	$(BIN)/python -m tests.support.settings_page > docs/settings.md
	$(BIN)/python -m tests.support.state_diagram > docs/states.md

servers: setup
	$(BIN)/python -c 'from slipway_sandbox.installer import install_if_built; install_if_built()'

# For the browser tests. Where there is none and apt cannot bring one, they say what is missing.
chromium:
	@command -v chromium || command -v chromium-browser || command -v google-chrome || \
		{ [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq --no-install-recommends chromium fonts-liberation; } || true

# conda-forge's Prometheus lacks it. Debian's package is only unpacked, since installing it would start a server.
promtool: setup
	@command -v promtool || { \
		{ [ "$$(id -u)" != 0 ] || apt-get update -qq; } && folder=$$(mktemp -d) && cd "$$folder" && \
		{ apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus 2>/dev/null; } && \
		dpkg-deb -x *.deb . && cp usr/bin/promtool $(BIN) && rm -r "$$folder"; } || true
