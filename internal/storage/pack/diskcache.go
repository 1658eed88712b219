package pack

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"wsfs/internal/base/lru"
)

const (
	openCacheFiles = 128
	// fileOverhead is charged for each cached file: its inode and last page.
	fileOverhead = 4096
	// Past burstBytes with no pause of burstGap, files are written past the kernel's page cache.
	burstBytes = 96 << 20
	burstGap   = time.Second

	// The budget has cacheSteps parts. A scan makes room for one, and leaves one more to streams.
	// So they displace at most two.
	cacheSteps = 8

	// wholePack is the block number of a file that has all of a pack.
	wholePack = -1

	// A file that only a stream has read has streamedMode. When it is evicted, an empty file of that
	// mode is left in its place as a mark, by which a second read is recognized.
	streamedMode, protectedMode os.FileMode = 0o400, 0o600
)

// diskCache keeps blocks and whole packs as files. It only ever holds copies of what the store
// has, so it may lose any of them, and its failures are not errors.
//
// Processes share the directory without a lock. Each counts what it adds, and scans the
// directory again whenever that could have filled it.
type diskCache struct {
	dir    string
	budget int64
	open   *lru.Cache[block, *cacheFile]

	mu      sync.Mutex
	room    int64 // bytes that may be added before the next scan
	writing int64 // bytes reserved for files that a scan may not see in full

	lastAdded time.Time
	burst     int64
}

type cacheFile struct {
	*os.File
	whole    bool
	streamed atomic.Bool
}

func newDiskCache(dir string, budget int64) *diskCache {
	closeFile := func(f *cacheFile) { _ = f.Close() }
	return &diskCache{dir: dir, budget: budget, open: lru.New[block](openCacheFiles, closeFile)}
}

func (c *diskCache) close() { c.open.Clear() }

func (c *diskCache) path(k block) string { return filepath.Join(c.dir, k.fileName()) }

// namesOf returns the two files that may have k.
func namesOf(k block) [2]block { return [2]block{{k.layout, wholePack}, k} }

// file returns the file that has k, or nil.
func (c *diskCache) file(k block) *cacheFile {
	for _, name := range namesOf(k) {
		if f, ok := c.open.Get(name); ok || c.budget == 0 {
			return f
		}
	}
	for _, name := range namesOf(k) {
		if f := c.openFile(name); f != nil {
			return f
		}
	}
	return nil
}

func (c *diskCache) openFile(name block) *cacheFile {
	file, err := os.Open(c.path(name))
	if err != nil {
		return nil
	}
	info, err := file.Stat()
	if err != nil || info.Size() == 0 {
		_ = file.Close()
		return nil
	}
	// Eviction goes by modification time, since access times may be off.
	_ = os.Chtimes(file.Name(), time.Time{}, time.Now())
	f := &cacheFile{File: file, whole: name.n == wholePack}
	f.streamed.Store(info.Mode() == streamedMode)
	c.open.Add(name, f, 1)
	return f
}

func (c *diskCache) has(k block) bool { return c.file(k) != nil }

// holds is has that also notices if another process has evicted a file that is open here.
func (c *diskCache) holds(k block) bool {
	f := c.file(k)
	if f == nil {
		return false
	}
	if info, err := f.Stat(); err == nil && info.Size() > 0 {
		return true
	}
	for _, name := range namesOf(k) {
		c.open.Remove(name)
	}
	return c.has(k)
}

// protect keeps streams from displacing a block.
func (c *diskCache) protect(k block) {
	if f := c.file(k); f != nil && f.streamed.Swap(false) {
		_ = os.Chmod(f.Name(), protectedMode)
	}
}

// claim is holds that also protects the block.
func (c *diskCache) claim(k block) bool {
	held := c.holds(k)
	if held {
		c.protect(k)
	}
	return held
}

func (c *diskCache) read(k block, offset int64, dst []byte) bool {
	for {
		f, at := c.file(k), offset
		if f == nil {
			return false
		} else if f.whole {
			at += k.n * blockSize
		}
		_, err := f.ReadAt(dst, at)
		if errors.Is(err, os.ErrClosed) { // by a scan, or by another reader of the same file
			continue
		} else if err != nil { // a pack that was cut must not hide the blocks that replace it
			c.remove(k)
		}
		return err == nil
	}
}

func (c *diskCache) remove(k block) {
	for _, name := range namesOf(k) {
		c.open.Remove(name)
		_ = os.Remove(c.path(name))
	}
}

// addPack is add for all the blobs of a pack. They make one file, unless that is too coarse for the
// budget.
func (c *diskCache) addPack(at layout, data []byte, streamed bool) {
	if len(data) > blockSize && int64(len(data)) <= c.budget/cacheSteps/2 {
		c.addFile(block{at, wholePack}, data, streamed)
	} else {
		c.add(block{at, 0}, data, streamed)
	}
}

// add caches the blocks from k on.
func (c *diskCache) add(k block, data []byte, streamed bool) {
	for part := range slices.Chunk(data, blockSize) {
		c.addFile(k, part, streamed)
		k.n++
	}
}

func (c *diskCache) addFile(name block, data []byte, streamed bool) {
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
	err = writeFile(f, data, c.inBurst(len(data)) || streamed)
	if streamed {
		if _, err := os.Lstat(c.path(name)); err != nil { // or else this is its second time
			_ = f.Chmod(streamedMode)
		}
	}
	if closeErr := f.Close(); err != nil || closeErr != nil || os.Rename(f.Name(), c.path(name)) != nil {
		_ = os.Remove(f.Name())
	}
	c.open.Remove(name)
}

// inBurst counts bytes that are added, and reports whether many have come without a pause.
func (c *diskCache) inBurst(bytes int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.lastAdded) > burstGap {
		c.burst = 0
	}
	c.lastAdded, c.burst = time.Now(), c.burst+int64(bytes)
	return c.burst > burstBytes
}

// writeFile bypasses the kernel's page cache if direct is set. The page cache already has the
// mounted files that the blocks belong to, and filling it twice costs as much as the transfer.
func writeFile(f *os.File, data []byte, direct bool) error {
	done := 0
	if aligned := len(data) / blockSize * blockSize; direct && aligned > 0 {
		// The filesystem or the buffer's alignment may rule out O_DIRECT. Then fall back
		// to an ordinary write.
		if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, unix.O_DIRECT); err == nil {
			done, _ = f.WriteAt(data[:aligned], 0)
			_, _ = unix.FcntlInt(f.Fd(), unix.F_SETFL, 0)
		}
	}
	_, err := f.WriteAt(data[done:], int64(done))
	return err
}

func (c *diskCache) reserve(cost int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.room < cost {
		step := max(c.budget/cacheSteps, cost)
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

// trim removes files until at most target bytes are left, and returns how many are. The first to go
// are what streams have beyond their share, and then the least recently used.
func (c *diskCache) trim(target int64) (total int64) {
	_ = os.MkdirAll(c.dir, 0o700)
	entries, _ := os.ReadDir(c.dir)
	var files []os.FileInfo
	var streamed, marks int64
	for _, e := range entries {
		info, err := e.Info()
		if err != nil {
			continue
		}
		files = append(files, info)
		total += info.Size() + fileOverhead
		if info.Mode() == streamedMode {
			streamed += info.Size()
		}
		if isMark(info) {
			marks++
		}
	}
	if total <= target {
		return total
	}
	slices.SortFunc(files, func(a, b os.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	share := c.budget / cacheSteps
	if target == 0 { // all must go, and leave no mark
		share = streamed
	}
	files = slices.DeleteFunc(files, func(f os.FileInfo) bool {
		path := filepath.Join(c.dir, f.Name())
		switch {
		case isMark(f) && marks > c.budget/targetSize: // its file would not fit, or was read long ago
			_ = os.Remove(path)
			marks, total = marks-1, total-fileOverhead
		case f.Mode() == streamedMode && !isMark(f) && total > target && streamed > share:
			c.evict(f)
			if mark, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, streamedMode); err == nil {
				_ = mark.Close()
			}
			streamed, total = streamed-f.Size(), total-f.Size()
		default:
			return false
		}
		return true
	})
	for ; total > target && len(files) > 0; files = files[1:] {
		c.evict(files[0])
		total -= files[0].Size() + fileOverhead
	}
	c.open.Clear() // a removed file keeps its space while it is open
	return total
}

// evict removes a file. It empties a large one first, or else each process that has it open would
// keep its space.
func (c *diskCache) evict(f os.FileInfo) {
	path := filepath.Join(c.dir, f.Name())
	if f.Size() > blockSize {
		_ = os.Chmod(path, protectedMode) // which allows writing
		_ = os.Truncate(path, 0)
	}
	_ = os.Remove(path)
}

// isMark reports whether f stands in the place of a file that was evicted.
func isMark(f os.FileInfo) bool { return f.Mode() == streamedMode && f.Size() == 0 }
