package pack

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/lru"
)

const (
	openCacheFiles = 128
	// fileOverhead is charged for each cached file: its inode and last page.
	fileOverhead = 4096
	// Past streamBytes with no pause of streamGap, blocks count as a stream.
	streamBytes = 96 << 20
	streamGap   = time.Second
)

// diskCache keeps blocks as files. It only ever holds copies of what the store
// has, so it may lose any of them, and its failures are not errors.
//
// Processes share the directory without a lock. Each counts what it adds, and scans the
// directory again whenever that could have filled it.
type diskCache struct {
	dir    string
	budget int64
	open   *lru.Cache[block, *os.File]

	mu      sync.Mutex
	room    int64 // bytes that may be added before the next scan
	writing int64 // bytes reserved for files that a scan may not see in full

	lastAdded time.Time
	streamed  int64
}

func newDiskCache(dir string, budget int64) *diskCache {
	closeFile := func(f *os.File) { _ = f.Close() }
	return &diskCache{dir: dir, budget: budget, open: lru.New[block](openCacheFiles, closeFile)}
}

func (c *diskCache) close() { c.open.Clear() }

func (c *diskCache) path(k block) string { return filepath.Join(c.dir, k.fileName()) }

func (c *diskCache) file(k block) *os.File {
	if f, ok := c.open.Get(k); ok || c.budget == 0 {
		return f
	}
	f, err := os.Open(c.path(k))
	if err != nil {
		return nil
	}
	// Eviction goes by modification time, since access times may be off.
	_ = os.Chtimes(f.Name(), time.Time{}, time.Now())
	c.open.Add(k, f, 1)
	return f
}

func (c *diskCache) has(k block) bool { return c.file(k) != nil }

func (c *diskCache) read(k block, offset int64, dst []byte) bool {
	f := c.file(k)
	if f == nil {
		return false
	}
	_, err := f.ReadAt(dst, offset)
	return err == nil
}

func (c *diskCache) remove(k block) {
	c.open.Remove(k)
	_ = os.Remove(c.path(k))
}

func (c *diskCache) add(k block, data []byte) {
	cost := int64(len(data)) + fileOverhead
	if cost > c.budget || !c.reserve(cost) {
		return
	}
	defer func() {
		c.mu.Lock()
		c.writing -= cost
		c.mu.Unlock()
	}()
	f, err := os.CreateTemp(c.dir, "partial-")
	if err != nil {
		return
	}
	err = c.write(f, data)
	if closeErr := f.Close(); err != nil || closeErr != nil || os.Rename(f.Name(), c.path(k)) != nil {
		_ = os.Remove(f.Name())
	}
	c.open.Remove(k)
}

// write bypasses the kernel's page cache during a long stream of blocks. The page cache
// already has the mounted files that the blocks belong to, and filling it twice costs as
// much as the transfer.
func (c *diskCache) write(f *os.File, data []byte) error {
	c.mu.Lock()
	if time.Since(c.lastAdded) > streamGap {
		c.streamed = 0
	}
	c.lastAdded, c.streamed = time.Now(), c.streamed+int64(len(data))
	direct := c.streamed > streamBytes && len(data) == blockSize
	c.mu.Unlock()
	if direct {
		// The filesystem or the buffer's alignment may rule out O_DIRECT. Then fall back
		// to an ordinary write.
		if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_DIRECT); err == nil {
			if _, err := f.WriteAt(data, 0); err == nil {
				return nil
			}
			_, _ = unix.FcntlInt(f.Fd(), unix.F_SETFL, 0)
		}
	}
	_, err := f.WriteAt(data, 0)
	return err
}

func (c *diskCache) reserve(cost int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.room < cost {
		step := max(c.budget/8, cost)
		c.room = min(step, c.budget-c.writing-c.trim(c.budget-c.writing-step))
		if c.room < cost {
			return false
		}
	}
	c.room -= cost
	c.writing += cost
	return true
}

func (c *diskCache) shed() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trim(0)
}

// trim removes the least recently used files until at most target bytes are
// left, and returns how many are.
func (c *diskCache) trim(target int64) (total int64) {
	_ = os.MkdirAll(c.dir, 0o700)
	entries, _ := os.ReadDir(c.dir)
	var files []os.FileInfo
	for _, e := range entries {
		if info, err := e.Info(); err == nil {
			files = append(files, info)
			total += info.Size() + fileOverhead
		}
	}
	if total <= target {
		return total
	}
	slices.SortFunc(files, func(a, b os.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for ; total > target && len(files) > 0; files = files[1:] {
		_ = os.Remove(filepath.Join(c.dir, files[0].Name()))
		total -= files[0].Size() + fileOverhead
	}
	c.open.Clear() // a removed file keeps its space while it is open
	return total
}
