package transfer

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/klauspost/compress/zstd"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
)

func FuzzRecord(f *testing.F) {
	f.Add(slices.Concat((&pair{"a", "etag", 1, vfs.Digest{1}}).encode(), (&pair{key: "b"}).encode()))
	f.Add([]byte{0xff, 0xff, 0xff, 0xff, 0x7f})
	encoder, _ := zstd.NewWriter(nil, zstd.WithWindowSize(recordWindow))
	f.Fuzz(func(t *testing.T, plain []byte) {
		head := append([]byte(recordMagic), recordVersion)
		for _, data := range [][]byte{encoder.EncodeAll(plain, bytes.Clone(head)), append(head, plain...)} {
			var last *pair
			for c := newCursor(data); c.next != nil; c.advance() {
				if last != nil && c.next.key <= last.key {
					t.Fatalf("%q follows %q", c.next.key, last.key)
				}
				last = c.next
			}
		}
	})
}

func TestSweepDeletesOnlyTheRecordsOfDeletedWorkspaces(t *testing.T) {
	ctx := t.Context()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	s, err := volume.OpenStore(ctx, volume.Config{Store: objstore.Config{URL: t.TempDir()}, StateDir: t.TempDir()})
	must(err)
	defer s.Close()
	var want string
	for _, name := range []string{"gone", "stays"} {
		w, err := s.Open(ctx, name, volume.Options{Create: true})
		must(err)
		point, err := s.Resolve(ctx, volume.Spec{Workspace: name})
		must(err)
		r := &record{store: s, name: "r"}
		r.set("key", &pair{})
		r.save(ctx, func(context.Context) (volume.Token, error) { return point.Workspace, nil })
		if want = r.key(point.Workspace); name == "gone" {
			must(w.Delete(ctx))
		} else {
			must(w.Close(ctx))
		}
	}
	must(Sweep(ctx, s))
	left, err := s.Objects().List(ctx, s.Key(recordsPrefix))
	if must(err); len(left) != 1 || left[0].Key != want {
		t.Fatalf("left %v, want %s", left, want)
	}
}
