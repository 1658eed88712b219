package stress

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/workspace/vfs"
)

// meteredFile is "file" in the workspace "w", on a store that counts.
type meteredFile struct {
	*vfs.FS
	t       *testing.T
	real    *testenv.Memory
	counter *objstore.Counter
	ino     uint64
	model   node
	random  *rand.ChaCha8
}

func newMeteredFile(t *testing.T) *meteredFile {
	m := &meteredFile{t: t, real: testenv.NewMemory(), random: rand.NewChaCha8([32]byte{})}
	m.counter = objstore.Count(m.real)
	s := process(t, m.counter, t.TempDir())
	m.model.data = fill(t, (*fs.Store)(s), "w")
	m.FS, m.ino = openFile(t, s)
	return m
}

func (m *meteredFile) noise(size int) []byte {
	b := make([]byte, size)
	_, _ = m.random.Read(b) // never fails
	return b
}

func (m *meteredFile) write(offset int, data []byte) {
	m.model.write(offset, data)
	_, err := m.Write(m.t.Context(), m.ino, uint64(offset), data, 0)
	must(m.t, err)
}

// uploadOf returns the bytes that work uploads, up to the commit of all of it.
func (m *meteredFile) uploadOf(work func()) int64 {
	must(m.t, m.Writer().Commit(m.t.Context()))
	before := m.counter.Stats()
	work()
	must(m.t, m.Writer().Commit(m.t.Context()))
	expectFile(m.t, m.real, "w", m.model.data)
	return m.counter.Stats().Sub(before).BytesUp
}

// Each round has about one write for each chunk. Since a chunk keeps all its changed pages in one
// blob, later rounds cost more, until it is stored whole again.
func TestRandomWritesUploadLittleMoreThanTheirPages(t *testing.T) {
	const chunks = 32
	m, d := newMeteredFile(t), newDice(1, 1)
	for n := range chunks {
		m.write(n*volume.ChunkSize, m.noise(volume.ChunkSize))
	}
	for _, c := range []struct{ rounds, factor int64 }{{2, 2}, {30, 8}} {
		upload := m.uploadOf(func() {
			for range c.rounds {
				for range chunks {
					m.write(d.n(len(m.model.data)/volume.PageSize)*volume.PageSize, m.noise(volume.PageSize))
				}
				must(t, m.Writer().Commit(t.Context()))
			}
		})
		written := c.rounds * chunks * volume.PageSize
		if t.Logf("%d rounds upload %.2f times what they write", c.rounds, float64(upload)/float64(written)); upload > c.factor*written {
			t.Errorf("that is more than %d times", c.factor)
		}
	}
}

// As SQLite does in WAL mode, each commit appends two pages that have changed a little, each after a header.
func TestDatabaseCommitsUploadLittle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const commits = 200
		m := newMeteredFile(t)
		pages := [][]byte{m.noise(volume.PageSize), m.noise(volume.PageSize)}
		upload := m.uploadOf(func() {
			for n := range commits {
				for _, page := range pages {
					copy(page[n%20*200:], m.noise(200))
					m.write(len(m.model.data), m.noise(24))
					m.write(len(m.model.data), page)
				}
				must(t, m.Fsync(t.Context()))
				synctest.Wait()
			}
		})
		if upload > commits*24<<10 {
			t.Errorf("a commit uploads %d bytes", upload/commits)
		}
	})
}
