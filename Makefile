# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
# The CuPy that suits the driver. With no driver it is CUDA 13's, which imports without a GPU.
CUDA ?= $(shell nvidia-smi 2>/dev/null | grep -q 'CUDA Version: 12' && echo 12 || echo 13)
# CuPy compiles kernels at run time, so a GPU also needs CUDA's libraries.
TOOLKIT := $(shell nvidia-smi >/dev/null 2>&1 && echo 'cupy-cuda$(CUDA)x[ctk]')
# A GPU's tests fill it and time its streams, so they run one at a time.
JOBS ?= $(if $(TOOLKIT),0,auto)
# The tests start some 200 processes, and each would compile the package afresh.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
BUILT := $(VENV)/.built
READY := $(VENV)/.ready
CYTHON := $(shell find allocator -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')

.PHONY: demo test test-watch bench lint fit fit-torch wheel packages sanitize clean

demo: $(BUILT)
	$(BIN)/python -m allocator demo

test: $(READY)
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal -p no:benchmark

# The watch has its own code for each version of Python. Each of these must be on the path.
PYTHONS ?= python3.10 python3.11 python3.12 python3.13 python3.14
test-watch:
	for each in $(PYTHONS); do \
	  venv=build/$$(basename $$each) && $$each -m venv $$venv && \
	  $$venv/bin/pip install --quiet --editable '.[cuda$(CUDA)]' coverage hypothesis pytest-timeout && \
	  $$venv/bin/python -m pytest -q tests/functions/test_watch.py \
	    tests/functions/test_additions.py tests/functions/test_generated_state.py || exit 1; \
	done

bench: $(READY)
	$(BIN)/python -m benchmarks

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint $(CYTHON)
	$(BIN)/mypy

# These need no GPU. The first tries the oldest CuPy that is supported, and then the newest.
fit: $(READY)
	$(BIN)/python tools/check_fit.py cupy

fit-torch: $(READY)
	$(BIN)/python tools/check_fit.py torch

# The wheel is built from the sdist, so nothing that is lying in the checkout gets into it.
wheel:
	$(PYTHON) -m venv --clear build/wheel
	build/wheel/bin/python -m pip install --quiet auditwheel build patchelf
	build/wheel/bin/python -m build --outdir build/wheel/dist
	PATH="$(abspath build/wheel/bin):$$PATH" auditwheel repair --strip -w dist build/wheel/dist/*.whl

packages:
	$(PYTHON) tools/check_packages.py

sanitize: $(READY)
	$(BIN)/python tools/sanitize.py

clean:
	rm -rf $(VENV) build dist *.egg-info
	find allocator -name '*.so' -delete

SOURCES := pyproject.toml setup.py $(CYTHON) $(shell find allocator -name '*.h')
INSTALL := $(BIN)/python -m pip install --quiet --no-compile $(TOOLKIT:%='%') --editable

# The demo needs only the package. Every other target needs the tools too.
$(BUILT): $(SOURCES) | $(BIN)/python
	$(INSTALL) '.[cuda$(CUDA)]'
	touch $@

$(READY): $(SOURCES) | $(BIN)/python
	$(INSTALL) '.[cuda$(CUDA),rmm$(CUDA),test,lint]'
	touch $(BUILT) $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
