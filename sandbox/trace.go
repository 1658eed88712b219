package sandbox

import (
	"context"
	"os"
	"strings"
	"sync"
	"time"

	"wsfs/client"
	"wsfs/internal/storage/volume"
)

// Owner is another daemon, which holds a sandbox.
type Owner struct {
	Sandbox string
	State   client.State
	Host    string
	Home    string // what its manager's Home returns
	URL     string // empty if it advertises none
	Near    bool   // its loopback addresses are this daemon's too
	Expires time.Time
}

// Home identifies this daemon in the namespace's leases. No reply shows it.
func (m *Manager) Home() string { return m.home }

// thisNetwork identifies the boot and the network namespace, within which a
// loopback address has one meaning. It is empty if they are not known.
var thisNetwork = sync.OnceValue(func() string {
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	space, spaceErr := os.Readlink("/proc/self/ns/net")
	if bootErr != nil || spaceErr != nil {
		return ""
	}
	return strings.TrimSpace(string(boot)) + " " + space
})

// ownerOf returns nil unless another daemon holds a current record.
func (m *Manager) ownerOf(r record) *Owner {
	l := r.Lease
	if l == nil || l.Home == m.home {
		return nil
	}
	return &Owner{
		Sandbox: r.Name, State: r.State, Host: l.Host, Home: l.Home, URL: l.URL,
		Near: l.Network != "" && l.Network == thisNetwork(), Expires: l.Expires,
	}
}

// purposePrefix, with a sandbox's name, is the purpose in its workspace's lease.
const purposePrefix = "sandbox "

// WorkspaceOwner returns the other daemon whose sandbox holds a workspace. It
// returns nil if there is none, or that cannot be told.
func (m *Manager) WorkspaceOwner(ctx context.Context, workspace string) *Owner {
	if volume.CheckName("workspace", workspace) != nil {
		return nil
	}
	for _, v := range m.running() {
		if v.claim.record().Workspace == workspace {
			return nil
		}
	}
	head, err := m.store.ReadHead(ctx, workspace)
	if err != nil || head.Lease == nil {
		return nil
	}
	name, ok := strings.CutPrefix(head.Lease.Holder.Purpose, purposePrefix)
	if !ok {
		return nil
	}
	r, err := m.current(ctx, name)
	if err != nil || r.Workspace != workspace {
		return nil
	}
	return m.ownerOf(r)
}

// Trace notes what the manager finds out about a sandbox during one call, so
// that nobody has to read the record a second time. Its unexported methods may be
// called on nil.
type Trace struct {
	m    *Manager
	name string

	mu       sync.Mutex
	finding  Finding
	labels   map[string]string
	labelled bool
}

// Finding says whether a call belongs elsewhere.
type Finding struct {
	// Acted is set once the call has reached a VM or a claim here. It then must
	// not be made again, and the other fields stay empty.
	Acted bool
	// Owner is who held the sandbox when its record was last read.
	Owner *Owner
	// Outrun says that another daemon has claimed the record since.
	Outrun bool
}

type traceKey struct{}

// Trace returns a context for calls about a sandbox, and what they find.
func (m *Manager) Trace(ctx context.Context, name string) (context.Context, *Trace) {
	t := &Trace{m: m, name: name}
	if v := m.vm(name); v != nil {
		t.labels, t.labelled = v.claim.record().Labels, true
	}
	return context.WithValue(ctx, traceKey{}, t), t
}

func traceOf(ctx context.Context, name string) *Trace {
	if t, _ := ctx.Value(traceKey{}).(*Trace); t != nil && t.name == name {
		return t
	}
	return nil
}

// keepTrace returns to, with the trace of from.
func keepTrace(from, to context.Context) context.Context {
	return context.WithValue(to, traceKey{}, from.Value(traceKey{}))
}

// Finding returns what is known so far.
func (t *Trace) Finding() Finding {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.finding
}

// Labels returns the sandbox's labels, if there is an audit log to want them.
// It reads the record only for a call that ended before it had.
func (t *Trace) Labels(ctx context.Context) map[string]string {
	if t.m.opts.Audit == nil {
		return nil
	}
	t.mu.Lock()
	labels, known := t.labels, t.labelled
	t.mu.Unlock()
	if !known {
		r, _ := t.m.fetch(ctx, t.name) // the entry is worth more than its labels
		labels = r.Labels
	}
	return labels
}

func (t *Trace) find(f Finding) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.finding.Acted {
		t.finding = f
	}
}

// read notes a current record, or the empty one of a read that failed.
func (t *Trace) read(r record) {
	if t == nil {
		return
	}
	t.find(Finding{Owner: t.m.ownerOf(r)})
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.labelled {
		t.labels, t.labelled = r.Labels, true
	}
}
