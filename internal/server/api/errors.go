package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"wsfs/client"
	"wsfs/internal/base/errcode"
	"wsfs/tarutil"
)

var statuses = map[client.Code]int{
	client.CodeInvalid:      http.StatusBadRequest,
	client.CodeUnauthorized: http.StatusUnauthorized,
	client.CodeForbidden:    http.StatusForbidden,
	client.CodeNotFound:     http.StatusNotFound,
	client.CodeExists:       http.StatusConflict,
	client.CodeBusy:         http.StatusConflict,
	client.CodeWrongState:   http.StatusConflict,
	client.CodeIncompatible: http.StatusConflict,
	client.CodeStdinClosed:  http.StatusConflict,
	client.CodeNoCommand:    http.StatusUnprocessableEntity,
	client.CodeCannotRun:    http.StatusUnprocessableEntity,
	client.CodeUnsafeTar:    http.StatusUnprocessableEntity,
	client.CodeLimit:        http.StatusTooManyRequests,
	client.CodeFailed:       http.StatusInternalServerError,
	client.CodeUnavailable:  http.StatusServiceUnavailable,

	client.CodeNoFile:       http.StatusNotFound,
	client.CodeFileExists:   http.StatusConflict,
	client.CodeIsDirectory:  http.StatusConflict,
	client.CodeNotDirectory: http.StatusConflict,
	client.CodeNotEmpty:     http.StatusConflict,
	client.CodeSpecialFile:  http.StatusConflict,
	client.CodePermission:   http.StatusUnprocessableEntity, // 403 is for what the daemon denies
	client.CodeReadOnly:     http.StatusUnprocessableEntity,
	client.CodeNoSpace:      http.StatusInsufficientStorage,
}

// problem is a client.Error that huma can send.
type problem client.Error

func (p *problem) Error() string           { return p.Message }
func (p *problem) GetStatus() int          { return p.Status }
func (p *problem) ErrorCode() errcode.Code { return errcode.Code(p.Code) }

func newProblem(code client.Code, format string, args ...any) *problem {
	return &problem{Status: statuses[code], Code: code, Message: fmt.Sprintf(format, args...)}
}

// huma has one hook, for the whole process, for the errors that it finds itself.
func init() {
	huma.NewError = func(status int, message string, details ...error) huma.StatusError {
		parts := []string{message}
		for _, err := range details {
			// The value that huma would quote may hold secrets.
			if detail, ok := errors.AsType[*huma.ErrorDetail](err); ok {
				parts = append(parts, detail.Location+": "+detail.Message)
			}
		}
		p := &problem{Status: status, Code: client.CodeInvalid, Message: strings.Join(parts, "; ")}
		if status >= http.StatusInternalServerError {
			p.Code = client.CodeFailed
		} else if status == http.StatusUnprocessableEntity {
			p.Status = http.StatusBadRequest
		}
		return p
	}
}

// translate gives an error its code, and logs one that is nobody's mistake.
func (s *server) translate(operation string, err error) *problem {
	if p, ok := errors.AsType[*problem](err); ok {
		return p
	}
	p := newProblem(codeOf(err), "%v", err)
	if bad, ok := errors.AsType[*tarutil.Error](err); ok {
		p.Member, p.Reason = bad.Member, bad.Reason
	}
	if p.Code == client.CodeFailed && !errors.Is(err, errAnswered) {
		s.log.Error("a request failed", "operation", operation, "error", err)
	}
	return p
}

func codeOf(err error) client.Code {
	if code := client.Code(errcode.Of(err).InAPI()); statuses[code] != 0 {
		return code
	}
	return client.CodeFailed
}

// missingIsNotFound marks an error about a path or key that the caller named.
// Elsewhere a missing file is the daemon's own trouble.
func missingIsNotFound(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return newProblem(client.CodeNotFound, "%v", err)
	}
	return err
}

func refuse(w http.ResponseWriter, code client.Code, message string) {
	newProblem(code, "%s", message).write(w)
}

func (p *problem) write(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(p.Status)
	_ = json.NewEncoder(w).Encode(p) // the caller may have gone
}
