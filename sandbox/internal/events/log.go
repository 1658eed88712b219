package events

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/sandbox/model"
)

const (
	// An event waits gatherTime for others to share its PUT. After one that lets another daemon take
	// the sandbox, the wait is only hurriedTime, so that it comes before that daemon's events.
	gatherTime  = time.Second
	hurriedTime = 50 * time.Millisecond

	// maxBackoff is the longest wait after a failure.
	maxBackoff = 30 * time.Second
	// maxConflicts is how often in a row a batch gives way to those of other daemons, before that is a failure.
	maxConflicts = 8
	// closeLimit is how long a daemon that stops waits for the store to take its last events.
	closeLimit = 2 * time.Second

	maxQueued     = 8192
	maxBatchBytes = 64 << 10
	// maxText bounds each field that a caller or a guest can fill.
	maxText = 300

	// One source adds maxDenials in a denialPeriod. Any more are counted in one event at its end.
	maxDenials   = 20
	denialPeriod = time.Minute
)

// Config says whose log it is.
type Config struct {
	Store *volume.Store
	Host  string
	Life  time.Duration // how long events are kept
	// Unsent is the path of a file that exists while this daemon has events which the store lacks.
	Unsent string
}

// Log is one daemon's access to the events of a namespace. It is safe for concurrent use. While
// nobody adds or reads an event, it has no goroutine and makes no request.
type Log struct {
	store        *volume.Store
	host, unsent string
	life         time.Duration
	sender       string // names this process in the head

	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	running  sync.WaitGroup
	hurry    chan struct{}
	flushing *semaphore.Weighted // held through Flush; taken before mu
	polled   polledHead

	mu       sync.Mutex
	queue    []entry
	numbered uint64 // counts the entries
	dropped  int    // events for which the queue had no room
	sending  bool   // keepSending runs
	closed   bool
	denials  map[string]*denials // by their source
}

// entry is one or more events that are appended together.
type entry struct {
	number uint64
	lines  []byte

	// For a lapse, these are the sandbox's ID and what the head is to remember.
	lapsed string
	lapse  mark
}

// denials is what one source has been denied in its current period.
type denials struct {
	count int
	last  model.SandboxEvent
	end   *time.Timer
}

// Open returns the log, which the caller must close. It says in the log if the daemon before this
// one has left events unsent.
func Open(cfg Config) *Log {
	l := &Log{
		store: cfg.Store, host: cfg.Host, unsent: cfg.Unsent, life: cfg.Life, sender: volume.NewToken().String(),
		hurry: make(chan struct{}, 1), flushing: semaphore.NewWeighted(1), denials: map[string]*denials{},
	}
	l.polled.reading = semaphore.NewWeighted(1)
	l.ctx, l.cancel = context.WithCancel(context.Background())
	if _, err := os.Stat(l.unsent); err == nil {
		l.Add(model.SandboxEvent{Type: model.EventMissed, Reason: "the daemon on " + l.host + " ended before it had stored its last events"})
	}
	return l
}

// Add queues an event. Its time and host default to now and here.
func (l *Log) Add(e model.SandboxEvent) { l.enqueue(entry{lines: l.encode(e)}) }

// Hurry has the queued events sent with little delay.
func (l *Log) Hurry() {
	select {
	case l.hurry <- struct{}{}:
	default:
	}
}

// AddLapse queues the change of state that follows when the lease in one version of a record ends. The log
// gets it once, however many daemons add it, after a warning that the holder's last events may be missing.
func (l *Log) AddLapse(change model.SandboxEvent, version uint64) {
	lapse := mark{version, change.Time.Unix()}
	if l.hasExpired(lapse) {
		return
	}
	warning := model.SandboxEvent{
		Time: change.Time, Type: model.EventMissed, Sandbox: change.Sandbox, SandboxID: change.SandboxID, Host: change.Host,
		Reason: "its daemon on " + change.Host + " may not have stored its last events",
	}
	l.enqueue(entry{lines: slices.Concat(l.encode(warning), l.encode(change)), lapsed: change.SandboxID, lapse: lapse})
}

// AddDenial is Add within the bound on one source, such as one kind of attempt by one guest.
func (l *Log) AddDenial(source string, e model.SandboxEvent) {
	l.mu.Lock()
	defer l.mu.Unlock()
	d := l.denials[source]
	if l.closed {
		return
	} else if d == nil {
		d = &denials{end: time.AfterFunc(denialPeriod, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.endPeriod(source)
		})}
		l.denials[source] = d
	}
	e.Time = time.Now()
	if d.count, d.last = d.count+1, e; d.count <= maxDenials {
		l.enqueueLocked(entry{lines: l.encode(e)})
	}
}

// endPeriod adds the last of the denials that were over the bound. The caller holds l.mu.
func (l *Log) endPeriod(source string) {
	d := l.denials[source]
	if d == nil {
		return
	}
	d.end.Stop()
	delete(l.denials, source)
	if d.count > maxDenials {
		d.last.Skipped = d.count - maxDenials - 1
		l.enqueueLocked(entry{lines: l.encode(d.last)})
	}
}

func (l *Log) encode(e model.SandboxEvent) []byte {
	e.Time, e.Host = cmp.Or(e.Time, time.Now()).UTC().Truncate(time.Millisecond), cmp.Or(e.Host, l.host)
	for _, text := range []*string{&e.Sandbox, &e.Job, &e.Action, &e.Target, &e.Reason} {
		*text = (*text)[:min(len(*text), maxText)]
	}
	line, _ := json.Marshal(storedEvent(e)) // it fails only for a year past 9999, and readers report the empty line
	return append(line, '\n')
}

func (l *Log) enqueue(e entry) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.enqueueLocked(e)
}

func (l *Log) enqueueLocked(e entry) {
	if len(l.queue) >= maxQueued {
		l.dropped++
		return
	}
	l.numbered++
	e.number = l.numbered
	l.queue = append(l.queue, e)
	if !l.sending && !l.closed {
		l.sending = true
		l.running.Go(l.keepSending)
	}
}

// keepSending returns once the queue is empty, or the log is closed.
func (l *Log) keepSending() {
	for backoff := gatherTime; ; {
		l.noteUnsent(true)
		select {
		case <-l.ctx.Done():
		case <-time.After(gatherTime):
		case <-l.hurry:
			_ = sleep(l.ctx, hurriedTime) // Flush reports it too
		}
		if err := l.Flush(l.ctx); err != nil {
			if l.ctx.Err() == nil && backoff == gatherTime {
				l.store.Log().Warn("cannot store the events of sandboxes; trying on", "error", err)
			}
			if sleep(l.ctx, backoff) != nil {
				return
			}
			backoff = min(2*backoff, maxBackoff)
			continue
		}
		if backoff = gatherTime; !l.hasQueued() {
			l.noteUnsent(false)
		}
		l.mu.Lock()
		done := len(l.queue) == 0 || l.closed
		l.sending = !done
		l.mu.Unlock()
		if done {
			return
		}
	}
}

func (l *Log) hasQueued() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.queue) > 0
}

// noteUnsent ignores a failure, which costs only the warning after a crash, or gives one too many.
func (l *Log) noteUnsent(unsent bool) {
	if unsent {
		_ = os.WriteFile(l.unsent, nil, 0o600)
	} else {
		_ = os.Remove(l.unsent)
	}
}

// Flush returns once the store has the events that were queued before the call.
func (l *Log) Flush(ctx context.Context) error {
	l.mu.Lock()
	goal := l.numbered
	l.mu.Unlock()
	if err := l.flushing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.flushing.Release(1)
	for conflicts := 0; ; {
		batch := l.nextBatch()
		if len(batch) == 0 || batch[0].number > goal {
			return nil
		}
		err := l.append(ctx, batch)
		if err == nil {
			conflicts = 0
			l.dequeue(len(batch))
		} else if conflicts++; errors.Is(err, objstore.ErrConflict) && conflicts <= maxConflicts {
			err = sleep(ctx, rand.N(10*time.Millisecond<<conflicts))
		}
		if err != nil {
			return err
		}
	}
}

func (l *Log) nextBatch() []entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	count := 0
	for size := 0; count < len(l.queue) && size < maxBatchBytes; count++ {
		size += len(l.queue[count].lines)
	}
	return slices.Clone(l.queue[:count])
}

func (l *Log) dequeue(count int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.queue = slices.Delete(l.queue, 0, count); l.dropped > 0 {
		reason := fmt.Sprintf("the daemon on %s has dropped %d events that it could not store in time", l.host, l.dropped)
		l.dropped = 0
		l.enqueueLocked(entry{lines: l.encode(model.SandboxEvent{Type: model.EventMissed, Reason: reason})})
	}
}

// Close gives the store a moment to take what is queued. The next daemon reports what it does not
// take. Close may be repeated, and then sends what was added meanwhile.
func (l *Log) Close(ctx context.Context) {
	l.mu.Lock()
	l.closed = true
	for source := range l.denials {
		l.endPeriod(source)
	}
	l.mu.Unlock()
	l.cancel()
	l.running.Wait()
	ctx, cancel := context.WithTimeout(ctx, closeLimit)
	defer cancel()
	_ = l.Flush(ctx) // the queue shows the outcome
	l.noteUnsent(l.hasQueued())
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
