package control

import (
	"bufio"
	"encoding/json"

	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/merge"
	"wsfs/internal/workspace/ops"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// A connection carries a greeting from the holder, a request, a body if the operation
// streams, and a reply. Each but the body is one line of JSON. A mount outlives an
// upgrade, so the two ends may be of different releases.
const (
	protocolVersion = 1
	// importVersion is the version of an import's body, which is ops.ImportSteps in gob.
	importVersion = 1
)

type greeting struct {
	Version       int    `json:"version"`
	ImportVersion int    `json:"import_version,omitempty"` // zero if the holder lacks OpImport
	Status        Status `json:"status"`
}

type request struct {
	Op        Op                 `json:"op"`
	Snapshot  string             `json:"snapshot,omitempty"` // for OpSnapshot, empty asks for a scheduled one
	Labels    map[string]string  `json:"labels,omitempty"`
	Retention ops.Retention      `json:"retention,omitzero"`
	Hydrate   ops.HydrateOptions `json:"hydrate,omitzero"`
	Change    vfs.PathChange     `json:"change,omitzero"`
	Merge     []byte             `json:"merge,omitempty"` // ops.MergeOptions in gob, since paths need not be UTF-8
	Force     bool               `json:"force,omitempty"`
	// StayFrozen asks for the reply to OpCommit at once, and for a guest to stay frozen
	// until the caller hangs up.
	StayFrozen bool `json:"hold,omitempty"`
}

type reply struct {
	// Snapshot names the one that was taken, or that keeps what was replaced.
	Snapshot    string          `json:"snapshot,omitempty"`
	Entry       volume.Snapshot `json:"entry,omitzero"` // its JSON lacks the name
	Removed     []string        `json:"removed,omitempty"`
	Summary     tarutil.Summary `json:"summary,omitzero"`
	Overwritten tarutil.Report  `json:"overwritten,omitzero"`
	Merged      merge.Result    `json:"merged,omitzero"`
	Inode       vfs.Inode       `json:"inode,omitzero"`
	Error       *remoteError    `json:"error,omitempty"`
}

func readLine(in *bufio.Reader, into any) error {
	line, err := in.ReadBytes('\n')
	if err != nil {
		return err
	}
	return json.Unmarshal(line, into)
}
