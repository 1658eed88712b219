package e2b

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"math"
	"net/http"
	"strconv"
	"sync"
	"time"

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

	defaultPingInterval = 90 * time.Second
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

// errDeadline ends a stream whose Connect-Timeout-Ms have passed.
var errDeadline = errcode.New(errcode.Limit, "the call's time-out has passed")

func connectErrorOf(err error, problem client.Error) *connectError {
	if errors.Is(err, errDeadline) {
		return &connectError{"deadline_exceeded", problem.Message}
	}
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

// readRequest decodes the only message that a stream's caller sends.
func (c *call) readRequest(into any) error {
	body := bytes.NewReader(c.body)
	err := readMessage(body, into)
	if errors.Is(err, io.EOF) || err == nil && body.Len() > 0 {
		return errcode.Errorf(errcode.Invalid, "the call takes one message")
	}
	return err
}

// user returns the one on whose behalf envd is called, or "" for the sandbox's.
func (c *call) user() (string, error) {
	user, _, ok := c.r.BasicAuth()
	if !ok && c.r.Header.Get("Authorization") != "" {
		return "", errcode.Errorf(errcode.Unauthorized, `the header Authorization names a user, as "Basic " and base64 of "USER:"`)
	}
	return user, nil
}

// durationHeader reads a number of units. It returns zero if the header is missing.
func (c *call) durationHeader(name string, unit time.Duration) (time.Duration, error) {
	n, err := strconv.ParseInt(cmp.Or(c.r.Header.Get(name), "0"), 10, 64)
	if err != nil || n < 0 || n > int64(math.MaxInt64/unit) {
		return 0, errcode.Errorf(errcode.Invalid, "the header %s is not a whole number, or is out of range", name)
	}
	return time.Duration(n) * unit, nil
}

// connectTimeout returns zero for none.
func (c *call) connectTimeout() (time.Duration, error) {
	return c.durationHeader("Connect-Timeout-Ms", time.Millisecond)
}

// untilTimeout runs do with a context that ends at the call's time-out.
func (c *call) untilTimeout(do func(context.Context) error) error {
	limit, err := c.connectTimeout()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeoutCause(c.ctx, cmp.Or(limit, math.MaxInt64), errDeadline)
	defer cancel()
	if err = do(ctx); err != nil && errors.Is(context.Cause(ctx), errDeadline) {
		return errDeadline
	}
	return err
}

// keepAlive runs do, which sends the messages of a stream. After the first, it fills each silence with ping.
func (c *call) keepAlive(ping any, do func(send func(message any) error) error) error {
	interval, err := c.durationHeader("Keepalive-Ping-Interval", time.Second)
	if err != nil {
		return err
	}
	interval = cmp.Or(interval, defaultPingInterval)
	var writing sync.Mutex // guards the reply
	timer := time.NewTimer(interval)
	timer.Stop()
	sendLocked := func(message any) error {
		defer writing.Unlock()
		defer timer.Reset(interval)
		return c.sendMessage(message)
	}
	ctx, cancel := context.WithCancel(c.ctx)
	var pinging sync.WaitGroup
	pinging.Go(func() {
		for {
			select {
			case <-timer.C:
				if writing.TryLock() { // otherwise a message is on its way
					_ = sendLocked(ping) // if the caller has gone, the call's context ends
				}
			case <-ctx.Done():
				return
			}
		}
	})
	defer pinging.Wait()
	defer cancel()
	return do(func(message any) error {
		writing.Lock()
		return sendLocked(message)
	})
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
