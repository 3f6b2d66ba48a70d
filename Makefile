# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
FOLDERS := engine worker cluster protos
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
QUICK := tests/test_layers.py tests/engine tests/cluster/gateway tests/worker/models/test_fused.py \
	$(patsubst %,tests/cluster/api/test_%.py,completions grpc service tenants)
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard worker/kernels/cpu/csrc/*)

.PHONY: serve quick test test-kernels test-gpu bench-gpu lint generated pins

# With exec, a SIGTERM for make reaches the server and not a shell.
serve: .venv/.installed
	exec $(BIN)/shoal serve "$(MODEL)" $(ARGS)

# These tests are of the CPU, and `--device auto` would take any GPU that it saw.
test: .venv/.installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest $(ARGS)

# For use between edits: the engine, both fronts and the fused models, with no Ray.
quick: .venv/.installed-dev
	$(BIN)/ruff check .
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q $(QUICK) $(ARGS)

# Triton chooses its interpreter on import, and a simulated GPU stays, so each needs its own process.
test-kernels: .venv/.installed-dev
	TRITON_INTERPRET=1 $(BIN)/python -m pytest tests/kernels_triton -m "not gpu" $(ARGS)
	TRITON_INTERPRET=1 $(BIN)/python -m pytest tests/simulated_cuda $(ARGS)

test-gpu: .venv/.installed-dev
	$(BIN)/python -m pytest -m gpu tests/kernels_triton tests/worker/gpu $(ARGS)

bench-gpu: .venv/.installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# Needs buf on PATH. mypy sees the `shoal` namespace through a folder of links.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .typing/shoal && for f in $(FOLDERS); do ln -sfn ../../$$f .typing/shoal/$$f; done
	$(BIN)/mypy $(FOLDERS:%=.typing/shoal/%)
	buf lint

# After a change to the .proto, a config key or a flag.
generated: .venv/.installed-dev
	$(BIN)/python -m shoal.protos.generate
	$(BIN)/python helm/update_schema.py
	$(BIN)/python docs/generate.py

# Pins whatever .venv holds. Beside a CPU build of torch, first install the Triton that PyPI's build asks for.
pins:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing Shoal in .venv; the first time, this takes a few minutes."
	$(PIP) --editable .
	@touch $@

.venv/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	@echo "Installing Shoal and its test tools in .venv; the first time, this takes a few minutes."
	$(PIP) --editable ".[dev]"
	@touch $@ .venv/.installed
