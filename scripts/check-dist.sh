#!/usr/bin/env bash
# Runs `snapd demo` from outside the checkout, once from the amd64 archive in
# dist/ and once from `go install` with default settings. If qemu-user is
# installed, it also tries the arm64 archive.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD

say() { echo "check-dist: $*" >&2; }
die() { say "$@"; exit 1; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(cd dist && sha256sum --check SHA256SUMS)
env -u CGO_ENABLED GOBIN="$work/installed" go install -buildvcs=auto ./cmd/...
cd "$work"

# unpack ARCH also checks that every program is static, and has the archive's version.
unpack() {
	local arch=$1 archive program version
	shift
	archive=$(echo "$root"/dist/wsfs-*-linux-"$arch".tar.gz)
	version=${archive##*/wsfs-} version=${version%-linux-*}
	mkdir "$arch"
	tar -xf "$archive" -C "$arch" --strip-components=1
	for program in "$arch"/bin/*; do
		[[ $(go version -m "$program") == *CGO_ENABLED=0* ]] || die "$program was built with cgo"
		[[ $("$@" "$program" --version) == "${program##*/} version $version"$'\n'* ]] || die "$program is not version $version"
	done
}

unpack amd64
for bin in amd64/bin installed; do
	say "$bin"
	"$bin/snapd" --version
	"$bin/snapd" setup
	"$bin/snapd" demo
done

if ! command -v qemu-aarch64 >/dev/null || ! compgen -G "$root/dist/*-arm64.tar.gz" >/dev/null; then
	say "amd64 passed. arm64 was not run: that needs its archive, and qemu-aarch64 from the package qemu-user"
	exit
fi
say "arm64, under qemu-user"
unpack arm64 qemu-aarch64
export WSFS_STORE=$work/store WSFS_STATE_DIR=$work/state
arm() { qemu-aarch64 "arm64/bin/$1" "${@:2}"; }
tar -cf in.tar -C arm64 .
arm wsfs hydrate work in.tar
arm wsfs snapshot work first
arm wsfs fsck
arm wsfs persist work@first arm64.tar.zst
amd64/bin/wsfs persist work@first amd64.tar.zst --state-dir "$work/other"
for arch in arm64 amd64; do
	amd64/bin/wsfs hydrate --dir "from-$arch" "$arch.tar.zst"
	diff -r arm64 "from-$arch"
done
refusal=$(arm snapd serve --listen 127.0.0.1:0 2>&1) && die "snapd serve ran on arm64"
[[ $refusal == *"only on amd64"* ]] || die "snapd serve on arm64 said: $refusal"
say "amd64 and arm64 passed"
