#!/usr/bin/env bash
# Builds a folder that runs the accelerator tests and benchmarks on a machine without a network.
# The arguments are the versions of Python and torch there.
source "$(dirname "$0")/common.sh"

python_version=${1:-3.12}
torch_version=${2:-2.11}
[[ $python_version =~ ^3\.[0-9]+$ && $torch_version =~ ^[0-9]+\.[0-9]+$ ]] ||
  die "KIT_PYTHON and KIT_TORCH are minor versions, such as 3.12 and 2.11"
name=gpu-kit-python$python_version-torch$torch_version
folder=$BUILD-$name
kit=$DIST/$name
python=$folder/venv/bin/python

create_venv() {
  local base=python$python_version conda
  if ! "$base" -c 'import ensurepip' 2>/dev/null; then
    conda=$(find_conda) || die "install $base, or micromamba, mamba or conda to fetch it"
    "$conda" create --yes --quiet --prefix "$folder/python" --override-channels \
      --channel conda-forge "python=$python_version"
    base=$folder/python/bin/python
  fi
  "$base" -m venv "$folder/venv"
}

if [[ ! -f $folder/installed ]]; then
  say "Installing Python $python_version and torch $torch_version"
  rm -rf "$folder"
  create_venv
  "$python" -m pip install --quiet --disable-pip-version-check "torch==$torch_version.*"
  touch "$folder/installed"
fi

cmake -S . -B "$folder/build" -G Ninja "-DPython_EXECUTABLE=$python" -DTORCH_ROOT= \
  -DOPENSSL_USE_STATIC_LIBS=ON -DCMAKE_SKIP_BUILD_RPATH=ON
cmake --build "$folder/build" -j "$JOBS" --target gradwire_python accelerator_tests

rm -rf "$kit"
mkdir -p "$kit"/{python,tests/{cpp,fake_accelerator}}
cp -rL "$folder/build/python/gradwire" "$kit/python"
cp "$folder/build/tests/cpp/accelerator_tests" "$kit/tests/cpp"
cp "$folder/build/tests/fake_accelerator/libfake_accelerator.so" "$kit/tests/fake_accelerator"
cp -r --parents pyproject.toml benchmarks/*.py tests/python/{conftest.py,support,accelerator} "$kit"
cp scripts/run_gpu_kit.py "$kit/run.py"
find "$kit" -name __pycache__ -prune -exec rm -r {} +
strip --strip-unneeded "$kit"/python/gradwire/*.so "$kit"/tests/{cpp,fake_accelerator}/*
"$python" -m pip download --quiet --disable-pip-version-check --only-binary :all: \
  --dest "$kit/wheels" cloudpickle numpy safetensors tqdm pytest pytest-timeout pytest-xdist
say "Copy $kit ($(du -sh "$kit" | cut -f 1)) to the GPU machine, and there run: python $name/run.py"
