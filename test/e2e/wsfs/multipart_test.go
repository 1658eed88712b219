package wsfs_test

import (
	"os"
	"syscall"
	"testing"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

func TestCrashesLeaveNoMultipartUpload(t *testing.T) {
	env := testenv.S3(t)
	proxy := env.Proxy(t)
	h := hosts.New(t, proxy.Env)
	h.Run("hydrate", "ws", tarOf(t, "f", string(make([]byte, 9<<20))))
	uploads := func(key string) (count int) {
		for upload := range env.Client.ListIncompleteUploads(t.Context(), env.Bucket, key, true) {
			check(t, upload.Err)
			count++
		}
		return count
	}
	// stall starts a writer, and returns once its upload to a key is stuck before its end.
	stall := func(key string, start func()) {
		proxy.ResetCounts()
		proxy.Set(testenv.Fault{Method: "POST", Path: "uploadId", Times: 1, Latency: hosts.Deadline})
		start()
		testenv.Eventually(t, "the last step of the upload", func() bool { return proxy.Count("POST", "uploadId") > 0 })
		expect(t, "uploads under way", uploads(key), 1)
	}

	for key, args := range map[string][]string{"a.tar": {"persist", "ws", env.URL("a.tar")}, "out/f": {"export", "ws", env.URL("out")}} {
		cmd := h.Command(args...)
		stall(key, func() { check(t, cmd.Start()) })
		h.Run("gc")
		expect(t, "uploads of a live "+args[0], uploads(key), 1)
		check(t, cmd.Process.Kill())
		_ = cmd.Wait()
		h.Run("gc")
		expect(t, "uploads of a killed "+args[0], uploads(key), 0)
	}

	upload(t, env, "data/from", []byte("text"))
	m, renamed := h.Mount(env.URL("data")), make(chan error)
	var status fs.Status
	h.JSON(&status, "status", m.Dir)
	stall("data/to", func() { go func() { renamed <- os.Rename(m.Path("from"), m.Path("to")) }() })
	check(t, syscall.Kill(status.PID, syscall.SIGKILL))
	check(t, <-renamed)
	testenv.Eventually(t, "the successor's sweep", func() bool { return uploads("data/to") == 0 })
	m.Unmount()
}
