# shellcheck shell=bash
# Sourced by every script: moves to the repository root and settles the paths.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=$(realpath --canonicalize-missing --no-symlinks -- "${VENV:-.venv}")
BUILD=$(realpath --canonicalize-missing --no-symlinks -- "${BUILD:-build}")
DIST=$(realpath --canonicalize-missing --no-symlinks -- "${DIST:-dist}")
JOBS=${JOBS:-$(nproc)}
VENV_PYTHON=$VENV/bin/python
# A copy of the requirements, written once they are all installed.
INSTALLED=$VENV/gradwire-requirements.txt
# The supported versions, as a requirement for pip.
TORCH=$(grep --only-matching 'torch>=[0-9.,<]*' pyproject.toml)

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

have() { command -v -- "$1" >/dev/null; }

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

oldest_torch() { sed -E 's/.*>=([0-9.]+),.*/\1/' <<<"$TORCH"; }

# Runs CMake unless the build folder is already set up for this environment. Ninja reruns it when a
# CMakeLists.txt changes.
configure() {
  if [[ $BUILD/build.ninja -nt $INSTALLED ]] &&
    [[ $(sed -n 's/^Python_EXECUTABLE:[A-Z]*=//p' "$BUILD/CMakeCache.txt") == "$VENV_PYTHON" ]]; then
    return
  fi
  cmake -S . -B "$BUILD" -G Ninja "-DPython_EXECUTABLE=$VENV_PYTHON"
}
