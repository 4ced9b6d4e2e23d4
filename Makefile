PYTHON ?= python3

.PHONY: demo test lint bench

demo: .venv/.demo
	.venv/bin/tf-anchors demo --train runs/demo

test: .venv/.dev
	.venv/bin/pytest -n 2 --dist worksteal

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/.dev .venv-peers/.ready
	.venv/bin/python -m benchmarks.ops
	.venv/bin/python -m benchmarks.nets
	.venv/bin/python -m benchmarks.scale

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: setup.py | .venv/bin/pip
	.venv/bin/pip install --quiet --editable ".[train,plot]"
	touch $@

.venv/.dev: setup.py | .venv/bin/pip
	.venv/bin/pip install --quiet --editable ".[dev]"
	touch $@

# The peers pin older releases of TensorFlow and Keras.
.venv-peers/.ready: benchmarks/peers.txt benchmarks/peers_without_dependencies.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	.venv-peers/bin/pip install --quiet --no-deps --requirement $(word 2,$^)
	touch $@
