package tarutil

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
)

// ReadOptions configures a Reader. The zero value is ready to use.
type ReadOptions struct {
	Limits Limits
	// Strict also refuses symlinks that could lead out of the root.
	Strict bool
	// SHA256, if set, is the digest in hex that the archive must have, before decompression.
	SHA256 string
	// StripComponents removes that many leading components from every name, and drops members that
	// have no components left. As in GNU tar, "./" is a component.
	StripComponents int
	// AllowEmpty lets an empty archive replace a tree; see [Reader.CheckReplace].
	AllowEmpty bool
	// AllowUnterminated accepts an archive that ends after a complete member but has no end marker.
	// Such an archive may be truncated.
	AllowUnterminated bool
	// LocalNames looks up, in this machine's /etc/passwd and /etc/group, a name that an ACL has without its
	// number, as in GNU tar's archives. A name that owns the member or an earlier one needs no lookup.
	// Entries for unknown names are dropped, and listed in Summary.Changed.
	LocalNames bool
}

// Reader validates an archive while it yields its entries.
//
// A consumer may apply the entries in order without checks of its own:
//   - Every ancestor of an entry is a directory. The ancestor's own entry may come
//     later or never, so the consumer creates missing ones.
//   - A Dir whose path exists changes that directory's attributes. Any other
//     entry whose path exists replaces an earlier non-directory: the consumer
//     unlinks that name, and does not write through it.
//   - A HardLink names another path, which exists at that moment and is not a
//     directory. If it is a symlink, the consumer links to it and does not follow it.
//
// The archive is not known to be valid until Next returns io.EOF, so keep the entries in a staging
// area until then. After an error a Reader stays failed. It is not safe for concurrent use.
type Reader struct {
	opts    ReadOptions
	cancel  context.CancelCauseFunc
	scan    scanner
	policy  *policy
	summary Summary
	err     error

	extents  []Extent // of the current file, still to be read
	buffered []byte   // its data, if that had to be read in advance
	ahead    *member  // the member after it, if that had to be read too
	ended    bool     // the scanner has returned io.EOF
	filled   bool     // an entry other than the root has been yielded
}

var errClosed = errors.New("the archive is closed")

// NewReader starts to decompress src in the background, and fails only on invalid options.
// Cancelling ctx fails the Reader even while a read of src is blocked. The caller must call Close.
func NewReader(ctx context.Context, src io.Reader, opts ReadOptions) (*Reader, error) {
	policy, err := newPolicy(opts.Limits)
	if err != nil {
		return nil, err
	}
	if opts.StripComponents < 0 {
		return nil, errors.New("the number of components to strip is negative")
	}
	if opts.SHA256 != "" {
		opts.SHA256 = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(opts.SHA256)), "sha256:")
		if sum, err := hex.DecodeString(opts.SHA256); err != nil || len(sum) != sha256.Size {
			return nil, fmt.Errorf("%s is not a SHA-256 digest: give 64 hexadecimal digits", quote(opts.SHA256))
		}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	scan := scanner{in: newInput(ctx, src), allowUnterminated: opts.AllowUnterminated}
	return &Reader{opts: opts, cancel: cancel, policy: policy, scan: scan}, nil
}

// Close stops reading ahead. It does not close the source, or wait for a Read of it that is in
// progress.
func (r *Reader) Close() { r.cancel(errClosed) }

// Summary describes the archive. It is complete once Next has returned io.EOF.
func (r *Reader) Summary() Summary { return r.summary }

// Next returns the next entry, which the caller may keep, and skips any unread data of the previous
// one. It returns io.EOF only once the whole archive is validated, and an [*Error] if the archive
// is invalid.
func (r *Reader) Next() (*Entry, error) {
	for r.err == nil {
		var e *Entry
		if e, r.err = r.step(); e != nil {
			return e, nil
		}
	}
	r.Close()
	return nil, r.err
}

// ReadRun returns the next run of the current file's data and its offset, or io.EOF after the last.
// Runs come in ascending order, are never empty, and have no fixed size or alignment. Any range up
// to Entry.Size that no run covers is a hole. The bytes are valid until the next call on the
// Reader.
func (r *Reader) ReadRun() (offset int64, data []byte, err error) {
	if r.err != nil {
		return 0, nil, r.err
	}
	for len(r.extents) > 0 && r.extents[0].Length == 0 {
		r.extents = r.extents[1:]
	}
	if len(r.extents) == 0 {
		return 0, nil, io.EOF
	}
	e := &r.extents[0]
	if r.buffered != nil {
		data, r.buffered = r.buffered[:e.Length], r.buffered[e.Length:]
	} else if data, r.err = r.scan.take(e.Length); r.err != nil {
		return 0, nil, r.err
	}
	offset = e.Offset
	e.Offset += int64(len(data))
	e.Length -= int64(len(data))
	return offset, data, nil
}

// step consumes one member. It returns a nil entry if the member is dropped.
func (r *Reader) step() (*Entry, error) {
	r.extents, r.buffered = nil, nil
	if r.scan.in.ctx.Err() != nil {
		return nil, r.scan.in.cancelled()
	}
	m, err := r.nextMember()
	if errors.Is(err, io.EOF) {
		return nil, r.finish()
	} else if err != nil {
		return nil, err
	}
	name := m.Path
	if drop, err := r.isAppleDouble(m); err != nil {
		return nil, err
	} else if drop {
		r.summary.LeftOut.add(name, m.Size, "macOS metadata of the next member")
		return nil, nil
	}
	if keep, err := r.admit(m); err != nil {
		return nil, refuse(name, "%v", err)
	} else if !keep {
		return nil, nil
	}
	r.extents, r.filled = m.extents, r.filled || m.Path != "."
	r.summary.count(m.Type, dataSize(m.extents))
	e := m.Entry // a copy, so that the caller does not keep the member's texts in memory
	return &e, nil
}

// nextMember returns the next member, charged against the limits.
func (r *Reader) nextMember() (*member, error) {
	if m := r.ahead; m != nil {
		r.ahead = nil
		return m, nil
	}
	if r.ended {
		return nil, io.EOF
	}
	m, err := r.scan.next()
	if err != nil {
		r.ended = errors.Is(err, io.EOF)
		return nil, err
	}
	if err := r.policy.charge(m.stored, m.headerBytes); err != nil {
		return nil, refuse(m.Path, "%v", err)
	}
	return m, nil
}

// admit cleans the names of m and applies the policy. Its errors become the Reason of an Error.
func (r *Reader) admit(m *member) (keep bool, err error) {
	name := m.Path
	if m.Path, err = cleanName(name, r.opts.StripComponents); err != nil {
		return false, err
	}
	if m.Path == "" {
		if m.Type != Dir {
			r.summary.Excluded.add(strings.Clone(name[:min(len(name), maxLinkTarget)]), m.Size, "no name is left after stripping components")
		}
		return false, nil
	}
	if target := m.Link; m.Type == HardLink {
		if m.Link, err = cleanName(target, r.opts.StripComponents); err != nil {
			return false, fmt.Errorf("hard link to %s: %w", quote(target), err)
		} else if m.Link == "" {
			return false, fmt.Errorf("hard link to %s, which stripping components removed", quote(target))
		}
	}
	r.readACLs(m)
	r.dropUnsupportedXattrs(m)
	if err := r.policy.admit(&m.Entry); err != nil {
		return false, err
	}
	if m.Type == HardLink && m.Link == m.Path {
		return false, nil // GNU tar links a file to itself when it is given the same name twice
	}
	if m.Type == HardLink && r.opts.Strict && r.policy.types[keyOf(m.Path)] == Symlink {
		return false, errors.New("a hard link to a symlink can lead elsewhere than that symlink, which --strict refuses")
	}
	if m.Type == Symlink && r.opts.Strict {
		if err := r.policy.confine(m.Path, m.Link); err != nil {
			return false, fmt.Errorf("%w, which --strict refuses", err)
		}
	}
	return true, nil
}

// dropUnsupportedXattrs removes and reports the extended attributes that Linux cannot store, such
// as the large resource forks of macOS.
func (r *Reader) dropUnsupportedXattrs(m *member) {
	if len(m.Xattrs) == 0 {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(m.Xattrs)) {
		if err := checkXattr(name, m.Xattrs[name]); err != nil {
			delete(m.Xattrs, name)
			r.summary.Changed.add(m.Path, 0, err.Error()+", so it was not restored")
		}
	}
}

// finish runs after the input has ended cleanly, and returns io.EOF if all is well.
func (r *Reader) finish() error {
	in := r.scan.in
	r.summary.Compression = in.compression
	r.summary.ArchiveBytes = in.src.size
	r.summary.SHA256 = hex.EncodeToString(in.src.digest.Sum(nil))
	if want := r.opts.SHA256; want != "" && want != r.summary.SHA256 {
		return refuse("", "the archive's SHA-256 is %s, not the expected %s", r.summary.SHA256, want)
	}
	if r.summary.Members == 0 && r.summary.Excluded.Count > 0 {
		return refuse("", "stripping %d components leaves nothing of the archive; lower --strip-components", r.opts.StripComponents)
	}
	r.scan.reportEnding(&r.summary)
	return io.EOF
}

// CheckReplace protects a tree from being emptied by accident. Call it after Next has returned
// io.EOF, before replacing a tree with the archive's. occupied says whether that tree has any
// files.
//
// It returns an [*Error] if the archive has no members, as with a file of zeros, or if it has only
// the root directory and occupied is true. It accepts a [Writer]'s archive of an empty tree, and
// with AllowEmpty any archive.
func (r *Reader) CheckReplace(occupied bool) error {
	const hint = "; use --allow-empty if you want an empty tree"
	switch {
	case r.filled || r.opts.AllowEmpty || r.scan.isOwnEmptyTree():
	case r.scan.members == 0:
		return refuse("", "the archive has no members, and may be a file of zeros from a failed copy"+hint)
	case r.summary.Members == 0:
		return refuse("", "stripping %d components leaves nothing of the archive"+hint, r.opts.StripComponents)
	case occupied:
		return refuse("", "the archive holds only an empty directory, and would remove everything"+hint)
	}
	return nil
}

// Validate reads a whole archive and applies every check of a [Reader], as if it were extracted
// into a new directory.
func Validate(ctx context.Context, src io.Reader, opts ReadOptions) (Summary, error) {
	r, err := NewReader(ctx, src, opts)
	if err != nil {
		return Summary{}, err
	}
	defer r.Close()
	for {
		if _, err := r.Next(); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return Summary{}, err
		}
	}
	if err := r.CheckReplace(false); err != nil {
		return Summary{}, err
	}
	return r.Summary(), nil
}
