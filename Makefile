# Targets install what they lack (see scripts/install.sh); what does not come
# from apt goes into .tools/.
export PATH := $(CURDIR)/.tools/bin:$(PATH)
# One setting for programs, tests and linters lets them share what Go compiles.
export CGO_ENABLED ?= 0

PKGS ?= ./...
# Tests start MinIO, mounts and VMs, so two packages at a time fill two cores.
TESTFLAGS ?= -p 2 -timeout 30m
PYTESTFLAGS ?= -q --durations=5

.PHONY: build demo test test-tools test-go test-python race lint bench clean

build:
	@scripts/install.sh go
	go build -o bin/ ./cmd/wsfs ./cmd/snapd
	CGO_ENABLED=0 go build -ldflags=-s -o bin/ ./cmd/snapd-guest

demo: build
	@scripts/install.sh demo
	bin/snapd setup
	bin/snapd demo

# The two suites run side by side; each prints when it has ended.
test:
	@$(MAKE) --no-print-directory --keep-going --jobs=2 --output-sync=target test-go test-python

# Go compiles while the packages are installed.
test-tools:
	@scripts/install.sh go
	@go build ./... & scripts/install.sh test; status=$$?; wait; exit $$status
	go run ./cmd/snapd setup

test-go: test-tools
	go test $(TESTFLAGS) $(PKGS)

test-python: test-tools
	@scripts/python-env.sh
	cd sdk/python && ../../.tools/python-env/bin/python -m pytest $(PYTESTFLAGS)

# The race detector needs a C compiler, and compiles everything again.
race: test-tools
	CGO_ENABLED=1 go test -race -timeout 30m -run TestTenSandboxes ./cmd/snapd

lint:
	@scripts/install.sh go lint
	@scripts/lint.sh $(PKGS)

bench: build
	@scripts/install.sh bench
	@bin/snapd setup >&2
	go run ./bench $(ARGS)

clean:
	rm -rf bin dist
