package csi

import (
	"context"
	"errors"

	"wsfs/internal/base/errcode"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// grpcCodes omits errcode.NoBucket, because NotFound would tell Kubernetes that the volume is gone.
var grpcCodes = map[errcode.Code]codes.Code{
	errcode.Invalid:       codes.InvalidArgument,
	errcode.NotFound:      codes.NotFound,
	errcode.NoHostFile:    codes.NotFound,
	errcode.Exists:        codes.AlreadyExists,
	errcode.WorkspaceBusy: codes.FailedPrecondition,
	errcode.InUse:         codes.FailedPrecondition,
	errcode.MountBusy:     codes.FailedPrecondition,
	errcode.NewerFormat:   codes.FailedPrecondition,
	errcode.NotDurable:    codes.Unavailable,
	errcode.Conflict:      codes.Aborted,
	errcode.Interrupted:   codes.Canceled,
	errcode.NoSpace:       codes.ResourceExhausted,
	errcode.Damaged:       codes.DataLoss,
}

func statusOf(err error) *status.Status {
	if st, ok := status.FromError(err); ok {
		return st
	}
	code, known := grpcCodes[errcode.Of(err)]
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		code = codes.DeadlineExceeded
	case !known:
		code = codes.Internal
	}
	return status.New(code, err.Error())
}

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

// required takes alternating field names and values, and fails if a value is empty.
func required(namesAndValues ...string) error {
	for i := 0; i < len(namesAndValues); i += 2 {
		if namesAndValues[i+1] == "" {
			return invalid("%s is missing", namesAndValues[i])
		}
	}
	return nil
}
