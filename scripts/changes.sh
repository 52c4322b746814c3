# shellcheck shell=bash
# Tells what has changed since the commit SINCE. If that is empty, everything has.

project_git() { git -c safe.directory="$PWD" "$@"; }

# Prints nothing if there is no history to compare with.
base_commit() {
  local base
  base=$(project_git merge-base HEAD origin/main 2>/dev/null) || base=
  if [[ -n $base && $base != "$(project_git rev-parse HEAD)" ]]; then
    echo "$base"
  else
    project_git rev-parse --verify --quiet HEAD~ || true
  fi
}

# Prints the changed and new files that match the patterns, one on each line.
changed_files() {
  if [[ -z ${SINCE:-} ]]; then
    project_git ls-files -- "$@"
  else
    project_git diff --name-only --end-of-options "$SINCE" -- "$@"
  fi
  project_git ls-files --others --exclude-standard -- "$@"
}

has_changed() { [[ -n $(changed_files "$@") ]]; }

[[ -z ${SINCE:-} ]] || project_git rev-parse --verify --quiet --end-of-options "$SINCE^{commit}" >/dev/null ||
  die "SINCE=$SINCE is not a commit"
