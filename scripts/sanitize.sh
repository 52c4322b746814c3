#!/usr/bin/env bash
# Builds and runs the C++ tests under the named sanitizers, or under all, each in its own folder.
source "$(dirname "$0")/common.sh"

# libtorch is not instrumented, so TSan cannot see how it orders its own memory accesses.
export TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1 ${TSAN_OPTIONS:-}"
export UBSAN_OPTIONS="halt_on_error=1 print_stacktrace=1 ${UBSAN_OPTIONS:-}"
export LSAN_OPTIONS="suppressions='$PWD/tests/cpp/known_leaks.txt' ${LSAN_OPTIONS:-}"
export OMP_NUM_THREADS=1

(($# > 0)) || set -- thread address,undefined
for sanitizers in "$@"; do
  folder=$BUILD-${sanitizers/,/-}
  say "Sanitizers: $sanitizers"
  cmake -S . -B "$folder" -G Ninja "-DPython_EXECUTABLE=$VENV_PYTHON" -DGRADWIRE_PYTHON=OFF \
    -DCMAKE_BUILD_TYPE=None "-DCMAKE_CXX_FLAGS=-fsanitize=$sanitizers -g1 -DNDEBUG"
  cmake --build "$folder" -j "$JOBS" --target gradwire_tests
  # These two would take tens of gigabytes here, and smaller tests run the same code.
  "$folder/tests/cpp/gradwire_tests" --gtest_brief=1 \
    '--gtest_filter=-StatedLimits.*:LargeJob.AThousand*'
done
