package s3io

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
)

// lookahead is how many objects a Listing buffers.
const lookahead = 500

// Listing yields the objects of a Prefix in the order of their keys. After a transient
// failure it continues from where it was. It is not safe for concurrent use.
type Listing struct {
	prefix *Prefix
	ctx    context.Context
	hidden string

	pull     func() (minio.ObjectInfo, bool) // nil between connections
	stop     func()
	after    string // the last key that came from the server
	answered bool   // the server has replied once
	ended    bool
	ahead    []objstore.Info
}

// List leaves out the keys that start with hidden, unless that is empty. The
// caller must Close the Listing.
func (p *Prefix) List(ctx context.Context, hidden string) *Listing {
	return &Listing{prefix: p, ctx: ctx, hidden: hidden}
}

// Close ends the request under way.
func (l *Listing) Close() {
	if l.pull != nil {
		l.stop()
		l.pull = nil
	}
}

// Peek returns the next object, or nil at the end.
func (l *Listing) Peek() (*objstore.Info, error) {
	for root := l.prefix.root; !l.ended && len(l.ahead) < lookahead; {
		backoff, before := root.backoff, l.after
		if !l.answered {
			backoff = backoff.FirstContact()
		}
		var next minio.ObjectInfo
		err := root.retry(l.ctx, backoff, func() error {
			next = l.receive()
			return next.Err
		})
		l.answered = true
		if err != nil {
			return nil, fmt.Errorf("list %s: %w", root.name, err)
		}
		if l.ended {
			break
		}
		key, beneath := strings.CutPrefix(next.Key, root.key)
		l.after = next.Key
		switch {
		case next.Key <= before || !beneath:
			return nil, fmt.Errorf("list %s: the server does not list keys in order: %q came after %q", root.name, next.Key, before)
		case l.hidden != "" && strings.HasPrefix(key, l.hidden):
			// Skip the hidden keys by starting a new request after them.
			l.after = max(l.after, root.key+l.hidden+string(utf8.MaxRune))
			l.Close()
		case key == "": // the marker of the prefix itself
		case next.ETag == "" && !strings.HasSuffix(key, "/"):
			return nil, fmt.Errorf("list %s: the server gives no ETag for %q", root.name, key)
		default:
			l.ahead = append(l.ahead, objstore.Info{Key: key, Size: next.Size, ETag: next.ETag, Modified: next.LastModified})
		}
	}
	if len(l.ahead) == 0 {
		return nil, nil
	}
	next := l.ahead[0]
	return &next, nil
}

func (l *Listing) receive() minio.ObjectInfo {
	if root := l.prefix.root; l.pull == nil {
		l.pull, l.stop = iter.Pull(root.client.ListObjectsIter(l.ctx, root.bucket,
			minio.ListObjectsOptions{Prefix: root.key, StartAfter: l.after, Recursive: true}))
	}
	next, more := l.pull()
	if !more { // the iterator also ends, with no error, when it is cancelled
		next.Err = l.ctx.Err()
		l.ended = next.Err == nil
	}
	if next.Err != nil {
		l.Close()
	}
	return next
}

// Advance moves past the object that Peek returned.
func (l *Listing) Advance() { l.ahead = l.ahead[1:] }

// Beneath reports whether any key that is still to come starts with key and a slash.
func (l *Listing) Beneath(key string) (found bool, err error) {
	dir := key + "/"
	i, _ := slices.BinarySearchFunc(l.ahead, dir, func(o objstore.Info, dir string) int { return strings.Compare(o.Key, dir) })
	if i < len(l.ahead) || l.ended {
		return i < len(l.ahead) && strings.HasPrefix(l.ahead[i].Key, dir), nil
	}
	o := l.prefix.object(dir)
	err = o.retry(l.ctx, o.backoff, func() error {
		for first := range o.client.ListObjectsIter(l.ctx, o.bucket, minio.ListObjectsOptions{Prefix: o.key, Recursive: true, MaxKeys: 1}) {
			found = true
			return first.Err
		}
		return l.ctx.Err()
	})
	return found, err
}
