package model

import "time"

// NoTimeout, as a Command's Timeout, lets the job run for ever.
const NoTimeout = -time.Second

// Command describes a job to run. It has either Argv or Script.
type Command struct {
	Argv   []string // a program and its arguments; no shell is involved
	Script string   // for /bin/sh -c
	Env    map[string]string
	Dir    string // the image's WORKDIR or the workspace by default; a relative one lies beneath that
	User   string // NAME or UID, with or without :GROUP; the sandbox's by default

	// Timeout counts running time only. The default is five minutes, or none for a
	// detached job.
	Timeout time.Duration

	Input    []byte        // up to 512 KiB for stdin
	Stdin    bool          // keep stdin open after Input
	Terminal *TerminalSize // run on a terminal; all output is then stdout, and stdin stays open
	Service  bool          // the job does not keep the sandbox from an idle pause
}

// TerminalSize counts characters. Zero stands for 24 rows and 80 columns.
type TerminalSize struct {
	Rows int
	Cols int
}

// Job describes a command that runs or has run in a guest.
type Job struct {
	ID       string
	Command  string // a printable summary
	PID      int    // in the guest
	Started  time.Time
	Done     bool
	ExitCode int // 128 + N after signal N
	TimedOut bool
	Service  bool
	Terminal bool

	OutOfMemory bool  // the guest's kernel killed one of its processes for want of memory
	StdoutBytes int64 // written so far, whether or not the guest still has them
	StderrBytes int64
	Interrupted bool // it ended with its VM, and so has the ExitCode of a SIGKILL

	// These are set only if the sandbox tracks its jobs.
	Changed     bool   // it is done, and the workspace changed while it ran
	Overlapped  bool   // another job ran at the same time, and its changes count as this one's too
	NotRecorded string // why its changes are not known
}

// Event is a step in the stream of a job or a log. A job's stream begins and ends with
// an event that has Job; those between have output.
type Event struct {
	Job    *Job
	JobID  string // in a log, whose output this is
	Stream string // "stdout" or "stderr"
	Offset int64  // of Data within its stream
	Data   []byte

	Dropped     int64 // bytes just before Offset that the guest no longer had
	DroppedJobs int64 // in a log, finished jobs at this place that the guest has forgotten
}

// Output is what a job has written from given offsets.
type Output struct {
	Job          Job
	Stdout       []byte
	Stderr       []byte
	StdoutOffset int64 // where the next read begins
	StderrOffset int64
	Dropped      int64 // bytes before these that the guest no longer had
	End          bool  // the job is done, and this is the last of its output
}

// LogOptions selects from the output of a sandbox's jobs.
type LogOptions struct {
	Job    string // only this job's
	Tail   *int   // only so many of the last lines
	Follow bool   // go on with new output, until Job ends
}
