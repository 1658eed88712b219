package mount_test

import (
	"bytes"
	"testing"

	"github.com/minio/minio-go/v7"
)

// damage flips a bit of sample where the store has it.
func (s *site) damage(sample []byte) {
	s.t.Helper()
	key, pack := s.packWith(sample)
	pack[bytes.Index(pack, sample)] ^= 1
	_, err := s.env.Client.PutObject(s.t.Context(), s.env.Bucket, key, bytes.NewReader(pack), int64(len(pack)), minio.PutObjectOptions{})
	must(s.t, err)
}

func TestCommandsReportALostWrite(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	data := noise(1, mib)
	writeFile(t, m.Path("victim"), data)
	m.Unmount()
	s.damage(data[500*kib:][:32])

	h := s.elsewhere()
	m = h.Mount(workspace)
	h.Shell(m.Dir, "printf new | dd of=victim bs=1K seek=500 conv=notrunc")
	wantText(t, wantFailure(t, h, "damaged", "snapshot", workspace, "one").Message, "was made", "a write is lost")
	h.Run("snapshot", workspace, "two")
	wantText(t, wantFailure(t, h, "damaged", "unmount", m.Dir).Message, "a write is lost")
	wantMounted(t, m.Dir, false)
	s.Mount(workspace).Unmount()
}
