# Each target makes the virtual environment that it needs, at the versions in constraints.txt.
PYTHON ?= python3

.PHONY: demo test bench

demo: .venv-demo/ready
	.venv-demo/bin/trueup demo $(ARGS)

test: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest -q

bench: .venv/ready .venv-trl/ready
	.venv/bin/python benchmarks/speed.py $(DATA) --trl-python .venv-trl/bin/python $(ARGS)

.venv-demo/ready: PACKAGES = -e .
.venv/ready: PACKAGES = -e '.[dev]'
.venv-trl/ready: PACKAGES = trl==1.20.0 peft

%/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --constraint constraints.txt $(PACKAGES)
	touch $@
