BIN := .venv/bin
.PHONY: setup demo test stress lint bench

setup:
	scripts/setup.sh

demo:
	$(BIN)/python -m scripts.demo

test:
	$(BIN)/python -m pytest -n 3 --dist loadgroup $(ARGS)

stress:
	$(BIN)/python -m pytest -n 3 -m stress $(ARGS)

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	shellcheck .ci/run scripts/*.sh scripts/slurm/*

bench:
	$(BIN)/python -m scripts.bench $(ARGS)
