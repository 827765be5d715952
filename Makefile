# Every target sets up what it needs, in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The torch that the tests are run with. `make demo TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
OLDEST_LIGHTNING := 2.2.0.post0
SEEDS ?= 0 1 2 3
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: demo test test-all test-slurm test-gpu test-simulated-gpu test-oldest test-newest lint docs soak bench

demo: $(VENV)/installed
	$(BIN)/hpcjobs submit onset --nodes 2 --gpus 4 --follow $(ARGS)

test: $(VENV)/installed-dev $(addprefix $(VENV)/,oldest optuna transformers-4 transformers-5 model)
	$(BIN)/python -m compileall -q hpcjobs
	OLDEST_LIGHTNING=$(CURDIR)/$(VENV)/oldest OPTUNA_SWEEPER=$(CURDIR)/$(VENV)/optuna $(PYTEST) $(ARGS)

test-all:
	$(MAKE) test ARGS="-m '' $(ARGS)"

# The machine's own Slurm (22.05 on Debian 12), then 24.11 and 26.05.
test-slurm: $(VENV)/installed-dev $(VENV)/transformers-5
	REQUIRE_SLURM=1 $(BIN)/pytest tests/slurm $(ARGS)
	for suite in trixie forky; do \
		tests/lab/newer $$suite up && REQUIRE_SLURM=1 tests/lab/newer $$suite run $(BIN)/pytest tests/slurm $(ARGS); \
		status=$$?; tests/lab/newer $$suite down; [ $$status = 0 ] || exit $$status; \
	done

# It installs nothing, so that it runs without a network, with the Python and the torch that are there.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
test-gpu:
	PYTHONPATH=$(CURDIR):$$PYTHONPATH $(GPU_PYTHON) -m pytest -n 6 -m gpu tests/gpu $(ARGS)

test-simulated-gpu:
	$(MAKE) test ARGS="-m simulated_gpu $(ARGS)"

# PYTHON is the interpreter to test: 3.10 for the oldest versions that we allow, the latest for the newest.
test-oldest test-newest: test-%:
	$(PYTHON) -m venv $(VENV)-$*
	$(VENV)-$*/bin/pip install --quiet --upgrade --requirement tests/versions/$*.txt --editable '.[examples]'
	$(VENV)-$*/bin/pytest -n 2 --dist loadgroup -k 'not oldest' tests/unit tests/local tests/slurm/test_submitit.py $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for example in examples/*/; do $(BIN)/mypy $$example*.py || exit; done
	$(BIN)/lint-imports

docs: $(VENV)/installed
	$(BIN)/python docs/make_reference.py

soak: $(VENV)/installed-dev
	SEEDS="$(SEEDS)" $(BIN)/pytest -s tests/soak.py tests/soak_packed.py

bench: $(VENV)/installed-dev $(VENV)/peer-optuna
	$(BIN)/python -m compileall -q hpcjobs
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[examples]'
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-build-isolation deepspeed ninja
# LitData asks for torchvision, which it does not need here and which does not load beside every torch.
	$(BIN)/pip install --quiet --no-deps litdata boto3 botocore jmespath obstore s3transfer tifffile
	touch $@

# Lightning 2.2 imports pkg_resources, which newer setuptools no longer has.
$(VENV)/oldest: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --target $@ 'setuptools<80' \
		lightning==$(OLDEST_LIGHTNING) pytorch-lightning==$(OLDEST_LIGHTNING)

# Apart from the rest, since it brings SciPy, which torchmetrics would then import in every test that trains.
$(VENV)/optuna: | $(VENV)/installed
	$(BIN)/pip install --quiet --target $@ hydra-optuna-sweeper 'hydra-core==1.3.*'

$(VENV)/peer-optuna: | $(VENV)/installed
	$(BIN)/pip install --quiet --target $@ optuna

$(VENV)/transformers-%: tests/versions/transformers-%.txt | $(VENV)/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<

# The tests themselves use no network. Without the model, that of the finetune template skips.
$(VENV)/model: | $(VENV)/installed-dev $(VENV)/transformers-5
	HF_HOME=$@ PYTHONPATH=$(VENV)/transformers-5 $(BIN)/python examples/finetune/fetch_model.py || rm -rf $@
