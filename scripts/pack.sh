#!/usr/bin/env bash
# Packs built programs, with the manual, deploy/ and the shells' completions.
#
#   scripts/pack.sh NAME.tar.gz PROGRAMS NATIVE
#
# PROGRAMS is the directory to pack, and NATIVE one whose wsfs and snapd run on
# this host. The archive unpacks into NAME/.
set -euo pipefail
archive=$1 programs=$2 native=$3
root=$(dirname "${BASH_SOURCE[0]}")/..
name=$(basename "$archive" .tar.gz)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
top=$work/$name
mkdir -p "$top"/{bin,completions/{bash,zsh,fish}}
cp "$programs"/* "$top/bin/"
cp -R "$root"/{README.md,CHANGELOG.md,CONTRIBUTING.md,docs,deploy} "$top/"
for program in wsfs snapd; do
	"$native/$program" completion bash >"$top/completions/bash/$program"
	"$native/$program" completion zsh >"$top/completions/zsh/_$program"
	"$native/$program" completion fish >"$top/completions/fish/$program.fish"
done

# Nothing of who packed it, or when, gets in. deploy/'s tests need a checkout.
epoch=${SOURCE_DATE_EPOCH:-$(git -C "$root" log -1 --format=%ct 2>/dev/null || echo 0)}
tar -C "$work" --create --format=gnu --sort=name --mtime="@$epoch" --owner=0 --group=0 --numeric-owner \
	--mode='u=rwX,go=rX,a-s' --exclude='*.go' --exclude='*.mk' --exclude=testdata --exclude=conformance "$name" | gzip --no-name >"$archive"
