BIN := .venv/bin
.PHONY: setup demo test stress lint bench
# Two runs of apt cannot go side by side.
.NOTPARALLEL:

# Each stamp records a part of the set-up, which runs again only when its inputs change.
TOOLS := .venv/tools.stamp
SERVERS := .venv/servers.stamp
BASE := build/debian.sqsh
DEVELOPER_BASE := build/developer.sqsh
# Without micromamba, the test of the oldest supported image looks for a python3.8 on PATH.
OLD_PYTHON := $(if $(shell command -v micromamba),build/python3.8/bin/python3.8)

setup: $(TOOLS) $(BASE)

demo: $(TOOLS) $(BASE)
	$(BIN)/python -m scripts.demo

test: $(TOOLS) $(SERVERS) $(BASE) $(DEVELOPER_BASE) $(OLD_PYTHON)
	$(BIN)/python -m pytest -n 3 --dist loadgroup $(ARGS)

stress: $(TOOLS) $(SERVERS) $(BASE)
	$(BIN)/python -m pytest -n 3 -m stress $(ARGS)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck .ci/run scripts/*.sh scripts/slurm/*

bench: $(TOOLS) $(BASE)
	$(BIN)/python -m scripts.bench $(ARGS)

$(TOOLS): pyproject.toml scripts/setup.sh
	scripts/setup.sh
	touch $@

$(SERVERS): pyproject.toml scripts/setup.sh | $(TOOLS)
	scripts/setup.sh --servers-only
	touch $@

$(BASE): | $(TOOLS)
	$(BIN)/python -m scripts.debian

$(DEVELOPER_BASE): | $(TOOLS)
	$(BIN)/python -m scripts.debian developer

# A failure here stops no other test: the one that needs this Python reports that it is missing.
build/python3.8/bin/python3.8:
	-micromamba create --yes --quiet --prefix "$(CURDIR)/build/python3.8" \
	    --override-channels --channel conda-forge python=3.8
