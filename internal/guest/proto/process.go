package proto

import (
	"path"
	"strings"
)

// A process is a job that its callers leave and come back to. The released agent lacks these calls.
const (
	OpSpawn Op = "job.spawn" // Start, with Process → Job
	OpNote  Op = "job.note"  // Wait → Job, with Process.Note as data
	OpJoin  Op = "job.join"  // Reader → Job; from that state on, the job waits for the reader rather than drop output
	OpLeave Op = "job.leave" // Reader; undoes OpJoin, as Thaw.Release does
)

// MaxReaders bounds those who have joined one job.
const MaxReaders = 16

// Process is the part of a Start that makes it one. Its Dir is then as for FromHome, and Release
// leaves its stdin open.
type Process struct {
	Tag  string `json:"-"`              // stays on the host
	Note []byte `json:"note,omitempty"` // kept until the job is done
}

// Reader names one reader of a job.
type Reader struct {
	ID     string `json:"id"`
	Reader uint64 `json:"reader"` // not zero
}

// FromHome returns a clean, absolute path. One that is relative, or that starts with the name "~", starts at home.
func FromHome(home, name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	} else if name == "~" || strings.HasPrefix(name, "~/") {
		name = name[1:]
	}
	return path.Join("/", home, name)
}
