package record

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// maxLeftBehind is how many left-behind runs a record remembers.
const maxLeftBehind = 32

// Run is one stay of a sandbox on a host, from a start or resume until its disks are stored.
type Run struct {
	ID   string `json:"id"`
	Home string `json:"home,omitempty"` // the ID of the daemon that has its disks
}

// DaemonID makes a daemon's ID from that of its state directory and the name of its host.
func DaemonID(stateDirID, host string) string { return stateDirID + "@" + host }

// MayBeIn reports whether the run's disks may be in the state directory with this ID.
func (run Run) MayBeIn(stateDirID string) bool {
	return run.ID != "" && (run.Home == "" || strings.HasPrefix(run.Home, DaemonID(stateDirID, "")))
}

// Host names the run's host in a message.
func (run Run) Host() string {
	if _, name, known := strings.Cut(run.Home, "@"); known {
		return fmt.Sprintf("host %q", name)
	}
	return "the host that it ran on"
}

// NewestRun returns the run whose disks are newer than the stored ones, if there is one.
func (r *Record) NewestRun() Run { return Run{r.Run, r.RunHome} }

// RecoveredName names the sandbox that keeps the disk of a run that was left behind.
func RecoveredName(sandbox, run string) string {
	const maxPrefix = 80 // leaves room for the rest
	return sandbox[:min(len(sandbox), maxPrefix)] + "-recovered-" + run[:min(len(run), 8)]
}

// LeaveBehind notes that the sandbox goes on without the disks of its newest run. It has those
// that were stored at storedAt, or new ones if that is zero.
func (r *Record) LeaveBehind(storedAt time.Time) {
	run, disk := r.NewestRun(), "the new root disk of its creation at "+r.Created.Format(time.RFC3339)
	if !storedAt.IsZero() {
		disk = fmt.Sprintf("the root disk that was stored at %s, %v ago", storedAt.UTC().Format(time.RFC3339), time.Since(storedAt).Round(time.Second))
	}
	r.addNotices([]Notice{{At: time.Now().UTC(), Text: fmt.Sprintf("of its last run, the store had only %s, and the last commit of its workspace. "+
		"What it wrote later is only on %s; if that comes back with the disk, it keeps it as the sandbox %s",
		disk, run.Host(), RecoveredName(r.Name, run.ID))}})
	r.LeftBehind = append(slices.Clone(r.LeftBehind[max(0, len(r.LeftBehind)+1-maxLeftBehind):]), run)
}

// HasLeftBehind reports whether a run is among those that the record remembers as left behind.
func (r *Record) HasLeftBehind(runID string) bool {
	return slices.ContainsFunc(r.LeftBehind, func(run Run) bool { return run.ID == runID })
}
