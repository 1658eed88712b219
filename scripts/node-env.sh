#!/usr/bin/env bash
# Makes .tools/node-env, which has the clients that the tests run from Node,
# unless it is up to date.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

project=$PWD/sdk/python/tests/node
mkdir -p .tools/node-env
cd .tools/node-env

exec 9>lock
flock 9
cmp -s "$project/package-lock.json" installed.json && exit

echo "node-env: installing $project/package.json" >&2
cp "$project/package.json" "$project/package-lock.json" .
npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error >&2
cp package-lock.json installed.json
