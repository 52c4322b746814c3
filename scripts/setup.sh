#!/usr/bin/env bash
# Installs the missing system packages and prepares the virtual environment. Safe to run again.
source "$(dirname "$0")/common.sh"
source scripts/apt.sh

python_says() { "$1" -c "import sys, sysconfig; print($2)"; }

has_header() { have g++ && g++ -std=c++20 -E -x c++ - <<<"
#if !__has_include(<$1>)
#error
#endif" &>/dev/null; }

# For packages that gradwire can do without.
try_to_install() { (apt_install "$@") || say "going on without $*"; }

install_build_packages() {
  local missing=()
  have g++ || missing+=(g++)
  have cmake || missing+=(cmake)
  have ninja || missing+=(ninja-build)
  have ccache || missing+=(ccache)
  has_header asio.hpp || missing+=(libasio-dev)
  has_header openssl/ssl.h || missing+=(libssl-dev)
  has_header gtest/gtest.h || missing+=(libgtest-dev)
  has_header gmock/gmock.h || missing+=(libgmock-dev)
  if ! has_header msgpack.hpp; then
    require_apt "${missing[@]}" libmsgpack-cxx-dev
    apt_refresh
    if apt_offers libmsgpack-cxx-dev; then
      missing+=(libmsgpack-cxx-dev)
    else
      missing+=(libmsgpack-dev)
    fi
  fi
  ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
  has_header ucp/api/ucp.h || try_to_install libucx-dev
}

# Only tests of clusters need these, and skip without them.
install_cluster_tools() {
  local missing=()
  PATH=$PATH:/usr/sbin:/sbin have ip || missing+=(iproute2)
  have mount || missing+=(mount)
  have mpirun.openmpi || missing+=(openmpi-bin)
  ((${#missing[@]} == 0)) || try_to_install "${missing[@]}"
}

# Debian ships the parts of a Python separately: python3.11-venv, python3.11-dev.
install_python_part() {
  apt_install "python$(python_says "$1" 'sysconfig.get_python_version()')-$2"
}

create_venv() {
  local python=${PYTHON:-python3}
  have "$python" || apt_install python3
  [[ $(python_says "$python" 'sys.version_info >= (3, 10)') == True ]] ||
    die "gradwire needs Python 3.10 or later, not $("$python" -V). Choose one with PYTHON=."
  "$python" -c 'import ensurepip, venv' 2>/dev/null || install_python_part "$python" venv

  say "Creating $VENV"
  "$python" -m venv "$VENV"
  "$python" scripts/share_torch.py "$TORCH" "$(site_packages)/shared-torch.pth"
  # Up to Python 3.11 a new environment gets an old setuptools, which would hide the one that the
  # shared torch requires.
  if [[ -f $(site_packages)/shared-torch.pth && -d $(site_packages)/setuptools ]] &&
    "$python" -c 'import setuptools' 2>/dev/null; then
    "$VENV_PYTHON" -m pip uninstall --quiet --yes --disable-pip-version-check setuptools
  fi
  python_says "$python" sys.prefix >"$VENV/gradwire-origin.txt"
}

# Ignoring PYTHON= would build against another torch than the one asked for.
check_venv_origin() {
  local wanted origin
  wanted=$(python_says "$PYTHON" sys.prefix)
  origin=$(cat "$VENV/gradwire-origin.txt" 2>/dev/null ||
    python_says "$VENV_PYTHON" sys.base_prefix)
  [[ $wanted -ef $origin || $wanted -ef $VENV ]] ||
    die "$VENV was made from $origin, not from $PYTHON. Remove it, or choose another with VENV=."
}

site_packages() { python_says "$VENV_PYTHON" 'sysconfig.get_path("purelib")'; }

install_requirements() {
  cmp --silent requirements-dev.txt "$INSTALLED" && return
  local wanted=(-r requirements-dev.txt)
  [[ -f $(site_packages)/shared-torch.pth ]] || wanted+=("$TORCH")
  say "Installing Python packages into $VENV"
  "$VENV_PYTHON" -m pip install --disable-pip-version-check "${wanted[@]}" |
    sed '/^Requirement already satisfied/d'
  cp requirements-dev.txt "$INSTALLED"
}

link_package() {
  printf '%s\n' "$BUILD/python" >"$(site_packages)/gradwire.pth"
  cat >"$VENV/bin/gradwire" <<'LAUNCHER'
#!/bin/sh
exec "$(dirname -- "$(readlink -f -- "$0")")/python" -m gradwire "$@"
LAUNCHER
  chmod +x "$VENV/bin/gradwire"
}

[[ -z ${PYTHON:-} ]] || have "$PYTHON" || die "PYTHON=$PYTHON is not a program"
install_build_packages
install_cluster_tools
# pip comes last, so a creation that was interrupted is done again.
if [[ ! -x $VENV_PYTHON || ! -e $VENV/bin/pip ]]; then
  create_venv
elif [[ -n ${PYTHON:-} ]]; then
  check_venv_origin
fi
[[ -f $(python_says "$VENV_PYTHON" 'sysconfig.get_path("include")')/Python.h ]] ||
  install_python_part "$VENV_PYTHON" dev
install_requirements
link_package
