package guestagent

import (
	"encoding/json"

	"wsfs/internal/guestproto"
)

type network struct{}

// callNetwork serves the calls whose names start with "net.".
func (a *agent) callNetwork(op guestproto.Op, _ json.RawMessage, _ []byte) (result any, out []byte, err error) {
	return nil, nil, unknown(string(op))
}
