// Package fileworker is the process that runs file calls in a guest, one at a time, each as
// its user. The agent starts its own program under the name Name to run it.
//
// It must link statically, so it imports neither net nor os/user.
package fileworker

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"runtime"
	"runtime/debug"

	"wsfs/internal/guest/proto"
	"wsfs/tarutil"
)

// Name is the argv[0] under which the agent's program runs Main.
const Name = "snapd-file"

// Request is a call for a worker. It is sent as one frame, followed by the stream of the call's
// input if it has one. The worker answers with the stream of the output, and an Outcome.
type Request struct {
	proto.FileCall
	As     User   `json:"as"`
	Device uint64 `json:"device,omitempty"` // of the mount that FileCall.Stream names
	Names  Names  `json:"names,omitzero"`   // for the entries of an operation as root
}

// Outcome is the result or the error of a call.
type Outcome struct {
	proto.Message
	// Last says that the worker ends, because it has not read all of the call's input.
	Last bool `json:"last,omitempty"`
}

// Main serves requests from stdin. Closing that aborts a call that has input, and ends the worker.
func Main() error {
	if len(os.Args) != 1 || os.Getuid() != 0 {
		return errors.New("only the agent starts " + Name)
	}
	return serve(os.Stdin, os.Stdout)
}

// serve changes the user of its thread, so that thread never runs another goroutine.
func serve(requests, replies *os.File) error {
	runtime.LockOSThread()
	in, out := newInbox(requests), bufio.NewWriterSize(replies, smallBuffer)
	for {
		var r Request
		if err := ReadValue(in.frames, &r); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		var outcome Outcome
		input := &input{inbox: in}
		restore, err := r.becomeUser()
		if err != nil {
			return err
		}
		result, err := run(r, input, StreamWriter{out})
		if err == nil {
			outcome.Body, err = json.Marshal(result)
		}
		if err != nil {
			outcome.Error = r.Failure(err)
		}
		outcome.Last = r.Op.HasInput() && !input.ended.Load()
		if err := errors.Join(restore(), StreamWriter{out}.End(), WriteValue(out, outcome), out.Flush()); err != nil || outcome.Last {
			return err
		}
		if r.Op == proto.FilePack || r.Op == proto.FileUnpack {
			debug.FreeOSMemory() // or every pause would store the buffers
		}
	}
}

func (r Request) becomeUser() (restore func() error, err error) {
	if r.Op.AsRoot() {
		return r.As.createAs()
	}
	return r.As.become(r.Op == proto.FileOwn)
}

func run(r Request, in *input, out io.Writer) (any, error) {
	if r.Op.AsRoot() {
		return runAsRoot(r, in, out)
	}
	c, name := r.FileCall, string(r.Path)
	switch c.Op {
	case proto.FileRead:
		return nil, readFile(out, name, c.Offset, c.Length)
	case proto.FileWrite:
		return writeFile(in, c)
	case proto.FileStat:
		return statFile(name, !c.NoFollow, c.MissingOK)
	case proto.FileList:
		return nil, listDir(out, name, string(c.Name), int(c.Length))
	case proto.FileMkdir:
		return nil, makeDir(name, c.Mode, c.Recursive)
	case proto.FileRemove:
		return nil, removeFile(name, c.Recursive)
	case proto.FilePack:
		return shortenPaths(tarutil.Pack(context.Background(), out, name, string(c.Name)))
	case proto.FileUnpack:
		return shortenPaths(tarutil.Unpack(in.untilAborted(), in, name, string(c.Name)))
	case proto.FileOwn:
		return nil, own(in, name)
	case proto.FileLocate:
		return locate(r), nil
	}
	return nil, proto.UnknownCall("file." + string(c.Op))
}

// own gives the files that src names to this process's user and group.
func own(src io.Reader, dir string) error {
	for names := bufio.NewReader(src); ; {
		name, err := names.ReadString(0)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			err = os.Lchown(dir+"/"+name[:len(name)-1], os.Getuid(), os.Getgid())
		}
		if err != nil {
			return err
		}
	}
}

// shortenPaths shortens the paths in a summary, so that it fits in one frame.
func shortenPaths(s tarutil.Summary, err error) (tarutil.Summary, error) {
	const keep = 128
	for _, notes := range [][]tarutil.Note{s.LeftOut.First, s.Changed.First} {
		for i, n := range notes {
			if len(n.Path) > 2*keep {
				notes[i].Path = n.Path[:keep] + "..." + n.Path[len(n.Path)-keep:]
			}
		}
	}
	return s, err
}
