package microsandbox

import "testing"

func TestOnlyADrawnNameIsUnnamed(t *testing.T) {
	for name, want := range map[string]bool{"sandbox-3f9c01aa": true, "sandbox-20260301": false, "sandbox-00000001": false, "box": false} {
		var r Request
		if r.Sandbox = name; r.Unnamed() != want {
			t.Errorf("%s: got %t", name, !want)
		}
	}
}
