package snapd_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"wsfs/client"
	"wsfs/internal/testenv"
)

// guestFiles is the file calls of one user, with their errors checked.
type guestFiles struct {
	client.Files
	t *testing.T
}

func (d *daemon) files(sandbox, user string) guestFiles {
	return guestFiles{d.api.Files(sandbox, user), d.t}
}

func (f guestFiles) tryRead(path string) error {
	return f.Read(f.t.Context(), path, io.Discard, client.FileRange{})
}

func (f guestFiles) text(path string) string {
	var text strings.Builder
	must(0, f.Read(f.t.Context(), path, &text, client.FileRange{}))
	return text.String()
}

func (f guestFiles) put(path, text string) error {
	_, err := f.Write(f.t.Context(), path, strings.NewReader(text), client.WriteFileOptions{})
	return err
}

func (f guestFiles) refuses(code client.Code, err error) {
	f.t.Helper()
	equal(f.t, fmt.Sprint("the code of ", err), client.CodeOf(err), code)
}

// beginWrite returns once the guest has a part of the file. finish ends the input
// with an error or without, and returns the call's outcome.
func (f guestFiles) beginWrite(d *daemon, sandbox, path string, data []byte) (finish func(error) error) {
	r, w := io.Pipe()
	done := make(chan error, 1)
	go func() {
		_, err := f.Write(f.t.Context(), path, r, client.WriteFileOptions{})
		_ = r.Close()
		done <- err
	}()
	must(w.Write(data))
	d.await(sandbox, workersFiles+` | grep -q 'snapd-part\|deleted'`)
	return func(err error) error {
		_ = w.CloseWithError(err)
		return <-done
	}
}

const (
	fileWorkers  = `$(cat /sys/fs/cgroup/files/cgroup.procs)`
	workersFiles = `for p in ` + fileWorkers + `; do ls -l /proc/$p/fd 2>/dev/null; done`
	noFileCalls  = `! ` + workersFiles + ` | grep -q '/workspace\|/mnt\|deleted\|pagemap'`
)

func randomBytes(size int) []byte {
	data := make([]byte, size)
	must(rand.NewChaCha8([32]byte{1}).Read(data))
	return data
}

func TestFiles(t *testing.T) {
	t.Parallel()
	env := testenv.S3(t)
	proxy := env.Proxy(t)
	shared := newDaemon(t, proxy.Env)
	shared.create("box", "--workspace", "work", "--mount", env.URL("data")+":/mnt/data", "--mount", env.URL("fixed")+":/mnt/fixed:ro")
	shared.sh("box", "mkdir -p /etc /tmp; echo app:x:1000:1000::/home/app:/bin/sh >> /etc/passwd; echo team:x:2000:app >> /etc/group")
	run := func(name string, test func(*testing.T, *daemon, guestFiles)) {
		t.Run(name, func(t *testing.T) { test(t, shared.in(t), shared.in(t).files("box", "")) })
	}
	big, errCut := randomBytes(1<<20+77), errors.New("cut")

	run("write, read, stat, list and remove", func(t *testing.T, d *daemon, f guestFiles) {
		ctx, when, odd := t.Context(), time.Unix(1e9, 5).UTC(), "odd \xff\n%+&"
		info := must(f.Write(ctx, "a/b/"+odd, bytes.NewReader(big), client.WriteFileOptions{Mode: new(uint32(0o750)), ModTime: when}))
		equal(t, "the reply", fmt.Sprint(info.Path, info.Size, info.Mode, info.ModTime), fmt.Sprint("/workspace/a/b/"+odd, len(big), 0o750, when))
		d.sh("box", "ln -s b a/link; ln -s new a/dangling; mkdir /tmp/many; cd /tmp/many; touch $(seq 1001)")
		equal(t, "all of it", f.text("a/link/"+odd) == string(big), true)
		var part bytes.Buffer
		must(0, f.Read(ctx, info.Path, &part, client.FileRange{Offset: 300_000, Length: 9}))
		equal(t, "a range", part.String(), string(big[300_000:300_009]))
		equal(t, "a link", must(f.Stat(ctx, "a/link", client.StatOptions{NoFollow: true})).Target, "b")
		equal(t, "resolved", must(f.Stat(ctx, "a/link", client.StatOptions{})).Path, "/workspace/a/b")
		missing := must(f.Stat(ctx, "a/link/no/such", client.StatOptions{MissingOK: true}))
		equal(t, "missing", string(missing.Type)+missing.Path, "missing/workspace/a/b/no/such")
		must(0, f.put("a/dangling", ""))
		equal(t, "an empty file, through a link", f.text("a/new"), "")
		for entry, err := range f.List(ctx, "a/link") {
			equal(t, "the entry", must(entry, err).Path, info.Path)
		}
		count, last := 0, ""
		for entry, err := range f.List(ctx, "/tmp/many") {
			equal(t, "in order", must(entry, err).Name > last, true)
			count, last = count+1, entry.Name
		}
		equal(t, "entries of two pages", count, 1001)
		must(0, f.Mkdir(ctx, "a/c/d", client.MkdirOptions{Parents: true, Mode: new(uint32(0o1777))}))
		must(0, f.Mkdir(ctx, "a/c/d", client.MkdirOptions{Parents: true}))
		must(0, f.RemoveTree(ctx, "a/link/"))
		equal(t, "modes", d.sh("box", "stat -c %a a/b a/c/d a/new"), "755\n1777\n644\n")
		must(0, f.RemoveTree(ctx, "a"))
		equal(t, "what is left", d.sh("box", "ls -A"), "")

		reply := must(http.Get(d.url + "/v1/sandboxes/box/files?path=/proc/version"))
		defer reply.Body.Close()
		contains(t, string(must(io.ReadAll(reply.Body))), "Linux version")
	})

	run("one process serves all users, and is replaced if it dies", func(t *testing.T, d *daemon, f guestFiles) {
		worker := f.text("/proc/self/stat")
		contains(t, d.files("box", "app").text("/proc/thread-self/status"), "Uid:\t1000\t1000\t0\t1000\n", "Groups:\t2000 \n", "CapEff:\t0000000000000000\n")
		equal(t, "the worker", d.sh("box", "echo "+fileWorkers), strings.Fields(worker)[0]+"\n")
		equal(t, "the jobs' tasks", must(d.api.Stats(t.Context(), "box")).Tasks, 0)
		for _, signal := range []string{"STOP", "KILL"} {
			d.sh("box", "kill -"+signal+" "+fileWorkers)
			if signal == "KILL" {
				d.await("box", `[ -z "`+fileWorkers+`" ]`)
			}
			contains(t, f.text("/proc/thread-self/status"), "Uid:\t0\t0\t0\t0\n")
		}
	})

	run("errors", func(t *testing.T, d *daemon, f guestFiles) {
		ctx := t.Context()
		d.sh("box", "mkdir -p /tmp/e/small; cd /tmp/e; mkfifo fifo; ln -s loop loop; mount -t tmpfs -o size=64k none small; echo old > small/f")
		// More than may run at once.
		var calls sync.WaitGroup
		for _, c := range []struct {
			code client.Code
			call func() error
		}{
			{client.CodeNoFile, func() error { return f.tryRead("nothing") }},
			{client.CodeNoFile, func() error { return f.RemoveTree(ctx, "nothing") }},
			{client.CodeNotFound, func() error { return d.files("nobox", "").tryRead("nothing") }},
			{client.CodeInvalid, func() error { return d.files("box", "noone").tryRead("/etc/passwd") }},
			{client.CodeInvalid, func() error { return f.tryRead("a\x00b") }},
			{client.CodeInvalid, func() error { return f.tryRead("/tmp/e/loop") }},
			{client.CodeInvalid, func() error { return f.RemoveTree(ctx, "/tmp/e") }},
			{client.CodeIsDirectory, func() error { return f.tryRead("/tmp") }},
			{client.CodeIsDirectory, func() error { return f.put("/tmp", string(big)) }},
			{client.CodeNotDirectory, func() error { return f.put("/etc/passwd/x", "") }},
			{client.CodeNotEmpty, func() error { return f.Remove(ctx, "/tmp/e") }},
			{client.CodeFileExists, func() error { return f.Mkdir(ctx, "/tmp/e", client.MkdirOptions{}) }},
			{client.CodeSpecialFile, func() error { return f.tryRead("/tmp/e/fifo") }},
			{client.CodeSpecialFile, func() error { return f.put("/tmp/e/fifo", "x") }},
			{client.CodeSpecialFile, func() error { return f.tryRead("/dev/zero") }},
			{client.CodeNoSpace, func() error { return f.put("/tmp/e/small/f", string(big)) }},
			{client.CodeReadOnly, func() error { return f.put("/mnt/fixed/f", "x") }},
			{"", func() error { return f.tryRead("/proc/kmsg") }},
		} {
			calls.Go(func() {
				if err := c.call(); client.CodeOf(err) != c.code {
					t.Errorf("got %q (%v), want %q", client.CodeOf(err), err, c.code)
				}
			})
		}
		calls.Wait()
		equal(t, "after no space", d.sh("box", "cat /tmp/e/small/f; ls -A /tmp/e/small"), "old\nf\n")

		endless, cancel := context.WithCancel(ctx)
		r, w := io.Pipe()
		go func() { _ = w.CloseWithError(f.Read(endless, "/proc/self/pagemap", w, client.FileRange{})) }()
		must(io.CopyN(io.Discard, r, 1<<20))
		cancel()
		_ = r.Close()
		d.await("box", noFileCalls)
	})

	run("as a user", func(t *testing.T, d *daemon, root guestFiles) {
		f := d.files("box", "app")
		d.sh("box", `mkdir -m 777 u; cd u; echo s > secret; chmod 600 secret; echo old and long > team; chown 0:2000 team; chmod 660 team
			echo one > one; ln one two`)
		f.refuses(client.CodePermission, f.tryRead("u/secret"))
		f.refuses(client.CodePermission, f.put("u/secret", "x"))
		f.refuses(client.CodePermission, f.put("/etc/new", "x"))
		must(0, f.put("u/team", "team\n"))
		must(0, f.put("u/own/file", "x"))
		must(0, root.put("u/own/file", "root\n"))
		must(0, root.put("u/one", "both\n"))
		must(0, root.put("/proc/sys/kernel/domainname", "example"))
		equal(t, "owners and content", d.sh("box", "cd u; stat -c %u:%g:%a team own own/file; cat team own/file two /proc/sys/kernel/domainname"),
			"0:2000:660\n1000:1000:755\n1000:1000:644\nteam\nroot\nboth\nexample\n")
	})

	run("a write that is cut short", func(t *testing.T, d *daemon, f guestFiles) {
		d.sh("box", "mkdir cut; for d in cut /mnt/data; do echo old > $d/f; done; echo old > cut/linked; ln cut/linked cut/other")
		for _, path := range []string{"cut/f", "cut/linked", "/mnt/data/f"} {
			equal(t, "the error", f.beginWrite(d, "box", path, big)(errCut), errCut)
			d.await("box", noFileCalls)
		}
		_, err := f.Write(t.Context(), "cut/new", iotest.ErrReader(errCut), client.WriteFileOptions{})
		equal(t, "the error", err, errCut)
		equal(t, "the files", d.sh("box", "cat cut/* /mnt/data/f; ls -A cut"), "old\nold\nold\nold\nf\nlinked\nother\n")
		equal(t, "the objects", objects(t, env, "data"), "data/f")
		proxy.Set(testenv.Fault{Method: http.MethodPut, Path: "/data/", Status: http.StatusForbidden})
		f.refuses(client.CodePermission, f.put("/mnt/data/f", "refused"))
		proxy.Set()
		equal(t, "after a failed upload", f.text("/mnt/data/f"), "old\n")
		must(0, f.put("/mnt/data/f", "new"))
		equal(t, "the object", object(t, env, "data/f")+objects(t, env, "data"), "newdata/f")
	})

	run("a write returns once the store has it", func(t *testing.T, d *daemon, f guestFiles) {
		must(0, f.put("stored", "file"))
		equal(t, "the file", d.storedFile("work", "stored"), "file")
		must(f.Unpack(t.Context(), bytes.NewReader(tarOf(map[string]string{"stored": "tree"})), ".", "."))
		equal(t, "the tree", d.storedFile("work", "stored"), "tree")
		must(0, f.Remove(t.Context(), "stored"))
	})

	run("cp", testCopy)

	run("a write outlasts a persist and a fork, but not a pause", func(t *testing.T, d *daemon, f guestFiles) {
		d.sh("box", "rm -rf ./*; echo old > f")
		finish := f.beginWrite(d, "box", "f", big)
		equal(t, "persisted", filesOf(d.snapd("persist", "box", "-", "--compression", "none"))["f"], "old\n")
		d.snapd("fork", "box", "copy", "--share-mounts")
		equal(t, "in the copy", d.files("copy", "").text("f"), "old\n")
		d.await("copy", noFileCalls+` && [ "$(ls -A)" = f ]`)
		must(0, finish(nil))
		equal(t, "written", f.text("f") == string(big), true)

		finish = f.beginWrite(d, "box", "f", randomBytes(600_000))
		r, w := io.Pipe()
		go func() { _ = w.CloseWithError(f.Read(t.Context(), "/proc/self/pagemap", w, client.FileRange{})) }()
		must(r.Read(make([]byte, 1)))
		d.snapd("pause", "box")
		_, err := io.Copy(io.Discard, r)
		f.refuses(client.CodeWrongState, err)
		f.refuses(client.CodeWrongState, finish(nil))
		d.snapd("resume", "box")
		equal(t, "after the pause", f.text("f") == string(big), true)
		d.await("box", noFileCalls+` && [ "$(ls -A)" = f ]`)

		finish = f.beginWrite(d, "box", "/mnt/data/f", big)
		d.snapd("stop", "box")
		f.refuses(client.CodeWrongState, finish(nil))
		equal(t, "published by a stop", objects(t, env, "data"), "data/f data/src/ data/src/link data/src/sub/ data/src/sub/run")
	})
}

func testCopy(t *testing.T, d *daemon, f guestFiles) {
	dir, when := t.TempDir(), time.Unix(1e9, 0)
	at := func(name string) string { return dir + "/" + name }
	text := func(name string) string { return string(must(os.ReadFile(at(name)))) }
	must(0, os.MkdirAll(at("src/sub"), 0o755))
	must(0, os.WriteFile(at("src/sub/run"), []byte("run\n"), 0o700))
	must(0, os.Chtimes(at("src/sub/run"), when, when))
	must(0, os.Symlink("sub/run", at("src/link")))

	d.sh("box", "mkdir -m 777 cp")
	d.snapd("cp", "--user", "app", at("src"), "box:cp/new")
	d.snapd("cp", at("src"), "box:cp/new")
	d.snapd("cp", at("src/."), "box:cp")
	d.snapd("cp", "-L", at("src/link"), "box:cp/")
	equal(t, "without -L it is a link", d.sh("box", "readlink cp/new/link"), "sub/run\n")
	d.run([]byte("piped\n"), "snapd", "cp", "-", "box:cp/piped")
	equal(t, "in the guest", d.sh("box", "cd cp; stat -c '%u %a %Y' new/sub/run new/src/sub/run sub/run"), "1000 700 1000000000\n0 700 1000000000\n0 700 1000000000\n")
	equal(t, "stdout", d.snapd("cp", "box:cp/piped", "-"), "piped\n")
	contains(t, d.fails(1, "cp", at("src"), "box:cp/piped"), "cannot be copied over")
	d.snapd("cp", at("src/sub/run"), "box:made/a/")
	d.snapd("cp", at("src/sub"), "box:made/b/tree")
	d.run([]byte("piped\n"), "snapd", "cp", "-", "box:made/c/piped")
	d.snapd("cp", "box:made", at("made/on/host"))
	d.snapd("cp", "box:made/c/piped", at("made/for/file"))
	for _, name := range []string{"on/host/a/run", "on/host/b/tree/run", "on/host/c/piped", "for/file"} {
		equal(t, "beneath parents that cp made", must(os.Stat(at("made/"+name))).Mode().IsRegular(), true)
	}
	contains(t, d.fails(1, "cp", "box:nothing", at("x")), "no such file")
	contains(t, d.fails(2, "cp", at("src"), at("x")), "NAME:PATH")

	d.sh("box", "cd cp/new; chmod 6755 sub/run; mknod null c 1 3; mkdir escape; echo x > escape/x")
	must(0, os.MkdirAll(at("back/new"), 0o755))
	must(0, os.Symlink(at("src"), at("back/new/escape")))
	contains(t, d.fails(1, "cp", "box:cp/new", at("back")), "left out new/null", "left out new/escape", "changed new/sub/run")
	d.snapd("cp", "box:cp/new/sub/run", at("back"))
	for _, name := range []string{"back/new/sub/run", "back/run"} {
		info := must(os.Stat(at(name)))
		equal(t, name, fmt.Sprint(info.Mode(), info.ModTime(), text(name)), fmt.Sprint(os.FileMode(0o755), when, "run\n"))
	}
	equal(t, "the link", must(os.Readlink(at("back/new/link"))), "sub/run")
	equal(t, "written through a link", len(must(filepath.Glob(at("src/x")))), 0)
	contains(t, d.fails(1, "cp", "box:cp/piped", at("src/link")), "is a symlink")
	must(0, os.Symlink(t.TempDir(), at("planted")))
	contains(t, d.fails(1, "cp", "box:cp/.", at("planted")), "is a symlink")
	d.snapd("cp", "box:/proc/version", at("version"))
	contains(t, text("version"), "Linux")

	d.snapd("cp", at("src"), "box:/mnt/data")
	equal(t, "a link in the bucket", d.sh("box", "readlink /mnt/data/src/link"), "sub/run\n")
	equal(t, "in the bucket", object(t, d.env, "data/src/sub/run"), "run\n")
	_, err := f.Unpack(t.Context(), bytes.NewReader(tarOf(map[string]string{"../out": ""})), "cp", ".")
	f.refuses(client.CodeUnsafeTar, err)
}

func TestFilesInBridgeMode(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	d := newDaemon(t, testenv.S3(t))
	d.create("box", "--workspace", "work", "--workspace-mode", "bridge")
	f := d.files("box", "")
	must(0, f.put("dir/f", "old"))
	finish := f.beginWrite(d, "box", "dir/f", randomBytes(600_000))
	persisted := func() map[string]string { return filesOf(d.snapd("persist", "box", "-", "--compression", "none")) }
	equal(t, "during the write", fmt.Sprint(persisted()), "map[dir/f:old]")
	must(0, finish(nil))
	equal(t, "after it", persisted()["dir/f"] == string(randomBytes(600_000)), true)

	d.sh("box", "rm /bin/sh /bin/tar")
	back := t.TempDir()
	d.snapd("cp", "box:dir/.", back)
	equal(t, "without a shell or tar", string(must(os.ReadFile(back+"/f"))) == string(randomBytes(600_000)), true)
}
