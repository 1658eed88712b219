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

func TestStatusShowsABucketThatHangs(t *testing.T) {
	t.Parallel()
	s := newBucketSite(t)
	s.proxy.Set(testenv.Fault{Down: true})
	defer s.proxy.Set()
	done := start(t, s.Program("ls", s.m.Dir))
	testenv.Eventually(t, "status to show it", func() bool { return strings.Contains(s.Run("status", s.m.Dir), "has not answered") })
	wantText(t, s.status(s.m).Requests.Overdue, "has not answered")

	s.proxy.Set()
	<-done
	if problems := s.problems(); problems != "" {
		t.Errorf("after the bucket has answered: %s", problems)
	}
}
