#!/usr/bin/env bash
# Builds an sdist, and a wheel for the virtual environment's Python and torch.
source "$(dirname "$0")/common.sh"

# With the same compiler's name, in a folder beside the usual one, ccache has every file already.
CXX=${CXX:-c++} CMAKE_BUILD_PARALLEL_LEVEL=$JOBS "$VENV_PYTHON" -m build --no-isolation \
  --sdist --wheel --outdir "$DIST" "--config-setting=build-dir=$BUILD-wheel"
