package mount_test

import (
	"testing"

	"wsfs/internal/testenv"
)

func TestFsyncWaitsForASlowLink(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace, "--sync-timeout=1500ms")
	s.proxy.Set(testenv.Fault{BytesPerSecond: mib})
	data := noise(1, 3*mib)
	writeFile(t, m.Path("file"), data)
	must(t, fsync(m.Path("file")))
	s.proxy.Set()
	s.wantStored("file", data)
}
