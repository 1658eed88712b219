package wsfs_test

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
	"wsfs/tarutil"
)

func TestPersistReportsWhatItLeavesOut(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	m, archive := h.Mount("ws"), filepath.Join(t.TempDir(), "a.tar")
	h.Shell(m.Dir, `mkdir -p build sub/build; printf 12345 | tee a.log keep.log build/x sub/build/y '*' star; ln a.log linked
		mkfifo fifo; ln -s /workspace/star inside; ln -s /etc outside`)
	check(t, unix.Mknod(m.Path("socket"), unix.S_IFSOCK|0o600, 0))
	members := func() string { return h.Shell(".", "tar -tf "+archive+" | tr '\n' ' '") }

	var s tarutil.Summary
	h.JSON(&s, "persist", "ws", archive, "--exclude", "*.log", "--exclude", "!keep.log", "--exclude", "/build/", "--skip", "*")
	expect(t, "members", members(), "./ ./fifo ./inside ./keep.log ./linked ./outside ./star ./sub/ ./sub/build/ ./sub/build/y ")
	expect(t, "excluded", [2]int64{s.Excluded.Count, s.Excluded.Bytes}, [2]int64{4, 15})
	expect(t, "left out", s.LeftOut.First[0].Path, "socket")
	expect(t, "a link whose first name is excluded", h.Shell(".", "tar -xOf "+archive+" ./linked"), "12345")

	expectIn(t, h.Run("persist", "ws", archive, "--portable"),
		"left out: fifo", "left out: outside", "left out: socket", "changed: inside", "changed: linked")
	h.JSON(&s, "validate", archive, "--strict")
	expect(t, "portable", [3]int64{s.HardLinks, s.FIFOs, s.Symlinks}, [3]int64{0, 0, 1})
}

func TestPersistNamesTheDevicesThatItSkips(t *testing.T) {
	testenv.RequireRoot(t)
	h := hosts.New(t, testenv.MinIO(t))
	m, archive := h.Mount("ws"), filepath.Join(t.TempDir(), "a.tar")
	h.Shell(m.Dir, "mknod char c 1 3; mknod block b 7 0; touch file")
	expectIn(t, h.Run("persist", "ws", archive), "left out: block", "left out: char")
	expect(t, "members", h.Shell(".", "tar -tf "+archive), "./\n./file\n")
}

func TestPersistIntoItsOwnMount(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	expect(t, "members", h.Shell(h.Mount("ws").Dir, "touch f; wsfs persist ws self.tar > /dev/null; tar -tf self.tar"), "./\n./f\n")
}

func TestPersistToStdoutWritesOnlyTheArchive(t *testing.T) {
	h := hosts.New(t, testenv.MinIO(t))
	h.Run("hydrate", "ws", tarOf(t, "f", "x"))
	for _, name := range []string{"-", "/dev/stdout", "/dev/fd/1"} {
		r := h.Try("persist", "ws", name, "--json", "--compression", "gzip")
		var s tarutil.Summary
		check(t, json.Unmarshal([]byte(r.Stderr), &s))
		expect(t, name, s.ArchiveBytes, int64(len(r.Stdout)))
		h.Run("validate", tempFile(t, []byte(r.Stdout)), "--sha256", s.SHA256)
		expect(t, "stdout of a failure", h.Try("persist", "ws", name, "--json", "--namespace", "?").Stdout, "")
	}
}

func TestArchivesRideOutTransientErrors(t *testing.T) {
	env := testenv.S3(t)
	proxy, data := env.Proxy(t), noise(1, 20<<20)
	hosts.New(t, env).Run("hydrate", "ws", tarOf(t, "f", data))
	disturb := func() {
		proxy.Set(
			testenv.Fault{Method: "GET", Path: "packs/", Times: 2, CutReply: true},
			testenv.Fault{Method: "GET", Path: "a.tar", Times: 1, CutReply: true},
			testenv.Fault{Method: "PUT", Path: "a.tar", Times: 1, Down: true},
			testenv.Fault{Method: "PUT", Times: 2, LoseReply: true},
			testenv.Fault{Skip: 3, Times: 2, Status: 503},
		)
	}
	disturb()
	hosts.New(t, proxy.Env).Run("persist", "ws", env.URL("a.tar"))
	disturb()
	hosts.New(t, proxy.Env).Run("hydrate", "copy", env.URL("a.tar"))
	expect(t, "content", hosts.New(t, env).Run("cat", "copy", "f") == data, true)
}

func TestFailedPersistKeepsTheEarlierArchive(t *testing.T) {
	env := testenv.S3(t)
	proxy, earlier := env.Proxy(t), tempFile(t, []byte("earlier"))
	hosts.New(t, env).Run("hydrate", "ws", tarOf(t, "f", noise(1, 24<<20)))
	upload(t, env, "a.tar", []byte("earlier"))
	for _, name := range []string{earlier, env.URL("a.tar")} {
		proxy.Set(testenv.Fault{Method: "GET", Path: "packs/", Skip: 3, Status: 403})
		r := hosts.New(t, proxy.Env).Try("persist", "ws", name)
		expect(t, "exit status", r.Code, 1)
	}
	expect(t, "file", hosts.New(t, env).Shell(filepath.Dir(earlier), "ls -A; cat archive"), "archive\nearlier")
	_, size := objects(t, env, "a.tar")
	expect(t, "object", size, int64(len("earlier")))
}
