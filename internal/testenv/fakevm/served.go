package fakevm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"

	"wsfs/sandbox/vmm"
)

// fileServer is a daemon's vmm.FileServer. The offers are the host's, as a mount would be.
type fileServer struct {
	daemon *Daemon
	life   context.Context
	end    context.CancelFunc
}

// ServeFiles implements vmm.Host.
func (d *Daemon) ServeFiles(string, *slog.Logger) (vmm.FileServer, error) {
	s := &fileServer{daemon: d}
	s.life, s.end = context.WithCancel(d.life)
	return s, nil
}

func (s *fileServer) Unavailable() error {
	if s.daemon.host.WholeFiles {
		return errors.New("this fake host cannot serve files")
	}
	return nil
}

func (s *fileServer) Offer(name string, file vmm.File) (withdraw func()) {
	return s.daemon.host.offers.add(s.life, name, file)
}

func (s *fileServer) Boot(ctx context.Context, dir string, shape vmm.Shape, files vmm.Served) (vmm.Machine, error) {
	if files.Memory != "" {
		return nil, errors.New("a VM that boots takes no saved memory")
	}
	return s.daemon.boot(ctx, storage{s.daemon.host, dir, files}, shape)
}

func (s *fileServer) Restore(ctx context.Context, dir string, shape vmm.Shape, saved vmm.Platform, files vmm.Served) (vmm.Machine, error) {
	return s.daemon.restore(ctx, storage{s.daemon.host, dir, files}, shape, saved)
}

func (s *fileServer) OpenRAM(machine vmm.Machine, _ vmm.Shape) (vmm.RAM, error) {
	h, ok := machine.(*handle)
	if !ok || !h.machine.Served() {
		return nil, errors.New("that monitor is not a served, fake one")
	}
	return ram{h}, nil
}

func (s *fileServer) Close() { s.end() }

// offers is the files that a host's daemons serve.
type offers struct {
	mu     sync.Mutex // guards the fields below
	byName map[string][]*offer
	added  chan struct{} // closed at the next offer, if anyone waits for that
	// sums stands in for the host's page cache. It has the checksum of what each name was last
	// seen to hold.
	sums map[string]uint32
}

type offer struct {
	file  vmm.File
	life  context.Context // ends when it is withdrawn, or its daemon dies
	calls sync.WaitGroup
}

func (all *offers) add(server context.Context, name string, file vmm.File) (withdraw func()) {
	life, end := context.WithCancel(server)
	o := &offer{file: file, life: life}
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byName == nil {
		all.byName, all.sums = map[string][]*offer{}, map[string]uint32{}
	}
	all.byName[name] = append(all.byName[name], o)
	if all.added != nil {
		close(all.added)
		all.added = nil
	}
	return func() {
		all.mu.Lock()
		all.byName[name] = slices.DeleteFunc(all.byName[name], func(other *offer) bool { return other == o })
		all.mu.Unlock()
		end()
		o.calls.Wait()
	}
}

// begin counts a call on an offer of a name. If there is none, it returns what to wait for.
func (all *offers) begin(name string) (*offer, <-chan struct{}) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, o := range all.byName[name] {
		if o.life.Err() == nil {
			o.calls.Add(1)
			return o, nil
		}
	}
	if all.added == nil {
		all.added = make(chan struct{})
	}
	return nil, all.added
}

// call waits until a name is offered. If that offer ends during the call, the next gets it again.
func (all *offers) call(ctx context.Context, name string, do func(context.Context, vmm.File) error) error {
	for ctx.Err() == nil {
		o, added := all.begin(name)
		if o == nil {
			select {
			case <-added:
			case <-ctx.Done():
			}
			continue
		}
		attempt, cancel := context.WithCancel(o.life)
		stop := context.AfterFunc(ctx, cancel)
		err := do(attempt, o.file)
		stop()
		cancel()
		o.calls.Done()
		if o.life.Err() == nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
	return context.Cause(ctx)
}

// noteRead fails if a name has held something else.
func (all *offers) noteRead(name string, sum uint32) error {
	all.mu.Lock()
	defer all.mu.Unlock()
	if earlier, seen := all.sums[name]; seen && earlier != sum {
		return harm{fmt.Errorf("the name %s is offered with other content than before", name)}
	}
	all.sums[name] = sum
	return nil
}

// forget comes before a write, whose outcome may stay unknown.
func (all *offers) forget(name string) {
	all.mu.Lock()
	defer all.mu.Unlock()
	delete(all.sums, name)
}
