# The tests and the linters. The Makefile includes this.
#
#   make test-short   all that needs no VM, mount or MinIO
#   make test         that, the race detector on the engine, and each feature once on the real thing
#   make test-long    everything: also soaks, many cycles, old releases and the release archives
#
# internal/testenv/levels.go decides which Go tests run at each level, and
# sdk/python/tests/conftest.py which Python tests.

# The slowest packages come first, so that the others run beside them.
PKGS ?= ./test/e2e/snapd ./test/e2e/mount ./test/e2e/wsfs ./sandbox ./test/stress ./tarutil ./snapshot ./...
# Many tests wait for a time-out, so it takes three packages at a time, and three
# tests of each, to keep two cores busy.
# `make lint` has the checks of go vet, which would go through every dependency again here.
TESTFLAGS ?= -p 3 -parallel 3 -vet=off -timeout 2h
PYTESTFLAGS ?= -q --durations=5

# Runs targets two at a time, also after one has failed. Each prints when it has ended.
side_by_side = $(MAKE) --no-print-directory --keep-going --jobs=2 --output-sync=target
# Without bytecode, each process of the suite would compile the tested clients again.
pytest = cd sdk/python && PYTHONDONTWRITEBYTECODE= ../../.tools/python-env/bin/python -m pytest $(PYTESTFLAGS)

.PHONY: test-short test-short-go test-short-python test test-long test-tools test-go test-python test-race test-engine test-console lint python-env

# Tests start thousands of short-lived programs, which need hardly collect garbage.
test-short test-go test-python test-race test-engine: export GOGC ?= 400

test-short:
	@scripts/install.sh go test-short
	@$(side_by_side) test-short-go test-short-python test-console

test-short-go:
	go test -short -p 4 -parallel 4 -vet=off $(PKGS)

test-short-python:
	@scripts/python-env.sh
	$(pytest) --short

# To save time, `make test` runs the tests of these packages only under the race detector, and so with
# -short. test-engine then runs what that leaves out of ./sandbox. `make test-long` runs all in both ways.
# ONCE=1 tells test-go and test-race to share the packages out in this way.
race_only = ^wsfs/(sandbox(/build|/internal/.*)?|internal/server/(api|e2b|repl))$$

test:
	@$(side_by_side) test-go test-python test-race test-console $(if $(WSFS_TEST_LONG),,test-engine ONCE=1)

# A long Go test takes httpx from it.
python-env: test-tools
	@scripts/python-env.sh

test-long: export WSFS_TEST_LONG = 1
test-long: python-env test
	CGO_ENABLED=1 go test -race $(TESTFLAGS) -run TestTenSandboxes ./cmd/snapd
	@$(MAKE) --no-print-directory check-dist

# Go compiles while the packages are installed. That includes the tests, which the
# linter and go test would otherwise both compile, side by side.
test-tools:
	@scripts/install.sh go
	@GOGC=400 go list -e -export -test $(PKGS) ./cmd/... >/dev/null & scripts/install.sh test; status=$$?; wait; exit $$status
	go run -buildvcs=false -ldflags=-s ./cmd/snapd setup

test-go: test-tools
	go test $(TESTFLAGS) $(if $(ONCE),$$(go list -e $(PKGS) | grep -Ev '$(race_only)'),$(PKGS))

test-engine: test-tools
	go test $(TESTFLAGS) -run 'TestSimulation$$|RealVM' ./sandbox

test-python: test-tools
	@scripts/python-env.sh
	@[ -z "$$WSFS_TEST_LONG" ] || scripts/python-env.sh agents-e2b
	$(pytest)

# The race detector needs a C compiler, and compiles every dependency again.
# By default it also makes each process sleep for a second before it exits.
test-race: test-tools
	GORACE=atexit_sleep_ms=0 CGO_ENABLED=1 go test -race -short $(TESTFLAGS) \
		$$(go list -e ./sandbox/... ./internal/server/... $(if $(ONCE),| grep -E '$(race_only)'))

# The console's own functions. A Go test drives it in a browser.
test-console:
	@scripts/node-env.sh console
	npm --prefix console --no-update-notifier --silent test

lint:
	@scripts/install.sh go lint
	@scripts/lint.sh $(PKGS)
