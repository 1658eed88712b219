#!/usr/bin/env bash
# Builds the release archives and their checksums into dist/.
#
#   [VERSION=v1.2.3] scripts/dist.sh [ARCH...]
#
# One commit, VERSION and Go release always give the same bytes.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
(($#)) || set -- amd64 arm64

version=${VERSION:-$(git describe --tags --always --dirty 2>/dev/null || echo devel)}
if [[ ! $version =~ ^[A-Za-z0-9][A-Za-z0-9._+-]*$ ]]; then
	echo "dist: the version '$version' cannot be part of a file's name; set VERSION to letters, digits and ._+-" >&2
	exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# build ARCH leaves the programs in $work/ARCH.
build() {
	[[ -d $work/$1 ]] || CGO_ENABLED=0 GOOS=linux GOARCH=$1 GOAMD64=v1 GOARM64=v8.0 \
		go build -trimpath -buildvcs=auto -ldflags="-s -X wsfs/internal/base/version.stamp=$version" -o "$work/$1/" ./cmd/...
}

native=$(go env GOHOSTARCH)
build "$native"
mkdir "$work/dist"
for arch; do
	build "$arch"
	scripts/pack.sh "$work/dist/wsfs-$version-linux-$arch.tar.gz" "$work/$arch" "$work/$native"
done
(cd "$work/dist" && sha256sum -- *.tar.gz >SHA256SUMS)
rm -rf dist
mv "$work/dist" dist
cat dist/SHA256SUMS
