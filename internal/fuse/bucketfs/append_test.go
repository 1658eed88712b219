package bucketfs

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"github.com/minio/minio-go/v7"

	"wsfs/internal/guest/proto"
	"wsfs/internal/testenv"
)

// large is the content of an object that the server can copy.
var large = strings.Repeat("x", minCopied)

func (k *kernel) open(name string, flags uint32) writer {
	k.t.Helper()
	node := k.find(1, name)
	return writer{k, node, order.Uint32(k.must(opOpen, node, words(flags, 0)))}
}

func (k *kernel) appendTo(name string) writer { return k.open(name, syscall.O_RDWR|syscall.O_APPEND) }

func (w writer) read(offset, size uint32) string {
	w.t.Helper()
	return string(w.must(opRead, w.node, transfer(w.handle, offset, size)))
}

// short is objects with L in place of large.
func (p outsider) short() string { return strings.ReplaceAll(p.objects(), large, "L") }

// The spool of these tests is smaller than the objects, which so cannot be downloaded.
func TestAppendCopiesOnTheServer(t *testing.T) {
	m := newMortal(t)
	var sent int64
	var ranges []string
	m.intercept = func(r *http.Request) {
		if r.Method == http.MethodPut {
			sent += r.ContentLength
			ranges = append(ranges, r.Header.Get("X-Amz-Copy-Source-Range"))
		}
	}
	const size = 2*minCopied + 1
	m.put("log", large+large+"!")
	m.bucket.copyPart = minCopied + 1
	w := m.appendTo("log").write(size, "one")
	expect(t, "a read across the end of the object", w.read(size-2, 9), "x!one")
	m.must(opFsync, w.node, words(w.handle, 0, 0, 0))
	expect(t, "the bytes that were sent", sent, int64(len("!one")))
	expect(t, "equal parts", strings.Contains(strings.Join(ranges, " "), "bytes=5242880-10485759"), true)

	for _, moment := range []string{afterStep, afterWrite} {
		m.dieOnce(moment)
		w.write(size+3, "two")
		m.must(opFsync, w.node, words(w.handle, 0, 0, 0))
	}
	m.put("target", "old")
	m.find(1, "target")
	w.write(size+6, "three")
	m.must(opRename, 1, words(1, 0), text("log"), text("target"))
	expect(t, "a read of the copied bytes", w.read(5, 2), "xx")
	expect(t, "close", w.close(), 0)
	expect(t, "the bucket", m.short(), "target=LL!onetwothree")
}

func TestAppendThatNeedsTheOldBytes(t *testing.T) {
	proxy := testenv.S3(t).Proxy(t)
	o := outsider{t, proxy.Env}
	opts := options(t, proxy.Env.Config)
	opts.SpoolLimit = 3 * minCopied
	k := newKernel(t, opts)
	for _, name := range []string{"cut", "edited", "refused", "removed", "voided"} {
		o.put(name, large)
	}
	proxy.ResetCounts()
	proxy.Set(testenv.Fault{Method: "POST", Path: "uploadId", Times: 1, Status: http.StatusConflict})
	expect(t, "close after a 409", k.appendTo("voided").write(minCopied, "+").close(), 0)
	expect(t, "uploads begun", proxy.Count("POST", "?uploads"), 2)
	expect(t, "downloads", proxy.Count("GET", "/voided"), 0)

	expect(t, "close", k.appendTo("edited").write(minCopied, "++").write(minCopied-1, "x-").close(), 0)
	cut := k.appendTo("cut").write(minCopied, "+")
	k.must(opSetAttr, cut.node, setAttr(fuse.FATTR_SIZE, 2, 0))
	expect(t, "close", cut.close(), 0)
	removed := k.appendTo("removed").write(minCopied, "+")
	k.must(opUnlink, 1, text("removed"))
	expect(t, "a removed file", removed.read(minCopied-1, 9), "x+")
	expect(t, "close", removed.close(), 0)

	proxy.Set(testenv.Fault{Method: "PUT", Path: "partNumber=1", Status: http.StatusNotImplemented})
	expect(t, "close on a server that cannot copy", k.appendTo("refused").write(minCopied, "+").close(), 0)
	k.must(opSetAttr, k.find(1, "refused"), setAttr(fuse.FATTR_MODE, 0, 0o600))
	k.refused(syscall.EXDEV, "a rename there", opRename, 1, words(1, 0), text("refused"), text("new"))
	expect(t, "the bucket", o.short(), "cut=xx edited=L-+ refused=L+ voided=L+")
	expect(t, "spool space in use", k.spool.used, 0)
}

func TestAppendThatCannotTakeItsPlace(t *testing.T) {
	o := outsider{t, testenv.S3(t)}
	k := newKernel(t, options(t, o.env.Config))
	for _, name := range []string{"contested", "crashed", "paused"} {
		o.put(name, large)
	}
	contested := k.appendTo("contested").write(minCopied, "ours")
	o.put("contested", "theirs")
	k.refused(syscall.ESTALE, "fsync", opFsync, contested.node, words(contested.handle, 0, 0, 0))
	k.refused(syscall.ESTALE, "a later write", opWrite, contested.node, transfer(contested.handle, minCopied+4, 1), []byte("x"))
	expect(t, "close", contested.close(), syscall.ESTALE)
	expect(t, "it is reported", strings.Contains(k.Status().Problems[0], "from byte 5242880 on"), true)

	paused := k.appendTo("paused").write(minCopied, "1")
	state, _, err := k.Save()
	check(t, err)
	k.Close()
	k.Conn, err = Resume(t.Context(), k.opts, state)
	check(t, err)
	expect(t, "close after a pause", paused.write(minCopied+1, "2").close(), 0)

	k.appendTo("crashed").write(minCopied, "half")
	k.Close()
	expect(t, "the advice", strings.Contains(Leftovers(copySpool(t, k.opts).Dir)[0], "bytes from 5242880 on"), true)
	kept, err := RescueSpool(t.Context(), k.opts)
	check(t, err)
	expect(t, "the list", summary(kept), "[crashed>crashed.partial-from-5242880]")
	expect(t, "the bucket", o.short(), "contested=theirs contested.conflict=ours crashed=L crashed.partial=half paused=L12")
}

func TestChmodOfALargeObject(t *testing.T) {
	m := newMortal(t)
	content := large[:maxResent+1]
	_, err := m.env.Client.PutObject(t.Context(), m.env.Bucket, "store/a", strings.NewReader(content), int64(len(content)), minio.PutObjectOptions{
		ContentEncoding: "gzip", Expires: time.Unix(2e9, 0), UserMetadata: map[string]string{"Sha256": "sum"}, UserTags: map[string]string{"a": "b"},
	})
	check(t, err)
	before, err := m.bucket.stat(t.Context(), "store/a")
	check(t, err)
	m.intercept = func(r *http.Request) {
		if r.Method == http.MethodPut && r.ContentLength > 0 {
			t.Error("bytes were sent")
		}
		if r.Method == http.MethodPost && r.URL.Query().Has("uploadId") {
			m.dieOnce(afterWrite)
		}
	}
	w := m.open("a", syscall.O_RDWR)
	m.must(opSetAttr, w.node, setAttr(fuse.FATTR_MODE, 0, 0o600))
	expect(t, "deaths", m.deaths[afterWrite], 1)
	expect(t, "the open file", w.read(0, 2), "xx")
	after, err := m.bucket.stat(t.Context(), "store/a")
	check(t, err)
	expect(t, "the mode", after.header.Get("X-Amz-Meta-Mode"), "0100600")
	expect(t, "it has its tags", after.tagged, true)
	for _, name := range []string{"Content-Encoding", "Expires", "X-Amz-Meta-Sha256"} {
		expect(t, name, after.header.Get(name), before.header.Get(name))
	}

	m.intercept = func(r *http.Request) {
		if r.Method == http.MethodPost && r.URL.Query().Has("uploadId") {
			m.put("a", "theirs")
		}
	}
	m.refused(syscall.ESTALE, "a chmod that loses a race", opSetAttr, w.node, setAttr(fuse.FATTR_MODE, 0, 0o700))
	expect(t, "the bucket", m.objects(), "a=theirs")
}

func TestOpenLogsAreUploaded(t *testing.T) {
	o := outsider{t, testenv.S3(t)}
	for _, name := range []string{"log", "plain", "rewritten"} {
		o.put(name, "old")
	}
	opts := options(t, o.env.Config)
	k := newKernel(t, opts)
	expect(t, "the wait leaves time for the upload", retryAfter <= 20*time.Second, true)
	k.open("plain", syscall.O_WRONLY).write(3, "half")
	k.open("rewritten", syscall.O_WRONLY|syscall.O_APPEND|syscall.O_TRUNC).write(0, "half")
	log := k.appendTo("log").write(3, "1")
	k.UploadLogs(t.Context())
	expect(t, "the bucket before a pause", o.objects(), "log=old1 plain=old rewritten=old")

	// awaitLog lets the timer that is set run out at once.
	awaitLog := func(want string) {
		t.Helper()
		check(t, k.Invalidate(t.Context())) // ends the drain
		k.update(func() { k.uploader.retry.Reset(0) })
		testenv.Eventually(t, "the upload", func() bool { return k.Status().PendingFiles == 2 })
		expect(t, "the bucket", o.objects(), "log="+want+" plain=old rewritten=old")
	}
	log.write(4, "2")
	awaitLog("old12")
	log.write(5, "3")
	awaitLog("old123")
	log.write(6, "4")
	k.handOver(opts)
	awaitLog("old1234")
}

func TestALogThatAnotherProgramEmpties(t *testing.T) {
	o := outsider{t, testenv.S3(t)}
	o.put("log", "old")
	k := newKernel(t, options(t, o.env.Config))
	want := func(when, content string) {
		t.Helper()
		k.UploadLogs(t.Context())
		expect(t, "the bucket "+when, o.objects(), "log="+content)
	}
	log := k.appendTo("log")
	expect(t, "the close of : > log", k.overwrite("log").close(), 0)
	log.write(0, "new")
	want("after that", "new")

	rewriter := k.overwrite("log").write(0, "half")
	k.open("log", syscall.O_WRONLY).release()
	log.write(4, "+")
	want("during a rewrite", "new")
	k.must(opFlush, rewriter.node, words(rewriter.handle, 0, proto.FlushKilled, 0, 0, 0))
	rewriter.release()
	want("after its writer was killed", "new")
}

func TestOnlyTheOpenersCloseUploads(t *testing.T) {
	m := newMortal(t)
	const opener, child = 100, 101
	begin := func(name string) writer {
		m.put(name, "good")
		w := writer{kernel: m.kernel, node: m.find(1, name)}
		open := request(opOpen, w.node, words(syscall.O_WRONLY|syscall.O_TRUNC, 0))
		order.PutUint32(open[32:], opener)
		m.deliver(open, func(reply []byte) { w.handle = order.Uint32(reply[16:]) })
		return w.write(0, "1")
	}
	closeBy := func(w writer, process, flags uint32) {
		m.must(opFlush, w.node, words(w.handle, 0, flags, process, 0, 0))
	}

	w := begin("file")
	m.dieOnce(beforeReply)
	closeBy(w, child, 0)
	expect(t, "after a child's close", m.objects(), "file=good")
	closeBy(w, opener, 0)
	expect(t, "after the opener's close", m.objects(), "file=1")
	closeBy(w.write(1, "2"), 0, 0)
	expect(t, "after a close in a guest that names no process", m.objects(), "file=12")
	closeBy(w.write(2, "3"), child, 0)
	w.release()

	w = begin("orphaned")
	closeBy(w, opener, proto.FlushKilled)
	closeBy(w, child, 0)
	w.release()
	expect(t, "the bucket", m.objects(), "file=123 orphaned=good orphaned.partial=1")
}

func TestResumeFromFormat1(t *testing.T) {
	o := outsider{t, testenv.S3(t)}
	o.put("script", "text")
	k := newKernel(t, options(t, o.env.Config))
	script, err := k.bucket.stat(t.Context(), "store/script")
	check(t, err)
	opts, draft := options(t, o.env.Config), strings.Repeat("A", 26)
	check(t, os.WriteFile(filepath.Join(opts.Dir, draft), []byte("half"), 0o600))
	c, err := Resume(t.Context(), opts, []byte(`{"format":1,"url":"`+k.bucket.url("store/")+`","last_id":4,"nodes":[{"id":1,"perm":493,"dir":true},
		{"id":2,"name":"script","parent":1,"etag":"`+script.ETag+`","size":4,"perm":493,"mtime":{"Sec":7},"kept":true},
		{"id":3,"name":"new","parent":1,"lookups":1,"size":4,"perm":384,"draft":{"file":"`+draft+`","dirty":true,"written":true}}],
		"handles":[{"id":4,"node":3,"write":true}]}`))
	check(t, err)
	defer c.Close()
	k = &kernel{Conn: c, t: t}
	k.must(opInit, 0, words(7, 38, 1<<17, 0))
	n := c.nodes.byID[uint64(k.find(1, "script"))]
	expect(t, "what only the mount knew", [2]int64{int64(n.Perm), n.Mtime.Sec}, [2]int64{0o755, 7})
	expect(t, "close", writer{k, 3, 4}.write(4, "+").close(), 0)
	expect(t, "the bucket", o.objects(), "new=half+ script=text")
}
