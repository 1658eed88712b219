#!/usr/bin/env bash
# Installs what the named groups need and this machine lacks.
#
#   scripts/install.sh go|demo|test-short|test|bench|lint ...
#
# System packages come from apt. The rest goes into .tools/, with its programs
# in .tools/bin.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=$root/.tools
PATH=$PATH:/usr/sbin:/sbin:$tools/bin

golangci_version=2.12.2

say() { echo "install: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }
in_ci() { [[ ${CI:-0} != 0 && ${CI:-} != false ]]; }

check_go() {
	local needed version
	needed=$(awk '$1 == "go" { print $2 }' "$root/go.mod")
	have go || die "Go is not on PATH. Install Go $needed or later: https://go.dev/doc/install"
	version=$(cd / && GOTOOLCHAIN=local go version | awk '{ print $3 }')
	if [[ $version =~ ^go1\.([0-9]+) ]] && ((BASH_REMATCH[1] < 21)); then
		die "$version is too old to fetch the Go $needed toolchain (1.21 and later can). Install a newer Go: https://go.dev/doc/install"
	fi
	(cd "$root" && go list -m >/dev/null) ||
		die "$version could not switch to Go $needed. Set GOTOOLCHAIN=auto, or install that version: https://go.dev/doc/install"
}

# Succeeds if what the Debian package provides is here, however it was installed.
provided() {
	case $1 in
	qemu-system-x86) have qemu-system-x86_64 ;;
	busybox-static) have busybox && ! ldd "$(command -v busybox)" >/dev/null 2>&1 ;;
	fuse3) have fusermount3 ;;
	e2fsprogs) have mke2fs ;;
	xz-utils) have xz ;;
	libarchive-tools) have bsdtar ;;
	libc6-dev) [[ -e /usr/include/stdlib.h ]] ;; # the race detector is linked with cgo
	openssh-client) have ssh ;;
	procps) have pgrep ;;
	iproute2) have ss ;;
	attr) have setfattr ;;
	fonts-dejavu-core) [[ -n $(fc-list 2>/dev/null) ]] ;; # any font will do
	acl) have setfacl ;;
	python3-venv) /usr/bin/python3 -c 'import ensurepip, venv' 2>/dev/null ;; # the test images hold the system's Python
	*) have "$1" ;;
	esac
}

apt_install() {
	local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
	for package; do
		provided "$package" || missing+=("$package")
	done
	((${#missing[@]})) || return 0

	have apt-get || die "there is no apt-get here. Install your system's equivalents of: ${missing[*]}"
	if ((EUID != 0)); then
		have sudo || die "there is no sudo here. As root, run: apt-get install ${missing[*]}"
		apt=(sudo "${apt[@]}")
	fi
	say "apt-get install ${missing[*]}"
	"${apt[@]}" update || say "apt-get update failed; trying the package lists at hand"
	"${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# conda_install PACKAGE[=VERSION] PROGRAM gets PROGRAM from conda-forge. It fails if there
# is no client to do that with.
conda_install() {
	local package=$1 program=$2 prefix=$tools/conda/${1%%=*} client
	for client in micromamba conda; do
		have "$client" || continue
		say "$client create $package"
		rm -rf "$prefix"
		mkdir -p "$tools/bin"
		"$client" create -q -y -p "$prefix" --override-channels -c conda-forge "$package" >&2 || return
		ln -sf "../conda/${package%%=*}/bin/$program" "$tools/bin/$program"
		return
	done
	say "$program is missing, and there is no micromamba or conda to install conda-forge's $package with"
	return 1
}

need_minio() { have minio || conda_install minio-server minio; }

# Midnight Commander is also called mc.
have_minio_client() {
	[[ -x $tools/bin/mc || $(mc --version 2>/dev/null) == *RELEASE* ]]
}

demo_packages=(qemu-system-x86 busybox-static fuse3 e2fsprogs)
short_packages=(busybox-static e2fsprogs git zstd xz-utils bzip2 libarchive-tools attr acl python3 python3-venv npm curl)
test_packages=(qemu-system-x86 fuse3 fio openssh-client rsync sqlite3 gcc libc6-dev sudo procps iproute2 chromium fonts-dejavu-core)

(($#)) || die "name a group: go, demo, test-short, test, bench or lint"
for group; do
	case $group in
	go)
		check_go
		;;
	demo)
		apt_install "${demo_packages[@]}"
		;;
	test-short)
		apt_install "${short_packages[@]}"
		;;
	test)
		apt_install "${short_packages[@]}" "${test_packages[@]}"
		if ! need_minio; then
			in_ci && die "CI needs minio"
			say "without minio, tests use the directory store and skip what needs S3"
		elif ! have_minio_client && ! conda_install minio-client mc; then
			in_ci && die "CI needs mc"
		fi
		if ! have weed && ! conda_install seaweedfs weed; then
			in_ci && die "CI needs SeaweedFS"
		fi
		;;
	bench)
		apt_install "${demo_packages[@]}" git zstd fio s3fs sqlite3
		need_minio
		have_minio_client || conda_install minio-client mc
		have rclone || conda_install rclone rclone
		have restic || conda_install restic restic
		# Debian's package would also start a server.
		have initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || conda_install postgresql initdb
		;;
	lint)
		apt_install npm
		if [[ ! -x $tools/bin/golangci-lint || $(cat "$tools/golangci-lint.version" 2>/dev/null) != "$golangci_version" ]]; then
			mkdir -p "$tools"
			rm -f "$tools/bin/golangci-lint"
			echo "$golangci_version" >"$tools/golangci-lint.version"
			# Building it takes minutes, so that is the second choice.
			conda_install "golangci-lint=$golangci_version" golangci-lint && continue
			say "go install golangci-lint v$golangci_version"
			# It cannot check code for a newer Go than the one that built it.
			toolchain=$(cd "$root" && go env GOVERSION)
			GOTOOLCHAIN=${toolchain%% *}+auto GOBIN=$tools/bin \
				go install "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$golangci_version"
		fi
		;;
	*)
		die "unknown group $group"
		;;
	esac
done
