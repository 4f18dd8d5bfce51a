PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TEST_EXTRAS := viz,baselines,ros,mapping,cluster,s3,dev

.PHONY: demo test lint docs benchmarks

demo: $(VENV)/.core
	$(BIN)/a2d2 demo

test: $(VENV)/.test
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	$(BIN)/mkdocs build --strict

benchmarks: $(VENV)/.test
	$(BIN)/pip install -e '.[benchmarks]'
	$(BIN)/python -m benchmarks

$(VENV)/.core: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/pip install -e '.[$(TEST_EXTRAS)]'
	$(BIN)/pip install -e '.[pydensecrf,readers]' || echo "These need a C++ compiler: their tests will skip."
	@# Its dependencies would install opencv-python over the headless build. The extras have the rest.
	$(BIN)/pip install --no-deps ultralytics ultralytics-thop
	touch $@
