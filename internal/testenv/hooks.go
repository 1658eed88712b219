package testenv

import (
	"context"
	"sync/atomic"

	"wsfs/internal/storage/objstore"
)

// Op is a kind of store operation.
type Op string

// The operations of an objstore.Store.
const (
	OpGet    Op = "get"
	OpPut    Op = "put"
	OpList   Op = "list"
	OpDelete Op = "delete"
)

// Call describes one operation to a Hook.
type Call struct {
	Op        Op
	Key       string // the prefix, for OpList
	Range     objstore.Range
	Condition objstore.Condition

	// Data is what a Put writes, which a hook must leave alone, or after a Get
	// what it read, which a hook may damage in place.
	Data []byte

	// Err is the outcome, once the operation has run.
	Err error
}

// Hook fails a call by returning an error; objstore.ErrUnavailable makes one that
// objstore.Retry repeats. Hooks run concurrently, under no lock, and may block.
type Hook func(ctx context.Context, c Call) error

// Hooked is an objstore.Store that calls hooks around each operation of another.
type Hooked struct {
	next          objstore.Store
	before, after atomic.Pointer[Hook]
}

// WithHooks returns a Hooked in front of s, with no hooks yet.
func WithHooks(s objstore.Store) *Hooked { return &Hooked{next: s} }

// Before sets the hook whose error keeps an operation from running, or with nil
// removes it.
func (h *Hooked) Before(hook Hook) { h.before.Store(&hook) }

// After sets the hook whose error replaces the outcome of an operation that did
// run, as a lost reply would, or with nil removes it.
func (h *Hooked) After(hook Hook) { h.after.Store(&hook) }

func (h *Hooked) run(ctx context.Context, c *Call, op func() error) error {
	if hook := h.before.Load(); hook != nil && *hook != nil {
		if err := (*hook)(ctx, *c); err != nil {
			return err
		}
	}
	c.Err = op()
	if hook := h.after.Load(); hook != nil && *hook != nil {
		if err := (*hook)(ctx, *c); err != nil {
			return err
		}
	}
	return c.Err
}

func (h *Hooked) Get(ctx context.Context, key string, r objstore.Range) ([]byte, objstore.Info, error) {
	var info objstore.Info
	c := &Call{Op: OpGet, Key: key, Range: r}
	if err := h.run(ctx, c, func() (err error) {
		c.Data, info, err = h.next.Get(ctx, key, r)
		return err
	}); err != nil {
		return nil, objstore.Info{}, err
	}
	return c.Data, info, nil
}

func (h *Hooked) Put(ctx context.Context, key string, data []byte, cond objstore.Condition) (string, error) {
	var etag string
	if err := h.run(ctx, &Call{Op: OpPut, Key: key, Condition: cond, Data: data}, func() (err error) {
		etag, err = h.next.Put(ctx, key, data, cond)
		return err
	}); err != nil {
		return "", err
	}
	return etag, nil
}

func (h *Hooked) List(ctx context.Context, prefix string) ([]objstore.Info, error) {
	var infos []objstore.Info
	if err := h.run(ctx, &Call{Op: OpList, Key: prefix}, func() (err error) {
		infos, err = h.next.List(ctx, prefix)
		return err
	}); err != nil {
		return nil, err
	}
	return infos, nil
}

func (h *Hooked) Delete(ctx context.Context, key string) error {
	return h.run(ctx, &Call{Op: OpDelete, Key: key}, func() error { return h.next.Delete(ctx, key) })
}
