package mount_test

import (
	"bytes"
	"syscall"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/testenv/hosts"
)

// damage flips a bit of sample where the store has it.
func (s *site) damage(sample []byte) {
	s.t.Helper()
	key, pack := s.packWith(sample)
	pack[bytes.Index(pack, sample)] ^= 1
	_, err := s.env.Client.PutObject(s.t.Context(), s.env.Bucket, key, bytes.NewReader(pack), int64(len(pack)), minio.PutObjectOptions{})
	must(s.t, err)
}

// loseAWrite writes to part of a damaged chunk, on a host that has not cached it.
func (s *site) loseAWrite() (*hosts.Host, *hosts.Mount) {
	t := s.t
	m := s.Mount(workspace)
	data := noise(1, mib)
	writeFile(t, m.Path("victim"), data)
	m.Unmount()
	s.damage(data[500*kib:][:32])

	h := s.elsewhere()
	m = h.Mount(workspace)
	h.Shell(m.Dir, "printf new | dd of=victim bs=1K seek=500 conv=notrunc")
	return h, m
}

func TestCommandsReportALostWrite(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	h, m := s.loseAWrite()
	wantText(t, wantFailure(t, h, "damaged", "snapshot", workspace, "one").Message, "was made", "a write is lost")
	h.Run("snapshot", workspace, "two")
	wantText(t, wantFailure(t, h, "damaged", "unmount", m.Dir).Message, "a write is lost")
	wantMounted(t, m.Dir, false)
	s.Mount(workspace).Unmount()
}

func TestLostWriteOutlastsAnUnmountThatCannotReportIt(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*hosts.Host, *hosts.Mount){
		"umount":  func(h *hosts.Host, m *hosts.Mount) { h.Shell("/", "umount "+m.Dir) },
		"SIGTERM": func(_ *hosts.Host, m *hosts.Mount) { m.Signal(syscall.SIGTERM) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h, m := newProxiedSite(t).loseAWrite()
			end(h, m)
			m.Wait()
			wantText(t, wantFailure(t, h, "damaged", "unmount", h.Mount(workspace).Dir).Message, "a write is lost")
			h.Mount(workspace).Unmount()
		})
	}
}
