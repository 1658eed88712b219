# The tests and the linters. The Makefile includes this.
PKGS ?= ./...
# Tests start MinIO, mounts and VMs, so two packages at a time fill two cores.
# The last package is alone, and needs a third test for the time that two wait.
# Vetting is left to lint, since it goes through every dependency again.
TESTFLAGS ?= -p 2 -parallel 3 -vet=off -timeout 30m
PYTESTFLAGS ?= -q --durations=5

.PHONY: test test-tools test-go test-python race lint

# The two suites run side by side; each prints when it has ended.
test:
	@$(MAKE) --no-print-directory --keep-going --jobs=2 --output-sync=target test-go test-python

# Go compiles while the packages are installed. That includes the tests, which the
# linter and go test would otherwise both compile, side by side.
test-tools:
	@scripts/install.sh go
	@GOGC=400 go list -e -export -test $(PKGS) ./cmd/... >/dev/null & scripts/install.sh test; status=$$?; wait; exit $$status
	go run -ldflags=-s ./cmd/snapd setup

test-go: test-tools
	go test $(TESTFLAGS) $(PKGS)

# Without bytecode, each process of the suite would compile the clients again.
test-python: test-tools
	@scripts/python-env.sh
	cd sdk/python && PYTHONDONTWRITEBYTECODE= ../../.tools/python-env/bin/python -m pytest $(PYTESTFLAGS)

# The race detector needs a C compiler, and compiles everything again.
race: test-tools
	CGO_ENABLED=1 go test -race -timeout 30m -run TestTenSandboxes ./cmd/snapd

lint:
	@scripts/install.sh go lint
	@scripts/lint.sh $(PKGS)
