#!/usr/bin/env bash
# Runs the named checks, or all of them: layers, clang-format, ruff, mypy, clang-tidy.
source "$(dirname "$0")/common.sh"
source scripts/apt.sh
source scripts/changes.sh
source scripts/style.sh

failed=()

# A check that fails does not stop the others, so one run shows everything.
fail() { failed+=("$1"); }

check_layers() { "$VENV_PYTHON" scripts/check_layers.py || fail layers; }

check_clang_format() {
  find_clang_format
  cpp_files | xargs -0 -r "$CLANG_FORMAT" --dry-run --Werror || fail clang-format
}

check_ruff() {
  ruff_on_all check || fail "ruff check"
  ruff_on_all format --check || fail "ruff format"
}

check_mypy() {
  local folder
  "$VENV_PYTHON" -m mypy python/gradwire benchmarks scripts || fail mypy
  # One run per example, since they are scripts and may share module names.
  for folder in examples/*/; do
    compgen -G "$folder*.py" >/dev/null || continue
    "$VENV_PYTHON" -m mypy "$folder" || fail "mypy $folder"
  done
}

# clang-tidy reads only the precompiled headers of its own clang, which halve its time.
prepare_lint_folder() {
  local compiler=${CLANG_TIDY/-tidy/++} choice=-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
  if have "$compiler"; then choice=-DCMAKE_CXX_COMPILER=$compiler; fi
  cmake -S . -B "$BUILD/lint" -G Ninja "-DPython_EXECUTABLE=$VENV_PYTHON" "$choice" >/dev/null
  ninja -C "$BUILD/lint" -t targets all | sed -n 's/\.pch: .*/.pch/p' |
    xargs -r ninja -C "$BUILD/lint" -j "$JOBS" >/dev/null
}

# Checks each unity source that holds or includes a changed file, and which mutex guards which field.
check_clang_tidy() {
  local changed
  has_changed .clang-tidy scripts/lint.sh && local SINCE=
  changed=$(changed_files '*.cpp' '*.h')
  [[ -n $changed ]] || return 0
  find_clang_tidy
  prepare_lint_folder
  "$VENV_PYTHON" scripts/affected_units.py "$BUILD/lint" <<<"$changed" |
    xargs -0 -r -n 1 -P "$JOBS" "$CLANG_TIDY" -p "$BUILD/lint" --config-file=.clang-tidy --quiet \
      --extra-arg=-Wthread-safety --extra-arg=-Wno-unknown-warning-option \
      --extra-arg=-Wno-ignored-optimization-argument 2>&1 |
    sed -E '/^[0-9]+ warnings? generated\.$/d' || fail clang-tidy
}

(($# > 0)) || set -- layers clang-format ruff mypy clang-tidy
for check in "$@"; do
  declare -F "check_${check//-/_}" >/dev/null || die "there is no check named '$check'"
  say "$check"
  "check_${check//-/_}"
done
((${#failed[@]} == 0)) || die "failed:$(printf ' [%s]' "${failed[@]}")"
