#!/usr/bin/env bash
# Install the Debian packages that are named and missing, or say which to install.
# Usage: system_packages.sh PACKAGE...
set -euo pipefail
if ! command -v dpkg-query > /dev/null; then
    echo "Not a Debian system: make sure that the equivalents of these are installed: $*" >&2
    exit 0
fi
missing=()
for package in "$@"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null)" = installed ] || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0
sudo=()
[ "$(id -u)" = 0 ] || sudo=(sudo)
echo "Installing system packages: ${missing[*]}" >&2
"${sudo[@]}" apt-get update -qq
"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
    "${missing[@]}" > /dev/null
