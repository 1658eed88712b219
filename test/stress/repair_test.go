package stress

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"testing"

	"wsfs/fs"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
	"wsfs/snapshot"
)

func TestHydrateRepairsDamageThatWasFound(t *testing.T) {
	for name, find := range map[string]func(*testing.T, *fs.Store) bool{
		"by a read": func(t *testing.T, s *fs.Store) bool {
			return errors.Is(snapshot.ReadFile(deadline(t), s, "w", "file", io.Discard), fs.ErrDamaged)
		},
		"by fsck": func(t *testing.T, s *fs.Store) bool {
			result, err := snapshot.Check(deadline(t), s, snapshot.CheckOptions{Data: true})
			return err == nil && result.Damaged > 0
		},
	} {
		t.Run(name, func(t *testing.T) {
			real, ctx := testenv.NewMemory(), deadline(t)
			content := fill(t, (*fs.Store)(process(t, real, t.TempDir())), "w")
			packs, err := real.List(ctx, "ns/default/packs/")
			must(t, err)
			for _, info := range packs {
				data, _, err := real.Get(ctx, info.Key, objstore.Range{})
				if must(t, err); bytes.Contains(data, content[:32]) {
					data[bytes.Index(data, content[:32])]++
					_, err = real.Put(ctx, info.Key, data, objstore.Condition{})
					must(t, err)
				}
			}
			stateDir := t.TempDir()
			if !find(t, (*fs.Store)(process(t, real, stateDir))) {
				t.Fatal("no damage was found")
			}

			var archive bytes.Buffer
			w := tar.NewWriter(&archive)
			must(t, w.WriteHeader(&tar.Header{Name: "file", Mode: 0o644, Size: int64(len(content))}))
			_, err = w.Write(content)
			must(t, errors.Join(err, w.Close()))
			_, err = snapshot.Hydrate(ctx, (*fs.Store)(process(t, real, stateDir)), "w", &archive, snapshot.HydrateOptions{})
			must(t, err)
			expectFile(t, real, "w", content)
		})
	}
}

func TestStrandedJournalIsNamed(t *testing.T) {
	real, ctx := testenv.NewMemory(), deadline(t)
	s := process(t, real, t.TempDir())
	fill(t, (*fs.Store)(s), "w")
	f, ino := openFile(t, s)
	_, err := f.Write(ctx, ino, 0, []byte("only here"), 0)
	must(t, err)
	f.Writer().Abandon()
	w, err := process(t, real, t.TempDir()).Open(ctx, "w", volume.Options{TakeOver: true})
	must(t, err)
	must(t, w.Delete(ctx))

	result, err := snapshot.Check(ctx, (*fs.Store)(s), snapshot.CheckOptions{})
	if must(t, err); len(result.Stranded) != 1 {
		t.Fatalf("fsck: %+v", result)
	}
	if files, err := os.ReadDir(result.Stranded[0]); len(files) == 0 {
		t.Errorf("%s holds no journal: %v", result.Stranded[0], err)
	}
}
