# Every target sets up its own environment in $(VENV), with MPI from the wheel named by MPI.
# To use an environment that has distcomm already, name its interpreter: make test USE=python
PYTHON ?= python3
VENV ?= .venv
MPI ?= mpich
CUDA ?= cuda13
PACKAGE ?= --editable ".[dev]"
USE ?= $(VENV)/bin/python

INSTALLED := $(if $(filter file,$(origin USE)),$(VENV)/installed)
PYTEST := -m pytest -q $(PYTEST_FLAGS)
JOB_SECONDS := 900
RUN = timeout $(JOB_SECONDS) $(USE) -m distcomm run
SUITE := $(PYTEST) --with-mpi tests/ranks
ON_GPU := -m "gpu and not large"

# The tests start hundreds of interpreters, and without cached bytecode each compiles everything again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test test-unit test-jobs test-torch test-torch-2.14 test-autodiff test-gpu test-large soak

install: $(INSTALLED)

$(VENV)/installed: pyproject.toml CMakeLists.txt $(wildcard distcomm/native/*/*)
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(MPI) $(PACKAGE) $(PIP_FLAGS)
	touch $@

demo: $(INSTALLED)
	$(RUN) -n 2 examples/digits.py
	$(USE) -m distcomm bench --quick

lint: $(INSTALLED)
	$(USE) -m ruff check .
	$(USE) -m ruff format --check .
	$(USE) -m mypy
	$(USE) -m mypy distcomm/group/group.py  # Its stub hides it from the first run.
	$(dir $(USE))lint-imports
	$(dir $(USE))clang-format --dry-run --Werror distcomm/native/*/* distcomm/gpu/kernels/*

# Each of the last three leaves a core idle much of the time.
test: ranks-shm-2 ranks-shm-3 ranks-mpi-2 hosts-blocks hosts-interleaved
	$(MAKE) --jobs=2 --output-sync --no-print-directory test-jobs test-unit ranks-shm-1

test-unit: $(INSTALLED)
	$(USE) $(PYTEST) tests/unit

# Transports do not know which library a tensor is from, so most runs leave PyTorch out.
ranks-shm-1 ranks-shm-3 ranks-shm-5 ranks-mpi-2 ranks-mpi-3: SUITE += -k "not torch"
hosts-%: SUITE += -k "not torch"

# ranks-TRANSPORT-COUNT
ranks-%: $(INSTALLED)
	DISTCOMM_TRANSPORT=$(word 1,$(subst -, ,$*)) $(RUN) -n $(word 2,$(subst -, ,$*)) $(SUITE)

# MPICH can pretend that one host is several: 2 + 2, interleaved, 1 + 3, or, apart, 1 + 1 + 1.
hosts-apart: $(INSTALLED)
	MPIR_CVAR_NUM_CLIQUES=3 $(RUN) -n 3 $(SUITE)

hosts-blocks: $(INSTALLED)
	MPIR_CVAR_NUM_CLIQUES=2 MPIR_CVAR_CLIQUES_BY_BLOCK=1 $(RUN) -n 4 $(SUITE)

hosts-interleaved: $(INSTALLED)
	MPIR_CVAR_NUM_CLIQUES=2 $(RUN) -n 4 $(SUITE)

hosts-uneven: $(INSTALLED)
	HYDRA_LAUNCHER=fork $(RUN) -n 4 --hosts 127.0.0.1:1,127.0.0.2:3 $(SUITE)

# These jobs mostly wait, so their two halves can run side by side.
test-jobs: jobs-that-end jobs-others
ENDINGS := $(foreach name,faults exit_codes last_output signals,tests/jobs/test_$(name).py)

jobs-that-end: $(INSTALLED)
	$(USE) $(PYTEST) $(ENDINGS)

# jobs-NAME runs one file.
jobs-%: $(INSTALLED)
	$(USE) $(PYTEST) tests/jobs/test_$*.py

jobs-others: $(INSTALLED)
	$(USE) $(PYTEST) tests/jobs $(addprefix --ignore=,$(ENDINGS))

# The torch.distributed backend: DDP, FSDP2, PyTorch's own backend suite, and DistilGPT-2 beside gloo.
test-torch: $(INSTALLED)
	$(USE) -c "import torch"
	$(USE) $(PYTEST) tests/torch_backend tests/torch_conformance

# PyPI has only a CUDA build of that version, of several GB, so CI leaves it out.
test-torch-2.14:
	$(MAKE) install VENV=.venv-torch-2.14 PIP_FLAGS="torch==2.14.*"
	.venv-torch-2.14/bin/python $(PYTEST) tests/torch_backend

# These need PyTorch, transformers, JAX, optax and Flax.
test-autodiff: autodiff-1 autodiff-2 autodiff-3

autodiff-%: $(INSTALLED)
	$(RUN) -n $* $(PYTEST) --with-mpi tests/autodiff

# One GPU is enough. The parts are independent, so `make -j` may be used.
test-gpu: gpu-unit gpu-jobs gpu-gradients gpu-auto-2 gpu-auto-3 $(foreach link,ipc host nccl,$(foreach count,1 2 3 4,gpu-$(link)-$(count)))

$(VENV)/$(CUDA): $(VENV)/installed
	$(VENV)/bin/pip install --quiet --editable ".[$(CUDA)]"
	touch $@

# Without a GPU every test would be skipped, and the target would pass.
gpu-present: $(INSTALLED:installed=$(CUDA))
	$(USE) -c "import cupy; cupy.cuda.Device(0).synchronize()"

gpu-unit: gpu-present
	$(USE) $(PYTEST) $(ON_GPU) tests/unit

gpu-jobs: gpu-present
	$(USE) $(PYTEST) $(ON_GPU) tests/jobs tests/torch_backend tests/torch_conformance

gpu-gradients: gpu-present
	$(RUN) -n 2 $(PYTEST) --with-mpi $(ON_GPU) tests/autodiff/test_gradients.py

# compute-sanitizer comes with the CUDA toolkit.
gpu-sanitize: gpu-present
	compute-sanitizer --target-processes all --error-exitcode 1 --report-api-errors no \
		$(RUN) -n 2 $(PYTEST) --with-mpi tests/ranks/test_gpu_streams.py -k storm

gpu-%-4: SUITE := $(PYTEST) --with-mpi tests/ranks/test_gpu_streams.py

# gpu-TRANSPORT-COUNT
gpu-%: gpu-present
	DISTCOMM_GPU_TRANSPORT=$(word 1,$(subst -, ,$*)) $(RUN) -n $(word 2,$(subst -, ,$*)) $(SUITE) $(ON_GPU)

# More than 2^31 elements: about 12 GB of memory.
test-large: $(INSTALLED)
	$(USE) $(PYTEST) -m large tests/unit
	DISTCOMM_TRANSPORT=shm $(RUN) -n 2 $(SUITE) -m large
	DISTCOMM_TRANSPORT=mpi $(RUN) -n 2 $(SUITE) -m large

SOAK_CALLS ?= 25000
soak: JOB_SECONDS := 3600
soak: $(INSTALLED)
	$(RUN) -n 2 tests/soak.py --calls $(SOAK_CALLS) --seed 2
	DISTCOMM_TRANSPORT=mpi $(RUN) -n 3 tests/soak.py --calls $(SOAK_CALLS) --seed 3
	MPIR_CVAR_NUM_CLIQUES=2 $(RUN) -n 4 tests/soak.py --calls $(SOAK_CALLS) --seed 4
	$(RUN) -n 5 tests/soak.py --calls $(SOAK_CALLS) --seed 5
