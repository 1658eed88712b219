package csi

import (
	"bytes"
	"context"
	"path/filepath"
	"testing"
	"time"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/archives"
	"wsfs/snapshot"
)

func TestControllerCollectsWhileNothingIsMounted(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	s, err := volume.NewStore(testenv.NewMemory(), "id", volume.Config{StateDir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	if _, err = snapshot.Hydrate(ctx, (*fs.Store)(s), "w", bytes.NewReader(archives.Tar(archives.File("f", "text"))), snapshot.HydrateOptions{}); err == nil {
		err = s.Remove(ctx, "w")
	}
	if err != nil {
		t.Fatal(err)
	}
	served := make(chan error, 1)
	opts := Options{Socket: filepath.Join(s.Config().StateDir, "s"), GCEvery: 20 * time.Millisecond}
	go func() { served <- Serve(ctx, s, opts) }()
	testenv.Eventually(t, "the packs to go", func() bool {
		packs, err := s.Packs().List(ctx)
		return err == nil && len(packs) == 0
	})
	stop()
	if err := <-served; err != nil {
		t.Error(err)
	}
}
