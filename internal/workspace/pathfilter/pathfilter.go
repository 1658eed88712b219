// Package pathfilter narrows a diff, a merge or a restore to part of a tree: the flags --path and
// --exclude. The paths that a Filter is asked about are clean and start at the root, which is ".".
package pathfilter

import (
	"context"
	"path"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/internal/workspace/vfs"
	"wsfs/tarutil"
)

// Filter chooses paths. It is immutable, and the zero Filter takes them all.
type Filter struct {
	paths    []string // sorted
	excludes func(path string, isDir bool) bool
}

// New returns a Filter that takes what is at or beneath any of the paths, or anywhere if there are
// none, except what the gitignore patterns match. "a", "./a", "a/" and "/a" are the same path.
func New(paths, exclude []string) (f Filter, err error) {
	for _, typed := range paths {
		clean := path.Clean(strings.TrimLeft(typed, "/"))
		switch {
		case typed == "":
			return Filter{}, errcode.New(errcode.Invalid, `a path is empty: write "." for the whole workspace`)
		case clean == ".." || strings.HasPrefix(clean, "../"):
			return Filter{}, errcode.Errorf(errcode.Invalid, "the path %q leads out of the workspace: give it from the root", typed)
		}
		f.paths = append(f.paths, clean)
	}
	slices.Sort(f.paths)
	f.paths = slices.Compact(f.paths)
	if len(exclude) > 0 {
		if f.excludes, err = tarutil.Excluder(exclude); err != nil {
			return Filter{}, errcode.Errorf(errcode.Invalid, "%w", err)
		}
	}
	return f, nil
}

// MountedAt prepares paths for New that were typed for a workspace which is mounted at dir. An
// absolute path must lead into it.
func MountedAt(dir string, paths []string) ([]string, error) {
	paths = slices.Clone(paths)
	for i, typed := range paths {
		if !path.IsAbs(typed) {
			continue
		}
		rest, inside := strings.CutPrefix(path.Clean(typed)+"/", dir+"/")
		if !inside {
			return nil, errcode.Errorf(errcode.Invalid, "%q is outside %s, and only what is in there has a history", typed, dir)
		}
		paths[i] = path.Clean(rest)
	}
	return paths, nil
}

// TakesAll reports whether f was made without paths and patterns.
func (f Filter) TakesAll() bool { return len(f.paths) == 0 && f.excludes == nil }

// Roots returns, in order, the paths at or beneath which lies all that f takes. None is beneath
// another.
func (f Filter) Roots() []string {
	if len(f.paths) == 0 {
		return []string{"."}
	}
	return slices.DeleteFunc(slices.Clone(f.paths), func(at string) bool { return at != "." && f.chosen(path.Dir(at)) })
}

// Takes reports whether f takes the file at a path.
func (f Filter) Takes(at string, isDir bool) bool { return f.chosen(at) && !f.excluded(at, isDir) }

// Enters reports whether f may take anything beneath a directory, which it need not take itself.
func (f Filter) Enters(dir string) bool {
	next, _ := slices.BinarySearch(f.paths, dir+"/")
	leadsOn := dir == "." || next < len(f.paths) && strings.HasPrefix(f.paths[next], dir+"/")
	return (leadsOn || f.chosen(dir)) && !f.excluded(dir, true)
}

func (f Filter) chosen(at string) bool {
	for ; len(f.paths) > 0; at = path.Dir(at) {
		if _, found := slices.BinarySearch(f.paths, at); found || at == "." {
			return found
		}
	}
	return true
}

func (f Filter) excluded(at string, isDir bool) bool {
	return f.excludes != nil && f.excludes(at, isDir)
}

// Check fails with errcode.NotFound if one of f's paths is in none of the trees. That is most likely
// a slip, which must not pass for "nothing has changed".
func (f Filter) Check(ctx context.Context, trees ...*vfs.FS) error {
	for _, at := range f.paths {
		var n vfs.Inode
		for i := 0; n.Mode == 0 && i < len(trees); i++ {
			var err error
			if n, err = trees[i].Find(ctx, at); err != nil {
				return err
			}
		}
		if n.Mode == 0 {
			return errcode.Errorf(errcode.NotFound, "the path %q matches nothing: paths start at the workspace's root, take no wildcards and follow no symbolic links", at)
		}
	}
	return nil
}
