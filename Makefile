# Every target does its own set-up. `make help` lists the targets and the variables.

VENV ?= .venv
BUILD ?= build

# Values reach the recipes through the environment, unexpanded, so that neither make nor the shell
# reads a space, a quote or a dollar sign in them as syntax.
define pass_as_text
override $(1) := $$(value $(1))
export $(1)
endef
$(foreach name,PYTHON VENV BUILD DIST JOBS TEXT WHAT ARGS FUZZ_SECONDS SINCE KIT_PYTHON KIT_TORCH,$(eval $(call pass_as_text,$(name))))

VENV_PYTHON := "$$VENV/bin/python"

.NOTPARALLEL:
.PHONY: help setup build package dist gpu-kit demo sanitize fuzz bench lint format
.PHONY: test test-packages test-models test-gpu test-installs test-torches

help:
	@echo 'make demo     train the split language model; TEXT=file chooses the text'
	@echo 'make test     build everything and run the C++ and Python tests'
	@echo 'make test-packages'
	@echo '              test the wheel, the sdist and the CMake package'
	@echo 'make test-models'
	@echo '              split every type of model that transformers has'
	@echo 'make test-gpu run the accelerator tests on CUDA, then compare with torch there'
	@echo 'make test-installs'
	@echo '              run the demo in clean environments: WHAT=wheel, sdist or git picks one'
	@echo 'make test-torches'
	@echo '              run all tests on the oldest and newest torch; WHAT=conda-2.10 picks one'
	@echo 'make sanitize run the C++ tests under TSan, then under ASan and UBSan'
	@echo 'make fuzz     fuzz each group of decoders for FUZZ_SECONDS=600; WHAT=name picks one'
	@echo 'make bench    time calls, a split model and a pipeline; WHAT=name runs one of'
	@echo '              benchmarks/, and ARGS=--help lists its options'
	@echo 'make build    build everything; `make package` builds only the Python package'
	@echo 'make dist     build a wheel and an sdist'
	@echo 'make gpu-kit  build a folder that runs what test-gpu runs, offline, with only'
	@echo '              KIT_PYTHON=3.12 and KIT_TORCH=2.11 installed'
	@echo 'make lint     check the layers, and run clang-format, clang-tidy, ruff and mypy; SINCE=commit'
	@echo '              limits clang-tidy to what has changed since then'
	@echo 'make format   rewrite the sources in the project style'
	@echo
	@echo 'PYTHON=path   the Python to start from; its torch is reused (default: python3)'
	@echo 'VENV=dir      the virtual environment (default: .venv)'
	@echo 'BUILD=dir     the build folder (default: build)'
	@echo 'DIST=dir      the folder for packages (default: dist)'
	@echo 'JOBS=n        compilers to run at once (default: one per core)'

setup:
	@scripts/setup.sh

build: setup
	@scripts/build.sh

package: setup
	@scripts/build.sh --target gradwire_python

dist: setup
	@scripts/dist.sh

gpu-kit: setup
	@scripts/gpu_kit.sh "$$KIT_PYTHON" "$$KIT_TORCH"

demo: package
	@$(VENV_PYTHON) -m gradwire demo $${TEXT:+"--text=$$TEXT"}

test: build
	ctest --test-dir "$$BUILD" --output-on-failure -j 2
	$(VENV_PYTHON) -m pytest tests/python -n 2 --dist worksteal --ignore tests/python/packages

test-packages: build
	$(VENV_PYTHON) -m pytest tests/python/packages -n 2 --dist loadfile

test-models: package
	GRADWIRE_TEST_MODELS=all $(VENV_PYTHON) -m pytest tests/python/split/test_split_model_types.py -n 2

test-gpu: package
	@scripts/build.sh --target accelerator_tests
	GRADWIRE_TEST_DEVICE=cuda "$$BUILD/tests/cpp/accelerator_tests"
	GRADWIRE_TEST_DEVICE=cuda $(VENV_PYTHON) -m pytest tests/python/accelerator
	@WHAT=accelerator scripts/bench.sh
	@WHAT=device_split scripts/bench.sh

test-installs: dist
	@scripts/test_installs.sh $${WHAT:+"$$WHAT"}

test-torches:
	@scripts/test_torches.sh $${WHAT:+"$$WHAT"}

sanitize: setup
	@scripts/sanitize.sh $${WHAT:+"$$WHAT"}

fuzz: setup
	@scripts/fuzz.sh $${WHAT:+"$$WHAT"}

bench: package
	@scripts/bench.sh

lint: setup
	@scripts/lint.sh

format: setup
	@scripts/format.sh
