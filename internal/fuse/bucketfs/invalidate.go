package bucketfs

import (
	"context"
	"sync"

	"wsfs/internal/base/fusemsg"
)

// invalidator makes the kernel drop cached names. It does so in the background, because a
// notification blocks while a request on the same directory is unanswered.
type invalidator struct {
	notify func(ctx context.Context, messages [][]byte) error // may be nil
	tasks  *tasks

	// mu is state.mu, which guards the fields below. The names that one update drops are
	// therefore sent as one batch.
	mu      *sync.Mutex
	queue   [][]byte
	sending bool // a task is running send
}

// dropName has the kernel forget a name soon. If that fails, the name expires by itself.
// The caller holds state.mu.
func (v *invalidator) dropName(p place) {
	if v.notify == nil || len(v.queue) >= maxNodes {
		return
	}
	v.queue = append(v.queue, fusemsg.InvalidateEntry(p.node.ID, p.name))
	if !v.sending {
		v.sending = v.tasks.start(v.send)
	}
}

// busy reports whether some names have yet to be dropped. The caller holds state.mu.
func (v *invalidator) busy() bool {
	return v.sending
}

func (v *invalidator) send() {
	for {
		v.mu.Lock()
		messages := v.queue
		v.queue, v.sending = nil, len(messages) > 0
		v.mu.Unlock()
		if len(messages) == 0 {
			return
		}
		_ = v.notify(v.tasks.ctx, messages)
	}
}
