#!/usr/bin/env bash
# Installs gradwire in the named ways, or in all, each into an empty environment outside the
# checkout, and runs the demo there. The wheel and the sdist are those of `make dist`.
source "$(dirname "$0")/common.sh"

checkout=$PWD
scratch=$(mktemp --directory)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

pip_install() { env/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }

newest() { find "$DIST" -name "$1" -printf '%T@ %p\n' | sort -n | tail -n 1 | cut -d ' ' -f 2-; }

install_wheel() { pip_install "$(newest 'gradwire-*.whl')"; }

install_sdist() { pip_install --no-cache-dir "$(newest 'gradwire-*.tar.gz')"; }

# The last commit, against a torch that is there already and has to stay.
install_git() {
  local url
  url=$(env/bin/python -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$checkout")
  pip_install "torch==$(oldest_torch).*" 'scikit-build-core>=1.0' 'pybind11>=3' cmake ninja
  pip_install --no-build-isolation "git+$url"
  [[ $(env/bin/python -m pip freeze) == *"torch==$(oldest_torch)."* ]] || die "pip replaced torch"
}

(($# > 0)) || set -- wheel sdist git
for way in "$@"; do
  declare -F "install_$way" >/dev/null || die "WHAT is wheel, sdist or git, not '$way'"
  say "Installing from $way"
  "$VENV_PYTHON" -m venv --clear env
  "install_$way"
  env/bin/python -m pip check
  env -i "HOME=$scratch" env/bin/gradwire demo --seconds 5
done
say "The demo ran after installing from: $*"
