// Package fileworker is the process that runs one file call in a guest, as the call's
// user. The agent starts its own program under the name Name to run it.
//
// It must link statically, so it imports neither net nor os/user.
package fileworker

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
	"wsfs/tarutil"
)

// Name is the argv[0] under which the agent's program runs Main.
const Name = "snapd-file"

// ReportFD is the descriptor to which a worker writes its result or error.
const ReportFD = 3

// Main runs the file call given as the program's argument, with the call's data on stdin and
// stdout. SIGTERM aborts it.
func Main() error {
	var call proto.FileCall
	if len(os.Args) != 2 || json.Unmarshal([]byte(os.Args[1]), &call) != nil {
		return errors.New("only the agent starts " + Name)
	}
	var outcome proto.Message
	result, err := runFileOp(call)
	if err == nil {
		outcome.Body, err = json.Marshal(result)
	}
	if err != nil {
		outcome.Error = fileFailure(call, err)
	}
	_ = os.Stdout.Close() // the agent reads stdout to its end before it reads the report
	return json.NewEncoder(os.NewFile(ReportFD, "report")).Encode(outcome)
}

func runFileOp(c proto.FileCall) (any, error) {
	name := string(c.Path)
	switch c.Op {
	case proto.FileRead:
		return nil, readFile(os.Stdout, name, c.Offset, c.Length)
	case proto.FileWrite:
		_, input := abortableInput()
		return writeFile(input, c)
	case proto.FileStat:
		return statFile(name, !c.NoFollow, c.MissingOK)
	case proto.FileList:
		return nil, listDir(os.Stdout, name, string(c.Name), int(c.Length))
	case proto.FileMkdir:
		return nil, makeDir(name, c.Mode, c.Recursive)
	case proto.FileRemove:
		return nil, removeFile(name, c.Recursive)
	case proto.FilePack:
		return shortenPaths(tarutil.Pack(context.Background(), os.Stdout, name, string(c.Name)))
	case proto.FileUnpack:
		ctx, input := abortableInput()
		return shortenPaths(tarutil.Unpack(ctx, input, name, string(c.Name)))
	case proto.FileOwn:
		return nil, own(os.Stdin, name)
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

// abortableInput returns a context and stdin for an operation that must clean up when it is
// aborted. SIGTERM then cancels the context and fails the read, instead of killing the process.
func abortableInput() (context.Context, io.Reader) {
	ctx, _ := signal.NotifyContext(context.Background(), unix.SIGTERM)
	_ = unix.SetNonblock(0, true) // it is a pipe
	input := os.NewFile(0, "input")
	context.AfterFunc(ctx, func() { _ = input.SetReadDeadline(time.Now()) })
	return ctx, input
}

var errnoCodes = map[unix.Errno]string{
	unix.ENOENT: proto.CodeNoFile, unix.EEXIST: proto.CodeFileExists,
	unix.EACCES: proto.CodePermission, unix.EPERM: proto.CodePermission, unix.EROFS: proto.CodeReadOnly,
	unix.EISDIR: proto.CodeIsDirectory, unix.ENOTDIR: proto.CodeNotDirectory, unix.ENOTEMPTY: proto.CodeNotEmpty,
	unix.ENOSPC: proto.CodeNoSpace, unix.EDQUOT: proto.CodeNoSpace, unix.EFBIG: proto.CodeNoSpace,
	unix.ELOOP: proto.CodeBadPath, unix.ENAMETOOLONG: proto.CodeBadPath, unix.EILSEQ: proto.CodeBadPath,
	unix.EINVAL: proto.CodeBadPath, unix.EBUSY: proto.CodeBadPath,
}

func fileFailure(c proto.FileCall, err error) *proto.Error {
	code := proto.CodeFailed
	if known, ok := errors.AsType[*proto.Error](err); ok {
		code = known.Code
	} else if _, ok := errors.AsType[*tarutil.Error](err); ok {
		code = proto.CodeBadArchive
	} else if errno, ok := errors.AsType[unix.Errno](err); ok && errnoCodes[errno] != "" {
		code = errnoCodes[errno]
	}
	if failed, ok := errors.AsType[*fs.PathError](err); ok && c.Op != proto.FileUnpack {
		// Name the failing path only if it differs from the caller's: a parent or a descendant.
		err = failed.Err
		if path.IsAbs(failed.Path) && failed.Path != string(c.Path) {
			err = fmt.Errorf("at %.300q: %w", failed.Path, err)
		}
	}
	return &proto.Error{Code: code, Message: fmt.Sprintf("%s %.300q: %v", c.Op, c.Path, err)}
}
