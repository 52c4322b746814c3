# shellcheck shell=bash
# Installs Debian and Ubuntu packages. Needs common.sh.

apt_lists_refreshed=false

# Stops, naming the packages that are wanted, unless they can be installed here.
require_apt() {
  have apt-get || die "missing: $*. There is no apt here, so install your system's equivalents."
  ((EUID == 0)) || have sudo || die "missing: $*. There is no sudo here, so install them as root."
}

apt_get() {
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 "$@"
}

apt_refresh() {
  "$apt_lists_refreshed" && return
  # One broken third-party source fails the update, yet the packages may well be available.
  apt_get update >&2 || say "apt-get update failed; going on with the package lists at hand"
  apt_lists_refreshed=true
}

apt_lists_are_recent() {
  [[ -n $(find /var/lib/apt/lists -maxdepth 1 -name '*_Packages*' -ctime -7 -print -quit) ]]
}

apt_offers() { [[ $(LC_ALL=C apt-cache policy "$1") =~ Candidate:\ [0-9] ]]; }

apt_install() {
  require_apt "$@"
  say "Installing $*"
  apt_refresh
  apt_get install -y --no-install-recommends "$@" >&2 || die "could not install $*"
}
