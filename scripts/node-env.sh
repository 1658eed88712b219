#!/usr/bin/env bash
# Installs the npm packages of a directory of the project, unless they are up to date.
#
#   scripts/node-env.sh DIR
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../$1"

# The linters and the tests may both ask.
exec 9<package-lock.json
flock 9
cmp -s package-lock.json node_modules/installed.json && exit

echo "node-env: installing $1/package.json" >&2
npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error >&2
cp package-lock.json node_modules/installed.json
