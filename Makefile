BIN := .venv/bin
.PHONY: setup demo test stress coverage lint bench
# Two runs of apt cannot go side by side.
.NOTPARALLEL:

# Each stamp records a part of the set-up, which runs again only when its inputs change.
TOOLS := .venv/tools.stamp
SERVERS := .venv/servers.stamp
BASE := build/debian.sqsh
TORCH := build/torch
REAL_PACKAGES := build/real/pip.sqsh
# Without micromamba, the test of the oldest supported image looks for a python3.8 on PATH.
OLD_PYTHON := $(if $(shell command -v micromamba),build/python3.8/bin/python3.8)
# Without it too, the benchmark looks for a buildah on PATH.
BUILDAH := $(if $(shell command -v micromamba),build/buildah/bin/buildah)
FOR_TESTS := $(TOOLS) $(SERVERS) $(BASE) build/developer.sqsh $(OLD_PYTHON)
FOR_STRESS := $(REAL_PACKAGES) $(if $(FATSQSH_TEST_TORCH),,$(TORCH))
# `make test IN_MEMORY=` keeps the tests' temporary files on disk.
IN_MEMORY := scripts/in_memory.sh
PYTEST := $(IN_MEMORY) $(BIN)/python -m pytest -n 3 --dist loadgroup

# `make test CASES=all` runs the quick cases and those of `make stress` together.
CASES := quick
SELECT := $(if $(filter all,$(CASES)),,-m 'not stress')

setup: $(TOOLS) $(BASE)

demo: $(TOOLS) $(BASE)
	$(BIN)/python -m scripts.demo

test: $(FOR_TESTS) $(if $(SELECT),,$(FOR_STRESS))
	$(PYTEST) $(SELECT) $(ARGS)

stress: $(FOR_TESTS) $(FOR_STRESS)
	$(PYTEST) -m stress $(ARGS)

# The tests' other users write their counts to the same directory.
coverage: $(FOR_TESTS)
	counts=$$(mktemp -d) && trap 'rm -r "$$counts"' EXIT && chmod 1777 "$$counts" && \
	    export COVERAGE_FILE="$$counts/counts" && \
	    COVERAGE_PROCESS_START="$(CURDIR)/pyproject.toml" $(PYTEST) $(SELECT) $(ARGS) && \
	    $(BIN)/coverage combine --quiet && $(BIN)/coverage report

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck .ci/run scripts/*.sh scripts/slurm/* fatsqsh/slurm/*.sh

bench: $(TOOLS) $(BASE) $(TORCH) $(BUILDAH)
	$(BIN)/python -m scripts.bench $(ARGS)

$(TOOLS): pyproject.toml scripts/setup.sh
	scripts/setup.sh
	touch $@

$(SERVERS): pyproject.toml scripts/setup.sh | $(TOOLS)
	scripts/setup.sh --servers-only
	touch $@

build/%.sqsh: | $(TOOLS)
	$(BIN)/python -m scripts.debian $*

$(REAL_PACKAGES): build/scientific.sqsh tests/support/real.py
	$(BIN)/python -m tests.support.real

# A failure of these three stops nothing else: whatever needs one reports that it is missing.
build/buildah/bin/buildah:
	-micromamba create --yes --quiet --prefix "$(CURDIR)/build/buildah" \
	    --override-channels --channel conda-forge 'buildah>=1.43' netavark

build/python3.8/bin/python3.8:
	-micromamba create --yes --quiet --prefix "$(CURDIR)/build/python3.8" \
	    --override-channels --channel conda-forge python=3.8

$(TORCH): | $(TOOLS)
	-$(BIN)/pip install --quiet --no-compile --python-version 3.11 --only-binary=:all: \
	    --target $@ torch==2.13.0
