PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# llama.cpp's multimodal tools are not needed, and take minutes to build.
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF
# A cached wheel may have been built for another CPU, and would then be a slow baseline, or crash.
INSTALL := $(BIN)/pip install --no-cache-dir
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# For `make table`: a llama-bench to race on Bonsai-1.7B, such as PEER='ik=PATH -rtr 1'.
PEER ?=
TABLE ?= reports/end-to-end
FORMATS := q1_0 q2_0 q4_0 q8_0 q4_k_m
WHOLE := --kernels fast --threads 2 --rounds 5 --only end-to-end token

.PHONY: report table test quick lint lab notebooks

report: $(VENV)/.ggml
	$(BIN)/bankml bench $(MODEL):Q8_0 --out reports/smollm2-135m-q8_0
	for format in q1_0 q2_0; do \
	    $(BIN)/bankml bench synthetic:bonsai-8b:$$format --only token depth matmuls ladder \
	        --out reports/synthetic-bonsai-8b-$$format || exit; \
	done

# The whole-model figures of docs/performance.md. It takes about 40 minutes, 30 GB of disk and 22 GB of memory.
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

test: lint
	$(BIN)/pytest --nbval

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
