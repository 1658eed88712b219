#!/usr/bin/env bash
# Runs every linter, also after one has failed. Arguments narrow the Go packages.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
(($#)) || set -- ./...

status=0
run() {
	echo "lint: ${1##*/}" >&2
	"$@" || status=1
}

# Prints the project's files that match a pattern, separated by NUL.
sources() {
	find . \( -name '.?*' -o -name testdata -o -name node_modules -o -name venv -o -path ./dist \) -prune \
		-o -type f -name "$1" -print0
}

formatting() {
	local unformatted
	unformatted=$(sources '*.go' | xargs -0 "$(go env GOROOT)/bin/gofmt" -l) || return
	[[ -z $unformatted ]] || { printf 'not formatted; run gofmt -w on:\n%s\n' "$unformatted" >&2; return 1; }
}

run formatting
# These trade memory for time in the collector.
export GOGC=400 GOMEMLIMIT=4GiB
# Its cache has the paths of the checkout that filled it, so each checkout needs its own.
GOLANGCI_LINT_CACHE=$PWD/.tools/cache/golangci-lint run .tools/bin/golangci-lint run "$@"

scripts/python-env.sh
mapfile -d '' python < <(sources '*.py')
typed=()
for file in "${python[@]}"; do
	[[ $file == */tests/* ]] || typed+=("$file")
done
config=sdk/python/pyproject.toml
run .tools/python-env/bin/ruff check --config "$config" --cache-dir .tools/cache/ruff "${python[@]}"
run .tools/python-env/bin/mypy --config-file "$config" --cache-dir .tools/cache/mypy "${typed[@]}"

scripts/node-env.sh console
run npm --prefix console --no-update-notifier run check
exit "$status"
