package joblist

import (
	"errors"
	"log/slog"
	"os"
	"slices"
	"sync"

	"wsfs/sandbox/internal/secrets"
)

// maxGrowth is how much is appended to a File before it is written anew.
const maxGrowth = 4 << 20

// File is the List of a running VM. It has a copy on the host's disk, for the daemon that follows a
// crash. A save does not depend on that copy. A File is safe for concurrent use.
type File struct {
	path string
	log  *slog.Logger

	mu      sync.Mutex // guards the fields below
	list    List
	room    int // how much may yet be appended
	failing bool
	closed  bool
}

// NewFile returns a File that has list. It replaces what is at path.
func NewFile(path string, list List, log *slog.Logger) *File {
	f := &File{path: path, log: log, list: list}
	if len(list.Entries) > 0 || len(list.Prints) > 0 {
		f.note(f.rewrite())
	}
	return f
}

// List returns a copy of the list.
func (f *File) List() List {
	f.mu.Lock()
	defer f.mu.Unlock()
	return List{f.list.Header, slices.Clone(f.list.Entries)}
}

// Find returns a job's entry.
func (f *File) Find(id string) (Entry, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.list.Find(id)
}

// Newest returns the last entry that matches. It calls match with the list locked.
func (f *File) Newest(match func(Entry) bool) (Entry, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, e := range slices.Backward(f.list.Entries) {
		if match(e) {
			return e, true
		}
	}
	return Entry{}, false
}

// Put replaces a job's entry, or adds it. One without a Number gets the next.
func (f *File) Put(e Entry) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if n := len(f.list.Entries); e.Number == 0 && n > 0 {
		e.Number = f.list.Entries[n-1].Number + 1
	}
	e.Number = max(1, e.Number)
	if f.list.put(e); f.closed {
		return
	}
	e, _ = f.list.Find(e.ID)
	line := appendLine(nil, e)
	if f.room -= len(line); f.room < 0 {
		f.note(f.rewrite())
	} else {
		f.note(f.append(line))
	}
}

// Prints returns those of the list.
func (f *File) Prints() secrets.Prints {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.list.Prints
}

// AddPrints comes before a job is given values. It returns the tags for the job's entry.
func (f *File) AddPrints(values []string) (tags []uint32) {
	f.mu.Lock()
	defer f.mu.Unlock()
	prints, tags := f.list.Prints.With(values)
	if len(prints) == len(f.list.Prints) {
		return tags
	}
	extra := len(prints) - maxPrints
	f.list.Prints = slices.DeleteFunc(prints, func(p secrets.Print) bool {
		hasIt := func(e Entry) bool { return slices.Contains(e.Prints, p.Tag) }
		if extra <= 0 || slices.Contains(tags, p.Tag) || slices.ContainsFunc(f.list.Entries, hasIt) {
			return false
		}
		extra--
		return true
	})
	if !f.closed {
		f.note(f.rewrite())
	}
	return tags
}

// Close ends the changes to the copy on the disk.
func (f *File) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
}

func (f *File) append(line []byte) error {
	file, err := os.OpenFile(f.path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(line)
	return errors.Join(err, file.Close())
}

// rewrite does not sync, since no job should wait for the disk.
func (f *File) rewrite() error {
	f.room = maxGrowth
	if err := os.WriteFile(f.path+".new", f.list.Encode(), 0o600); err != nil {
		return errors.Join(err, os.Remove(f.path+".new"))
	}
	return os.Rename(f.path+".new", f.path)
}

// note makes the next change write the whole list, if this one has failed.
func (f *File) note(err error) {
	if err != nil {
		if f.room = 0; !f.failing {
			f.log.Warn("a crash would lose the records of a sandbox's latest jobs", "error", err)
		}
	}
	f.failing = err != nil
}
