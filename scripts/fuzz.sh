#!/usr/bin/env bash
# Runs the named fuzz targets, or all of them, under libFuzzer with ASan and UBSan.
source "$(dirname "$0")/common.sh"
source scripts/apt.sh

seconds=${FUZZ_SECONDS:-600}
[[ $seconds =~ ^[1-9][0-9]*$ ]] || die "FUZZ_SECONDS must be a positive number, not '$seconds'"
folder=$BUILD-fuzz

links_libfuzzer() {
  have "$1" && "$1" -std=c++20 -fsanitize=address,undefined,fuzzer -x c++ - -o /dev/null \
    <<<'extern "C" int LLVMFuzzerTestOneInput(const char*, unsigned long) { return 0; }' 2>/dev/null
}

newest_clang() { sed -nE 's/^clang(\+\+)?-(1[7-9]|[2-9][0-9])( .*)?$/\2/p' | sort -n | tail -n 1; }

# Sets `compiler`.
find_compiler() {
  local version
  version=$( (compgen -c clang++- || true) | newest_clang)
  for compiler in "${CXX:-}" "clang++-$version"; do
    links_libfuzzer "$compiler" && return
  done
  require_apt "clang 17 or later, with libFuzzer (name it with CXX=)"
  if [[ -z $version ]]; then
    apt_refresh
    version=$(apt-cache search --names-only '^clang-[0-9]+$' | newest_clang)
  fi
  [[ -n $version ]] || die "apt offers no clang 17 or later. Install one, and name it with CXX=."
  apt_install "clang-$version" "libclang-rt-$version-dev" "llvm-$version"
  compiler=clang++-$version
}

# libFuzzer's limit is of elapsed time, which on a busy machine is less work.
fuzz() {
  local out=$folder/$1 used=0 round times TIMEFORMAT='%0U + %0S'
  mkdir -p "$out/corpus"
  : >"$out/log"
  while ((used < seconds)); do
    round=$((seconds - used < 10 ? 10 : seconds - used)) # a shorter one may count as no time at all
    times=$({ time "$folder/tests/cpp/fuzz_$1" "--write-seeds=$out/corpus" "$out/corpus" \
      "-artifact_prefix=$out/" "-max_total_time=$round" -max_len=4096 -timeout=300 \
      -rss_limit_mb=4096 -print_funcs=0 -entropic_scale_per_exec_time=1 &>>"$out/log"; } 2>&1) || {
      tail -n 80 "$out/log" >&2
      die "$1 has a finding. To repeat it, run $folder/tests/cpp/fuzz_$1 on the file named above."
    }
    used=$((used + times))
  done
  say "$1: no finding in $(awk '/^Done/ { n += $2 } END { print n }' "$out/log") inputs, $used s of CPU"
}

if (($# == 0)); then
  sources=(tests/cpp/fuzz/*_target.cpp)
  sources=("${sources[@]##*/}")
  set -- "${sources[@]%_target.cpp}"
fi
for target in "$@"; do
  [[ -f tests/cpp/fuzz/${target}_target.cpp ]] || die "there is no fuzz target named '$target'"
done

if [[ ! -f $folder/build.ninja ]]; then
  find_compiler
  # torch is built by g++, and from version 18 on clang would name some of its templates otherwise.
  cmake -S . -B "$folder" -G Ninja "-DPython_EXECUTABLE=$VENV_PYTHON" -DGRADWIRE_PYTHON=OFF \
    -DGRADWIRE_FUZZ=ON -DCMAKE_BUILD_TYPE=None "-DCMAKE_CXX_COMPILER=$compiler" \
    "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -g1 -DNDEBUG -O1 -fclang-abi-compat=17"
fi
cmake --build "$folder" -j "$JOBS" --target "${@/#/fuzz_}"

export UBSAN_OPTIONS="print_stacktrace=1 ${UBSAN_OPTIONS:-}"
export OMP_NUM_THREADS=1
for target in "$@"; do
  say "Fuzzing $target for $seconds s"
  fuzz "$target"
done
