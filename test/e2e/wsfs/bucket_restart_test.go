package wsfs_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/fs"
	"wsfs/internal/testenv"
	"wsfs/internal/testenv/hosts"
)

// bucketUser works in rounds until its input ends, and prints the number of each.
// One file and one listing stay open throughout.
const bucketUser = `
import os, select, sys
os.chdir(sys.argv[1])
held = os.open("held", os.O_RDWR | os.O_CREAT | os.O_EXCL)
inode = os.fstat(held).st_ino
listing = os.scandir("old")
first = next(listing).name
n = 0
while not select.select([sys.stdin], [], [], 0)[0]:
    os.write(held, b"%d," % n)
    os.mkdir("work")
    for name in ("new", "spare"):
        with open("work/" + name, "x") as f:
            f.write(name + str(n))
    os.rename("work/new", "work/file")
    os.unlink("work/spare")
    os.mkdir("work/empty")
    os.rmdir("work/empty")
    assert os.listdir("work") == ["file"]
    os.rename("work", "done%d" % n)
    with open("done%d/file" % n) as f:
        assert f.read() == "new%d" % n
    n += 1
    print(n, flush=True)
assert [first] + [e.name for e in listing] == ["a", "b"]
assert os.stat("held").st_ino == inode
os.close(held)
`

func TestBucketMountOutlivesItsServer(t *testing.T) {
	env := testenv.S3(t)
	want := map[string]string{"data/old/a": "a", "data/old/b": "b"}
	for key, text := range want {
		upload(t, env, key, []byte(text))
	}
	proxy := env.Proxy(t)
	h := hosts.New(t, proxy.Env)
	m := h.Mount(env.URL("data"))
	user := h.Program(testenv.Tool(t, "python3"), "-c", bucketUser, m.Dir)
	var complaints strings.Builder
	user.Stderr = &complaints
	stop, err := user.StdinPipe()
	check(t, err)
	out, err := user.StdoutPipe()
	check(t, err)
	check(t, user.Start())
	lines, rounds := bufio.NewScanner(out), 0
	awaitRound := func() bool {
		if !lines.Scan() {
			return false
		}
		rounds++
		return true
	}
	ended := make(chan struct{})
	if !awaitRound() {
		t.Fatal(user.Wait(), complaints.String())
	}
	go func() {
		defer close(ended)
		for awaitRound() {
		}
	}()

	// Each server is killed once the bucket has got a request of some kind from it.
	killed := 0
	for i := range 10 {
		var status fs.Status
		testenv.Eventually(t, "a new server", func() bool {
			h.JSON(&status, "status", m.Dir)
			return status.PID != killed
		})
		method := []string{"PUT", "DELETE", "POST"}[i%3]
		proxy.ResetCounts()
		testenv.Eventually(t, "a "+method, func() bool {
			select {
			case <-ended:
				t.Fatal(user.Wait(), complaints.String())
			default:
			}
			return proxy.Count(method, "") > 0
		})
		killed = status.PID
		check(t, syscall.Kill(killed, syscall.SIGKILL))
	}
	check(t, stop.Close())
	<-ended
	if err := user.Wait(); err != nil {
		t.Fatal(err, complaints.String())
	}
	var status fs.Status
	h.JSON(&status, "status", m.Dir)
	expect(t, "problems", strings.Join(status.Problems, "\n"), "")
	m.Unmount()

	for n := range rounds {
		want["data/held"] += fmt.Sprintf("%d,", n)
		want[fmt.Sprintf("data/done%d/", n)], want[fmt.Sprintf("data/done%d/file", n)] = "", fmt.Sprint("new", n)
	}
	got := map[string]string{}
	sizes, _ := objects(t, env, "data/")
	for key := range sizes {
		o, err := env.Client.GetObject(t.Context(), env.Bucket, key, minio.GetObjectOptions{})
		check(t, err)
		data, err := io.ReadAll(o)
		check(t, err)
		check(t, o.Close())
		got[key] = string(data)
	}
	expect(t, "the objects", fmt.Sprint(got), fmt.Sprint(want))
	spools, err := os.ReadDir(filepath.Join(h.StateDir, "spool"))
	check(t, err)
	expect(t, "spools left", len(spools), 0)
}
