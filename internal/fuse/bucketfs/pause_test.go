package bucketfs

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/fuse/device"
	"wsfs/internal/fuse/dispatch"
	"wsfs/internal/testenv"
)

// paused is a real mount whose Conn can be replaced, and a Python that uses it.
type paused struct {
	outsider
	opts Options
	in   io.Writer
	out  *bufio.Reader

	mu   sync.Mutex // held while no request may be handled
	conn *Conn
}

const interpreter = `
import errno, os, sys
os.chdir(sys.argv[1])
for line in sys.stdin:
    try:
        result = eval(line)
    except OSError as e:
        result = errno.errorcode[e.errno]
    print(result, flush=True)
`

func newPaused(t *testing.T) *paused {
	testenv.RequireMount(t)
	testenv.Require(t, device.Check())
	p, dir := &paused{outsider: outsider{t, testenv.S3(t)}}, t.TempDir()
	python := testenv.Tool(t, "python3")
	p.opts = options(t, p.env.Config)
	device, err := device.Attach(dir, "test", device.Writable)
	check(t, err)
	p.opts.Notify, p.opts.MountPoints = device.Notify, []string{"mnt/inner"}
	p.opts.Owner.UID = uint32(os.Geteuid())
	p.conn, err = New(t.Context(), p.opts)
	check(t, err)
	served := make(chan error)
	go func() {
		err := device.Serve(dispatch.MaxMessage, func(request []byte, reply func([]byte)) {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.conn.Handle(request, reply)
		}, func(context.Context, bool) error { return nil })
		p.conn.Close()
		served <- errors.Join(err, device.Close()) // which an unmount may be waiting for
	}()
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	cmd := exec.CommandContext(ctx, python, "-c", interpreter, dir)
	t.Cleanup(func() {
		cancel()
		_ = cmd.Wait() // it was killed
		err := device.Unmount(dir, true)
		device.Stop()
		check(t, errors.Join(err, <-served))
	})
	cmd.Stderr = os.Stderr
	p.in, err = cmd.StdinPipe()
	check(t, err)
	out, err := cmd.StdoutPipe()
	check(t, errors.Join(err, cmd.Start()))
	p.out = bufio.NewReader(out)
	return p
}

// eval returns the value of an expression, or the name of its error number.
func (p *paused) eval(expression string) string {
	p.t.Helper()
	fmt.Fprintln(p.in, expression)
	line, err := p.out.ReadString('\n')
	check(p.t, err)
	return strings.TrimSpace(line)
}

func (p *paused) want(expression, want string) {
	p.t.Helper()
	expect(p.t, expression, p.eval(expression), want)
}

// outsider uses the bucket directly.
type outsider struct {
	t   *testing.T
	env *testenv.Env
}

func (p outsider) put(name, content string) {
	_, err := p.env.Client.PutObject(p.t.Context(), p.env.Bucket, "store/"+name, strings.NewReader(content), int64(len(content)), minio.PutObjectOptions{})
	check(p.t, err)
}

// objects returns NAME=CONTENT for all, with the random part of conflict copies cut.
func (p outsider) objects() string {
	var all []string
	for info := range p.env.Client.ListObjects(p.t.Context(), p.env.Bucket, minio.ListObjectsOptions{Recursive: true}) {
		o, err := p.env.Client.GetObject(p.t.Context(), p.env.Bucket, info.Key, minio.GetObjectOptions{})
		check(p.t, errors.Join(info.Err, err))
		data, err := io.ReadAll(o)
		check(p.t, errors.Join(err, o.Close()))
		name, _, _ := strings.Cut(strings.TrimPrefix(info.Key, "store/"), "-")
		all = append(all, name+"="+string(data))
	}
	return strings.Join(all, " ")
}

// pause resumes from nothing but what Save named, and returns a way to do so again.
func (p *paused) pause(meanwhile func()) (again func() *Conn) {
	func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		check(p.t, p.conn.Drain(p.t.Context()))
		state, files, err := p.conn.Save()
		check(p.t, err)
		p.conn.Close()
		contents := map[string][]byte{}
		for _, name := range files {
			contents[name], err = os.ReadFile(filepath.Join(p.conn.opts.Dir, name))
			check(p.t, err)
		}
		again = func() *Conn {
			opts := p.opts
			opts.Dir = p.t.TempDir()
			for name, data := range contents {
				check(p.t, os.WriteFile(filepath.Join(opts.Dir, name), data, 0o600))
			}
			c, err := Resume(p.t.Context(), opts, state)
			check(p.t, err)
			return c
		}
		meanwhile()
		p.conn = again()
	}()
	check(p.t, p.conn.Invalidate(p.t.Context()))
	return again
}

func TestPause(t *testing.T) {
	p := newPaused(t)
	for _, name := range []string{"cwd/both", "cwd/closed", "cwd/read", "cwd/unlinked"} {
		p.put(name, "old")
	}
	p.want(`os.chdir("cwd")`, "None")
	p.want(`open("closed").read()`, "old")
	half, both := p.eval(`os.open("half", os.O_WRONLY | os.O_CREAT, 0o755)`), p.eval(`os.open("both", os.O_WRONLY | os.O_APPEND)`)
	read, unlinked := p.eval(`os.open("read", os.O_RDONLY)`), p.eval(`os.open("unlinked", os.O_RDONLY)`)
	p.want(`os.write(`+half+`, b"1"), os.write(`+both+`, b"+"), os.unlink("unlinked"), os.path.exists("new")`, "(1, 1, None, False)")
	mountPoint := p.eval(`os.stat("../mnt/inner").st_ino`)

	p.pause(func() {
		expect(t, "the bucket during the pause", p.objects(), "cwd/both=old cwd/closed=old cwd/read=old")
		for _, name := range []string{"cwd/both", "cwd/closed", "cwd/new", "cwd/read"} {
			p.put(name, "theirs")
		}
	})
	p.want(`[os.stat(name).st_size for name in ("closed", "new", "read")]`, "[6, 6, 6]")
	p.want(`os.path.basename(os.getcwd()), oct(os.stat("half").st_mode)`, "('cwd', '0o100755')")
	p.want(`os.stat("../mnt/inner").st_ino`, mountPoint)
	p.want(`os.read(`+read+`, 9)`, "ESTALE")
	p.want(`os.read(`+unlinked+`, 9)`, "b'old'")
	p.want(`os.close(`+both+`)`, "ESTALE")
	p.want(`os.write(`+half+`, b"2")`, "1")

	again := p.pause(func() {})
	p.want(`os.write(`+half+`, b"3"), os.close(`+half+`)`, "(1, None)")
	const others = "cwd/both=theirs cwd/both.conflict=old+ cwd/closed=theirs %s cwd/new=theirs cwd/read=theirs"
	expect(t, "the bucket", p.objects(), fmt.Sprintf(others, "cwd/half=123"))

	// A fork that is stopped without ever running.
	fork := again()
	defer fork.Close()
	_, err := fork.Rescue(t.Context())
	check(t, err)
	expect(t, "the bucket", p.objects(), fmt.Sprintf(others, "cwd/half=123 cwd/half.partial=12"))
	left, err := os.ReadDir(fork.opts.Dir)
	check(t, err)
	expect(t, "files left in the spool", len(left), 0)
}
