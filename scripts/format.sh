#!/usr/bin/env bash
# Rewrites the C++ and Python sources in the project's style.
source "$(dirname "$0")/common.sh"
source scripts/apt.sh
source scripts/style.sh

find_clang_format
cpp_files | xargs -0 -r "$CLANG_FORMAT" -i
ruff_on_all check --quiet --select I --fix-only
ruff_on_all format
