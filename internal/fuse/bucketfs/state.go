package bucketfs

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"wsfs/internal/fuse/dispatch"
)

// state is what the workers of a mount share: the tables, and the lock that guards them.
type state struct {
	// These do not change once the Conn has been returned to its caller.
	opts          Options
	bucket        *bucket
	dispatcher    *dispatch.Dispatcher
	tasks         *tasks
	invalidations *invalidator
	adopted       time.Time // when Adopt ran, or zero

	mu      sync.Mutex // guards the fields below
	log     *recoveryLog
	nodes   *nodeTable
	handles *handleTable
	spool   *spool
	intents *intentTable
	locks   pathLocks
	reports *reporter
	// aroundStep, if set, is called in place of writing a step, and must call write.
	// Tests use it to end a server just before or after that.
	aroundStep func(write func())
}

func newState(opts Options, b *bucket) *state {
	s := &state{opts: opts, bucket: b, tasks: newTasks(), log: &recoveryLog{dir: opts.Dir}, locks: pathLocks{}}
	s.invalidations = &invalidator{notify: opts.Notify, tasks: s.tasks, mu: &s.mu}
	s.reports = &reporter{log: s.log, logger: opts.Log, url: opts.Config.URL}
	s.intents = &intentTable{log: s.log, byRequest: map[uint64]*intent{}}
	s.spool = &spool{dir: opts.Dir, limit: opts.SpoolLimit, log: s.log, reports: s.reports, tasks: s.tasks, nodes: map[*node]bool{}}
	s.nodes = newNodeTable(s)
	s.handles = &handleTable{log: s.log, nodes: s.nodes, byID: map[uint64]*handle{}, inherited: map[uint64]uint64{}}
	return s
}

// update runs change under mu. Before it unlocks, it writes what has changed to the
// recovery log, as one step. So a change is in the log before any reply, or any request to
// the bucket, can rely on it.
func (s *state) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.commit() // also after a panic, which the dispatcher survives
	change()
}

// tryUpdate is update for a change that can fail. What it changed before it failed is
// kept and logged too.
func (s *state) tryUpdate(change func() error) (err error) {
	s.update(func() { err = change() })
	return err
}

// commit writes the pending step, and then removes the spool files that the log has
// stopped naming.
func (s *state) commit() {
	switch {
	case !s.log.changed:
	case s.aroundStep != nil:
		s.aroundStep(s.writeStep)
	default:
		s.writeStep()
	}
	s.spool.removeDiscarded()
}

func (s *state) writeStep() {
	next := s.log.takeStep(s.nodes, s.handles)
	if s.log.tooLong(len(s.nodes.byID)) {
		s.rewriteLog()
	} else if err := s.log.append(next); err != nil {
		s.abandonLog(err)
	}
}

// rewriteLog replaces the recovery log with one that has only the present state. The
// caller holds mu.
func (s *state) rewriteLog() {
	if err := s.log.rewrite(s.bucket.url(s.bucket.prefix), s.nodes.lastID, s.allSteps); err != nil {
		s.abandonLog(err)
	}
}

// allSteps passes add the steps that describe the whole state.
func (s *state) allSteps(add func(step)) {
	var nodes []savedNode
	for _, n := range s.nodes.byID {
		nodes = append(nodes, n.saved())
		if len(nodes) == nodesPerStep {
			add(step{Nodes: nodes})
			nodes = nodes[:0]
		}
	}
	add(step{Nodes: nodes, Intents: slices.Collect(maps.Values(s.intents.byRequest)), Problems: s.reports.problems, Copies: s.reports.copies})
	for _, h := range s.handles.byID {
		add(step{Handles: []savedHandle{h.saved()}})
	}
}

// abandonLog removes a recovery log that could not be written, since a successor must not
// continue from a state that is behind the kernel's. The caller holds mu.
func (s *state) abandonLog(cause error) {
	s.log.remove()
	s.reports.problem(topicLog, "this mount will not outlive a crash of its server, since its state cannot be written down: %v", cause)
}

// markDone tells a successor that a request has taken effect, provided that the current
// step gets written. Call it inside update.
func (s *state) markDone(request uint64) {
	if s.log.noteChange() {
		s.dispatcher.Mark(request, s.log.number+1)
	}
}

// doneEarlier reports whether a request took effect in an earlier process.
func (s *state) doneEarlier(request uint64) bool { return s.dispatcher.Done(request) }

// tasks owns the background goroutines of a mount. start and cancel are called under
// state.mu, so no task starts after cancel.
type tasks struct {
	ctx     context.Context // ends when the Conn is closed
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newTasks() *tasks {
	t := &tasks{}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

func (t *tasks) cancelled() bool { return t.ctx.Err() != nil }

// start runs a task in the background. It reports false if the Conn is closed.
func (t *tasks) start(task func()) bool {
	if t.cancelled() {
		return false
	}
	t.running.Go(task)
	return true
}
