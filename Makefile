# Each target makes the virtual environment that it needs.
PYTHON ?= python3
PYTEST_ARGS ?= -n auto --maxprocesses 4
WORKLOADS ?=
BENCH_ARGS ?=

RUN := .venv/bin
DEV := .venv-dev/bin
ALL := .venv-all/bin

.PHONY: run lint test test-all bench clean

# Compile a small built-in model, or MODEL=path; check it and time it. ARGS go to `fuseline bench`.
run: .venv/ready
ifeq ($(MODEL),)
	$(RUN)/python examples/first_model.py
else ifneq ($(filter %.onnx,$(lastword $(MODEL))),)
	$(RUN)/python -m pip install --quiet onnxruntime
	$(RUN)/fuseline bench "$(MODEL:~/%=$(HOME)/%)" --against onnxruntime $(ARGS)
else
	$(RUN)/fuseline bench "$(MODEL:~/%=$(HOME)/%)" $(ARGS)
endif

lint: .venv-dev/ready
	$(DEV)/ruff check
	$(DEV)/ruff format --check
	$(DEV)/mypy
	$(DEV)/lint-imports

test: lint
	$(DEV)/pytest $(PYTEST_ARGS)

# Adds the slow suites, and the tests that download a model.
test-all: lint .venv-all/ready .venv-optimum/ready
	$(ALL)/pytest -m "" $(PYTEST_ARGS)

bench: .venv-all/ready
	$(ALL)/python benchmarks/race.py $(WORKLOADS) $(BENCH_ARGS)
ifeq ($(WORKLOADS),)
	$(ALL)/python benchmarks/race.py --more --engines onnxruntime openvino fuseline --rounds 3
	$(ALL)/python benchmarks/race.py piper ocr_read
	$(ALL)/python benchmarks/race.py --quantized
	$(ALL)/python benchmarks/race.py --trees
	$(ALL)/python benchmarks/classifier.py
	$(ALL)/python benchmarks/start.py
	$(ALL)/python benchmarks/sharing.py
	$(ALL)/python benchmarks/serving.py
	$(ALL)/python benchmarks/torch_start.py
	$(ALL)/python benchmarks/symbolic.py
	$(ALL)/python benchmarks/minilm_files.py
	$(ALL)/python benchmarks/large_graph.py
	$(ALL)/python benchmarks/compile_time.py
	$(ALL)/python benchmarks/tokens.py int4 fp32 --prompts 32 512 4096
	$(ALL)/python benchmarks/speech.py
	$(ALL)/python benchmarks/custom_operators.py
	$(ALL)/python benchmarks/scripts.py
	$(ALL)/python benchmarks/precision.py
	$(ALL)/python benchmarks/embedded.py
	$(ALL)/python benchmarks/numerics.py
	$(ALL)/python benchmarks/opinfo_speed.py
	$(ALL)/python benchmarks/cold_start.py
	$(ALL)/python benchmarks/operators.py
endif

clean:
	rm -rf .venv .venv-dev .venv-all .venv-optimum build dist

.venv-dev/ready: EXTRAS := [dev]
.venv-all/ready: EXTRAS := [dev,bench,ray]
.venv-optimum/ready: REQUIREMENTS := --requirement tests/onnxruntime/hugging_face/requirements.txt
.venv-optimum/ready: tests/onnxruntime/hugging_face/requirements.txt
.venv/ready .venv-dev/ready .venv-all/ready .venv-optimum/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".$(EXTRAS)" $(REQUIREMENTS)
	touch $@
