package e2b

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"wsfs/client"
	"wsfs/internal/base/errcode"
)

// envd speaks the Connect protocol, in JSON. A unary call is an ordinary request and reply. In a stream,
// each message follows a byte of flags and its length, and the reply's last message says how the call has ended.

// ConnectStreamType is the content type of a stream.
const ConnectStreamType = "application/connect+json"

const (
	messageHead = 5
	endFlag     = 2
	maxMessage  = 8 << 20
)

type connectError struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

// connectCodes lacks those that become "internal".
var connectCodes = map[client.Code]string{
	client.CodeInvalid:      "invalid_argument",
	client.CodeNoCommand:    "invalid_argument",
	client.CodeCannotRun:    "invalid_argument",
	client.CodeIsDirectory:  "invalid_argument",
	client.CodeNotDirectory: "invalid_argument",
	client.CodeSpecialFile:  "invalid_argument",
	client.CodeUnauthorized: "unauthenticated",
	client.CodeForbidden:    "permission_denied",
	client.CodePermission:   "permission_denied",
	client.CodeReadOnly:     "permission_denied",
	client.CodeNotFound:     "not_found",
	client.CodeNoFile:       "not_found",
	client.CodeExists:       "already_exists",
	client.CodeFileExists:   "already_exists",
	client.CodeNotEmpty:     "failed_precondition",
	client.CodeStdinClosed:  "failed_precondition",
	client.CodeIncompatible: "failed_precondition",
	client.CodeLimit:        "resource_exhausted",
	client.CodeNoSpace:      "resource_exhausted",
	client.CodeBusy:         "unavailable",
	client.CodeUnavailable:  "unavailable",
}

// connectStatuses has the status of each code, in a unary call.
var connectStatuses = map[string]int{
	"invalid_argument":    http.StatusBadRequest,
	"failed_precondition": http.StatusBadRequest,
	"unauthenticated":     http.StatusUnauthorized,
	"permission_denied":   http.StatusForbidden,
	"not_found":           http.StatusNotFound,
	"already_exists":      http.StatusConflict,
	"resource_exhausted":  http.StatusTooManyRequests,
	"internal":            http.StatusInternalServerError,
	"unavailable":         http.StatusServiceUnavailable,
}

func connectErrorOf(problem client.Error) *connectError {
	return &connectError{cmp.Or(connectCodes[problem.Code], "internal"), problem.Message}
}

// readMessage decodes the next message of a stream. It returns io.EOF after the last.
func readMessage(stream io.Reader, into any) error {
	var head [messageHead]byte
	if _, err := io.ReadFull(stream, head[:]); errors.Is(err, io.EOF) {
		return io.EOF
	} else if err != nil {
		return errcode.Errorf(errcode.Invalid, "a message is cut short: %v", err)
	}
	size := int64(binary.BigEndian.Uint32(head[1:]))
	if head[0] != 0 || size > maxMessage {
		return errcode.Errorf(errcode.Invalid, "a message is not compressed, and has at most %d MiB", maxMessage>>20)
	}
	text, err := io.ReadAll(io.LimitReader(stream, size))
	if int64(len(text)) < size {
		return errcode.Errorf(errcode.Invalid, "a message is cut short: %v", cmp.Or(err, io.ErrUnexpectedEOF))
	}
	return decode(text, into)
}

// sendMessage adds to the reply of a route whose style is connectStream.
func (c *call) sendMessage(message any) error { return c.sendFlagged(0, message) }

func (c *call) endStream(failure *connectError) {
	_ = c.sendFlagged(endFlag, struct { // the caller may have gone
		Error *connectError `json:"error,omitempty"`
	}{failure})
}

func (c *call) sendFlagged(flags byte, message any) error {
	text, err := json.Marshal(message)
	if err != nil {
		return err
	}
	head := binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(text)))
	return c.w.writeEvent(ConnectStreamType, append(head, text...))
}
