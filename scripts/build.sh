#!/usr/bin/env bash
# Builds the project. Arguments go to `cmake --build`.
source "$(dirname "$0")/common.sh"

configure
cmake --build "$BUILD" -j "$JOBS" "$@"
