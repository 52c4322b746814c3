#!/usr/bin/env bash
# Builds an sdist, and a wheel for the virtual environment's Python and torch.
source "$(dirname "$0")/common.sh"

# OpenSSL 3.0 encrypts at under half the speed of later ones. See docs/guide/installing.md.
if [[ -z ${OPENSSL_ROOT_DIR:-} && $(openssl version) == "OpenSSL 3.0."* ]] && conda=$(find_conda); then
  export OPENSSL_ROOT_DIR=$BUILD-openssl
  say "Linking conda-forge's OpenSSL into the wheel"
  rm -rf "$OPENSSL_ROOT_DIR"
  "$conda" create --yes --quiet --prefix "$OPENSSL_ROOT_DIR" --override-channels \
    --channel conda-forge "libopenssl-static>=3.5,<4"
fi

# With the same compiler's name, in a folder beside the usual one, ccache has every file already.
CXX=${CXX:-c++} CMAKE_BUILD_PARALLEL_LEVEL=$JOBS "$VENV_PYTHON" -m build --no-isolation \
  --sdist --wheel --outdir "$DIST" "--config-setting=build-dir=$BUILD-wheel"
