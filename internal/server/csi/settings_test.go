package csi

import (
	"strings"
	"testing"

	"wsfs/internal/storage/volume"
)

func FuzzWorkspaceFor(f *testing.F) {
	for _, name := range []string{"pvc-1", "", "_gc.lease", "a@b", "\xff", strings.Repeat("é", 200)} {
		f.Add(name, name+"/")
	}
	f.Fuzz(func(t *testing.T, a, b string) {
		workspace := workspaceFor(a)
		if err := volume.CheckName("workspace", workspace); err != nil {
			t.Error(err)
		}
		// A name may be the workspace of another. The record tells those apart.
		if a != b && a != workspaceFor(b) && b != workspace && workspaceFor(b) == workspace {
			t.Errorf("%q and %q both lead to %s", a, b, workspace)
		}
	})
}

// Whoever writes a PersistentVolume must not get to pass wsfs other flags.
func FuzzParseParameters(f *testing.F) {
	for _, pair := range [][2]string{{"owner", "1:2"}, {"quota", "1G"}, {"fsync", "local"}, {"follow", "true"}, {"take-over", "local"}, {"owner", "1:2 --take-over"}} {
		f.Add(pair[0], pair[1])
	}
	f.Fuzz(func(t *testing.T, key, value string) {
		ours, _ := parseParameters(map[string]string{key: value})
		if len(ours) > 0 && (key != "owner" && key != "quota" && key != "fsync" && key != "follow" || strings.ContainsAny(value, "-\x00")) {
			t.Errorf("%q=%q passes", key, value)
		}
	})
}
