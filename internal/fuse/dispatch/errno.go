package dispatch

import (
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/pack"
)

// MustWait is an adapter's answer to a request that cannot be served in place. It never
// reaches the kernel.
const MustWait = fuse.Status(syscall.EINPROGRESS)

// Kind is a kind of mount. The same failure can mean different things on each: a program
// can act on a bucket's refusal of an object, but not on a refusal by a workspace's store.
type Kind int

// The kinds of mount. They can be combined as bits.
const (
	Workspace Kind = 1 << iota
	Bucket
)

// errnos maps error codes to errno values. The first row that applies wins, and an error
// that matches no row is EIO.
var errnos = []struct {
	code    errcode.Code
	on      Kind
	errno   syscall.Errno
	routine bool // it happens in normal use, so nobody needs to be told
}{
	{errcode.ReadOnly, Workspace, syscall.EROFS, true},
	{errcode.LeaseLost, Workspace, syscall.EROFS, true},
	{errcode.Conflict, Bucket, syscall.ESTALE, true},
	{errcode.Interrupted, Workspace | Bucket, syscall.EIO, true},
	{errcode.StoreDenied, Bucket, syscall.EACCES, false},
	{errcode.NoSpace, Workspace | Bucket, syscall.ENOSPC, false},
}

// Status returns the answer to a request that ended with err, which may be nil. It also
// says whether the server should report err, since an errno alone does not explain it.
//
// A bare syscall.Errno is the filesystem's own verdict, and is passed on. A wrapped one is
// about some file of the server's, and would mislead the caller.
func Status(kind Kind, err error) (status fuse.Status, report bool) {
	if errno, ok := err.(syscall.Errno); ok || err == nil { //nolint:errorlint // as above
		return fuse.Status(errno), false
	}
	if errors.Is(err, pack.ErrWouldWait) {
		return MustWait, false
	}
	for _, row := range errnos {
		if row.on&kind != 0 && hasCode(kind, err, row.code) {
			return fuse.Status(row.errno), !row.routine
		}
	}
	return fuse.EIO, true
}

// hasCode reports whether err or any of its causes has a code. errcode.Of gives only the
// outermost, which would hide a lost lease behind the failed commit that it caused.
func hasCode(kind Kind, err error, code errcode.Code) bool {
	switch {
	case code == errcode.Interrupted && errors.Is(err, context.Canceled):
		return true
	case code == errcode.NoSpace && kind == Bucket && errors.Is(err, syscall.ENOSPC):
		return true // the only local files of a bucket mount are those being written
	}
	return wrapsCode(err, code)
}

//nolint:errorlint // it walks the causes itself
func wrapsCode(err error, code errcode.Code) bool {
	if coded, ok := err.(errcode.Error); ok && coded.ErrorCode() == code {
		return true
	}
	switch e := err.(type) {
	case interface{ Unwrap() error }:
		return wrapsCode(e.Unwrap(), code)
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(e.Unwrap(), func(cause error) bool { return wrapsCode(cause, code) })
	}
	return false
}
