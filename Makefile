# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Without a GPU, ask for the torch that CI tests with, so that a CPU build of it is taken wherever pip is offered one.
HAS_GPU := $(shell { nvidia-smi -L | grep -q '^GPU' || test -e /dev/kfd; } 2>/dev/null && echo 1)
TORCH ?= $(if $(HAS_GPU),torch>=2.11,torch==2.13.0)
TRITON_RELEASES ?= 3.6 3.9
ENGINE_WHEELS ?= vllm sglang aphrodite-engine==0.22.0
# What their DeepGEMM wrappers import. The rest of their requirements need a GPU, or another torch.
ENGINE_LIBRARIES ?= aiohttp meteorjson msgspec psutil pybase64 pydantic pyzmq regex requests tqdm transformers
PLUGIN_ENGINES ?= vllm@0.26.0 vllm@0.36.0 aphrodite-engine@0.22.0
RECORDS ?= as-sm80/record.json.xz
AMPERE_RELEASES ?= 0.26.0 0.36.0
PLUGIN_PYTHON ?= python3.12
WHEEL_PYTHONS ?= python3.10 python3.14
SANITIZER ?= compute-sanitizer --tool $@ --error-exitcode 1 --report-api-errors no --kernel-name-exclude kns=_ZN2at
SANITIZED_TESTS ?= $(addprefix tests/,gemm formats experts indexer attention compat nn)
WEIGHT_ONLY_TESTS := $(addprefix tests/servers/test_vllm_,layers.py formats.py weight_only.py v4_before_hopper.py)

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# Prints the site folder of $(PYTHON)'s torch, if that is new enough and can use this machine's GPU.
FIND_TORCH := import pathlib, torch; \
	usable = torch.__version__ >= (2, 11) and (torch.cuda.is_available() or not "$(HAS_GPU)"); \
	print(pathlib.Path(torch.__file__).parents[1] if usable else "", end="")
SITE_FOLDER := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: setup demo test lint compile-check compare-kernels ampere-check soak clean
.PHONY: stress memcheck synccheck test-without-compiler wheel-check test-engines test-models test-plugin test-servers
.SECONDARY:

demo: $(VENV)/.package
	$(BIN)/python -m anygemm demo

# After it, `test` and `compile-check` install nothing, and so can run side by side.
setup: $(VENV)/.extra-test $(TRITON_RELEASES:%=$(VENV)/triton-%/.installed)

test: $(VENV)/.extra-test
	$(BIN)/python -m pytest -n auto --dist worksteal $(PYTEST_ARGS)

stress: $(VENV)/.extra-test
	$(BIN)/python -m pytest -n auto --dist loadgroup tests/stress --stress $(PYTEST_ARGS)

# It needs a Hopper GPU, and vLLM beside the borrowed torch.
soak: $(VENV)/.extra-test
	ANYGEMM_TEST_SERVERS=1 $(BIN)/python -m pytest -s tests/stress/test_soak_verdicts.py tests/stress/test_soak.py $(PYTEST_ARGS)

# Torch's pool would hide overruns. A process under the sanitizer takes ever more GPU memory, so each runs few tests.
memcheck synccheck: $(VENV)/.extra-test
	$(BIN)/python -m pytest --collect-only -q -k "not reference" $(SANITIZED_TESTS) > $(VENV)/$@.txt
	grep '^tests/.*::' $(VENV)/$@.txt | PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		xargs -d '\n' -n 100 -P 8 $(SANITIZER) $(BIN)/python -m pytest -q -p no:cacheprovider $(PYTEST_ARGS)

# Triton's own cache starts empty, as it may hold launchers that were built with a compiler.
test-without-compiler: $(VENV)/.extra-test
	bare=$$(mktemp -d) && trap 'rm -rf "$$bare"' EXIT && ln -s "$$(command -v sh)" "$$bare" && \
	env -u CC -u CXX -u CUDA_HOME -u CUDA_PATH PATH="$$bare" TRITON_CACHE_DIR="$$bare/triton" \
		$(BIN)/python -m pytest -n auto $(PYTEST_ARGS)

# Against the engines' wheels, unpacked and not installed. It is meant for Python 3.11 and a CPU build of torch.
test-engines: $(VENV)/.extra-test $(VENV)/engines/.unpacked
	ANYGEMM_ENGINES=$(VENV)/engines $(BIN)/python -m pytest tests/wheels $(PYTEST_ARGS)

# Against the libraries that build models and write checkpoints.
test-models: $(VENV)/.extra-test
	$(INSTALL) --editable '.[models]' 'compressed-tensors>=0.20' accelerate 'peft>=0.22'
	$(BIN)/python -m pytest tests/models tests/hugging_face $(PYTEST_ARGS)

# It needs a Hopper GPU, and vLLM beside the borrowed torch.
test-servers: $(VENV)/.extra-test
	ANYGEMM_TEST_SERVERS=1 $(BIN)/python -m pytest -n 8 --dist loadgroup tests/servers $(PYTEST_ARGS)
	ANYGEMM_TEST_SERVERS=1 PYTHONPATH=tests/as_sm80 TRITON_CACHE_DIR=$(VENV)/as-sm80 \
		$(BIN)/python -m pytest -n 8 --dist loadgroup $(WEIGHT_ONLY_TESTS) $(PYTEST_ARGS)

# The plug-in in each engine's real layers, on the CPU. Each engine gets an environment of about 10 GB.
test-plugin: $(PLUGIN_ENGINES:%=test-plugin-%)

TEST_PLUGIN = ANYGEMM_TEST_SERVERS=1 CUDA_VISIBLE_DEVICES= LD_LIBRARY_PATH=$(<D) PYTHONPATH=src \
	$(<D)/../bin/python -m pytest $(PYTEST_ARGS)
test-plugin-%: $(VENV)/plugin/%/driver/libcuda.so.1
	$(TEST_PLUGIN) tests/servers
	ANYGEMM_ARCH=80 $(TEST_PLUGIN) $(WEIGHT_ONLY_TESTS)
	ANYGEMM_ARCH=80 $(TEST_PLUGIN) --confcutdir tests/servers tests/servers/test_vllm_compiles.py
	ANYGEMM_ARCH=89 $(TEST_PLUGIN) tests/servers/test_vllm_weight_only.py

# RECORDS are from `python -m benchmarks.race.as_sm80`.
ampere-check: $(VENV)/.extra-test $(VENV)/triton-3.6/.installed $(AMPERE_RELEASES:%=$(VENV)/wheels/%/.downloaded)
	PYTHONPATH=src:.:$(VENV)/triton-3.6 $(BIN)/python tools/ampere_check.py $(RECORDS) \
		--wheels $(AMPERE_RELEASES:%=$(VENV)/wheels/%/*.whl)

$(VENV)/wheels/%/.downloaded: | $(VENV)/.torch
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --dest $(@D) vllm==$*
	@touch $@

$(VENV)/plugin/%/.installed:
	$(PLUGIN_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-cache-dir $(subst @,==,$*) hypothesis pytest pytest-xdist "numpy<2.4"
	@touch $@

# The engines' extensions link to NVIDIA's driver. In this stand-in, each function that they name finds no device.
$(VENV)/plugin/%/driver/libcuda.so.1: $(VENV)/plugin/%/.installed
	mkdir -p $(@D)
	find $(<D)/lib/*/site-packages/$(firstword $(subst -, ,$(subst @, ,$*))) -name '*.so' | xargs nm -Du \
		| grep -o '\<cu[A-Z][A-Za-z0-9_]*' | sort -u | sed 's/.*/int &() { return 100; }/' \
		| $(CC) -shared -fPIC -x c -o $@ -

$(VENV)/engines/.unpacked: | $(VENV)/.torch
	$(BIN)/python -m pip download --quiet --no-deps --only-binary :all: --dest $(@D) $(ENGINE_WHEELS)
	$(BIN)/python tests/wheels/unpack.py $(@D)
	$(INSTALL) --upgrade --target $(@D)/libraries $(ENGINE_LIBRARIES)
	@touch $@

# As a user installs it. Each environment takes several gigabytes, and is removed again.
wheel-check: $(VENV)/.extra-test
	set -e; for python in $(WHEEL_PYTHONS); do ( \
		work=$$(mktemp -d); trap 'rm -rf "$$work"' EXIT; \
		$$python -m venv "$$work/venv"; \
		$(BIN)/python -m build --no-isolation --outdir "$$work" . > /dev/null; \
		cd "$$work"; unset PYTHONPATH; \
		venv/bin/python -m pip install --quiet --no-cache-dir --no-compile *.whl; \
		venv/bin/python --version; venv/bin/anygemm demo; \
		venv/bin/python -c 'import deep_gemm, anygemm.compat; assert deep_gemm is anygemm.compat' \
	); done

# As modules: a tool that lies beside a borrowed torch is not installed again, and so has no script in $(BIN).
lint: $(VENV)/.extra-lint
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/python -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

compile-check: $(TRITON_RELEASES:%=compile-check-%)

compile-check-%: $(VENV)/.extra-test $(VENV)/triton-%/.installed
	PYTHONPATH=src:$(VENV)/triton-$* $(BIN)/python tools/compile_check.py $(COMPILE_CHECK_ARGS_$*)

# Between the commit OLD and the commit NEW, or else the working tree. ONLY narrows it, as in ONLY="sm90 hopper_dense".
OLD ?= HEAD
compare-kernels: $(VENV)/.extra-test $(VENV)/triton-3.6/.installed
	PYTHONPATH=$(VENV)/triton-3.6 $(BIN)/python tools/compare_kernels.py $(OLD) $(NEW) --only "$(ONLY)"

clean:
	rm -rf "$(VENV)" build dist .mypy_cache .pytest_cache .ruff_cache .import_linter_cache .hypothesis

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	@borrowed=$$($(PYTHON) -c '$(FIND_TORCH)' 2>/dev/null); \
	if [ -n "$$borrowed" ]; then \
		echo "Using the torch in $$borrowed"; \
		echo "$$borrowed" > "$$($(BIN)/python -c '$(SITE_FOLDER)')/borrowed_torch.pth"; \
	else \
		echo "Installing $(TORCH), which can take a few minutes"; \
		$(INSTALL) '$(TORCH)' || $(INSTALL) 'torch>=2.11'; \
	fi
	@touch $@

$(VENV)/.package: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.extra-%: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable '.[$*]'
	@touch $@ $(VENV)/.package

# The tests' libraries have types too, and only one pip at a time may write the environment.
$(VENV)/.extra-lint: $(VENV)/.extra-test

$(VENV)/triton-%/.installed: $(VENV)/.torch
	$(INSTALL) --no-deps --upgrade --target $(@D) 'triton==$*.*'
	@touch $@
