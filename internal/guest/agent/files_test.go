package agent

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/link"
	"wsfs/internal/guest/proto"
)

func TestWhatAFileCallOutlasts(t *testing.T) {
	const stall = time.Second
	for name, c := range map[string]struct {
		silent, frozen bool
		want           error
	}{
		"a slow mount":         {},
		"a VM that is stopped": {silent: true, frozen: true},
		"a VM that hangs":      {silent: true, want: link.ErrStalled},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			over := make(chan struct{})
			if c.want == nil {
				time.AfterFunc(5*stall/2, func() { close(over) })
			} else {
				defer close(over)
			}
			slow := func(context.Context, json.RawMessage, io.ReadWriter) (any, error) {
				<-over
				return nil, nil
			}
			var a agent
			call := func(arrival uint64, op proto.Op, body json.RawMessage, data []byte) (any, []byte, error) {
				if op == proto.OpPipeOpen {
					return nil, nil, with(body, func(o proto.PipeOpen) error { return a.pipes.open(o.Pipe, slow, o.Args) })
				} else if c.silent {
					<-over
				}
				return a.call(arrival, op, body, data)
			}
			client := link.NewClient(func(context.Context) (net.Conn, error) {
				host, guest := net.Pipe()
				go func() { _ = serveControl(&briefLine{guest, 1 << 30}, call) }()
				return host, nil
			})
			defer client.Close()
			err := client.CallFile(t.Context(), link.FileCall{Stall: stall, Gate: new(sync.Mutex), Frozen: func() bool { return c.frozen }})
			if !errors.Is(err, c.want) {
				t.Fatalf("got %v, want %v", err, c.want)
			}
		})
	}
}

// FuzzResolve compares with the standard library, wherever a path exists.
func FuzzResolve(f *testing.F) {
	dir := f.TempDir()
	err := errors.Join(os.MkdirAll(dir+"/a/b", 0o755), os.Symlink("a/b", dir+"/deep"), os.Symlink(dir+"/deep/", dir+"/a/abs"), os.Symlink("loop", dir+"/loop"))
	if err != nil {
		f.Fatal(err)
	}
	for _, seed := range []string{"deep/..", "a//abs/../abs/.", "deep/", "loop/x", "no/../a"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, name string) {
		got, err := resolve(dir+"/"+name, true)
		if _, missing := os.Stat(dir + "/" + name); missing != nil {
			return
		}
		if want, _ := filepath.EvalSymlinks(dir + "/" + name); err != nil || got != want {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
	})
}

func TestAFailedOverwriteSaysWhatItLeaves(t *testing.T) {
	// A file that cannot shrink takes the new bytes, and keeps the rest of the old.
	fd, err := unix.MemfdCreate("old", unix.MFD_ALLOW_SEALING)
	if err != nil {
		t.Fatal(err)
	}
	file := os.NewFile(uintptr(fd), "old")
	defer file.Close()
	_, err = file.WriteString("the old content")
	if _, sealErr := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK); err != nil || sealErr != nil {
		t.Fatal(err, sealErr)
	}
	call := proto.FileCall{Op: proto.FileWrite, Path: []byte(fdPath(file))}
	got := fileFailure(call, overwrite(strings.NewReader("new"), fdPath(file), call))
	if got.Code != proto.CodePermission || !strings.Contains(got.Message, "a mixture of its old and new content") {
		t.Fatalf("got %+v", got)
	}
}
