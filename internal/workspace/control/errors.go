package control

import (
	"context"
	"errors"
	"syscall"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/mountpoint"
	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
	"wsfs/internal/storage/volume"
	"wsfs/tarutil"
)

// remoteError is an error that has crossed the socket. It keeps its code, and still
// matches the error that the code stands for.
type remoteError struct {
	Code    errcode.Code `json:"code"`
	Message string       `json:"message"`
	Member  []byte       `json:"member,omitempty"` // need not be UTF-8
	Reason  string       `json:"reason,omitempty"`
}

// causes are the errors that callers match with errors.Is.
var causes = []error{
	volume.ErrLeaseLost, volume.ErrInvalid, volume.ErrNotFound, volume.ErrExists, volume.ErrInUse, volume.ErrReadOnly,
	volume.ErrClosed, volume.ErrVersion, pack.ErrDamaged, objstore.ErrConflict, mountpoint.ErrBusy,
	syscall.ENOSPC, context.Canceled,
}

func toRemote(err error) *remoteError {
	if err == nil {
		return nil
	}
	e := &remoteError{Code: errcode.Of(err).InCommand(), Message: err.Error()}
	if bad, ok := errors.AsType[*tarutil.Error](err); ok {
		e.Member, e.Reason = []byte(bad.Member), bad.Reason
	}
	return e
}

func (e *remoteError) Error() string           { return e.Message }
func (e *remoteError) ErrorCode() errcode.Code { return e.Code }

func (e *remoteError) Unwrap() error {
	if e.Code == errcode.BadArchive {
		return &tarutil.Error{Member: string(e.Member), Reason: e.Reason}
	}
	for _, cause := range causes {
		if errcode.Of(cause) == e.Code {
			return cause
		}
	}
	return nil
}
