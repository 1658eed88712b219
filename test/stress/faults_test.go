package stress

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

// link is one process's connection to the store, and all that can go wrong with it.
type link struct {
	objstore.Store
	real *testenv.Memory
	dice *dice

	// flight is read-held while a request is at the store, so that once the link is
	// cut, none takes effect.
	flight sync.RWMutex

	mu     sync.Mutex
	rate   int // one request in so many fails; zero for none
	fuse   int // requests until the link is cut; zero for never
	outage int // requests that will fail in a row
	cut    bool
	late   []func() // PUTs that timed out, and are still on their way
}

var errCut = errors.New("the process is dead or stopped")

func newLink(real *testenv.Memory, d *dice) *link { return &link{Store: real, real: real, dice: d} }

func (l *link) set(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

func (l *link) isCut() (cut bool) {
	l.set(func() { cut = l.cut })
	return cut
}

func (l *link) sever() {
	l.flight.Lock()
	defer l.flight.Unlock()
	l.set(func() { l.cut = true })
}

// deliver lets the PUTs that were on their way arrive.
func (l *link) deliver() {
	var late []func()
	l.set(func() { late, l.late = l.late, nil })
	for _, put := range late {
		put()
	}
}

// fate decides whether a request reaches the store, and whether its reply is lost.
func (l *link) fate() (reaches bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch l.fuse--; {
	case l.cut:
		return false, errCut
	case l.fuse == 0:
		l.cut = true
		return l.dice.oneIn(2), errCut
	case l.outage > 0:
		l.outage--
		return false, objstore.ErrUnreachable
	case l.rate == 0 || !l.dice.oneIn(l.rate):
		return true, nil
	case l.dice.oneIn(6):
		l.outage = l.dice.n(8)
	}
	return l.dice.oneIn(2), pick(l.dice, []error{objstore.ErrUnavailable, objstore.ErrUnavailable, objstore.ErrDenied})
}

func (l *link) faulty() (on bool) {
	l.set(func() { on = l.rate > 0 })
	return on
}

func (l *link) dawdle() {
	if l.faulty() && l.dice.oneIn(4) {
		time.Sleep(time.Duration(l.dice.n(3000)) * time.Microsecond)
		if l.dice.oneIn(2) {
			l.deliver()
		}
	}
}

func (l *link) Get(ctx context.Context, key string, r objstore.Range) ([]byte, objstore.Info, error) {
	l.dawdle()
	if _, err := l.fate(); err != nil {
		return nil, objstore.Info{}, err
	}
	data, info, err := l.real.Get(ctx, key, r)
	// Whole blocks come back damaged. The second read of a blob is exact, and is spared.
	if l.faulty() && strings.Contains(key, "/packs/") && r.Length > 2*volume.ChunkSize && len(data) > 0 && l.dice.oneIn(4) {
		data[l.dice.n(len(data))] ^= 0x40
	}
	return data, info, err
}

func (l *link) Put(ctx context.Context, key string, data []byte, c objstore.Condition) (etag string, err error) {
	l.dawdle()
	l.flight.RLock()
	defer l.flight.RUnlock()
	reaches, fault := l.fate()
	if reaches {
		etag, err = l.real.Put(ctx, key, data, c)
	} else if errors.Is(fault, objstore.ErrUnavailable) {
		data := slices.Clone(data)
		l.set(func() { l.late = append(l.late, func() { _, _ = l.real.Put(context.Background(), key, data, c) }) })
	}
	if fault != nil {
		return "", fault
	}
	return etag, err
}

// disk is a state directory on a small filesystem of its own, which can be filled.
type disk struct {
	dir   string
	small bool
}

func newDisk(t *testing.T) disk {
	d := disk{dir: t.TempDir()}
	if err := syscall.Mount("tmpfs", d.dir, "tmpfs", 0, "size=12m"); err == nil {
		d.small = true
		t.Cleanup(func() { must(t, syscall.Unmount(d.dir, syscall.MNT_DETACH)) })
	} else if testenv.InCI() {
		t.Fatalf("mount a small disk: %v", err)
	}
	return d
}

func (d disk) fill(t *testing.T) {
	var free syscall.Statfs_t
	if must(t, syscall.Statfs(d.dir, &free)); !d.small {
		return
	}
	f, err := os.CreateTemp(d.dir, "ballast")
	must(t, err)
	_ = syscall.Fallocate(int(f.Fd()), 0, 0, int64(free.Bavail)*free.Bsize) // loses to a commit at worst
	must(t, f.Close())
}

func (d disk) find(pattern string) []string {
	names, _ := filepath.Glob(filepath.Join(d.dir, pattern))
	return names
}

func (d disk) free() {
	for _, name := range d.find("ballast*") {
		_ = os.Remove(name)
	}
}

// damageCache flips a byte in a cached block, or cuts it short.
func (d disk) damageCache(r *dice) {
	if names := d.find("cache/*"); len(names) > 0 {
		f, err := os.OpenFile(pick(r, names), os.O_WRONLY, 0)
		if err != nil {
			return // evicted meanwhile
		}
		defer f.Close()
		if info, err := f.Stat(); err == nil && info.Size() > 0 {
			if at := int64(r.n(int(info.Size()))); r.oneIn(3) {
				_ = f.Truncate(at)
			} else {
				_, _ = f.WriteAt([]byte{byte(r.n(256))}, at)
			}
		}
	}
}

// journalEnd returns the newest journal file and its size.
func (d disk) journalEnd() (string, int64) {
	names := d.find("workspaces/*/*/w/journal-*/*.log")
	if len(names) == 0 {
		return "", 0
	}
	name := slices.MaxFunc(names, func(a, b string) int { return strings.Compare(filepath.Base(a), filepath.Base(b)) })
	info, err := os.Stat(name)
	if err != nil {
		return "", 0
	}
	return name, info.Size()
}
