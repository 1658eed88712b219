package errcode

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
)

func TestOf(t *testing.T) {
	missing := New(NotFound, "missing")
	for want, err := range map[Code]error{
		"":          nil,
		Failed:      errors.New("plain"),
		NotFound:    errors.Join(context.Canceled, fmt.Errorf("wrapped: %w", missing)),
		NotDurable:  Errorf(NotDurable, "outermost: %w", missing),
		NoSpace:     &os.PathError{Op: "write", Err: syscall.ENOSPC},
		NoHostFile:  &os.PathError{Op: "open", Err: syscall.ENOENT},
		Interrupted: fmt.Errorf("wrapped: %w", context.Canceled),
	} {
		if got := Of(err); got != want {
			t.Errorf("%v has the code %q, want %q", err, got, want)
		}
	}
}

func TestErrorsOfOneCodeStayApart(t *testing.T) {
	a, b := New(NotFound, "missing"), New(NotFound, "missing")
	if err := Errorf(Failed, "%w", a); !errors.Is(err, a) || errors.Is(err, b) {
		t.Fatal("errors.Is must match the error itself, not its code")
	}
}
