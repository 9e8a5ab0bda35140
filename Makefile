PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-bounds

install: .venv/dev-installed

demo: .venv/broker-installed
	$(BIN)/tideturn demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The kernels' own tests go first and fill the cache. Otherwise several processes would each compile the same kernels.
test: lint
	$(BIN)/pytest -q -n 2 --dist loadgroup tests/learners/test_kernels.py
	$(BIN)/pytest -q -n 3 --dist loadgroup --ignore tests/learners/test_kernels.py

# Run this after any change to a kernel. It compiles them all a second time, for which CI has no minutes to spare.
# Kernels check neither their indices nor their types unless told to. Unoptimised, they compile in less time, although
# Numba then warns that it cannot cache many of them.
test-bounds: install
	NUMBA_BOUNDSCHECK=1 NUMBA_OPT=0 $(BIN)/pytest -q -n 2 --dist loadgroup -W 'ignore:Cannot cache compiled function' \
		tests/learners/test_kernels.py

.venv/%-installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit("tideturn needs Python 3.11 or later: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# The benchmarks' peers get an environment of their own: Quix Streams pins an older confluent-kafka.
.PHONY: peers
peers: install
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet quixstreams river orjson
	.venv-peers/bin/pip install --quiet --no-deps capymoa
