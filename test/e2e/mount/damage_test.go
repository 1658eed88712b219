package mount_test

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"wsfs/internal/testenv"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sys/unix"
)

func TestDamagedCacheIsReadAgain(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.Mount(workspace)
	data := noise(1, 6*mib)
	writeFile(t, m.Path("file"), data)
	m = s.move(m)
	for name, damage := range map[string]func([]byte) []byte{
		"scrambled": func(b []byte) []byte { return noise(2, len(b)) },
		"cut":       func(b []byte) []byte { return b[:len(b)/2] },
	} {
		wantFile(t, m.Path("file"), data)
		m.Unmount()
		cached, _ := filepath.Glob(filepath.Join(s.StateDir, "cache", "*"))
		if len(cached) == 0 {
			t.Fatalf("there is no cached file to be %s", name)
		}
		for _, path := range cached {
			block, err := os.ReadFile(path)
			must(t, err)
			writeFile(t, path, damage(block))
		}
		m = s.Mount(workspace)
	}
	wantFile(t, m.Path("file"), data)
}

// packWith returns the key and the bytes of the pack that holds sample.
func (s *site) packWith(sample []byte) (key string, pack []byte) {
	s.t.Helper()
	packs, _ := s.packs()
	for _, info := range packs {
		object, err := s.env.Client.GetObject(s.t.Context(), s.env.Bucket, info.Key, minio.GetObjectOptions{})
		must(s.t, err)
		pack, err := io.ReadAll(object)
		must(s.t, err)
		must(s.t, object.Close())
		if bytes.Contains(pack, sample) {
			return info.Key, pack
		}
	}
	s.t.Fatal("no pack holds the sample")
	return "", nil
}

func TestDamagedChunkInTheStore(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	data := noise(1, mib)
	s.Shell(m.Dir, "mkdir -p deep/down; touch deep/filler-{1..3000}")
	writeFile(t, m.Path("deep/down/victim"), data)
	writeFile(t, m.Path("sound"), noise(2, mib))
	m.Unmount()
	s.damage(data[500*kib:][:32])

	// The first host has a sound copy in its cache, which must not fool fsck.
	s.Run("fsck")
	if r := s.Try("fsck", "--data"); r.Code != 1 || !strings.Contains(r.Stdout, "deep/down/victim") || strings.Contains(r.Stdout, "sound") {
		t.Errorf("fsck --data should name the one file: %s", r)
	}

	m = s.elsewhere().Mount(workspace)
	got, err := os.ReadFile(m.Path("deep/down/victim"))
	wantErrno(t, "read of a damaged file", err, unix.EIO)
	if !bytes.HasPrefix(data, got) {
		t.Error("the read returned wrong bytes")
	}
	testenv.Eventually(t, "the log to name the file", func() bool { return strings.Contains(m.Log(), "file=deep/down/victim") })
	wantFile(t, m.Path("sound"), noise(2, mib))

	writeFile(t, m.Path("deep/down/victim"), noise(3, mib))
	m.Unmount()
	s.fsck()
}

func TestMissingPack(t *testing.T) {
	t.Parallel()
	s := newProxiedSite(t)
	m := s.Mount(workspace)
	data := noise(1, mib)
	writeFile(t, m.Path("victim"), data)
	m = s.move(m)
	writeFile(t, m.Path("sound"), noise(2, mib)) // the tree moves to a later pack
	m.Unmount()
	key, _ := s.packWith(data[:32])
	must(t, s.env.Client.RemoveObject(t.Context(), s.env.Bucket, key, minio.RemoveObjectOptions{}))
	if r := s.Try("fsck"); r.Code != 1 || !strings.Contains(r.Stdout, "victim") || strings.Contains(r.Stdout, "sound") {
		t.Errorf("fsck should name the one file: %s", r)
	}
	m = s.elsewhere().Mount(workspace)
	_, err := os.ReadFile(m.Path("victim"))
	wantErrno(t, "read of a lost file", err, unix.EIO)
	must(t, os.Remove(m.Path("victim")))
	m.Unmount()
	s.fsck()
}
