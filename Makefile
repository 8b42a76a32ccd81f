PYTHON ?= python3
TORCH ?= torch
JOBS ?= auto
BIN := .venv/bin
KATEX_VERSION := 0.19.1
KATEX := .cache/katex-$(KATEX_VERSION)
OLDEST_TRITON := .cache/triton-3.6.0
PEER := .cache/fla-core

.PHONY: lab test test-full test-newest test-oldest lint docs serve lessons

lab: .venv/.lab
	$(BIN)/fla-edu lab

# The tests run in several processes, whose thread pools would fight over the cores.
test test-full: export OMP_NUM_THREADS = 1

test: lint
	$(BIN)/pytest -n $(JOBS) --dist loadgroup
	$(BIN)/pytest -n $(JOBS) --dist loadscope --nbval --nbval-current-env --nbval-sanitize-with tests/nbval.cfg notebooks

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/mypy

# The two halves run side by side, and the second takes up the cores that the first leaves idle.
test-full: .venv/.test docs $(OLDEST_TRITON) $(PEER)
	$(MAKE) --no-print-directory -j2 test-newest test-oldest

test-newest:
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m full

test-oldest:
	PYTHONPATH=$(OLDEST_TRITON) nice -n 19 $(BIN)/pytest -n $(JOBS) --dist worksteal -m oldest

docs: .venv/.docs $(KATEX)
	KATEX=$(KATEX) $(BIN)/mkdocs build --strict

serve: .venv/.docs $(KATEX)
	KATEX=$(KATEX) $(BIN)/mkdocs serve

# Refresh the lessons' stored outputs. Without a GPU, so that the plots hold only the stored timings.
# nbconvert joins printed text before it executes, so that takes a second pass.
lessons: .venv/.test
	CUDA_VISIBLE_DEVICES= PATH="$(CURDIR)/$(BIN):$$PATH" \
		jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb
	$(BIN)/jupyter nbconvert --inplace --coalesce-streams notebooks/*.ipynb

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# One stamp for each extra that has been installed.
.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@

$(OLDEST_TRITON): | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.6.0

$(PEER): | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ fla-core==0.6.2

$(KATEX):
	mkdir -p .cache
	cd .cache && npm pack --silent katex@$(KATEX_VERSION) && tar -xzf katex-$(KATEX_VERSION).tgz
	mv .cache/package $@
