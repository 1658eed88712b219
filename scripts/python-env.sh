#!/usr/bin/env bash
# Makes .tools/python-env, the venv of the Python tests and linters, unless it
# is up to date. Clones may share it, so the SDK itself is not installed there.
# With a NAME it makes .tools/python-env-NAME, of requirements-NAME.txt.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

requirements=sdk/python/requirements-${1:-test}.txt
mkdir -p .tools
venv=$(realpath .tools)/python-env${1:+-$1}

exec 9>"$venv.lock"
flock 9
cmp -s "$requirements" "$venv/installed.txt" && "$venv/bin/python" -c '' && exit

if ! python3 -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'; then
	echo "python-env: the tested clients need python3 3.11 or later, with venv (Debian's python3-venv)" >&2
	exit 1
fi
echo "python-env: installing $requirements" >&2
"$venv/bin/python" -m pip --version >/dev/null 2>&1 || python3 -m venv --clear "$venv"
# The tests import a small part of these packages, so compiling them all is a waste.
pip_install() { "$venv/bin/python" -m pip install -q --disable-pip-version-check --no-compile "$@"; }
# uv takes a fraction of pip's time, but would ignore an index that is set for pip.
uv_install() {
	[[ $("$venv/bin/python" -m pip config list) != *index* ]] && pip_install --only-binary :all: uv==0.13.15 &&
		"$venv/bin/uv" pip install -q --no-cache --python "$venv/bin/python" "$@"
}
uv_install -r "$requirements" || pip_install -r "$requirements"
cp "$requirements" "$venv/installed.txt"
