# Ray and ONNX Runtime have no build for a newer Python yet.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
# pip would compile on one core, and the libraries' own tests too. Files for other Pythons fail, harmlessly.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' .venv/lib fedslim fedslim_app simulations strategies tasks

.PHONY: demo test setup edge lint flower-table reference

demo: .venv/.core
	$(BIN)/fedslim run

test: .venv/.everything
	$(BIN)/pytest --numprocesses 2 --dist loadfile

setup: .venv/.everything

# Only what `predict`, `export` and `monitor` need: no torch, Flower or Ray.
edge:
	$(PYTHON) -m venv build/edge
	build/edge/bin/pip install --quiet --requirement requirements-edge.txt
	build/edge/bin/pip install --quiet --no-deps .

lint: .venv/.everything
	$(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy && $(BIN)/lint-imports

reference: .venv/.core
	$(BIN)/python -m fedslim.reference

flower-table: .venv/.core
	$(BIN)/python -m fedslim_app.flower_table

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.flower-env: flower.env | $(BIN)/pip
	cat flower.env >> $(BIN)/activate
	touch $@

.venv/.core: pyproject.toml constraints.txt | .venv/.flower-env
	$(INSTALL) .
	$(COMPILE) || true
	touch $@

.venv/.everything: pyproject.toml constraints.txt | .venv/.flower-env
	$(INSTALL) '.[formats,vision,dev]'
	$(COMPILE) || true
	touch .venv/.core $@
