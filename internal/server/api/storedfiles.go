package api

import (
	"errors"
	"io"

	"wsfs/client"
	"wsfs/internal/base/rawname"
	"wsfs/snapshot"
)

// This file has what the routes share that read files from the store: those of a workspace, and those
// of a sandbox's history.

// errEnough ends a reading that has all that was asked for.
var errEnough = errors.New("the reply is complete")

func unlessEnough(err error) error {
	if errors.Is(err, errEnough) {
		return nil
	}
	return err
}

// Located is a file in a path's workspace or snapshot.
type Located struct {
	Named
	Path string `query:"path" doc:"From the workspace's root; no symbolic link is followed"`
}

// FilesQuery asks for a page of a directory.
type FilesQuery struct {
	Located
	Skip  int `query:"skip" minimum:"0" doc:"Entries to leave out at the start"`
	Limit int `query:"limit" minimum:"1" maximum:"100000" default:"100000" doc:"A shorter reply is the last page"`
}

func (q FilesQuery) page(readDir func(func(snapshot.File) error) error) ([]client.File, error) {
	page, skip := []client.File{}, q.Skip
	err := readDir(func(f snapshot.File) error {
		if skip--; skip < 0 {
			page = append(page, fileOf(f))
		}
		if len(page) == q.Limit {
			return errEnough
		}
		return nil
	})
	return page, unlessEnough(err)
}

func fileOf(f snapshot.File) client.File {
	return client.File{
		Name: f.Name, Type: f.Type, Mode: f.Mode, UID: f.UID, GID: f.GID, Links: f.Links, Size: f.Size,
		Modified: f.Modified, Target: f.Target, RawName: rawname.Bytes(f.Name), RawTarget: rawname.Bytes(f.Target),
	}
}

// ContentQuery asks for the bytes of a file.
type ContentQuery struct {
	Located
	Limit int64 `query:"limit" minimum:"0" doc:"At most so many bytes from the start; 0 is all"`
}

func (q ContentQuery) send(out *download, readFile func(io.Writer) error) error {
	dst := io.Writer(out)
	if q.Limit > 0 {
		dst = &headWriter{out, q.Limit}
	}
	if err := unlessEnough(readFile(dst)); err != nil {
		return err
	}
	_, err := out.Write(nil) // an empty file has a type too
	return err
}

// headWriter passes on the first bytes, and fails with errEnough once it has them.
type headWriter struct {
	dst  io.Writer
	left int64
}

func (w *headWriter) Write(b []byte) (int, error) {
	n, err := w.dst.Write(b[:min(int64(len(b)), w.left)])
	if w.left -= int64(n); err == nil && w.left == 0 {
		err = errEnough
	}
	return n, err
}
