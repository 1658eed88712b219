# Targets install what they lack (see scripts/install.sh); what does not come
# from apt goes into .tools/.
export PATH := $(CURDIR)/.tools/bin:$(PATH)
# One setting for programs, tests and linters lets them share what Go compiles.
export CGO_ENABLED ?= 0

PKGS ?= ./...
# Tests start MinIO, mounts and VMs, so two packages at a time fill two cores.
TESTFLAGS ?= -p 2 -timeout 30m
PYTESTFLAGS ?= -q --durations=5

.PHONY: build demo test test-go test-python race lint bench clean

build:
	@scripts/install.sh go
	go build -o bin/ ./cmd/wsfs ./cmd/snapd
	CGO_ENABLED=0 go build -ldflags=-s -o bin/ ./cmd/snapd-guest

demo: build
	@scripts/install.sh demo
	bin/snapd setup
	bin/snapd demo

# Go compiles while packages are installed, and Python's follow during the Go tests.
test:
	@scripts/install.sh go
	@go build ./... & scripts/install.sh test; status=$$?; wait; exit $$status
	@scripts/python-env.sh & $(MAKE) --no-print-directory test-go; status=$$?; wait; exit $$status
	@$(MAKE) --no-print-directory test-python

test-go:
	@scripts/install.sh go test
	go run ./cmd/snapd setup
	go test $(TESTFLAGS) $(PKGS)

test-python:
	@scripts/install.sh go test
	@scripts/python-env.sh
	go run ./cmd/snapd setup
	cd sdk/python && ../../.tools/python-env/bin/python -m pytest $(PYTESTFLAGS)

# The race detector needs a C compiler, and compiles everything again.
race:
	@scripts/install.sh go test
	go run ./cmd/snapd setup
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
