PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/runnable
INSTALLED := .venv/installed
# Many tests wait on deadlines, so two at a time nearly halves the run. The files keep their order,
# which ends in short ones: xdist's own would leave the few longest tests to the last.
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Idle threads of BLAS and OpenMP spin, on cores that the ranks need.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

.PHONY: demo test test-slow test-gpu test-pytorch lint bench soak simulate

demo: $(RUNNABLE)
	$(BIN)/flodl run -n 3 examples/train_lm.py --compare

test: $(INSTALLED)
	$(PYTEST)

test-slow: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[examples]'
	$(BIN)/pytest -m slow $(PARALLEL)

test-gpu: $(INSTALLED)
	$(BIN)/python -m tests.gpu
	$(BIN)/pytest -m gpu --ignore tests/gpu

test-pytorch: $(INSTALLED)
	$(BIN)/python -m tests.distributed.pytorch_suite

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Every benchmark runs even if one misses a target, and the status says whether any did.
bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	if command -v mpirun; then $(BIN)/pip install --quiet mpi4py; fi  # without MPI, it breaks Lightning
	@status=0; for name in averaging hosts controller ddp speedup large sharded checks memory recovery ternary placement; do \
		$(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

soak: $(INSTALLED)
	$(BIN)/python -m tests.soak --seconds 600 --faults 300
	$(BIN)/python -m tests.soak --standbys --seconds 600 --faults 100
	$(BIN)/python -m tests.soak --training --seconds 600 --faults 100

simulate: $(INSTALLED)
	$(BIN)/python -m tests.simulation rounds 0 50000
	$(BIN)/python -m tests.simulation takeover 0 100000
	$(BIN)/python -m tests.simulation training 0 20000

$(RUNNABLE): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[torch]'
	touch $@

$(INSTALLED): $(RUNNABLE)
	$(BIN)/pip install --constraint constraints.txt --editable '.[torch,dev]'
	touch $@
