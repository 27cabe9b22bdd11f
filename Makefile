# Needs only make and Python 3.11 or newer. Every target sets up its own environment.
PYTHON ?= python3
VENV ?= .venv
ZOO ?= build/zoo
TINY ?= ../shared/micro
# A folder that onnxruntime-genai's builder wrote. This one is written if it is missing.
LANGUAGE_MODEL ?= build/smollm2
# Passed on to pytest, or to the program.
ARGS ?=
# Picks the sample of ONNX's node cases: the commit's hash, or without git a checksum of the source.
MLFC_TEST_SEED ?= $(shell git rev-parse --verify --short HEAD 2>/dev/null || \
	find mlfc -name '*.py' | LC_ALL=C sort | xargs cat | cksum | cut -d ' ' -f 1)

BIN := $(VENV)/bin
ZOO_VENV := build/zoo-venv
LOWEST := build/lowest-venv
PYTEST = MLFC_TEST_SEED=$(MLFC_TEST_SEED) $(BIN)/python -m pytest -n auto -ra
LOWEST_TESTS := tests/test_dependencies.py tests/cli tests/quantize/test_static.py tests/test_wheel.py \
	tests/frontend/onnx/test_importer.py tests/frontend/onnx/test_weights.py \
	tests/frontend/tflite/test_files.py tests/runtime/gpu/test_host.py \
	tests/tuning/test_cluster.py tests/apps/test_tuning_benchmark.py \
	tests/apps/test_benchmarks.py::test_the_command

.PHONY: demo chat benchmark-language test test-quick test-full test-gpu test-lowest lint zoo
.PHONY: benchmark benchmark-general benchmark-pairs benchmark-compile benchmark-gpu benchmark-boards gpu-offline
.PHONY: benchmark-shipping benchmark-rocm
.PHONY: benchmark-quantize benchmark-gpu-counts benchmark-field benchmark-serving swap
.PHONY: demo-web test-platforms benchmark-web

demo: $(VENV)/.has-mlfc
	$(BIN)/python -m apps.digits.demo

demo-web: $(VENV)/.has-zig
	$(BIN)/python -m apps.web.serve

chat: $(VENV)/.has-chat $(LANGUAGE_MODEL)/tokenizer.json
	$(BIN)/python -m apps.chat.chat $(LANGUAGE_MODEL) $(ARGS)

test: $(VENV)/.has-dev
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/.has-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-full: $(VENV)/.has-dev
	MLFC_TEST_FULL=1 $(PYTEST) $(ARGS)

test-platforms: $(VENV)/.has-dev
	MLFC_TEST_PLATFORMS=1 $(PYTEST) tests/shipping/platforms $(ARGS)

test-gpu: $(VENV)/.has-dev
	$(BIN)/mlfc devices
	$(PYTEST) -m uses_gpu $(ARGS)

# A few tests of each dependency, with the oldest release that pyproject.toml allows.
test-lowest: $(LOWEST)/.has-lowest
	$(LOWEST)/bin/python -m pytest -n auto -ra -k 'not vulkan and not rocm' $(LOWEST_TESTS) $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.has-benchmark zoo
	$(BIN)/python -m apps.benchmarks --folder $(ZOO) $(ARGS)

# networks.py prints the names of the models that it writes.
benchmark-general: $(VENV)/.has-benchmark
	names=$$($(BIN)/python -m apps.benchmarks.networks $(ZOO)) && \
	$(BIN)/python -m apps.benchmarks $$names --folder $(ZOO) $(ARGS)

benchmark-field: $(VENV)/.has-benchmark zoo $(ZOO_VENV)/.has-zoo
	open=$$($(BIN)/python -m apps.benchmarks.open_networks $(ZOO)) && \
	others=$$($(ZOO_VENV)/bin/python apps/benchmarks/field.py $(ZOO)) && \
	$(BIN)/python -m apps.benchmarks $$open minilm_open piper $$others --folder $(ZOO) $(ARGS)

benchmark-pairs: $(VENV)/.has-benchmark zoo
	$(BIN)/python -m apps.benchmarks.open_networks $(ZOO)
	$(BIN)/python -m apps.benchmarks.pairs --folder $(ZOO) $(ARGS)

# The two packages bring dependencies of their own, so they are kept apart.
swap:
	$(PYTHON) -m venv build/swap-venv
	build/swap-venv/bin/python -m pip install --quiet --editable . -r apps/swap/requirements.txt
	build/swap-venv/bin/python apps/swap/check.py $(ARGS)

benchmark-serving: $(VENV)/.has-benchmark zoo
	$(BIN)/python -m apps.benchmarks.serving --folder $(ZOO) $(ARGS)

benchmark-shipping: $(VENV)/.has-benchmark zoo
	$(BIN)/python -m apps.benchmarks.shipping --folder $(ZOO) $(ARGS)

benchmark-quantize: $(VENV)/.has-chat $(VENV)/.has-benchmark
	$(BIN)/python -m apps.benchmarks.quantize

benchmark-web: $(VENV)/.has-benchmark $(VENV)/.has-zig zoo
	npm install --silent --ignore-scripts --prefix build/npm onnxruntime-web@1.31.1
	$(BIN)/python -m apps.benchmarks.web --folder $(ZOO) $(ARGS)

benchmark-compile: $(VENV)/.has-mlfc zoo
	$(BIN)/python -m apps.benchmarks.compile_time --folder $(ZOO) $(ARGS)

benchmark-language: $(VENV)/.has-benchmark-language $(LANGUAGE_MODEL)/tokenizer.json
	$(BIN)/python -m apps.benchmarks.language $(LANGUAGE_MODEL) $(ARGS)

# It runs PyTorch and mlfc in one process, and so in the environment that has PyTorch.
benchmark-gpu: $(ZOO_VENV)/.has-cuda
	$(ZOO_VENV)/bin/python -m apps.benchmarks.gpu $(ARGS)

benchmark-gpu-counts: $(ZOO_VENV)/.has-cuda
	$(ZOO_VENV)/bin/python -m apps.benchmarks.gpu --export $(ZOO)/gpu
	$(ZOO_VENV)/bin/python -m apps.benchmarks.gpu_counts $(ZOO)/gpu/*.onnx $(ARGS)

benchmark-rocm: $(VENV)/.has-dev zoo
	$(BIN)/python -m tests.runtime.gpu.rocm_models $(ZOO)/resnet18.onnx $(ZOO)/minilm.onnx

$(ZOO_VENV)/.has-zoo: apps/benchmarks/zoo-requirements.txt
	$(PYTHON) -m venv $(ZOO_VENV)
	$(ZOO_VENV)/bin/python -m pip install --quiet -r $<
	@touch $@

$(ZOO_VENV)/.has-cuda: pyproject.toml
	$(PYTHON) -m venv $(ZOO_VENV)
	$(ZOO_VENV)/bin/python -m pip install --quiet -r apps/benchmarks/zoo-requirements.txt -e '.[cuda]'
	@touch $@

# Installs nothing, so it runs with no network, on the packages that $(PYTHON) has.
gpu-offline: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
gpu-offline: export MLFC_CACHE := off
gpu-offline:
	$(PYTHON) -m mlfc devices
	MLFC_TEST_DEVICES=cuda timeout -s INT 270 $(PYTHON) -m pytest -p mlfc.testing -n auto -q -m uses_gpu --tb=short; \
	tests=$$?; timeout 300 $(PYTHON) -m apps.benchmarks.gpu $(ARGS) && exit $$tests

benchmark-boards: $(VENV)/.has-dev
	$(BIN)/python -m apps.benchmarks.microcontrollers $(TINY) $(ARGS)

zoo: $(ZOO)/resnet50_int8.npz

# zoo.py writes this file last. PyTorch is large and only makes the models, so it is kept apart.
$(ZOO)/resnet50_int8.npz:
	$(PYTHON) -m venv $(ZOO_VENV)
	$(ZOO_VENV)/bin/python -m pip install --quiet -r apps/benchmarks/zoo-requirements.txt
	$(ZOO_VENV)/bin/python apps/benchmarks/zoo.py $(ZOO)

# The builder writes the tokenizer last.
build/smollm2/tokenizer.json:
	$(PYTHON) -m venv $(ZOO_VENV)
	$(ZOO_VENV)/bin/python -m pip install --quiet -r apps/benchmarks/zoo-requirements.txt
	source=$$($(ZOO_VENV)/bin/python -c 'from huggingface_hub import snapshot_download as get; \
		print(get("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))') && \
	ORT_DISABLE_TELEMETRY=1 $(ZOO_VENV)/bin/python -m onnxruntime_genai.models.builder \
		-i "$$source" -o $(@D) -c build/builder-cache -p int4 -e cpu

$(VENV)/.has-pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mlfc needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.has-mlfc: pyproject.toml | $(VENV)/.has-pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(addprefix $(VENV)/.has-,dev zig chat benchmark benchmark-language): $(VENV)/.has-%: pyproject.toml | $(VENV)/.has-pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ $(VENV)/.has-mlfc

# pip cannot choose the oldest releases. Those with no wheel for this Python are passed over.
$(LOWEST)/.has-lowest: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --python $(LOWEST) --resolution lowest-direct --only-binary :all: \
		--editable '.[test,benchmark]'
	@touch $@
