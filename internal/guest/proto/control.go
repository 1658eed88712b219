package proto

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"
)

// ControlStream is the stream that carries calls.
const ControlStream = 0

// Op names a call. Every call must be idempotent, because the host sends it again if the session
// breaks before the reply.
type Op string

// The calls, with their arguments and results.
const (
	OpConfigure Op = "configure"    // Configure
	OpMount     Op = "mount"        // Mount
	OpPark      Op = "mount.park"   // Place; moves a mount out of its directory, with its open files
	OpUnpark    Op = "mount.unpark" // Place; moves it back, making the directory if that is gone
	OpFeatures  Op = "features"     // Probe → Features
	OpNotify    Op = "notify"       // Notify, with concatenated FUSE notifications as data
	OpWatches   Op = "watches"      // Place → inotify.Watches; what the jobs watch on a mount
	OpRaise     Op = "raise"        // Place; runs inotify.Raise on a mount
	OpFreeze    Op = "freeze"       // returns once all jobs are frozen
	OpFlush     Op = "flush"        // Flush
	OpShed      Op = "shed"         // Shed
	OpLayout    Op = "layout"       // → Layout
	OpRefresh   Op = "refresh"      // checks the mounts, and stats the files open in them
	OpThaw      Op = "thaw"         // Thaw
	OpAbandon   Op = "abandon"      // aborts every pipe, since the daemon that opened them has died
	OpEndJobs   Op = "end_jobs"     // ends every process of every job
	OpStart     Op = "job.start"    // Start → Job
	OpList      Op = "job.list"     // → []ListedJob
	OpWait      Op = "job.wait"     // Wait → Job
	OpRead      Op = "job.read"     // Read → Output, with stdout and then stderr as data
	OpWrite     Op = "job.write"    // Write, with the input as data
	OpSignal    Op = "job.signal"   // Signal
	OpRelease   Op = "job.release"  // Release
	OpResize    Op = "job.resize"   // Resize
	OpUsage     Op = "usage"        // → Usage; takes a moment, to sample CPU use
	OpCheck     Op = "check"        // → Health; fails unless every mount is in place and answers
)

// Bounds that both sides rely on.
const (
	MaxJobs      = 128       // running and remembered
	MaxChunk     = 128 << 10 // bytes of one stream in one read or write
	OutputBuffer = 1 << 20   // bytes kept of each stream of a job
	MaxCommand   = 256 << 10 // bytes of an encoded Start, without its Input
	MaxInput     = 512 << 10 // bytes of Start.Input
	MaxSummary   = 256       // bytes of Job.Command
	MaxShed      = 32 << 10  // entries of Shed.Nodes
)

// Message is the head of a control frame. Binary data may follow it.
type Message struct {
	Op    Op              `json:"op,omitempty"` // empty in a reply
	Body  json.RawMessage `json:"body,omitempty"`
	Error *Error          `json:"error,omitempty"`
}

// Encode returns the payload of a control frame.
func (m Message) Encode(data []byte) ([]byte, error) {
	head, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	size := 4 + len(head) + len(data)
	if err := CheckPayload(size); err != nil {
		return nil, err
	}
	return append(append(le.AppendUint32(make([]byte, 0, size), uint32(len(head))), head...), data...), nil
}

// CheckPayload refuses a size that no frame can carry.
func CheckPayload(size int) error {
	if size > MaxPayload {
		return fmt.Errorf("a message of %d bytes is over the guest channel's limit of %d", size, MaxPayload)
	}
	return nil
}

// DecodeMessage is the reverse of Encode. The data shares payload's memory.
func DecodeMessage(payload []byte) (m Message, data []byte, err error) {
	if len(payload) < 4 || uint64(le.Uint32(payload)) > uint64(len(payload)-4) {
		return m, nil, errors.New("a control message is cut short")
	}
	end := 4 + int(le.Uint32(payload))
	if err := json.Unmarshal(payload[4:end], &m); err != nil {
		return m, nil, errors.New("a control message is not valid JSON")
	}
	return m, payload[end:], nil
}

// Error is a call's failure.
type Error struct {
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }

// Errorf returns an *Error with a code.
func Errorf(code, format string, args ...any) error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// UnknownCall returns the agent's error for a call or a task that it does not have.
func UnknownCall(name string) error {
	return Errorf(CodeUnknownOp, "this sandbox's agent has no call %q; stop and start the sandbox to upgrade its agent", name)
}

// IsRefusal reports whether the agent has answered a call with err, rather than not at all.
func IsRefusal(err error) bool {
	_, refused := errors.AsType[*Error](err)
	return refused
}

// The codes of an Error.
const (
	CodeFailed      = "failed"
	CodeUnknownOp   = "unknown_op"
	CodeNoUser      = "no_user"
	CodeNoJob       = "no_job"
	CodeTooManyJobs = "too_many_jobs"
	CodeNoCommand   = "no_command"
	CodeCannotRun   = "cannot_run"
	CodeStdinClosed = "stdin_closed"
	CodeNoTerminal  = "no_terminal"

	// CodePagesLost is returned by one Flush after the host has refused pages that were written
	// through mmap. Everything else has reached the host.
	CodePagesLost = "pages_lost"
)

// Configure sets what must differ between two VMs restored from one saved state.
type Configure struct {
	Hostname string    `json:"hostname"`
	Now      time.Time `json:"now"`
	Entropy  []byte    `json:"entropy"`
}

// Mount mounts the filesystem that the host serves on a stream.
type Mount struct {
	Stream   int    `json:"stream"`
	Path     string `json:"path"`
	ReadOnly bool   `json:"read_only,omitempty"`
	// Bucket has the relay name the process that opens or closes a file: in place of the thread
	// of an OPEN or CREATE for writing, and in the padding of a FLUSH.
	Bucket bool `json:"bucket,omitempty"`
}

// Place names a mount.
type Place struct {
	Stream int `json:"stream"`
}

// Probe asks a guest that has just booted about itself.
type Probe struct {
	User string `json:"user,omitempty"` // NAME or UID, with or without :GROUP; empty is root

	AddUser string `json:"add_user,omitempty"` // an account to make first, if the guest lacks it
}

// Features reports what the guest's kernel supports, and the IDs of the Probe's user.
type Features struct {
	FUSE    bool     `json:"fuse"`
	Account Account  `json:"account"`
	Groups  []uint32 `json:"groups,omitempty"` // the user's other groups; the released agent leaves them out

	DiskProblem string `json:"disk_problem,omitempty"` // why the root disk's filesystem does not fill its device
}

// Account is a user's UID and GID.
type Account struct {
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
}

// Notify hands notifications to a mount's kernel connection.
type Notify struct {
	Stream int `json:"stream"`
}

// Flush writes the dirty pages of every mount to the host, and waits until the
// host has answered all requests. The jobs should be frozen.
type Flush struct {
	// Disk prepares for saving the VM: it also syncs the writable disk, discards
	// its unused blocks, and notes which mounts OpRefresh must find in place.
	Disk bool `json:"disk,omitempty"`
	// RunDirs copies the directories and symlinks of /run onto the writable disk, where a boot
	// finds them.
	RunDirs bool `json:"run_dirs,omitempty"`
}

// Shed drops the cached content of a mount's files, but not their names. It spares what a job has
// mapped. The jobs should be frozen, and the mount flushed.
type Shed struct {
	Stream int      `json:"stream"`
	Nodes  []uint64 `json:"nodes,omitempty"`

	// All is for a host that cannot name the nodes. It covers the guest's other filesystems too.
	All bool `json:"all,omitempty"`
}

// Layout tells how the host can find the guest's free memory. It is the same throughout a boot.
type Layout struct {
	// Address is what freepages.Find needs. It is zero if the kernel has no such description, or
	// may rely on the content of free pages.
	Address uint64 `json:"address,omitempty"`
}

// Thaw lets the jobs run again.
type Thaw struct {
	// Release applies OpRelease to every job. It is set after a pause, which no reader survives.
	Release bool `json:"release,omitempty"`
}

// Start starts a job, unless one with that ID exists.
type Start struct {
	ID      string        `json:"id"`
	Argv    []string      `json:"argv"`
	Summary string        `json:"summary"` // becomes Job.Command
	Env     []string      `json:"env"`     // HOME, SHELL, USER and LOGNAME are the user's unless set
	Dir     string        `json:"dir"`
	User    string        `json:"user,omitempty"`    // as in Probe
	Input   []byte        `json:"input,omitempty"`   // the start of stdin
	Stdin   bool          `json:"stdin,omitempty"`   // keep stdin open for Write
	Timeout time.Duration `json:"timeout,omitempty"` // of unfrozen time; zero is none
	Service bool          `json:"service,omitempty"` // Activity counts it apart; copied to Job

	// Lossless makes the job block, rather than drop output, when its primary reader is a whole buffer
	// behind. It lasts until Release.
	Lossless bool `json:"hold,omitempty"`

	// Terminal gives the job a terminal for all three streams. Its output counts
	// as stdout, and its input stays open.
	Terminal *TerminalSize `json:"terminal,omitempty"`

	// WorkDir is created first, if it is missing.
	WorkDir *WorkDir `json:"work_dir,omitempty"`

	// Login makes the job a session. It starts in its user's home directory if that exists, and may run
	// LoginShell or SFTPServer. Release closes its terminal and drops its output, and Thaw.Release also
	// sends it SIGHUP. The released agent ignores this.
	Login bool `json:"login,omitempty"`

	Process *Process `json:"process,omitempty"` // only in OpSpawn
}

// The programs that have a meaning of their own in a login.
const (
	LoginShell = "/bin/sh"    // the user's shell
	SFTPServer = "snapd-sftp" // the agent's
)

// WorkDir is the directory in which an image wants its commands to start.
type WorkDir struct {
	Path  string  `json:"path"`
	Owner Account `json:"owner"`
}

// TerminalSize is a terminal's size in characters.
type TerminalSize struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Job is the state of a job.
type Job struct {
	ID       string    `json:"id"`
	Command  string    `json:"command"` // a summary, for listings
	PID      int       `json:"pid"`
	Started  time.Time `json:"started"`
	Done     bool      `json:"done,omitempty"`
	ExitCode int       `json:"exit_code,omitempty"` // 128 + N after signal N
	TimedOut bool      `json:"timed_out,omitempty"`
	Service  bool      `json:"service,omitempty"`
	Terminal bool      `json:"terminal,omitempty"`

	Signaled    bool  `json:"signaled,omitempty"` // the released agent leaves it out
	OutOfMemory bool  `json:"out_of_memory,omitempty"`
	StdoutBytes int64 `json:"stdout_bytes,omitempty"` // written so far
	StderrBytes int64 `json:"stderr_bytes,omitempty"`
}

// ListedJob is a job in the list of those that the agent remembers.
type ListedJob struct {
	Job
	// Number counts the jobs since the boot, from 1, so a gap means that jobs were forgotten. An
	// older agent leaves it 0.
	Number int64 `json:"number,omitempty"`
}

// Wait returns a job's state once it is done, or after MaxWait.
type Wait struct {
	ID      string        `json:"id"`
	MaxWait time.Duration `json:"patience,omitempty"`
}

// Read returns a job's output from Offsets (stdout, stderr). If there is none yet, it waits up to
// MaxWait.
type Read struct {
	ID      string        `json:"id"`
	Offsets [2]int64      `json:"offsets"`
	MaxWait time.Duration `json:"patience,omitempty"`

	// Primary marks the primary reader, which a job started with Lossless waits for.
	Primary bool `json:"holder,omitempty"`

	// Pace makes any job wait for this reader too, for at most this long.
	Pace time.Duration `json:"pace,omitempty"`

	// Reader marks one that has joined the job.
	Reader uint64 `json:"reader,omitempty"`
}

// Output describes the data of a Read's reply.
type Output struct {
	Offsets [2]int64 `json:"offsets"` // larger than those asked for if output was dropped
	Sizes   [2]int   `json:"sizes"`
	End     bool     `json:"end,omitempty"` // the job is done, and this is the last of its output
	Job     Job      `json:"job"`
}

// Write adds to a job's stdin. A call with the same Token as the previous one is a retry, and
// writes nothing. On a terminal, Close types Ctrl-D.
type Write struct {
	ID    string `json:"id"`
	Token uint64 `json:"token"`
	Close bool   `json:"close,omitempty"`
}

// Signal signals a job's process group. SIGKILL ends all its descendants.
type Signal struct {
	ID     string `json:"id"`
	Signal int    `json:"signal"`
}

// Resize changes the size of a job's terminal.
type Resize struct {
	ID   string       `json:"id"`
	Size TerminalSize `json:"size"`
}

// Usage is what a guest uses of its VM. Sizes are in bytes.
type Usage struct {
	CPUPercent float64 `json:"cpu_percent"`     // 100 for each processor that is busy
	Memory     int64   `json:"memory"`          // without caches that can be dropped
	Cache      int64   `json:"cache,omitempty"` // of files; an older agent reports none
	Disk       int64   `json:"disk"`
	Tasks      int64   `json:"tasks"` // the threads of all jobs
}

// Health is the state of the root disk. An older agent reports nothing.
type Health struct {
	ReadOnly bool `json:"read_only,omitempty"`
	NoSpace  bool `json:"no_space,omitempty"`
	NoInodes bool `json:"no_inodes,omitempty"`
}

// Release tells a job that its primary reader has gone, so that it stops waiting for it. It also
// closes the job's stdin, unless that is a terminal.
type Release struct {
	ID string `json:"id"`
}
