# shellcheck shell=bash
# Finds the sources and the tools that lint.sh and format.sh work with. Needs common.sh and apt.sh.

# Prints the files that match the patterns, new ones included, each ended by a NUL.
project_files() {
  local file
  git -c safe.directory="$PWD" ls-files -z --cached --others --exclude-standard -- "$@" |
    while IFS= read -r -d '' file; do
      if [[ -f $file && $PWD/$file != "$BUILD"/* && $PWD/$file != "$VENV"/* ]]; then
        printf '%s\0' "$file"
      fi
    done
}

cpp_files() { project_files '*.cc' '*.cpp' '*.h' '*.hpp'; }
python_files() { project_files '*.py' '*.pyi'; }

ruff_on_all() { python_files | xargs -0 -r "$VENV_PYTHON" -m ruff "$@"; }

# Sets CLANG_FORMAT. Versions disagree on details, and the sources follow version 14.
find_clang_format() {
  CLANG_FORMAT=clang-format-14
  have "$CLANG_FORMAT" && return
  if have apt-get; then
    apt_lists_are_recent || apt_refresh
    apt_offers "$CLANG_FORMAT" || CLANG_FORMAT=clang-format
  else
    CLANG_FORMAT=clang-format
  fi
  have "$CLANG_FORMAT" || apt_install "$CLANG_FORMAT"
}

newest_clang_tidy() { sed -nE 's/^(clang-tidy-[0-9]+)( .*)?$/\1/p' | sort -V | tail -n 1; }

# Sets CLANG_TIDY. From version 21 on it skips system headers, which makes it several times faster
# on files that include torch.
find_clang_tidy() {
  CLANG_TIDY=$( (compgen -c clang-tidy- || true) | newest_clang_tidy)
  [[ ${CLANG_TIDY##*-} -ge 21 ]] && return
  if have apt-get; then
    apt_lists_are_recent || apt_refresh
    CLANG_TIDY=$(apt-cache search --names-only '^clang-tidy-[0-9]+$' | newest_clang_tidy)
  fi
  CLANG_TIDY=${CLANG_TIDY:-clang-tidy}
  have "$CLANG_TIDY" || apt_install "$CLANG_TIDY"
}

have git || apt_install git
