package bucketfs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"wsfs/internal/testenv"
)

// writer is a file that a kernel has open for writing.
type writer struct {
	*kernel
	node, handle uint32
}

func (k *kernel) overwrite(name string) writer {
	k.t.Helper()
	node := k.find(1, name)
	return writer{k, node, order.Uint32(k.must(opOpen, node, words(syscall.O_WRONLY|syscall.O_TRUNC, 0)))}
}

func (k *kernel) begin(name string) writer {
	k.t.Helper()
	node, handle := k.createFile(1, name)
	return writer{k, node, handle}
}

func (w writer) write(offset uint32, data string) writer {
	w.t.Helper()
	w.must(opWrite, w.node, transfer(w.handle, offset, uint32(len(data))), []byte(data))
	return w
}

func (w writer) close() syscall.Errno {
	w.t.Helper()
	_, errno := w.send(opFlush, w.node, words(w.handle, 0, 0, 0, 0, 0))
	w.must(opRelease, w.node, words(w.handle, 0, 0, 0, 0, 0))
	return errno
}

// summary gives a list without its bucket and its random parts.
func summary(kept []Kept) string {
	return regexp.MustCompile(`s3://[^/]+/store/|-[a-z2-7]{8}\b`).ReplaceAllString(fmt.Sprint(names(kept)), "")
}

func names(kept []Kept) (all []string) {
	for _, k := range kept {
		all = append(all, k.Object+">"+k.As)
	}
	return all
}

// halfDone returns a kernel with files in every state that a kill can find them in.
func halfDone(t *testing.T) (*kernel, outsider) {
	o := outsider{t, testenv.S3(t)}
	for _, name := range []string{"closed", "contested", "half", "truncated"} {
		o.put(name, "good")
	}
	k := newKernel(t, options(t, o.env.Config))
	k.overwrite("half").write(0, "ha")
	k.overwrite("truncated")
	k.begin("new").write(0, "ne")
	closed := []writer{k.overwrite("closed").write(0, "whole"), k.overwrite("contested").write(0, "ours")}
	k.update(func() {
		for _, w := range closed { // as after a close whose upload failed
			k.handles.close(uint64(w.handle))
		}
	})
	o.put("contested", "theirs")
	return k, o
}

func copySpool(t *testing.T, opts Options) Options {
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS(opts.Dir)))
	opts.Dir = dir
	return opts
}

func TestRescue(t *testing.T) {
	k, o := halfDone(t)
	state, _, err := k.Save()
	check(t, err)
	var first []Kept
	for range 2 {
		c, err := Resume(t.Context(), copySpool(t, k.opts), state)
		check(t, err)
		defer c.Close()
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := c.Rescue(ended); !errors.Is(err, context.Canceled) || !strings.Contains(err.Error(), "/half") || !strings.Contains(err.Error(), "/closed") {
			t.Errorf("a Rescue that stores nothing: %v", err)
		}
		for range 2 {
			kept, err := c.Rescue(t.Context())
			check(t, err)
			if first == nil {
				first = kept
			} else if !slices.Equal(kept, first) {
				t.Errorf("a repeat gives %v, not %v", kept, first)
			}
			expect(t, "the list", summary(kept), "[contested>contested.conflict half>half.partial new>new.partial]")
			expect(t, "the bucket", o.objects(), "closed=whole contested=theirs contested.conflict=ours half=good half.partial=ha new.partial=ne truncated=good")
		}
		left, err := os.ReadDir(c.opts.Dir)
		check(t, err)
		expect(t, "files left in the spool", len(left), 0)
	}
}

func TestRescueSpool(t *testing.T) {
	k, o := halfDone(t)
	k.Close()
	torn := filepath.Join(k.opts.Dir, "TORN")
	for path, content := range map[string]string{filepath.Join(k.opts.Dir, logName): "\x00\x00", torn: "data", torn + urlSuffix: ""} {
		check(t, os.WriteFile(path, []byte(content), 0o600))
	}
	for range 2 {
		opts := copySpool(t, k.opts)
		kept, err := RescueSpool(t.Context(), opts)
		if err == nil || !strings.Contains(err.Error(), "TORN is not stored") {
			t.Errorf("a spool file whose URL file is torn: %v", err)
		}
		expect(t, "the list", summary(kept), "[closed>closed.partial contested>contested.partial half>half.partial new>new.partial]")
		expect(t, "the bucket", o.objects(),
			"closed=good closed.partial=whole contested=theirs contested.partial=ours half=good half.partial=ha new.partial=ne truncated=good")
		expect(t, "spool files left", len(Leftovers(opts.Dir)), 1)
	}
}

func TestPartialCopyReplacesNothing(t *testing.T) {
	o := outsider{t, testenv.S3(t)}
	rescue := func() string {
		k := newKernel(t, options(t, o.env.Config))
		k.begin("a").write(0, "half")
		kept, err := k.Rescue(t.Context())
		check(t, err)
		return filepath.Base(kept[0].As)
	}
	taken := rescue()
	o.put(taken, "edited")
	if again := rescue(); again == taken || !strings.Contains(o.objects(), "=edited") || !strings.Contains(o.objects(), "=half") {
		t.Errorf("the copies are %s and %s, and the bucket has %s", taken, again, o.objects())
	}
}

func TestInterrupt(t *testing.T) {
	m := newMortal(t)
	for _, name := range []string{"half", "idle", "synced", "truncated"} {
		m.put(name, "good")
	}
	half, synced, truncated := m.overwrite("half").write(0, "ha"), m.overwrite("synced").write(0, "whole"), m.overwrite("truncated")
	idle := writer{m.kernel, m.find(1, "idle"), 0}
	idle.handle = order.Uint32(m.must(opOpen, idle.node, words(syscall.O_RDWR, 0)))
	m.Interrupt()

	m.dieOnce(afterWrite)
	m.refused(syscall.ESTALE, "closing a duplicate", opFlush, half.node, words(half.handle, 0, 0, 0, 0, 0))
	m.dieOnce(beforeReply)
	expect(t, "closing half a file", half.write(2, "l").close(), syscall.ESTALE)
	m.must(opFsync, synced.node, words(synced.handle, 0, 0, 0))
	for _, w := range []writer{synced, truncated, idle, m.begin("later").write(0, "whole")} {
		expect(t, "close", w.close(), 0)
	}
	expect(t, "closing a file that was opened again", m.overwrite("idle").write(0, "whole").close(), 0)
	for _, name := range []string{"half", "truncated"} {
		expect(t, "the size of "+name, order.Uint64(m.must(opLookup, 1, text(name))[48:]), uint64(len("good")))
	}
	kept, err := m.Rescue(t.Context())
	check(t, err)
	expect(t, "the list", summary(kept), "[half>half.partial]")
	expect(t, "the bucket", m.objects(), "half=good half.partial=hal idle=whole later=whole synced=whole truncated=good")
}

func TestAfterInterruptOnlyAWrittenFileReplacesItsObject(t *testing.T) {
	o := outsider{t, testenv.S3(t)}
	for _, name := range []string{"saved", "truncated", "emptied"} {
		o.put(name, "good")
	}
	k := newKernel(t, options(t, o.env.Config))
	k.Interrupt()
	expect(t, "closing a file that was only truncated", k.overwrite("truncated").close(), 0)
	expect(t, "closing what a handler of SIGTERM wrote", k.overwrite("saved").write(0, "whole").close(), 0)
	k.CancelInterrupt()
	expect(t, "closing a truncated file after CancelInterrupt", k.overwrite("emptied").close(), 0)
	expect(t, "the uploads", k.SyncClosed(t.Context()), nil)
	expect(t, "the bucket", o.objects(), "emptied= saved=whole truncated=good")
}
