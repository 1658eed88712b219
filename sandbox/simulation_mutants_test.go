package sandbox

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"wsfs/internal/testenv"
)

// simEdit replaces text that a source file has exactly once.
type simEdit struct{ file, old, new string }

// TestTheSimulationFindsFaults compiles the engine without a safeguard, and requires that the
// usual seeds then fail for the lack of it.
func TestTheSimulationFindsFaults(t *testing.T) {
	testenv.Long(t)
	const remaining = "func (c *Claim) Remaining() (left time.Duration, takenOver bool) {\n"
	for _, mutant := range []struct {
		name    string
		edits   []simEdit
		failure string // a regular expression
	}{{
		name: "the freeze waits for a write of the record",
		edits: []simEdit{
			{"internal/record/claim.go", remaining, remaining + "_ = c.writing.Acquire(context.Background(), 1)\ndefer c.writing.Release(1)\n"},
		},
		failure: string(brokeProgress),
	}, {
		name: "a change of state ignores a live lease",
		edits: []simEdit{
			{"lifecycle.go", "cmp.Or(l.records.HeldElsewhere(r), readErr)", "readErr"},
			{"lifecycle.go", "if r.Lease != nil {\n\t\treturn nil, l.records.Refuse(r)\n\t}\n", ""},
			{"internal/record/claim.go", "if r.Lease != nil {\n\t\treturn nil, s.Refuse(r)\n\t}\n", ""},
		},
		failure: string(brokeLease) + `: \w+ has taken sandboxes/`,
	}, {
		name:    "a checkpoint takes the workspace after its VM has run on",
		edits:   []simEdit{{"copy.go", ", Snapshot: manifest.PauseSnapshot()}", "}"}},
		failure: string(brokeInstant),
	}, {
		name:    "the journal of a disk that was left behind is not waited for",
		edits:   []simEdit{{"internal/saved/open.go", " || isTakeoverAt(old, left.Root)", ""}},
		failure: string(brokeLoss) + `: line \S+ is neither on the disk`,
	}} {
		t.Run(mutant.name, func(t *testing.T) {
			run := exec.CommandContext(t.Context(), "go", "test", "-vet=off", "-overlay", simOverlay(t, mutant.edits), "-run", "^TestSimulation$", ".")
			run.Env = append(os.Environ(), "WSFS_SEED=", "WSFS_RUNS=")
			output, err := run.CombinedOutput()
			found := regexp.MustCompile(`seed \d+: ` + mutant.failure + `.*`).Find(output)
			if err == nil || found == nil {
				t.Fatalf("the simulation was to fail with %q, and ended with %v:\n%s", mutant.failure, err, output)
			}
			t.Logf("%s", found)
		})
	}
}

// simOverlay makes edited copies of source files, and returns a file for `go test -overlay`.
func simOverlay(t *testing.T, edits []simEdit) string {
	dir, copies := t.TempDir(), map[string]string{}
	write := func(name string, data []byte) string {
		path := filepath.Join(dir, strings.ReplaceAll(name, "/", "-"))
		if err := os.WriteFile(path, data, 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	for _, edit := range edits {
		source := edit.file
		if edited, ok := copies[edit.file]; ok {
			source = edited
		}
		text, err := os.ReadFile(source)
		if err != nil {
			t.Fatal(err)
		}
		if n := strings.Count(string(text), edit.old); n != 1 {
			t.Fatalf("%s has %q %d times; change this test to take the same safeguard out", edit.file, edit.old, n)
		}
		copies[edit.file] = write(edit.file, []byte(strings.Replace(string(text), edit.old, edit.new, 1)))
	}
	overlay, err := json.Marshal(map[string]any{"Replace": copies})
	if err != nil {
		t.Fatal(err)
	}
	return write("overlay.json", overlay)
}
