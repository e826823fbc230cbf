PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# llama.cpp's multimodal tools and its common library are not needed, and take minutes to build.
export CMAKE_ARGS ?= -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE="$(CURDIR)/tools/without-common.cmake"
# pip keeps a wheel by its version alone. One from another CPU would be a slow baseline, or crash, so each
# CPU, compiler and set of options has a cache of its own.
BUILD := $(shell (grep -m1 -E '^(flags|Features)' /proc/cpuinfo; grep -m1 '^model' /proc/cpuinfo; \
    $(CXX) --version; echo '$(subst $(CURDIR),,$(CMAKE_ARGS))') | sha256sum | cut -c1-16)
INSTALL := $(BIN)/pip install --cache-dir $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bankml/pip/$(BUILD)
BENCH := $(BIN)/bankml bench HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0 --out bankml-report

# For `make figures`: llama-bench programs to race too, such as PEERS="'ik=PATH -rtr 1'",
# and the records to renew, if not all. reports/README.md names them.
PEERS ?=
ONLY ?=

# These need an idle machine, and ggml's threads at their defaults. The rest run side by side.
TIMED := test_bench_ or ipynb
# Two workers fill two cores, so threads that spin would only take time from the other.
UNTIMED_TESTS := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
    $(BIN)/pytest -n 2 --dist worksteal -k "not ($(TIMED))" tests

.PHONY: report figures tables test quick lint lab notebooks

# Nothing is timed while a compiler runs, so what needs no baseline goes before llama.cpp's build.
report: $(VENV)/.core
ifeq ($(wildcard $(VENV)/.ggml),)
	@echo "Timing a token against the memory floor. The model is fetched and its kernels compiled first."
	$(BENCH) --quick --kernels fast --only token --no-store
	@echo "A first result is in $(CURDIR)/bankml-report/report.html. Now building llama.cpp for this CPU."
endif
	@$(MAKE) --no-print-directory $(VENV)/.ggml
	@echo "Racing llama.cpp. Leave the machine idle."
	$(BENCH)
	@echo "Open $(CURDIR)/bankml-report/report.html"

# Renews the committed records in reports/, and then the tables. Leave the machine idle meanwhile.
figures: $(VENV)/.ggml
	$(BIN)/python tools/figures.py measure $(ONLY) --peers $(PEERS)
	$(BIN)/python tools/figures.py write

# Writes the tables of README.md and docs/performance.md from the records.
tables: $(VENV)/.ggml
	$(BIN)/python tools/figures.py write

test: lint
	$(UNTIMED_TESTS)
	$(BIN)/pytest --nbval -k "$(TIMED)"

quick: $(VENV)/.all
	$(UNTIMED_TESTS) -q -m "not slow"
	$(BIN)/pytest -q -m "not slow" -k "$(TIMED)" tests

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

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.ggml: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[ggml]"
	touch $@ $(VENV)/.core

$(VENV)/.all: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".[all]"
	touch $@ $(VENV)/.ggml $(VENV)/.core
