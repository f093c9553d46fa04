PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: install demo test check-code run-pytest test-slow

install: $(READY)

# BasicSR's setup.py asks for torch at build time, so an isolated build would install torch a second time.
# pyiqa's requirements are gigabytes of packages that the tested metrics do not import.
$(READY): Makefile setup.py requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip setuptools wheel
	$(BIN)/pip install -r requirements-dev.txt
	PYTHONPATH=adllie_model/host/build_shim $(BIN)/pip install --no-deps --no-build-isolation basicsr==1.4.2
	$(BIN)/pip install --no-deps pyiqa==0.1.16
	$(BIN)/pip install --no-deps --no-build-isolation --editable .
	touch $@

demo: $(READY)
	$(BIN)/adllie demo $(ARGS)

# mypy uses one core for over a minute without its cache, so it runs concurrently with pytest.
test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 check-code run-pytest

check-code: $(READY)
	$(BIN)/lint-imports --no-cache
	$(BIN)/mkdocs build --strict
	$(BIN)/mypy

run-pytest: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -q -m slow $(ARGS)
