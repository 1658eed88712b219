package objstore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
)

// dirStore keeps each object as a plain file at its key beneath root. A file is
// never changed in place: see dir_write.go.
type dirStore struct {
	root string // absolute and clean
}

// fileInfo derives the ETag from the modification time and the size, so that
// it costs no read. Put makes each version's time later than the one before.
func fileInfo(key string, st fs.FileInfo) Info {
	return Info{key, st.Size(), fmt.Sprintf("%x-%x", st.ModTime().UnixNano(), st.Size()), st.ModTime()}
}

// missing reports whether err says that a path leads nowhere.
func missing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

func (d *dirStore) path(key string) string { return filepath.Join(d.root, key) }

func (d *dirStore) Get(ctx context.Context, key string, r Range) ([]byte, Info, error) {
	data, info, err := d.get(ctx, key, r)
	return data, info, opError("get", key, err)
}

func (d *dirStore) get(ctx context.Context, key string, r Range) ([]byte, Info, error) {
	if err := errors.Join(ctx.Err(), checkGet(key, r)); err != nil {
		return nil, Info{}, err
	}
	f, err := os.Open(d.path(key))
	if missing(err) {
		return nil, Info{}, ErrNotFound
	} else if err != nil {
		return nil, Info{}, err
	}
	defer f.Close()
	st, err := f.Stat()
	if err != nil {
		return nil, Info{}, err
	}
	if st.IsDir() {
		return nil, Info{}, ErrNotFound
	}
	start, end := r.Bounds(st.Size())
	data := r.buffer(end - start)
	if _, err := f.ReadAt(data, start); err != nil {
		return nil, Info{}, err
	}
	return data, fileInfo(key, st), nil
}

func (d *dirStore) List(ctx context.Context, prefix string) ([]Info, error) {
	return collect(ctx, d, prefix)
}

func (d *dirStore) walk(ctx context.Context, prefix string, visit func(Info) error) error {
	dir, _ := path.Split(prefix)
	if err := d.walkDir(ctx, dir, prefix, visit); err != nil {
		return err
	}
	// A store whose disk has gone must not pass for an empty one.
	_, err := os.Stat(d.root)
	return err
}

// walkDir visits the keys beneath dir, which is empty or ends in a slash.
func (d *dirStore) walkDir(ctx context.Context, dir, prefix string, visit func(Info) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	entries, err := os.ReadDir(d.path(dir))
	if missing(err) {
		return nil
	} else if err != nil {
		return err
	}
	for _, entry := range entries {
		key := dir + entry.Name()
		switch {
		case !strings.HasPrefix(key, prefix), strings.HasPrefix(key, tempPrefix):
		case entry.IsDir() && key == "lost+found": // the store has a filesystem to itself
		case entry.IsDir():
			err = d.walkDir(ctx, key+"/", prefix, visit)
		case !entry.Type().IsRegular():
			// Skipping a link to a directory would make the listing partial.
			err = &Error{ErrForeign, d.path(key) + " is neither a file nor a directory", "remove it, or choose an empty directory"}
		default:
			var st fs.FileInfo
			st, err = entry.Info()
			if err == nil {
				err = visit(fileInfo(key, st))
			} else if missing(err) {
				err = nil
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}
