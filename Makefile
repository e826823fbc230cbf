PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# llama.cpp's multimodal tools are not needed, and take minutes to build.
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF
# pip keeps a wheel by its version alone. One from another CPU would be a slow baseline, or crash, so each
# CPU, compiler and set of options has a cache of its own.
BUILD := $(shell (grep -m1 -E '^(flags|Features)' /proc/cpuinfo; grep -m1 '^model' /proc/cpuinfo; \
    $(CXX) --version; echo '$(CMAKE_ARGS)') | sha256sum | cut -c1-16)
INSTALL := $(BIN)/pip install --cache-dir $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bankml/pip/$(BUILD)
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Each kind of CPU has its own reports.
ISA = $(shell $(BIN)/python -c "import bankml; print(bankml.ladder('Q4_0')[-1].name.split('_')[-1])")
REPORTS ?= reports/$(ISA)
# For `make table`: a llama-bench to race on Bonsai-1.7B, such as PEER='ik=PATH -rtr 1'.
PEER ?=
TABLE = $(REPORTS)/end-to-end
FORMATS := q1_0 q2_0 q4_0 q8_0 q4_k_m
WHOLE := --kernels fast --threads 2 --rounds 5 --only end-to-end token

# These tests time something, or need ggml's threads at their defaults. The rest run side by side.
TIMED := test_bench_ or test_history_ or test_lab_ or test_report_ or test_gpu_reports or test_reference_ \
    or test_quality or ipynb

.PHONY: report table matmuls test quick lint lab notebooks

report: $(VENV)/.ggml
	$(BIN)/bankml bench $(MODEL):Q8_0 --out $(REPORTS)/smollm2-135m-q8_0
	for format in q1_0 q2_0; do \
	    $(BIN)/bankml bench synthetic:bonsai-8b:$$format --only token depth matmuls ladder \
	        --out $(REPORTS)/synthetic-bonsai-8b-$$format || exit; \
	done

# The whole-model figures of docs/performance.md. It takes about 40 minutes, or 50 with a peer,
# 30 GB of disk and 22 GB of memory.
table: $(VENV)/.ggml
	for format in $(FORMATS); do \
	    $(BIN)/bankml bench synthetic:bonsai-1.7b:$$format $(WHOLE) depth --depth 512 4096 \
	        $(if $(PEER),--peer '$(PEER)') --out $(TABLE)/synthetic-bonsai-1.7b-$$format || exit; \
	done
	$(BIN)/bankml bench synthetic:lfm2.5-2.6b:q4_0 $(WHOLE) depth --depth 512 4096 \
	    --out $(TABLE)/synthetic-lfm2.5-2.6b-q4_0
	for format in $(FORMATS); do \
	    $(BIN)/bankml bench synthetic:bonsai-8b:$$format $(WHOLE) --prompt 128 \
	        --out $(TABLE)/synthetic-bonsai-8b-$$format || exit; \
	done

# The matmul figures that `make report` does not give.
matmuls: $(VENV)/.ggml
	$(BIN)/bankml bench synthetic:bonsai-8b:q4_0 --only matmuls --out $(REPORTS)/synthetic-bonsai-8b-q4_0
	for set in fast exact; do \
	    $(BIN)/bankml bench synthetic:bonsai-8b:q8_0 --only matmuls --kernels $$set \
	        --out $(REPORTS)/synthetic-bonsai-8b-q8_0-$$set || exit; \
	done

test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal -k "not ($(TIMED))" tests
	$(BIN)/pytest --nbval -k "$(TIMED)"

quick: $(VENV)/.all
	$(BIN)/pytest -q -m "not slow" tests

lint: $(VENV)/.all
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/reuse lint --quiet

lab: $(VENV)/.ggml
	$(BIN)/jupyter lab notebooks

# Runs the notebooks again, and saves their outputs in them.
notebooks: $(VENV)/.ggml
	$(BIN)/jupyter execute --inplace --timeout=-1 notebooks/*.ipynb

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ggml: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[ggml]"
	touch $@

$(VENV)/.all: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[all]"
	touch $@ $(VENV)/.ggml
