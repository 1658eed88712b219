# Targets install what they lack (see scripts/install.sh); what does not come
# from apt goes into .tools/.
export PATH := $(CURDIR)/.tools/bin:$(PATH)
# One setting for programs, tests and linters lets them share what Go compiles.
export CGO_ENABLED ?= 0

.PHONY: build demo console bench dist check-dist clean

build:
	@scripts/install.sh go
	go build -o bin/ ./cmd/wsfs ./cmd/snapd
	CGO_ENABLED=0 go build -ldflags=-s -o bin/ ./cmd/snapd-guest

demo: build
	@scripts/install.sh demo
	bin/snapd setup
	bin/snapd demo

# The console's build is committed, so that only a change of its source needs Node.
console:
	@scripts/node-env.sh console
	node console/build.mjs

bench: build
	@scripts/install.sh bench
	@bin/snapd setup >&2
	go run ./bench $(ARGS)

# VERSION=v1.2.3 names the release, and ARCHES=amd64 builds one archive.
dist:
	@scripts/install.sh go
	scripts/dist.sh $(ARCHES)

check-dist: dist
	@scripts/install.sh demo
	scripts/check-dist.sh

clean:
	rm -rf bin dist

include mk/test.mk
-include deploy/deploy.mk
