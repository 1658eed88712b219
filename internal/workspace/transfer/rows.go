package transfer

import (
	"context"
	"fmt"
	"strings"
	"syscall"
	"unicode/utf8"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/s3io"
	"wsfs/internal/workspace/vfs"
)

// maxKey is S3's limit on the bytes of a key.
const maxKey = 1024

// row is all that is known of one key. A directory's key ends in a slash.
type row struct {
	key    string
	file   *vfs.Inode // of any type
	digest vfs.Digest // of a regular file
	unfit  string     // why the file cannot be an object; empty if it can
	object *objstore.Info
	last   *pair // from the record of the last transfer, or nil
}

func (r *row) isDir() bool { return strings.HasSuffix(r.key, "/") }

// fileUnchanged reports whether the file is as it was at the last transfer.
func (r *row) fileUnchanged() bool { return r.last != nil && r.last.digest == r.digest }

// objectUnchanged reports whether the object is as it was at the last transfer.
func (r *row) objectUnchanged() bool {
	return r.last != nil && r.last.etag == r.object.ETag && r.last.size == r.object.Size
}

// mayBeKnown reports whether an object with an unrecorded ETag could still have the bytes
// of its file, or the recorded bytes. It goes by size.
func (r *row) mayBeKnown() bool {
	return r.file != nil && (r.object.Size == int64(r.file.Size) || r.last != nil && r.object.Size == r.last.size)
}

// whyNoPath says why a key, less any slash at its end, cannot be a path.
func whyNoPath(key string) string {
	for name := range strings.SplitSeq(key, "/") {
		switch {
		case name == "":
			return "has an empty name between slashes"
		case name == "." || name == "..":
			return fmt.Sprintf("has %q as a name", name)
		case len(name) > vfs.MaxName:
			return fmt.Sprintf("has a name of more than %d bytes", vfs.MaxName)
		case strings.Contains(name, "\x00"):
			return "has a NUL byte"
		}
	}
	return ""
}

// whyNoFile says why an object can be neither a file nor a directory.
func whyNoFile(o *objstore.Info) string {
	key, isDir := strings.CutSuffix(o.Key, "/")
	if isDir && o.Size > 0 {
		return "ends in a slash, but holds data"
	}
	return whyNoPath(key)
}

var unfitTypes = map[uint32]string{
	syscall.S_IFLNK: "is a symbolic link", syscall.S_IFIFO: "is a FIFO", syscall.S_IFSOCK: "is a socket",
	syscall.S_IFCHR: "is a device", syscall.S_IFBLK: "is a device",
}

func (j *job) whyNoObject(key string, n *vfs.Inode) string {
	switch {
	case !utf8.ValidString(key):
		return "has a name that is not UTF-8"
	case len(j.objects.Key())+len(key) > maxKey:
		return fmt.Sprintf("would have a key of more than %d bytes", maxKey)
	case n.IsRegular() && n.Size > s3io.MaxObjectSize:
		return "is larger than 3 TiB"
	}
	return unfitTypes[n.Type()]
}

// walk calls visit for all beneath a directory, in the order of keys. It does not
// enter a directory that is unfit.
func (j *job) walk(ctx context.Context, dir uint64, at string, visit func(*row) error) error {
	one := func(key string, n vfs.Inode) (err error) {
		r := &row{key: key, file: &n, unfit: j.whyNoObject(key, &n)}
		if n.IsRegular() {
			if r.digest, err = j.tree.Digest(ctx, n); err != nil {
				return err
			}
		}
		if err := visit(r); err != nil || !n.IsDir() || r.unfit != "" {
			return err
		}
		return j.walk(ctx, n.Ino, key, visit)
	}
	// As a key, the directory "a" is "a/", which sorts after "a.txt". So directories wait
	// on a stack until their key is due. The one on top always has the smallest key.
	var waiting []vfs.Listed
	until := func(name string) error {
		for len(waiting) > 0 {
			next := waiting[len(waiting)-1]
			if name != "" && name < next.Name+"/" {
				break
			}
			waiting = waiting[:len(waiting)-1]
			if err := one(at+next.Name+"/", next.Inode); err != nil {
				return err
			}
		}
		return nil
	}
	err := j.tree.Each(ctx, dir, func(l vfs.Listed) error {
		if err := until(l.Name); err != nil {
			return err
		} else if l.Inode.IsDir() {
			waiting = append(waiting, l)
			return nil
		}
		return one(at+l.Name, l.Inode)
	})
	if err != nil {
		return err
	}
	return until("")
}

// rows joins the tree, the objects and the record, and calls visit for each key
// in order.
func (j *job) rows(ctx context.Context, listing *s3io.Listing, visit func(*row) error) error {
	nextPair := j.record.pairs()
	last := nextPair()
	// through visits the keys up to that of a file, or with nil all that remain.
	through := func(file *row) error {
		for {
			object, err := listing.Peek()
			if err != nil {
				return err
			}
			r := file
			if object != nil && (r == nil || object.Key < r.key) {
				r = &row{key: object.Key}
			}
			if last != nil && (r == nil || last.key < r.key) {
				r = &row{key: last.key}
			}
			if r == nil {
				return nil
			}
			if object != nil && object.Key == r.key {
				r.object = object
				listing.Advance()
			}
			if last != nil && last.key == r.key {
				r.last, last = last, nextPair()
			}
			if err := visit(r); err != nil || r == file {
				return err
			}
		}
	}
	if j.dir != 0 {
		if err := j.walk(ctx, j.dir, "", through); err != nil {
			return err
		}
	}
	return through(nil)
}
