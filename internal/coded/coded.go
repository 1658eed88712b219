// Package coded makes the errors that reach snapd's callers with a code.
package coded

import (
	"fmt"

	"wsfs/client"
	"wsfs/internal/base/audit"
)

// Errorf returns a *client.Error.
func Errorf(code client.Code, format string, args ...any) error {
	return &client.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Outcome returns what the audit log calls a failure with this code.
func Outcome(code client.Code) string {
	if code == client.CodeUnauthorized || code == client.CodeForbidden || code == client.CodeLimit {
		return audit.Denied
	}
	return audit.Failed
}
