// Package joblist is what the host keeps of a sandbox's jobs: their records and their last output.
// A guest forgets those at a stop, and cannot be asked during a pause.
//
// The list is lines of JSON: a header, and then entries, of which a later one replaces an earlier
// one of the same job. A running VM's directory has it as a file that grows, and a save stores it.
package joblist

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"

	"wsfs/internal/guest/proto"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/secrets"
	"wsfs/sandbox/model"
)

// Format is the newest version of a list.
const Format = 2

const (
	// MaxTail bounds the output that is kept of one stream, and maxOutput that of all jobs.
	MaxTail, maxOutput = 64 << 10, 1 << 20

	// maxEntries is passed only if a guest claims more running jobs than it can have. Finished jobs
	// go once there are more than proto.MaxJobs.
	maxEntries = 2 * proto.MaxJobs

	// maxOverlaps bounds the other jobs that an entry names.
	maxOverlaps = 16

	// maxPrints is passed only by those of running jobs.
	maxPrints = 256

	// statusKilled is that of a job which ended with its VM.
	statusKilled = 128 + 9
)

// Entry is one job. Its JSON is a stored format. Its slices are never changed in place.
type Entry struct {
	// Its Number counts the sandbox's jobs, across boots.
	proto.ListedJob
	Interrupted bool `json:"interrupted,omitempty"`
	// Login marks a session, whose output is for its caller alone: it may be a download.
	Login bool `json:"login,omitempty"`
	// Tag is what a process is found by.
	Tag string `json:"tag,omitempty"`
	// Output is the end of stdout and of stderr, up to StdoutBytes and StderrBytes.
	Output [2][]byte `json:"output,omitzero"`

	// Before and After name the workspace's snapshots around a tracked job.
	Before      string   `json:"before,omitempty"`
	After       string   `json:"after,omitempty"`
	NotRecorded string   `json:"not_recorded,omitempty"` // why one of them is missing
	Overlaps    []string `json:"overlaps,omitempty"`

	// Prints has the tags of the secrets that it was given, until it is done.
	Prints []uint32 `json:"prints,omitempty"`
}

// Describe returns the job as callers see it.
func (e Entry) Describe() model.Job {
	return model.Job{
		ID: e.ID, Command: e.Command, PID: e.PID, Started: e.Started, Done: e.Done, ExitCode: e.ExitCode,
		TimedOut: e.TimedOut, Service: e.Service, Terminal: e.Terminal,
		OutOfMemory: e.OutOfMemory, StdoutBytes: e.StdoutBytes, StderrBytes: e.StderrBytes, Interrupted: e.Interrupted,
		Changed: e.After != "" && e.After != e.Before, Overlapped: len(e.Overlaps) > 0, NotRecorded: e.NotRecorded,
	}
}

// Written returns how much a job has written to stdout and to stderr.
func Written(job proto.Job) [2]int64 { return [2]int64{job.StdoutBytes, job.StderrBytes} }

// Read answers as a guest would.
func (e Entry) Read(offsets [2]int64) (out proto.Output, pieces [2][]byte) {
	out.Job, out.End = e.Job, e.Done
	for stream, end := range Written(e.Job) {
		start := end - int64(len(e.Output[stream]))
		out.Offsets[stream] = max(offsets[stream], start)
		pieces[stream] = e.Output[stream][min(out.Offsets[stream], end)-start:]
		out.Sizes[stream] = len(pieces[stream])
	}
	return out, pieces
}

// LacksAfter reports whether a tracked job has yet to get the snapshot of its end.
func (e Entry) LacksAfter() bool { return e.Before != "" && e.After == "" && e.NotRecorded == "" }

// Overlapping returns the entry with one more job that ran at the same time.
func (e Entry) Overlapping(id string) Entry {
	if len(e.Overlaps) < maxOverlaps {
		e.Overlaps = append(slices.Clip(e.Overlaps), id)
	}
	return e
}

// Cut returns the entry of a job that has ended with its VM.
func (e Entry) Cut() Entry {
	e.Done, e.Interrupted, e.ExitCode, e.Prints = true, true, statusKilled, nil
	return e
}

// Header is the first line of a list. Its JSON is a stored format.
type Header struct {
	Format  int    `json:"format"`
	Sandbox string `json:"sandbox"` // the ID of the one whose workspace has the snapshots
	Origin  string `json:"origin"`  // see record.Record.JobsOrigin
	// AtPause names the workspace's snapshot at the pause that stored the list, if tracked jobs ran.
	AtPause string `json:"at_pause,omitempty"`
	// Prints recognise the secrets that the guest has been given since it booted, oldest first. They
	// go with its memory, which has the values themselves.
	Prints secrets.Prints `json:"prints,omitempty"`
}

// List is the jobs of a sandbox, oldest first.
type List struct {
	Header
	Entries []Entry
}

// New returns the empty list of a sandbox.
func New(r record.Record) List {
	return List{Header: Header{Format: Format, Sandbox: r.ID, Origin: r.JobsOrigin()}}
}

// Decode reads a list as far as it is whole, and returns what of it belongs to the sandbox r. A
// copy that has booted has none of its source's jobs, and no copy has their snapshots.
func Decode(text []byte, r record.Record) (List, error) {
	list := New(r)
	first, rest, _ := bytes.Cut(text, []byte("\n"))
	var header Header
	if err := record.Decode(first, Format, &header); err != nil {
		return list, fmt.Errorf("read the list of jobs: %w", err)
	} else if header.Origin != list.Origin {
		return list, nil
	} else if header.Sandbox == r.ID {
		list.AtPause = header.AtPause
	}
	list.Prints = header.Prints
	for line := range bytes.Lines(rest) {
		var e Entry
		if json.Unmarshal(line, &e) != nil || e.StdoutBytes < int64(len(e.Output[0])) || e.StderrBytes < int64(len(e.Output[1])) {
			break
		}
		if header.Sandbox != r.ID {
			e.Before, e.After, e.NotRecorded, e.Overlaps = "", "", "", nil
		}
		list.put(e)
	}
	return list, nil
}

// Encode is the reverse of Decode.
func (l List) Encode() []byte {
	text := appendLine(nil, l.Header)
	for _, e := range l.Entries {
		text = appendLine(text, e)
	}
	return text
}

// WithoutPrints returns an encoded list for a VM that is stored without its memory.
func WithoutPrints(text []byte) []byte {
	first, rest, _ := bytes.Cut(text, []byte("\n"))
	var header Header
	if record.Decode(first, Format, &header) != nil || len(header.Prints) == 0 {
		return text
	}
	header.Prints = nil
	return append(appendLine(nil, header), rest...)
}

func appendLine(text []byte, value any) []byte {
	line, _ := json.Marshal(value) // package link has checked the only value that could fail: a time
	return append(append(text, line...), '\n')
}

func (l List) index(id string) int {
	return slices.IndexFunc(l.Entries, func(e Entry) bool { return e.ID == id })
}

// Find returns a job's entry.
func (l List) Find(id string) (Entry, bool) {
	if i := l.index(id); i >= 0 {
		return l.Entries[i], true
	}
	return Entry{}, false
}

// Uses reports whether a snapshot is that of a job's start or end.
func (l List) Uses(snapshot string) bool {
	return slices.ContainsFunc(l.Entries, func(e Entry) bool { return e.Before == snapshot || e.After == snapshot })
}

// put replaces an entry or adds it, and drops the oldest jobs and output that no longer fit.
func (l *List) put(e Entry) {
	if e.Done {
		e.Prints = nil
	}
	for stream, tail := range e.Output {
		if len(tail) > MaxTail {
			e.Output[stream] = bytes.Clone(tail[len(tail)-MaxTail:])
		}
	}
	if i := l.index(e.ID); i >= 0 {
		l.Entries[i] = e
	} else {
		for len(l.Entries) >= proto.MaxJobs {
			// An editor opens many sessions. Those go first, unless their changes are tracked.
			oldest := slices.IndexFunc(l.Entries, func(e Entry) bool { return e.Done && e.Login && e.After == e.Before })
			if oldest < 0 {
				oldest = slices.IndexFunc(l.Entries, func(e Entry) bool { return e.Done })
			}
			if oldest < 0 && len(l.Entries) < maxEntries {
				break
			}
			oldest = max(0, oldest)
			l.Entries = slices.Delete(l.Entries, oldest, oldest+1)
		}
		l.Entries = append(l.Entries, e)
	}
	// The entry that has just changed has the newest output, however old its job is.
	room := maxOutput - len(e.Output[0]) - len(e.Output[1])
	for i, other := range slices.Backward(l.Entries) {
		if other.ID == e.ID {
			continue
		} else if room -= len(other.Output[0]) + len(other.Output[1]); room < 0 {
			l.Entries[i].Output = [2][]byte{}
		}
	}
}

// CutAll marks the jobs that are running as ended with their VM, and returns them. It drops the prints.
func (l *List) CutAll() (cut []Entry) {
	l.Prints = nil
	for i, e := range l.Entries {
		if e.Done {
			continue
		} else if e = e.Cut(); e.LacksAfter() {
			e.After = l.AtPause
		}
		l.Entries[i], cut = e, append(cut, e)
	}
	return cut
}
