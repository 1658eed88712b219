package testenv

import (
	"os"
	"os/exec"
	"strings"
	"testing"
)

// TestChildBuilds is run by the test below.
func TestChildBuilds(t *testing.T) {
	if os.Getenv(childVar) == "" {
		t.Skip("runs only as a child")
	}
	Binary(t, "snapd-guest")
}

func TestGoDoesNotCacheATestThatBuiltAProgram(t *testing.T) {
	Long(t) // it links this package's tests twice
	for range 2 {
		cmd := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-ldflags=-s", "-run=^TestChildBuilds$", ".")
		cmd.Env = append(os.Environ(), childVar+"=1")
		if out, err := cmd.CombinedOutput(); err != nil || strings.Contains(string(out), "(cached)") {
			t.Fatalf("got %v, want a new run that passes: %s", err, out)
		}
	}
}
