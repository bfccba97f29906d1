# Each target installs what it needs into .venv. To use an environment of your own: make PYTHON=python3 ...
PYTHON ?= .venv/bin/python
INSTALLED := $(if $(filter .venv/%,$(PYTHON)),.venv/installed)
RUN_TARGETS := demo demo-cluster lint test test-cluster test-gpu chaos \
	bench bench-recovery bench-cluster bench-gpu generate wheel

.PHONY: $(RUN_TARGETS) test-clients
$(RUN_TARGETS): $(INSTALLED)

demo:
	$(PYTHON) tools/demo.py

demo-cluster:
	tools/with-cluster $(PYTHON) tools/demo_cluster.py

lint:
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$$(dirname $$(command -v $(PYTHON)))/lint-imports

test: lint
	$(PYTHON) -m pytest $(ARGS)

test-cluster:
	tools/with-cluster $(PYTHON) -m pytest -m cluster tests/deploy tests/cluster $(ARGS)

test-gpu:
	TRITON_INTERPRET=0 $(PYTHON) -m pytest -m gpu tests/gpu $(ARGS)
	TRITON_INTERPRET=0 $(PYTHON) -m pytest tests/models/test_parity.py -k family_equals $(ARGS)

# Other projects' clients are large, so they get an environment of their own.
test-clients: .venv-clients/installed
	PATH="$(CURDIR)/.venv-clients/bin:$$PATH" tools/cluster tools \
		.venv-clients/bin/python -m pytest -m slow -s tests/server/test_clients.py $(ARGS)

chaos:
	$(PYTHON) -m pytest -m slow -s tests/recovery/test_chaos.py

bench:
	$(PYTHON) benchmarks/serving.py $(ARGS)

bench-recovery:
	$(PYTHON) benchmarks/recovery.py $(ARGS)

bench-cluster:
	tools/with-cluster $(PYTHON) benchmarks/cluster_recovery.py $(ARGS)

bench-gpu:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

generate:
	$(PYTHON) -m oarlock_operator.spec.generate
	cp crds/inferencedeployments.yaml charts/oarlock/files/
	tools/cluster tools tools/render-install >install/operator.yaml

wheel:
	$(PYTHON) -m pip wheel --no-deps --wheel-dir dist .

.venv/installed: EXTRAS = dev,bench
.venv-clients/installed: EXTRAS = clients
%/installed: pyproject.toml
	python3 -m venv $*
	$*/bin/pip install --quiet torch==2.13.0
	$*/bin/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
