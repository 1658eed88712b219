package tarutil

import (
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"
)

// WriteOptions configures a Writer. The zero value is ready to use.
type WriteOptions struct {
	// Compression is Zstd, Gzip or Plain. The default is Zstd, or Plain if
	// Portable is set.
	Compression Compression
	// Portable writes only directories, files without holes and symlinks that
	// stay inside the root, and no name with a backslash. Hard links become
	// copies. It cannot be combined with Zstd.
	Portable bool
	// Roots are the absolute paths at which programs see the tree, such as /workspace. With
	// Portable, a symlink that points into one of them is made relative.
	Roots []string
	// Exclude is a list of patterns, as in a .gitignore file at the root.
	Exclude []string
	// Skip is a list of exact paths, relative to the root, to leave out together with everything
	// beneath them.
	Skip []string
	// KeepUnfinished also archives the temporary files of a hydrate, persist or
	// copy that was killed or is still running. By default they are left out.
	KeepUnfinished bool
	// AllLinks keeps the hard links of symlinks and FIFOs too. By default they become copies.
	AllLinks bool
	// NoWhiteouts leaves whiteouts out like other devices, as Portable does.
	NoWhiteouts bool
	Limits      Limits
}

// Writer writes a PAX archive that a Reader with the same limits accepts. The
// same calls give the same bytes.
//
// After an error a Writer stays failed and never writes the end marker, so no Reader can mistake
// the partial archive for a complete one. To abort, drop the Writer without calling Close. It
// writes to its destination only during calls, and is not safe for concurrent use.
type Writer struct {
	opts    WriteOptions
	out     *output
	header  headerEncoder
	data    DataWriter
	policy  *policy
	filter  *filter
	unused  unmatched
	links   map[FileID]string // the first name written of each file
	open    []openDir         // the ancestors of the next entry
	summary Summary
	err     error
}

// openDir is a directory whose entries are being added.
type openDir struct {
	path    string
	omitted *Report // where its entries are counted, if it is not in the archive
}

// NewWriter returns a Writer to dst. It fails only on invalid options.
func NewWriter(dst io.Writer, opts WriteOptions) (w *Writer, err error) {
	if opts.Portable {
		opts.Compression = cmp.Or(opts.Compression, Plain)
		if opts.Compression == Zstd {
			return nil, errors.New("a portable archive cannot use zstd: write a .tar or a .tar.gz")
		}
	}
	for _, root := range opts.Roots {
		if !path.IsAbs(root) {
			return nil, fmt.Errorf("the root %s is not an absolute path", quote(root))
		}
	}
	w = &Writer{opts: opts, links: map[FileID]string{}, open: []openDir{{path: "."}}}
	w.summary.Compression = cmp.Or(opts.Compression, Zstd)
	if w.policy, err = newPolicy(opts.Limits); err != nil {
		return nil, err
	}
	if w.filter, err = newFilter(opts.Exclude, opts.Skip); err != nil {
		return nil, err
	}
	if w.out, err = newOutput(dst, w.summary.Compression); err != nil {
		return nil, err
	}
	w.data.out, w.unused = w.out, newUnmatched(w.filter)
	return w, nil
}

// Add takes the next entry of a depth-first walk: the root first, each directory directly before
// its contents, and names in sorted order. Pass excluded entries too, so that they are counted.
// Pass every name of a file as a File; the Writer decides which become hard links.
//
// An entry that a Reader would refuse fails with an [*Error].
func (w *Writer) Add(e *Entry, c Content) error {
	if w.err != nil {
		return w.err
	}
	err := cmp.Or(w.add(*e, c), w.out.err)
	if _, refused := errors.AsType[*Error](err); refused || err == nil {
		w.err = err
	} else {
		w.err = fmt.Errorf("archive %s: %w", quote(e.Path), err)
	}
	return w.err
}

// Excludes reports whether Exclude or Skip removes a path or one of its
// ancestors, for a caller that reads ahead. It may be called at any time, from
// any goroutine.
func (w *Writer) Excludes(path string, isDir bool) bool { return w.filter.excludes(path, isDir) }

// Close ends the archive and writes out the rest of it. It does not close or
// sync the destination.
func (w *Writer) Close() (Summary, error) {
	if w.err == nil {
		w.err = w.ensureRoot()
	}
	if w.err != nil {
		return Summary{}, w.err
	}
	w.out.writeZeros(markerSize)
	if w.err = w.out.close(); w.err != nil {
		return Summary{}, w.err
	}
	w.err = errClosed
	w.summary.SHA256 = hex.EncodeToString(w.out.digest.Sum(nil))
	w.summary.ArchiveBytes = w.out.size
	w.summary.Unmatched = w.unused.report()
	return w.summary, nil
}

// ensureRoot starts the archive with a root if the caller gave none.
func (w *Writer) ensureRoot() error {
	if w.summary.Members > 0 {
		return nil
	}
	return w.write(&Entry{Path: ".", Type: Dir, Mode: 0o755, ModTime: time.Unix(0, 0)}, Content{})
}

func (w *Writer) add(e Entry, c Content) error {
	if clean, err := cleanName(e.Path, 0); err != nil {
		return refuse(e.Path, "%v", err)
	} else if clean != e.Path {
		return errors.New("the path is not clean")
	}
	if e.Type < File || e.Type > Whiteout || e.Type == HardLink || e.Size < 0 {
		return fmt.Errorf("cannot add a %s of size %d", e.Type, e.Size)
	}
	if e.Type != File {
		e.Size = 0
	}
	if e.Type != Symlink {
		e.Link = ""
	}
	if e.Path == "." {
		if w.summary.Members > 0 {
			return errors.New("the root must come first, and once")
		}
		return w.write(&e, c)
	}
	if err := w.ensureRoot(); err != nil {
		return err
	}
	parent, _ := splitPath(e.Path)
	for len(w.open) > 0 && w.open[len(w.open)-1].path != parent {
		w.open = w.open[:len(w.open)-1]
	}
	if len(w.open) == 0 {
		return errors.New("entries must come in depth-first order, each after its directory")
	}
	omitted := w.open[len(w.open)-1].omitted
	w.unused.see(e.Path, e.Type == Dir, omitted != nil)
	switch {
	case omitted != nil:
		omitted.count(e.Size)
	case !w.opts.KeepUnfinished && isSwapMarker(path.Base(e.Path)):
		// This comes before the filter, so that a pattern such as ".*" cannot hide the marker.
		return refuse(e.Path, "a hydrate is replacing this directory, or was killed while it did, so it is partly old and partly new; "+
			"hydrate it again, or remove this file to archive it as it is")
	default:
		omitted = w.omit(&e)
	}
	if e.Type == Dir {
		w.open = append(w.open, openDir{e.Path, omitted})
	}
	if omitted != nil {
		return nil
	}
	w.link(&e, c.ID)
	return w.write(&e, c)
}

// omit decides whether to leave e out. It returns the report in which it recorded e, or nil if e is
// to be written.
func (w *Writer) omit(e *Entry) *Report {
	report, reason := &w.summary.Excluded, w.filter.reason(e.Path, e.Type == Dir)
	if reason == "" {
		report = &w.summary.LeftOut
		if e.Type == Socket || e.Type == Device || e.Type == Whiteout && w.opts.NoWhiteouts {
			reason = "a " + e.Type.String() + " cannot be archived"
		} else if w.isUnfinished(e.Path) {
			reason = "a hydrate, persist or copy that has not finished made it"
		} else if w.opts.Portable {
			reason = w.makePortable(e)
		}
	}
	if reason == "" {
		return nil
	}
	report.add(e.Path, e.Size, reason)
	return report
}

func (w *Writer) isUnfinished(name string) bool {
	return !w.opts.KeepUnfinished && isTemporary(path.Base(name))
}

// makePortable adapts e to the portable subset, or returns why that is not possible.
func (w *Writer) makePortable(e *Entry) (reason string) {
	switch {
	case strings.Contains(e.Path, `\`):
		return "not portable: the name has a backslash"
	case e.Type == FIFO || e.Type == Whiteout:
		return "not portable: a " + e.Type.String()
	case e.Type == Symlink:
		target := relativeTarget(e.Path, e.Link, w.opts.Roots)
		if err := w.policy.confine(e.Path, target); err != nil {
			return "not portable: " + err.Error()
		}
		if target != e.Link {
			w.summary.Changed.add(e.Path, 0, "the target "+quote(e.Link)+" was made relative")
			e.Link = target
		}
	}
	return ""
}

// relativeTarget rewrites the target of the symlink at name if it lies in one of roots.
func relativeTarget(name, target string, roots []string) string {
	for _, root := range roots {
		rest, ok := strings.CutPrefix(target, strings.TrimSuffix(path.Clean(root), "/"))
		if !ok || rest != "" && rest[0] != '/' {
			continue
		}
		rest = strings.TrimLeft(rest, "/")
		up := strings.Repeat("../", strings.Count(name, "/"))
		if rest == "" {
			return cmp.Or(strings.TrimSuffix(up, "/"), ".")
		}
		return up + rest
	}
	return target
}

// link turns e into a hard link if another name of it is in the archive.
func (w *Writer) link(e *Entry, id FileID) {
	if id == (FileID{}) || e.Type == Dir {
		return
	}
	switch first, seen := w.links[id]; {
	case !seen:
		w.links[id] = e.Path
	case (e.Type == File || e.Type == Whiteout || w.opts.AllLinks) && !w.opts.Portable:
		e.Type, e.Link, e.Size, e.Xattrs = HardLink, first, 0, nil
	default:
		w.summary.Changed.add(e.Path, e.Size, "a hard link to "+quote(first)+" was written as a copy")
	}
}

func (w *Writer) write(e *Entry, c Content) error {
	settleACLs(e, &w.summary.Changed)
	if err := w.policy.admit(e); err != nil {
		return refuse(e.Path, "%v", err)
	}
	if w.policy.replaced && e.Path != "." {
		return errors.New("the path was added before")
	}
	pending, err := dataExtents(c, e.Size)
	if err != nil {
		return err
	}
	stored := []Extent{{0, e.Size}}
	if !w.opts.Portable {
		stored = storedExtents(pending, e.Size)
	}
	size := dataSize(stored)
	var sparseMap []byte
	if size < e.Size {
		sparseMap = formatDataMap(stored, e.Size)
	}
	header := w.header.encode(e, int64(len(sparseMap))+size, sparseMap != nil)
	if len(w.header.records) > maxHeaderBytes {
		return refuse(e.Path, "its extended attributes take more than %d bytes; remove some, or exclude it", maxHeaderBytes)
	}
	if err := w.policy.charge(size, int64(len(w.header.records)+len(sparseMap))); err != nil {
		return refuse(e.Path, "%v", err)
	}
	w.out.write(header)
	w.out.write(sparseMap)
	if err := w.data.copyFile(c, pending, stored); err != nil {
		return err
	}
	w.out.writeZeros(padding(size))
	w.summary.count(e.Type, size)
	return nil
}
