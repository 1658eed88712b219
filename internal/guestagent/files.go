package guestagent

import (
	"encoding/json"

	"wsfs/internal/guestproto"
)

// callFile serves the calls whose names start with "file.".
func (a *agent) callFile(op guestproto.Op, _ json.RawMessage, _ []byte) (result any, out []byte, err error) {
	return nil, nil, unknown(string(op))
}

// fileTask returns the task of a pipe whose name starts with "file.", or nil.
func (a *agent) fileTask(guestproto.Task) task { return nil }
