#!/usr/bin/env bash
# Runs the benchmark named by WHAT with the words of ARGS. With neither, runs the three main ones.
source "$(dirname "$0")/common.sh"

if [[ -z ${WHAT:-}${ARGS:-} ]]; then
  for name in compare split pipeline; do "$VENV_PYTHON" "benchmarks/$name.py"; done
  exit
fi
name=${WHAT:-compare}
if [[ -f benchmarks/$name.cpp ]]; then
  scripts/build.sh --target "bench_$name"
  program=("$BUILD/benchmarks/bench_$name")
elif grep -qs __main__ "benchmarks/$name.py"; then
  program=("$VENV_PYTHON" "benchmarks/$name.py")
else
  names=$(grep -lE '__main__|^int main' benchmarks/*.{py,cpp} | sed -E 's|.*/||; s|\..*||' | xargs)
  die "there is no benchmark named '$name'. WHAT is one of: $names"
fi
# xargs splits ARGS into words as a shell would, quotes included, but runs nothing in it.
printf '%s' "${ARGS:-}" | xargs "${program[@]}"
