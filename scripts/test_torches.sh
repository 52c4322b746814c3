#!/usr/bin/env bash
# Runs `make test` on the named builds of torch, such as conda-2.10 and pypi-newest. The default is
# the oldest and the newest supported version that each offers. Each keeps a folder of its own.
source "$(dirname "$0")/common.sh"

# What follows a package's name to ask for the given version.
constraint() { if [[ $1 == newest ]]; then echo "${TORCH#torch}"; else echo "==$1.*"; fi; }

install_pypi() {
  "${PYTHON:-python3}" -m venv "$1" &&
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check "torch$(constraint "$2")"
}

install_conda() {
  local conda wanted=("pytorch-cpu$(constraint "$2")")
  conda=$(find_conda) ||
    die "conda-forge's torch takes micromamba, mamba or conda, and none is here"
  # So that one run has the oldest Python too. The others name none, since the solver would take an
  # older torch for the sake of a newer Python.
  [[ $2 != "$(oldest_torch)" ]] ||
    wanted+=("python=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)")
  "$conda" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${wanted[@]}"
}

(($# > 0)) || set -- {pypi,conda}-{"$(oldest_torch)",newest}
failed=()
for name in "$@"; do
  [[ $name =~ ^(pypi|conda)-([0-9]+\.[0-9]+|newest)$ ]] ||
    die "WHAT is pypi-VERSION or conda-VERSION, such as conda-$(oldest_torch) or pypi-newest, not '$name'"
  folder=$BUILD-$name
  # The file holds what was asked for, since "newest" changes with the supported range.
  versions=$(constraint "${BASH_REMATCH[2]}")
  if [[ $(cat "$folder/installed" 2>/dev/null) != "$versions" ]]; then
    say "Installing $name"
    rm -rf "$folder"
    if ! "install_${BASH_REMATCH[1]}" "$folder/torch" "${BASH_REMATCH[2]}"; then
      failed+=("$name")
      continue
    fi
    echo "$versions" >"$folder/installed"
  fi
  version=$("$folder/torch/bin/python" -W ignore -c 'import torch; print(torch.__version__)') ||
    version="of an unknown version"
  say "Testing on $name, which is torch $version"
  MAKEFLAGS='' PYTHON=$folder/torch/bin/python VENV=$folder/venv BUILD=$folder/build make test test-packages ||
    failed+=("$name")
done
((${#failed[@]} == 0)) || die "failed on: ${failed[*]}"
say "The tests pass on: $*"
