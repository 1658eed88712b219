// Package compare says how two trees differ within a path filter: as a list of paths, as a patch for
// git, or only whether they do.
package compare

import (
	"context"
	"path"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/pathfilter"
	"wsfs/internal/workspace/vfs"
)

// longestPath stops the walk of a very deep tree before it exhausts the stack.
const longestPath = 16 << 10

// List calls fn for the differences that the filter takes, by path. It takes a rename by either of
// its paths, and that of a directory also by what is beneath them.
func List(ctx context.Context, before, after *volume.Reader, filter pathfilter.Filter, fn func(vfs.Difference) error) error {
	differ, err := vfs.Diff(ctx, before, after)
	if err != nil {
		return err
	}
	defer differ.Close()
	for {
		d, found, err := differ.Next()
		if !found {
			return err
		}
		wanted := takes(filter, d.Path, d.After) || takes(filter, d.Path, d.Replaced) || takes(filter, oldPath(d), d.Before)
		if wanted || movesDirectory(d) && (filter.Enters(d.Path) || filter.Enters(d.From)) {
			if err := fn(d); err != nil {
				return err
			}
		}
	}
}

func takes(filter pathfilter.Filter, at string, n vfs.Inode) bool {
	return n.Mode != 0 && filter.Takes(at, n.IsDir())
}

func oldPath(d vfs.Difference) string {
	if d.From != "" {
		return d.From
	}
	return d.Path
}

func movesDirectory(d vfs.Difference) bool { return d.From != "" && d.After.IsDir() }

// A visitor is called for a path that may differ. For a directory, it says whether to go on beneath it.
type visitor func(at string) (enter bool, err error)

// eachSuspect visits every path that the filter takes and at which the trees differ, in no order. It
// may visit others that the filter takes, and any of them twice. Unlike List, it goes through what a
// renamed directory holds.
func eachSuspect(ctx context.Context, before, after *volume.Reader, filter pathfilter.Filter, visit visitor) error {
	var walk func(tree *vfs.FS, at string, n vfs.Inode, deep bool) error
	walk = func(tree *vfs.FS, at string, n vfs.Inode, deep bool) (err error) {
		enter := true
		if takes(filter, at, n) {
			enter, err = visit(at)
		}
		if err != nil || !deep || !enter || !n.IsDir() || !filter.Enters(at) {
			return err
		}
		return eachEntry(ctx, tree, at, n, func(at string, l vfs.Listed) error { return walk(tree, at, l.Inode, true) })
	}
	oldTree, newTree := vfs.New(before), vfs.New(after)
	var walked vfs.Difference // the directory that was last gone through
	return List(ctx, before, after, filter, func(d vfs.Difference) error {
		deep := movesDirectory(d)
		if rest, beneath := strings.CutPrefix(d.Path, walked.Path+"/"); deep && beneath && d.From == walked.From+"/"+rest {
			deep = false // it has only moved along
		} else if deep {
			walked = d
		}
		if err := walk(oldTree, oldPath(d), d.Before, deep); err != nil {
			return err
		} else if err := walk(oldTree, d.Path, d.Replaced, false); err != nil {
			return err
		}
		return walk(newTree, d.Path, d.After, deep)
	})
}

// eachEntry calls fn for the entries of the directory at a path, with their own paths.
func eachEntry(ctx context.Context, tree *vfs.FS, at string, dir vfs.Inode, fn func(string, vfs.Listed) error) error {
	if len(at) > longestPath {
		return errcode.Errorf(errcode.Invalid, "the path %.100q... has more than %d bytes: exclude it", at, longestPath)
	}
	return tree.Each(ctx, dir.Ino, func(l vfs.Listed) error { return fn(path.Join(at, l.Name), l) })
}

// pair reads two trees side by side.
type pair struct {
	ctx           context.Context
	before, after *vfs.FS
}

// find returns what the trees have at a path, and no Fields yet.
func (p pair) find(at string) (d vfs.Difference, err error) {
	d.Path = at
	if d.Before, err = p.before.Find(p.ctx, at); err == nil {
		d.After, err = p.after.Find(p.ctx, at)
	}
	return d, err
}

// differs fills in d.Fields, and reports whether more has changed than a time.
func (p pair) differs(d *vfs.Difference) (_ bool, err error) {
	if d.Before.Mode == 0 || d.After.Mode == 0 {
		return d.Before.Mode != d.After.Mode, nil
	}
	d.Fields, err = vfs.ChangedFields(p.ctx, p.before, p.after, d.Before, d.After)
	return len(d.Fields) > 1 || len(d.Fields) == 1 && d.Fields[0] != "mtime", err
}
