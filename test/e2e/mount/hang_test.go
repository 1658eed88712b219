package mount_test

import (
	"strings"
	"testing"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

func TestStatusShowsAStoreThatHangs(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	s.proxy.Set(testenv.Fault{Latency: hosts.Deadline})
	defer s.proxy.Set()
	writeFile(t, m.Path("file"), noise(1, kib))
	testenv.Eventually(t, "status to show it", func() bool { return strings.Contains(s.Run("status", m.Dir), "has not answered") })

	// By name too, which must not itself wait for the store.
	var status fs.Status
	s.JSON(&status, "status", workspace)
	wantText(t, status.LastError, "has not answered")
}
