package csi

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"wsfs/internal/cli"
	"wsfs/internal/storage/objstore"
)

// grpcCodes translates the codes that wsfs prints with --json.
var grpcCodes = map[string]codes.Code{
	"invalid_argument": codes.InvalidArgument,
	"not_found":        codes.NotFound,
	"already_exists":   codes.AlreadyExists,
	"workspace_busy":   codes.FailedPrecondition,
	"in_use":           codes.FailedPrecondition,
	"mount_busy":       codes.FailedPrecondition,
	"newer_format":     codes.FailedPrecondition,
	"not_durable":      codes.Unavailable,
	"conflict":         codes.Aborted,
	"interrupted":      codes.Canceled,
	"no_space":         codes.ResourceExhausted,
	"damaged":          codes.DataLoss,
}

func statusOf(err error) *status.Status {
	if st, ok := status.FromError(err); ok {
		return st
	}
	code, known := grpcCodes[cli.FailureOf(err).Code]
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		code = codes.DeadlineExceeded
	case !known || errors.Is(err, objstore.ErrNoBucket): // NotFound would say that a volume is gone
		code = codes.Internal
	}
	return status.New(code, err.Error())
}

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

// required takes the names of a request's fields and their values, in turns.
func required(namesAndValues ...string) error {
	for i := 0; i < len(namesAndValues); i += 2 {
		if namesAndValues[i+1] == "" {
			return invalid("%s is missing", namesAndValues[i])
		}
	}
	return nil
}
