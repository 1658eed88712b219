package tarutil

import (
	"fmt"
	"strconv"

	"wsfs/internal/base/errcode"
)

// ErrorCode is the stable code of every [Error].
const ErrorCode = "unsafe_or_invalid_tar"

// Error reports an archive, or a tree being archived, that breaks the policy. Retrying cannot help.
// A failure of the source, the destination or the context is never an Error; it is returned
// wrapped, for errors.Is.
type Error struct {
	// Member is the raw name of the offending member, and is not safe to print.
	// It is empty when the fault lies with the archive as a whole.
	Member string
	// Reason is safe to print.
	Reason string
}

// Error returns the code, the quoted member and the reason on one line.
func (e *Error) Error() string {
	if e.Member == "" {
		return ErrorCode + ": " + e.Reason
	}
	return ErrorCode + ": member " + quote(e.Member) + ": " + e.Reason
}

// ErrorCode returns the constant ErrorCode.
func (e *Error) ErrorCode() errcode.Code { return errcode.BadArchive }

func refuse(member, format string, args ...any) error {
	return &Error{Member: member, Reason: fmt.Sprintf(format, args...)}
}

// quote shortens and escapes untrusted bytes, so that they are safe in a terminal or a log.
func quote(s string) string {
	const keep = 100
	if len(s) > 2*keep {
		return strconv.Quote(s[:keep]) + "..." + strconv.Quote(s[len(s)-keep:])
	}
	return strconv.Quote(s)
}
