package objstore

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// tempPrefix starts the names of unfinished objects, all kept in the root.
	// Their writer holds a lock on them.
	tempPrefix = ".wsfs-tmp-"

	// tempGrace covers the moment between creating such a file and locking it.
	tempGrace = time.Minute

	// maxPublishAttempts bounds a Put's retries when a concurrent Delete keeps removing
	// its empty directory.
	maxPublishAttempts = 100
)

func (d *dirStore) Put(ctx context.Context, key string, data []byte, c Condition) (string, error) {
	etag, err := d.put(ctx, key, data, c)
	return etag, opError("put", key, err)
}

func (d *dirStore) put(ctx context.Context, key string, data []byte, c Condition) (etag string, err error) {
	if err := errors.Join(ctx.Err(), checkPut(key, c)); err != nil {
		return "", err
	}
	temp, err := os.OpenFile(d.path(tempPrefix+rand.Text()), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return "", err
	}
	defer func() {
		if err = errors.Join(err, temp.Close()); err != nil {
			_ = os.Remove(temp.Name()) // or the next sweep does
		}
	}()
	if err := lock(ctx, temp); err != nil {
		return "", err
	}
	if _, err := temp.Write(data); err != nil {
		return "", err
	}
	// The kernel's own timestamps advance only every few milliseconds.
	if err := stamp(temp, time.Now()); err != nil {
		return "", err
	}
	for range maxPublishAttempts {
		etag, err = d.publish(ctx, temp, key, c)
		if !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return etag, err
}

// publish renames temp to key if c holds. The directory's lock makes the check
// and the rename one step for all processes.
func (d *dirStore) publish(ctx context.Context, temp *os.File, key string, c Condition) (string, error) {
	if _, err := os.Lstat(d.path(key)); missing(err) {
		if !c.Holds("") {
			return "", ErrConflict
		}
		if err := makeDirs(d.root, d.path(path.Dir(key)), 0o777); err != nil {
			return "", err
		}
	}
	dir, err := os.Open(d.path(path.Dir(key)))
	if err != nil {
		return "", err
	}
	defer dir.Close()

	var etag string
	err = locked(ctx, dir, func() error {
		var old Info
		if st, err := os.Lstat(d.path(key)); err == nil {
			old = fileInfo(key, st)
		} else if !missing(err) {
			return err
		}
		if !c.Holds(old.ETag) {
			return ErrConflict
		}
		st, err := stampAfter(temp, old.Modified)
		if err != nil {
			return err
		}
		etag = fileInfo(key, st).ETag
		// Going through the locked descriptor fails if the directory was removed
		// and made again, in which case the lock meant nothing.
		return os.NewSyscallError("rename", unix.Renameat(unix.AT_FDCWD, temp.Name(), int(dir.Fd()), path.Base(key)))
	})
	if err != nil {
		return "", err
	}
	return etag, dir.Sync()
}

// stamp sets the modification time of f and makes f durable.
func stamp(f *os.File, t time.Time) error {
	if err := os.Chtimes(f.Name(), t, t); err != nil {
		return err
	}
	return f.Sync()
}

// stampAfter makes f younger than previous, also where the clock was set back
// or the filesystem keeps only whole seconds.
func stampAfter(f *os.File, previous time.Time) (fs.FileInfo, error) {
	for step := time.Microsecond; step < time.Minute; step *= 10 {
		st, err := f.Stat()
		if err != nil || st.ModTime().After(previous) {
			return st, err
		}
		if err := stamp(f, previous.Add(step)); err != nil {
			return nil, err
		}
	}
	return nil, noConditions("its filesystem does not keep modification times")
}

func (d *dirStore) Delete(ctx context.Context, key string) error {
	return opError("delete", key, d.delete(ctx, key))
}

func (d *dirStore) delete(ctx context.Context, key string) error {
	if err := errors.Join(ctx.Err(), CheckKey(key)); err != nil {
		return err
	}
	dir, err := os.Open(d.path(path.Dir(key)))
	if missing(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	err = locked(ctx, dir, func() error {
		return os.NewSyscallError("unlink", unix.Unlinkat(int(dir.Fd()), path.Base(key), 0))
	})
	if missing(err) || errors.Is(err, unix.EISDIR) {
		return nil
	} else if err != nil {
		return err
	}
	if err := dir.Sync(); err != nil {
		return err
	}
	for parent := path.Dir(key); parent != "." && unix.Rmdir(d.path(parent)) == nil; {
		parent = path.Dir(parent)
	}
	return nil
}

// makeDirs creates what is missing between top and dir, and makes the whole
// chain durable: another process may have made part of it a moment ago.
func makeDirs(top, dir string, perm fs.FileMode) error {
	if dir == top {
		return nil
	}
	if err := makeDirs(top, filepath.Dir(dir), perm); err != nil {
		return err
	}
	if err := os.Mkdir(dir, perm); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	parent, err := os.Open(filepath.Dir(dir))
	if err != nil {
		return err
	}
	defer parent.Close()
	return parent.Sync()
}

// locked runs fn under the lock of f. It unlocks explicitly, because a child
// that is being started shares the descriptor for a moment.
func locked(ctx context.Context, f *os.File, fn func() error) error {
	if err := lock(ctx, f); err != nil {
		return err
	}
	return errors.Join(fn(), unix.Flock(int(f.Fd()), unix.LOCK_UN))
}

// lock polls, since a blocking flock could not be cancelled while the process that has
// the lock is stopped.
func lock(ctx context.Context, f *os.File) error {
	deadline := time.Now().Add(DefaultTimeout)
	for wait := 50 * time.Microsecond; ; wait = min(2*wait, 10*time.Millisecond) {
		err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return os.NewSyscallError("flock", err)
		}
		if time.Now().After(deadline) {
			return &Error{ErrUnavailable, fmt.Sprintf("%s has been locked for %v", f.Name(), DefaultTimeout), "look for a stopped process with lslocks"}
		}
		if err := sleep(ctx, wait); err != nil {
			return err
		}
	}
}

// sweep removes the unfinished objects of writers that died. It is best effort,
// so that a read-only store still opens.
func (d *dirStore) sweep() {
	entries, _ := os.ReadDir(d.root)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), tempPrefix) || !entry.Type().IsRegular() {
			continue
		}
		f, err := os.Open(d.path(entry.Name()))
		if err != nil {
			continue
		}
		if st, err := f.Stat(); err == nil && time.Since(st.ModTime()) > tempGrace &&
			unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil {
			_ = os.Remove(f.Name())
		}
		_ = f.Close()
	}
}
