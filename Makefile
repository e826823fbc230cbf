PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# llama.cpp's multimodal tools are not needed, and take minutes to build.
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF
# A cached wheel may have been built for another CPU, and would then be a slow baseline, or crash.
INSTALL := $(BIN)/pip install --no-cache-dir
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: report test quick lint lab notebooks

report: $(VENV)/.ggml
	$(BIN)/bankml bench $(MODEL):Q8_0 --out reports/smollm2-135m-q8_0
	$(BIN)/bankml bench synthetic:bonsai-8b:Q1_0 --out reports/synthetic-bonsai-8b-q1_0
	$(BIN)/bankml bench synthetic:bonsai-8b:Q2_0 --out reports/synthetic-bonsai-8b-q2_0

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
