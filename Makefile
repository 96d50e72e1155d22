# Every target sets up what it needs in .venv.
SHELL := bash
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# `make run` builds only what this machine can run. The tests add the rest, in the same folder.
SETS ?= native
HAS_CARD := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
CUDA ?= $(or $(JAX_OPS_CUDA),$(if $(HAS_CARD),AUTO,OFF))
TESTED_CARDS := 75-real;80-real;90
CARDS ?= $(or $(JAX_OPS_CUDA_ARCHITECTURES),$(if $(HAS_CARD),native,$(TESTED_CARDS)))
# Another version of CMake would order the compiler's flags otherwise, and ccache would find nothing.
PACKAGE_CHECK := CMAKE_EXECUTABLE="$(abspath $(BIN))/cmake" $(BIN)/python -m tools.packaging.package_check
GPU_COMPILER := $(if $(shell command -v nvcc),$(VENV)/gpu-compiler.stamp)
OUT ?= build/gpu-results
NATIVE := $(shell find csrc tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal
# The contract and the own tests of the op that OP names.
OP_TESTS = $$($(BIN)/python -c 'from tests.support import registry; print(*registry.pytest_arguments(["$(or $(OP),$(error Name an op, as in OP=lsq))"]))')

# Leaves out pip's and CMake's chatter, and keeps the compiler's progress and messages.
SHOW_PROGRESS := grep --line-buffered -vE '^ *(-- |\*\*\* |(Using|Looking|Obtaining|Checking|Running|Preparing|Building|Created|Stored|Successfully|Installing|Attempting|Found|Uninstalling|Removing|loading) )'

.PHONY: run example peers check check-cuda test test-all lint format docs bench build test-build
.PHONY: budgets gpu-wheels gpu-check arm-check clang-check cuda12-check wheel package-check clean
.PHONY: fingerprints macos-check workflow-check beside-the-build

run: build $(VENV)/examples.stamp
	$(BIN)/python -m jax_ops
	$(BIN)/python -m examples.quickstart

# For instance, `make example NAME=boxes`.
example: build $(VENV)/$(if $(filter pretrained chat diffusion,$(NAME)),pretrained,examples).stamp
	$(BIN)/python -m examples.$(or $(NAME),quickstart) $(ARGS)

# Rebuilds what changed and tests one op, as in `make check OP=lsq`.
check: build $(VENV)/dev.stamp
	$(PYTEST) $(OP_TESTS)

# The same for its CUDA kernels, in the emulator.
check-cuda: test-build $(VENV)/dev.stamp
	JAX_OPS_EMULATE=_emulator $(PYTEST) $(OP_TESTS) -m "not large and not huge and not transformation"

# A sample of the combinations, and all those of the ops whose fingerprints are out of date.
test: lint test-build $(GPU_COMPILER)
	JAX_OPS_EXHAUSTIVE=$(or $(JAX_OPS_EXHAUSTIVE),changed) $(PYTEST) $(ARGS)

# Runs every combination of those ops, or of OP, and renews the fingerprints of those that pass.
fingerprints: test-build $(VENV)/dev.stamp $(GPU_COMPILER)
	$(BIN)/python -m tests.support.fingerprints $(OP)

# What .ci/run can do while the kernels compile.
beside-the-build: peers lint $(GPU_COMPILER) $(VENV)/docs.stamp

# Every combination of case, dtype and transformation, of which `make test` takes a sample.
test-all:
	@$(MAKE) --no-print-directory test JAX_OPS_EXHAUSTIVE=all

lint: $(VENV)/dev.stamp $(VENV)/pretrained.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo --cache-dir build/import-linter
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/dev.stamp
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)

docs: $(VENV)/docs.stamp
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

bench: build $(VENV)/examples.stamp
	$(BIN)/python -m benchmarks $(ARGS)

# For the benchmarks, and as an oracle in the tests. ocnn works without torchvision.
peers: $(VENV)/peers.stamp

$(VENV)/peers.stamp: $(VENV)/examples.stamp
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps ocnn==2.3.3
	$(call install,[r for r in p["project"]["optional-dependencies"]["peers"] if "ocnn" not in r],--no-warn-conflicts torch==2.13.0)

# Without build isolation, so that build/ is reused and only changed files compile again.
build: $(VENV)/tools.stamp
	@set -o pipefail; PATH="$(abspath $(BIN)):$$PATH" JAX_OPS_INSTRUCTION_SETS=$(SETS) JAX_OPS_CUDA=$(CUDA) \
	  JAX_OPS_CUDA_ARCHITECTURES="$(CARDS)" \
	  $(BIN)/python -m pip install --verbose --disable-pip-version-check --no-build-isolation --no-deps \
	  --editable . --config-settings=build-dir=build/dev 2>&1 | $(SHOW_PROGRESS)

# Every instruction set, CUDA if there is an nvcc, the CUDA emulator and the sanitizers' modules.
test-build: $(VENV)/tools.stamp
	@JAX_OPS_EMULATOR=ON $(MAKE) --no-print-directory build SETS=all \
	  CUDA=$(or $(JAX_OPS_CUDA),AUTO) CARDS="$(TESTED_CARDS)"

# The instructions, registers and blocks of the CUDA kernels' main loops, beside their budgets.
budgets: test-build $(VENV)/dev.stamp
	$(BIN)/python -m tools.gpu.kernel_budgets

# Uses the machine's own Python and packages, and no network.
gpu-check:
	$(PYTHON) -m tools.gpu.check --out "$(OUT)" $(ARGS)

# The peers that a GPU host may lack, to be copied there with the source.
gpu-wheels:
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
	  --dest .gpu-wheels ocnn==2.3.3

# Runs the NEON kernels under qemu-user. The script lists what it needs.
arm-check: $(VENV)/tools.stamp
	tools/packaging/arm_check.sh $(ARGS)

# Compiles the sources for macOS on Arm, on any machine.
macos-check: $(VENV)/tools.stamp
	tools/packaging/check_macos.sh

workflow-check:
	tools/packaging/check_workflows.sh

clang-check: $(VENV)/tools.stamp
	CXX=clang++ JAX_OPS_WERROR=ON JAX_OPS_INSTRUCTION_SETS=native $(BIN)/python -m tools.packaging.package_check install --python $(PYTHON)

# Builds with the oldest nvcc that is supported, which micromamba fetches.
cuda12-check: $(VENV)/tools.stamp
	micromamba create --quiet --yes --prefix "$(abspath build/cuda12)" --channel conda-forge \
	  cuda-version=12.0 cuda-nvcc-impl cuda-cudart-static
	PATH="$(abspath build/cuda12/bin):$$PATH" $(BIN)/python -m tools.packaging.package_check cuda --python $(PYTHON)

# A manylinux wheel in dist/, checked where there is no compiler.
wheel: $(VENV)/tools.stamp
	$(PACKAGE_CHECK) wheel --python $(PYTHON)

# Installs the package elsewhere, and checks it there. CHECK=routes tries every way to install it.
package-check: $(VENV)/tools.stamp
	$(PACKAGE_CHECK) $(or $(CHECK),newest) $(ARGS)

clean:
	rm -rf $(VENV) build

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jax_ops needs Python 3.11 or later: name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)

# Installs the list of requirements at a place in pyproject.toml. Most of their files are never
# imported, so Python compiles the rest on first use.
define install
	@$(BIN)/python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb")); print(*$(1), sep="\n")' > $@.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -r $@.txt $(2)
	@mv $@.txt $@
endef

$(VENV)/tools.stamp: pyproject.toml | $(VENV)/pyvenv.cfg
	$(call install,p["build-system"]["requires"] + p["project"]["dependencies"],cmake ninja)

$(VENV)/examples.stamp: $(VENV)/tools.stamp
	$(call install,p["project"]["optional-dependencies"]["examples"])

$(VENV)/pretrained.stamp: $(VENV)/examples.stamp
	$(call install,p["project"]["optional-dependencies"]["onnx"] + p["project"]["optional-dependencies"]["pretrained"])

$(VENV)/docs.stamp: $(VENV)/tools.stamp
	$(call install,p["project"]["optional-dependencies"]["docs"])

# XLA's compiler for GPUs. It has a folder of its own, or every JAX here would look for a card.
$(VENV)/gpu-compiler.stamp: $(VENV)/examples.stamp
	version=$$($(BIN)/python -c 'import jaxlib.version as v; print(v.__version__)') && \
	  $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
	  --target $(VENV)/gpu-compiler jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	@touch $@

$(VENV)/dev.stamp: $(VENV)/examples.stamp
	$(call install,p["project"]["optional-dependencies"]["dev"])
	@# The tests read only its headers, so its heavy dependencies stay out.
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --no-deps nvidia-cutlass==4.2.0.0
