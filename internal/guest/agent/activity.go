package agent

import (
	"os"
	"path/filepath"
	"sync"
	"time"

	"wsfs/internal/guest/proto"
)

// activityMeter adds up what the cgroups use, so that its totals do not fall when one is removed.
type activityMeter struct {
	mu     sync.Mutex // guards the fields below
	groups map[string]groupUse
	total  proto.Activity
}

type groupUse struct {
	service bool
	cpu     time.Duration
	written int64 // by the processes that are in it now, and by the children that they have reaped
}

// noteService leaves a cgroup out of the totals for as long as it exists, which may be longer than
// its job is remembered.
func (m *activityMeter) noteService(cgroup string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.groups == nil {
		m.groups = map[string]groupUse{}
	}
	for known := range m.groups {
		if _, err := os.Stat(known); err != nil {
			delete(m.groups, known)
		}
	}
	m.groups[cgroup] = groupUse{service: true}
}

// measure looks at each job's cgroup, and at those that programs such as a container engine have
// made beside the jobs.
func (m *activityMeter) measure() proto.Activity {
	m.mu.Lock()
	defer m.mu.Unlock()
	groups := map[string]groupUse{}
	m.total.Processes = 0
	entries, _ := os.ReadDir(jobsCgroup) // what cannot be read shows no activity
	for _, entry := range entries {
		if dir := filepath.Join(jobsCgroup, entry.Name()); entry.IsDir() && dir != filesCgroup {
			groups[dir] = m.add(dir, m.groups[dir])
		}
	}
	m.groups = groups
	return m.total
}

// add adds what a cgroup has used since before to the totals.
func (m *activityMeter) add(cgroup string, before groupUse) groupUse {
	now := groupUse{service: before.service, cpu: time.Duration(kernelNumber(cgroup+"/cpu.stat", "usage_usec ")) * time.Microsecond}
	processes := processesIn(cgroup)
	for _, dir := range processes {
		now.written += kernelNumber(dir+"/io", "wchar:")
	}
	writes := &m.total.ServiceWrites
	if !now.service {
		writes = &m.total.Writes
		m.total.Processes += len(processes)
		m.total.CPU += max(0, now.cpu-before.cpu)
	}
	if now.written != before.written {
		*writes++
	}
	return now
}
