# Targets install what they lack (see scripts/install.sh); what does not come
# from apt goes into .tools/.
export PATH := $(CURDIR)/.tools/bin:$(PATH)
# One setting for programs, tests and linters lets them share what Go compiles.
export CGO_ENABLED ?= 0

.PHONY: build demo bench clean

build:
	@scripts/install.sh go
	go build -o bin/ ./cmd/wsfs ./cmd/snapd
	CGO_ENABLED=0 go build -ldflags=-s -o bin/ ./cmd/snapd-guest

demo: build
	@scripts/install.sh demo
	bin/snapd setup
	bin/snapd demo

bench: build
	@scripts/install.sh bench
	@bin/snapd setup >&2
	go run ./bench $(ARGS)

clean:
	rm -rf bin dist

include mk/test.mk
-include deploy/deploy.mk
