package agent

import (
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/guest/proto"
)

const (
	// keptOutput bounds the total output that is kept for finished jobs.
	keptOutput = 16 << 20

	// termGrace is the time between SIGTERM and SIGKILL when a sandbox stops.
	termGrace = 2 * time.Second
)

type jobTable struct {
	reaper   *reaper
	freezer  *freezer
	activity activityMeter

	starting sync.Mutex // serialises starts, so that a repeated start finds the job from the first
	limits   limits     // guarded by starting

	mu      sync.Mutex // guards jobs and started; taken after starting, and before a job's mu
	jobs    []*job     // oldest first
	started int64
}

func (t *jobTable) all() []*job {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.jobs)
}

func (t *jobTable) find(id string) *job {
	for _, j := range t.all() {
		if j.id == id {
			return j
		}
	}
	return nil
}

// notFound returns the error for an unknown job ID.
func (t *jobTable) notFound(id string) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if forgotten := t.started - int64(len(t.jobs)); forgotten > 0 {
		return proto.Errorf(proto.CodeNoJob, "there is no job %q; it may be one of the %d finished jobs that were dropped, "+
			"with their output, to make room for newer ones", id, forgotten)
	}
	return proto.Errorf(proto.CodeNoJob, "there is no job %q", id)
}

func (t *jobTable) list() []proto.ListedJob {
	var list []proto.ListedJob
	for _, j := range t.all() {
		list = append(list, proto.ListedJob{Job: j.wait(0), Number: j.number})
	}
	return list
}

func (t *jobTable) start(s proto.Start) (proto.Job, error) {
	t.starting.Lock()
	defer t.starting.Unlock()
	if j := t.find(s.ID); j != nil {
		return j.wait(0), nil
	}
	if !t.makeRoom() {
		return proto.Job{}, proto.Errorf(proto.CodeTooManyJobs,
			"%d jobs are running; wait for one or kill it", proto.MaxJobs)
	}
	j, err := t.launch(s)
	if err != nil {
		return proto.Job{}, err
	}
	if s.Service {
		t.activity.noteService(j.cgroup)
	}
	t.mu.Lock()
	t.started++
	j.number, t.jobs = t.started, append(t.jobs, j)
	t.mu.Unlock()
	return j.wait(0), nil
}

// makeRoom forgets the oldest finished jobs, sessions first, until the table is within its limits, and reports
// whether another job fits. It keeps jobs whose primary reader is still there.
func (t *jobTable) makeRoom() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	count, size := len(t.jobs), 0
	for _, j := range t.jobs {
		n, _ := j.forgettable()
		size += n
	}
	for _, sessions := range []bool{true, false} {
		t.jobs = slices.DeleteFunc(t.jobs, func(j *job) bool {
			n, finished := j.forgettable()
			if !finished || j.login != sessions || count < proto.MaxJobs && size <= keptOutput {
				return false
			}
			count, size = count-1, size-n
			_ = os.Remove(j.cgroup) // fails while a descendant is alive
			return true
		})
	}
	return count < proto.MaxJobs
}

// endAll sends the jobs SIGTERM, and after termGrace kills whatever is left.
func (t *jobTable) endAll() error {
	for _, j := range t.all() {
		j.releaseAll()
		_ = j.signal(unix.SIGTERM) // SIGKILL follows
	}
	const events, empty = jobsCgroup + "/cgroup.events", "populated 0"
	if awaitLine(events, empty, termGrace) == nil {
		return nil
	}
	if err := writeSetting(jobsCgroup+"/cgroup.kill", "1"); err != nil {
		return err
	}
	return awaitLine(events, empty, settleWait)
}

func closeAll(files []*os.File) {
	for _, f := range files {
		if f != nil {
			_ = f.Close()
		}
	}
}
