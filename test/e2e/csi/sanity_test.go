//go:build sanity

package csi_test

import (
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"wsfs/internal/testenv"
)

// csi-sanity is the Kubernetes project's suite for drivers. It takes long to build,
// so only `make csi-sanity` runs it.
func TestSanity(t *testing.T) {
	node := newNode(t, testenv.MinIO(t))
	r := node.Finish(node.Program("go", "-C", filepath.Join(must(testenv.Root()), "deploy", "testdata", "upstream"), "tool", "csi-sanity",
		"--csi.endpoint", node.socket, "--csi.stagingdir", filepath.Join(node.dir, "staging"), "--csi.mountdir", filepath.Join(node.dir, "pod"),
		"--ginkgo.no-color", "--ginkgo.seed", "1"))
	counts := regexp.MustCompile(`(\d+) Passed \| 0 Failed.*`).FindStringSubmatch(r.Stdout)
	// It skips what the driver does not say that it can do.
	if r.Code != 0 || counts == nil || must(strconv.Atoi(counts[1])) < 60 {
		t.Fatal(r)
	}
	t.Log(counts[0])
}
