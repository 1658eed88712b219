package bucketfs

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

func (k *kernel) halfWrite(dir uint32, name, content string) (node, handle uint32) {
	k.t.Helper()
	node, handle = k.createFile(dir, name)
	k.must(opWrite, node, transfer(handle, 0, uint32(len(content))), []byte(content))
	return node, handle
}

// handOver has a successor take over from a server that was closed.
func (k *kernel) handOver(opts Options) {
	k.t.Helper()
	k.Close()
	c, err := Adopt(k.t.Context(), opts)
	check(k.t, err)
	k.t.Cleanup(c.Close)
	k.Conn = c
	check(k.t, c.Invalidate(k.t.Context()))
}

func TestOthersAndCrashes(t *testing.T) {
	m := newMortal(t)
	m.put("removed", "old")
	m.find(1, "removed")
	m.dieOnce(afterWrite)
	m.meanwhile = func() { m.put("removed", "theirs") }
	m.must(opUnlink, 1, text("removed"))

	// The refusal that is said only once must be heard.
	m.put("edited", "old")
	m.must(opOpen, m.find(1, "edited"), words(0, 0))
	node, handle := m.halfWrite(1, "new", "ours")
	m.put("edited", "theirs")
	check(t, m.tryUpdate(func() error { m.nodes.expire(place{m.nodes.root, "edited"}); return nil }))
	m.find(1, "edited")
	m.dieOnce(beforeReply)
	m.refused(syscall.EBUSY, "a rename over their version", opRename, 1, words(1, 0), text("new"), text("edited"))

	// An upload whose end nobody saw, and then a rename of its directory.
	dir := order.Uint32(m.must(opMkdir, 1, words(0o755, 0), text("from")))
	m.halfWrite(dir, "file", "half")
	m.dieOnce(afterWrite)
	_ = m.Sync(t.Context()) // nobody hears from the dead
	m.must(opRename, 1, words(1, 0), text("from"), text("to"))
	m.must(opFlush, node, words(handle, 0, 0, 0, 0, 0))
	check(t, m.Sync(t.Context()))
	expect(t, "the bucket", m.objects(), "edited=theirs new=ours removed=theirs to/= to/file=half")
	expect(t, "deaths", m.deaths[afterWrite]+m.deaths[beforeReply], 3)
}

func TestUploadOfTheDeadLandsLate(t *testing.T) {
	m := newMortal(t)
	node, handle := m.halfWrite(1, "file", "1")
	m.dieOnce(beforeWrite)
	_ = m.Sync(t.Context()) // nobody hears from the dead
	m.must(opWrite, node, transfer(handle, 1, 1), []byte("2"))
	token := m.nodes.byID[uint64(node)].spool.Unconfirmed[0]
	m.intercept = func(*http.Request) {
		m.intercept = nil
		if _, err := m.env.Client.PutObject(t.Context(), m.env.Bucket, "store/file", strings.NewReader("1"), 1,
			minio.PutObjectOptions{UserMetadata: map[string]string{s3io.TokenHeader: token}}); err != nil {
			t.Error(err)
		}
	}
	m.must(opFlush, node, words(handle, 0, 0, 0, 0, 0))
	expect(t, "the bucket", m.objects(), "file=12")
}

func TestSavedFilesAreUploadedOnce(t *testing.T) {
	o := outsider{t, testenv.S3(t)}
	k := newKernel(t, options(t, o.env.Config))
	k.halfWrite(1, "both", "ours")
	node, handle := k.halfWrite(1, "file", "half")
	state, _, err := k.Save()
	check(t, err)
	o.put("both", "theirs")
	resume := func() *kernel {
		opts := options(t, o.env.Config)
		check(t, os.CopyFS(opts.Dir, os.DirFS(k.opts.Dir)))
		c, err := Resume(t.Context(), opts, state)
		check(t, err)
		t.Cleanup(c.Close)
		return &kernel{Conn: c, t: t}
	}
	for range 2 {
		if err := resume().Sync(t.Context()); !errors.Is(err, objstore.ErrConflict) {
			t.Errorf("Sync: %v", err)
		}
		expect(t, "the bucket", o.objects(), "both=theirs both.conflict=ours file=half")
	}
	again := resume()
	again.must(opWrite, node, transfer(handle, 4, 1), []byte("+"))
	again.must(opFlush, node, words(handle, 0, 0, 0, 0, 0))
	expect(t, "the bucket", o.objects(), "both=theirs both.conflict=ours file=half+")
}

func TestListingGoesOnAfterAdoption(t *testing.T) {
	var names []string
	for i := range 2*pageSize + 100 {
		names = append(names, fmt.Sprintf("%06d", i))
	}
	b := newOddBucket(t, names...)
	opts := options(t, b.config)
	k := newKernel(t, opts)
	handle := k.openDir(1)
	k.list(1, handle, dots+pageSize+10)
	k.Close()
	b.keys = b.keys[pageSize+10:] // as under rm -r
	k.handOver(opts)
	expect(t, "the rest is right", slices.Equal(k.listAll(1, handle, dots+pageSize+10), names[pageSize+10:]), true)
}

func TestRecoveryLogIsBounded(t *testing.T) {
	opts := options(t, newOddBucket(t).config)
	k := newKernel(t, opts)
	node, handle := k.halfWrite(1, strings.Repeat("\x01", 255), "half")
	for range 2 * logSlack / (6 * 255) {
		k.must(opSetAttr, node, setAttr(fuse.FATTR_MODE, 0, 0o600))
	}
	k.must(opWrite, node, transfer(handle, 4, 1), []byte("+"))
	info, err := os.Stat(filepath.Join(opts.Dir, logName))
	check(t, err)
	expect(t, "the recovery log was rewritten", info.Size() < logSlack+64<<10, true)
	checkLog(t, k.Conn)

	down := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }))
	defer down.Close()
	opts.Config.Endpoint = down.URL
	k.handOver(opts)
	expect(t, "the file, without a bucket", string(k.must(opRead, node, transfer(handle, 0, 9))), "half+")
	k.Close()
	if left := Leftovers(opts.Dir); len(left) != 1 || !strings.Contains(left[0], "was not uploaded") {
		t.Errorf("leftovers: %q", left)
	}
}

func TestRecoveryLogThatCannotBeWritten(t *testing.T) {
	opts := options(t, newOddBucket(t).config)
	k := newKernel(t, opts)
	check(t, k.log.file.Close())
	node, handle := k.halfWrite(1, "file", "half")
	expect(t, "the file", string(k.must(opRead, node, transfer(handle, 0, 9))), "half")
	expect(t, "it is reported", strings.Contains(fmt.Sprint(k.Status().Problems), "will not outlive a crash"), true)
	k.Close()
	if _, err := Adopt(t.Context(), opts); err == nil {
		t.Error("a state that is behind the kernel's was adopted")
	}
	expect(t, "leftovers", len(Leftovers(opts.Dir)), 1)
}

// busyLog returns the files that a busyKernel's server leaves amid a rename.
func busyLog(t testing.TB, b *oddBucket) (steps, ledger []byte, draft string) {
	k := busyKernel(t, options(t, b.config))
	draft = strings.Repeat("A", 26)
	check(t, k.tryUpdate(func() error {
		k.intents.record(&intent{
			Request: 9, Kind: doRename, Names: []savedPlace{{1, "dir"}, {1, "new"}}, Token: draft,
			Plan: &plan{Objects: []entry{{Key: "file", ETag: "e"}}}, Copies: []string{"e"},
		})
		return nil
	}))
	steps, err := os.ReadFile(filepath.Join(k.opts.Dir, logName))
	check(t, err)
	ledger, err = os.ReadFile(filepath.Join(k.opts.Dir, ledgerName))
	check(t, err)
	return bytes.ReplaceAll(steps, []byte(k.nodes.byID[5].spool.File), []byte(draft)), ledger, draft
}

func adoptFiles(t *testing.T, b *oddBucket, steps, ledger []byte, draft string) (*Conn, error) {
	opts := options(t, b.config)
	for name, data := range map[string][]byte{logName: steps, ledgerName: ledger, draft: []byte("half")} {
		check(t, os.WriteFile(filepath.Join(opts.Dir, name), data, 0o600))
	}
	return Adopt(t.Context(), opts)
}

func TestBadRecoveryLogs(t *testing.T) {
	b := newOddBucket(t, "dir/file", "other")
	steps, ledger, draft := busyLog(t, b)
	c, err := adoptFiles(t, b, steps, ledger, draft)
	check(t, err)
	useBusy(t, c, b)
	expect(t, "the name of the directory", c.nodes.byID[2].Name, "new")
	if _, err := adoptFiles(t, b, []byte(`{"format":3,"url":7}`+"\n"), ledger, draft); !errors.Is(err, volume.ErrVersion) {
		t.Errorf("a newer format: %v", err)
	}
	for _, change := range [][2]string{{draft, "../" + draft}, {`"name":"new"`, `"name":".."`}, {"bucket/p/", "bucket/q/"}, {`"rename"`, `"rmdir"`}, {`"parent":1`, `"parent":2`}} {
		if _, err := adoptFiles(t, b, bytes.ReplaceAll(steps, []byte(change[0]), []byte(change[1])), ledger, draft); err == nil {
			t.Errorf("a recovery log with %s was accepted", change[1])
		}
	}
}

func FuzzAdopt(f *testing.F) {
	b := newOddBucket(f, "dir/file", "other")
	steps, ledger, draft := busyLog(f, b)
	f.Add(steps)
	f.Add(steps[:len(steps)-9])
	f.Add(bytes.ReplaceAll(steps, []byte(`"objects":[{"key":"file"`), []byte(`"objects":[{"key":"../../x"`)))
	f.Fuzz(func(t *testing.T, steps []byte) {
		if c, err := adoptFiles(t, b, steps, ledger, draft); err == nil {
			useBusy(t, c, b)
		}
	})
}
