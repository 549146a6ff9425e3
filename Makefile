PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test check lint bench gpu

demo: $(VENV)/with-demo
	$(BIN)/python examples/head_loss.py $(FILE)

test: $(VENV)/with-test
	$(BIN)/python -m pytest -n 2 $(ARGS)

# The checks that are kept with the reference data: accuracy, known faults and released promises.
check: $(VENV)/with-test
	for name in score faults released; do $(BIN)/python ../shared/tools/$$name.py || exit 1; done
	$(BIN)/python ../shared/tools/open_faults.py
	$(BIN)/python ../shared/tools/likelihoods.py noise mixed

lint: $(VENV)/with-lint $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check --python $(VENV)
	$(BIN)/lint-imports

bench: $(VENV)/with-bench
	for name in batch options workloads large joint analysis examples race latency mixed random_problems; do \
		$(BIN)/python benchmarks/$$name.py || exit 1; done

gpu: $(VENV)/with-cuda $(VENV)/with-test $(VENV)/with-bench
	$(BIN)/python -c "import jax; print(jax.devices('gpu'))"
	$(BIN)/python -m pytest tests/test_devices.py tests/test_batch.py tests/test_solve.py
	$(BIN)/python benchmarks/batch.py --curves 1000000 --models tuned untuned

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter demo,$*),,[$*])"
	touch $@
