package testenv

import (
	"errors"
	"os"
	"strconv"
	"testing"
)

// The tests run at three levels, and a test's needs decide its level:
//
//	make test-short   go test -short             no VM, mount or MinIO
//	make test         go test                    also each feature once on the real thing
//	make test-long    WSFS_TEST_LONG=1 go test   also what is marked with Long or Scale
//
// Under -short, RequireVM, RequireMount and the functions that start MinIO skip
// the test that calls them.

// IsLong reports whether the long tests are to run.
func IsLong() bool { return isSet("WSFS_TEST_LONG") }

// InCI reports whether the variable CI is set. There, a missing tool or privilege
// fails a test that would otherwise be skipped.
func InCI() bool { return isSet("CI") }

func isSet(variable string) bool {
	value := os.Getenv(variable)
	return value != "" && value != "0" && value != "false"
}

// Long skips a test except in make test-long. It is for soaks, old releases, and
// costly variations of a feature that another test runs.
func Long(t testing.TB) {
	t.Helper()
	if !IsLong() {
		t.Skip("runs only in make test-long")
	}
}

// Scale returns long in make test-long, and otherwise usual. It is for numbers of
// cycles and seeds, and for sizes.
func Scale[T any](usual, long T) T {
	if IsLong() {
		return long
	}
	return usual
}

// Setting returns the number in an environment variable, or usual if that is not set.
func Setting(t testing.TB, variable string, usual int) int {
	t.Helper()
	if os.Getenv(variable) == "" {
		return usual
	}
	n, err := strconv.Atoi(os.Getenv(variable))
	if err != nil {
		t.Fatalf("%s: %v", variable, err)
	}
	return n
}

// Require ends the test if missing is not nil. The error says what this machine
// lacks. The test is skipped, or in CI failed.
func Require(t testing.TB, missing error) {
	t.Helper()
	if missing == nil {
		return
	}
	if InCI() {
		t.Fatal("required in CI: ", missing)
	}
	t.Skip(missing)
}

// RequireRoot is Require for root's privileges.
func RequireRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		Require(t, errors.New("this test needs root"))
	}
}

// RequireVM is for a test that runs QEMU or reads the guest's kernel, as every
// `snapd serve` does.
func RequireVM(t testing.TB) {
	t.Helper()
	skipIfShort(t, "a VM")
	Tool(t, "qemu-system-x86_64")
}

// RequireMount is for a test that mounts a FUSE filesystem.
func RequireMount(t testing.TB) {
	t.Helper()
	skipIfShort(t, "a mount")
	_, err := os.Stat("/dev/fuse")
	Require(t, err)
}

func skipIfShort(t testing.TB, need string) {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves out the tests that need " + need)
	}
}
