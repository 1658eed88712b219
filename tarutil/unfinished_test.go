package tarutil

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"

	"wsfs/internal/base/atomicfile"
	ar "wsfs/internal/testenv/archives"
)

// killer is a context that ends the goroutine of a hydrate at its nth look, so
// that it rolls nothing back, as after kill -9.
type killer struct {
	context.Context
	left int
}

func (k *killer) Err() error {
	if k.left--; k.left < 0 {
		runtime.Goexit()
	}
	return nil
}

// killedAfter reports whether the hydrate had more steps than that.
func killedAfter(t *testing.T, steps int, archive []byte, dir string, merge bool) bool {
	killed, done := true, make(chan struct{})
	go func() {
		defer close(done)
		if _, err := ExtractDir(&killer{context.Background(), steps}, bytes.NewReader(archive), dir, ExtractOptions{Merge: merge}); err != nil {
			t.Error(err)
		}
		killed = false
	}()
	<-done
	return killed
}

func TestPersistAfterAKilledHydrate(t *testing.T) {
	t.Parallel()
	archive := ar.Tar(ar.File("a", "new"), ar.File("b", "new"), ar.File("d/c", "new"))
	const before, after = "./ a=old b=old", "./ a=new b=new d/ d/c=new"
	for _, merge := range []bool{false, true} {
		leftOut, refused := 0, 0
		for steps := 0; ; steps++ {
			dir := tree(t, "printf old > a; printf old > b")
			if !killedAfter(t, steps, archive, dir, merge) {
				break
			}
			var buf bytes.Buffer
			s, err := ArchiveDir(t.Context(), &buf, dir, WriteOptions{})
			midway := err != nil && strings.Contains(err.Error(), "partly old and partly new")
			if midway {
				refused++
			} else {
				must(t, err)
				got, _ := listing(t, buf.Bytes(), ReadOptions{})
				wantEqual(t, fmt.Sprint("the archive after ", steps, " steps"), got, before)
				leftOut += int(s.LeftOut.Count)
			}

			// A merge cannot know that it repeats the one that was killed.
			s, err = extract(t, archive, dir, merge)
			must(t, err)
			if merge && midway {
				marker := s.Changed.First[0].Path
				sh(t, dir, "rm -r "+marker+" "+strings.TrimSuffix(marker, swapSuffix))
			}
			again, _ := persist(t, dir, WriteOptions{KeepUnfinished: true})
			got, _ := listing(t, again, ReadOptions{})
			wantEqual(t, "after another hydrate", got, after)
		}
		if leftOut == 0 || refused == 0 {
			t.Errorf("merge %v: %d persists left something out, and %d failed", merge, leftOut, refused)
		}
	}
}

func TestMovedFilesOutliveALaterHydrateThatKeepsTheTree(t *testing.T) {
	t.Parallel()
	const moved = stagePrefix + "AAAAAAAAAA/old"
	dir := tree(t, "mkdir -p "+moved+"; echo only copy > "+moved+"/0")
	_, err := extract(t, ar.Tar(), dir, false)
	wantRefusal(t, err, "", "--allow-empty")
	_, err = extract(t, ar.Tar(ar.File("f", "")), dir, true)
	must(t, err)
	wantEqual(t, "content", readFile(t, dir+"/"+moved+"/0"), "only copy\n")
}

func TestTemporaryFilesAreLeftOut(t *testing.T) {
	t.Parallel()
	temporary := ".snapd-part-2222222222.txt " + atomicfile.TempName() + " .wsfs-part-0123456789abcdef .wsfs-partial-ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	src := tree(t, "touch .wsfs-hydrate-notes "+temporary)
	archive, s := persist(t, src, WriteOptions{})
	got, _ := listing(t, archive, ReadOptions{})
	wantEqual(t, "entries", got, "./ .wsfs-hydrate-notes=")
	wantEqual(t, "left out", paths(s.LeftOut), temporary)

	_, s = persist(t, src, WriteOptions{KeepUnfinished: true})
	wantEqual(t, "files kept on request", s.Files, 5)
	s, err := Pack(t.Context(), io.Discard, src, ".")
	must(t, err)
	wantEqual(t, "files in a copy", s.Files, 5)
}

func TestExcludesCannotHideAKilledHydrate(t *testing.T) {
	t.Parallel()
	const marker = stagePrefix + "AAAAAAAAAA" + swapSuffix
	src := tree(t, "mkdir d; touch d/"+marker)
	for _, opts := range []WriteOptions{{Exclude: []string{".*"}}, {Skip: []string{"d/" + marker}}} {
		_, err := ArchiveDir(t.Context(), io.Discard, src, opts)
		wantRefusal(t, err, "d/"+marker, "partly old and partly new")
	}
	// If the whole directory is excluded, none of the mixed tree is archived.
	persist(t, src, WriteOptions{Exclude: []string{"d"}})
}
