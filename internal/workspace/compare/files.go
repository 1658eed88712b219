package compare

import (
	"context"
	"errors"
	"io"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sync/errgroup"

	"wsfs/internal/base/disksort"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
)

const (
	// sortMemory bounds the paths that wait in memory. The rest wait in the state directory.
	sortMemory = 4 << 20

	// Files are looked up and read side by side, maxReading at a time. A batch has at most batchPaths
	// of them, and is read in parts of at most batchText bytes.
	maxReading = 32
	batchPaths = 256
	batchText  = 2 * maxText

	// maxComparing bounds the files that are split into lines at a time, which takes the most memory.
	maxComparing = 4

	// maxPairedLinks is the number of names past which a file's renames are not looked for.
	maxPairedLinks = 16
)

// File is one file's part of a patch.
type File struct {
	vfs.Difference
	Additions, Deletions int // in lines
	// Omitted is set if Patch does not make all of the change. A comment in Patch then names the file.
	Omitted Omission
	Patch   string
}

// Files calls fn, by path, for each file that differs in more than its time. Together their patches
// are one that git applies. They are left empty unless withText is set.
//
// As in git, a path is in one File at most: a rename counts only if nothing has taken the old path,
// and nothing had the new one. So a swap is two edits, and no patch depends on another's turn.
func Files(ctx context.Context, before, after *volume.Reader, filter pathfilter.Filter, withText bool, fn func(File) error) error {
	p := &patcher{pair: pair{ctx, vfs.New(before), vfs.New(after)}, filter: filter, withText: withText, comparing: make(chan struct{}, maxComparing)}
	paths := disksort.New(before.Store().Config().StateDir, sortMemory)
	defer paths.Close()
	last := ""
	err := eachSuspect(ctx, before, after, filter, func(at string) (enter bool, err error) {
		gitDir := p.hiddenGitDir(at)
		if gitDir != "" {
			at = gitDir
		}
		if at != last {
			last, err = at, paths.Add(at, nil)
		}
		return gitDir == "", err
	})
	var batch []string
	for last = ""; err == nil; {
		var at string
		if at, _, err = paths.Next(); errors.Is(err, io.EOF) {
			return p.send(batch, fn)
		} else if err == nil && at != last {
			batch, last = append(batch, at), at
		}
		if len(batch) == batchPaths {
			batch, err = batch[:0], p.send(batch, fn)
		}
	}
	return err
}

// patcher works out Files. It is safe for concurrent use.
type patcher struct {
	pair
	filter    pathfilter.Filter
	withText  bool
	comparing chan struct{}

	// The last answer of isClear, since all that is beneath a path asks the same.
	mu          sync.Mutex
	lastInWay   string
	lastRemoved bool
}

// send calls fn for the Files of some paths.
func (p *patcher) send(paths []string, fn func(File) error) error {
	found := make([][]File, len(paths))
	err := p.sideBySide(len(paths), func(i int) (err error) {
		found[i], err = p.filesAt(paths[i])
		return err
	})
	for files := slices.Concat(found...); err == nil && len(files) > 0; {
		count := 1
		for size := files[0].textSize(); count < len(files) && size+files[count].textSize() <= batchText; count++ {
			size += files[count].textSize()
		}
		err = p.sideBySide(count, func(i int) error { return p.describe(&files[i]) })
		for i := 0; i < count && err == nil; i++ {
			err = fn(files[i])
		}
		clear(files[:count])
		files = files[count:]
	}
	return err
}

func (p *patcher) sideBySide(count int, do func(i int) error) error {
	group, failed := errgroup.WithContext(p.ctx)
	group.SetLimit(maxReading)
	for i := 0; i < count && failed.Err() == nil; i++ {
		group.Go(func() error { return do(i) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return p.ctx.Err()
}

// filesAt returns the Files of a path, without their patches. There are two if a file gave way to an
// empty directory.
func (p *patcher) filesAt(at string) (files []File, err error) {
	d, err := p.find(at)
	if err != nil {
		return nil, err
	} else if p.hiddenGitDir(at) != "" {
		return []File{{Difference: d, Omitted: Git}}, nil
	}
	refused := isGitmodulesLink(at, d.Before) || isGitmodulesLink(at, d.After)
	for _, n := range []*vfs.Inode{&d.Before, &d.After} {
		if !takes(p.filter, at, *n) {
			*n = vfs.Inode{}
		}
	}
	// To git a directory is only what it holds.
	switch was, is := d.Before, d.After; {
	case is.IsDir() && !was.IsDir():
		if d.After = (vfs.Inode{}); is.Size == 0 {
			files = append(files, File{Difference: vfs.Difference{Path: at, After: is}, Omitted: EmptyDirectory})
		}
	case was.IsDir() && !is.IsDir():
		if was.Size == 0 && is.Mode == 0 {
			return []File{{Difference: d, Omitted: EmptyDirectory}}, nil
		}
		d.Before = vfs.Inode{}
	}
	f := File{Difference: d}
	switch {
	case refused:
		f.Omitted = Git
	case d.Before.Mode != 0 && d.After.Mode == 0:
		if renamed, err := p.renameOf(d.Before.Ino, at); err != nil || renamed.From != "" {
			return files, err
		}
	case d.Before.Mode == 0 && d.After.Mode != 0:
		if renamed, err := p.renameOf(d.After.Ino, at); err != nil {
			return nil, err
		} else if renamed.From != "" {
			f.Difference = renamed
		} else if free, err := p.isClear(at); err != nil {
			return nil, err
		} else if !free {
			f.Omitted = Blocked
		}
	}
	differs, err := p.differs(&f.Difference)
	if differs || f.From != "" {
		files = slices.Insert(files, 0, f)
	}
	return files, err
}

// renameOf returns the rename of a file from or to a path, if there is one. The paths that the file
// has lost and gained are paired in order, so both ends of a rename get the same answer.
func (p *patcher) renameOf(ino uint64, at string) (none vfs.Difference, err error) {
	was, err := p.before.FindInode(p.ctx, ino)
	if err != nil || was.Mode == 0 {
		return none, err
	}
	is, err := p.after.FindInode(p.ctx, ino)
	if err != nil || !was.Is(&is) || gitMode(is) == "" || max(was.Nlink, is.Nlink) > maxPairedLinks {
		return none, err
	}
	lost, err := p.pathsOnlyIn(p.before, p.after, was)
	if err != nil {
		return none, err
	}
	gained, err := p.pathsOnlyIn(p.after, p.before, is)
	for i := range min(len(lost), len(gained)) {
		if lost[i] == at || gained[i] == at {
			if free, err := p.isClear(gained[i]); err != nil || !free {
				return none, err
			}
			return vfs.Difference{Path: gained[i], From: lost[i], Before: was, After: is}, nil
		}
	}
	return none, err
}

// pathsOnlyIn returns the paths of a file that the patch may touch, and at which the other tree has no file.
func (p *patcher) pathsOnlyIn(tree, other *vfs.FS, n vfs.Inode) (only []string, err error) {
	paths, err := tree.Paths(p.ctx, n.Ino)
	for _, at := range paths {
		there, err := other.Find(p.ctx, at)
		if err != nil {
			return nil, err
		} else if p.touches(at, n) && (there.Mode == 0 || there.IsDir()) {
			only = append(only, at)
		}
	}
	return only, err
}

// touches reports whether the patch may add or remove a file.
func (p *patcher) touches(at string, n vfs.Inode) bool {
	return takes(p.filter, at, n) && p.hiddenGitDir(at) == "" && !isGitmodulesLink(at, n)
}

// isClear reports whether the patch removes all that is in the way of a new file: a directory at its
// path, or a file above it. If not, git would fail halfway.
func (p *patcher) isClear(at string) (_ bool, err error) {
	var n vfs.Inode
	inWay := at
	for ; ; inWay = path.Dir(inWay) {
		if n, err = p.before.Find(p.ctx, inWay); err != nil {
			return false, err
		} else if n.Mode != 0 {
			break
		}
	}
	if n.IsDir() && (inWay != at || n.Size == 0) {
		return true, nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lastInWay != inWay {
		if err = p.removes(inWay, n); err != nil && !errors.Is(err, errStays) {
			return false, err
		}
		p.lastInWay, p.lastRemoved = inWay, err == nil
	}
	return p.lastRemoved, nil
}

var errStays = errors.New("the patch does not remove it")

// removes fails with errStays unless the patch is sure to remove a file of the old tree, or all of a
// directory.
func (p *patcher) removes(at string, n vfs.Inode) error {
	if n.IsDir() && n.Size > 0 {
		return eachEntry(p.ctx, p.before, at, n, func(at string, l vfs.Listed) error { return p.removes(at, l.Inode) })
	} else if !p.touches(at, n) {
		return errStays
	}
	_, omitted, err := readText(p.ctx, p.before, at, n)
	if err == nil && omitted != "" {
		return errStays
	}
	return err
}

// hiddenGitDir returns the .git that a path is or lies in, unless the filter asks for that by name.
func (p *patcher) hiddenGitDir(at string) string {
	end := 0
	for name := range strings.SplitSeq(at, "/") {
		if end += len(name) + 1; isDotGit(name) && p.filter.Takes(path.Dir(at[:end-1]), true) {
			return at[:end-1]
		}
	}
	return ""
}

// isDotGit reports whether git refuses a name. On any system, it refuses all that Windows would take
// for .git.
func isDotGit(name string) bool {
	for part := range strings.SplitSeq(name, `\`) {
		part, _, _ = strings.Cut(part, ":")
		if part = strings.TrimRight(part, ". "); strings.EqualFold(part, ".git") || strings.EqualFold(part, "git~1") {
			return true
		}
	}
	return false
}

// isGitmodulesLink reports the other thing that git refuses: a symbolic link at or beneath .gitmodules.
func isGitmodulesLink(at string, n vfs.Inode) bool {
	return n.Type() == syscall.S_IFLNK && strings.Contains("/"+strings.ToLower(at)+"/", "/.gitmodules/")
}
