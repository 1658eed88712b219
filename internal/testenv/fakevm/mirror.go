package fakevm

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"wsfs/internal/base/zeros"
	"wsfs/internal/guest/changes"
	"wsfs/internal/guest/proto"
)

// mirror is what an agent knows of the host's tree. It sends a changed file as a new one.
type mirror struct {
	Index   index // nil until the host has sent a listing
	Pending index // the tree of a send that is not marked yet
}

// index has the size and the hashes of each file, or aDirectory, by its path from the root.
type index map[string]string

const aDirectory = "directory"

func (m *Machine) bridgeIndex() index {
	x := index{}
	for name, f := range m.Disk.Files {
		name, inside := strings.CutPrefix(name, bridgeDir+"/")
		if !inside {
			continue
		}
		if x[name] = fmt.Sprint(len(f.Data)); isDir(f.Mode) {
			x[name] = aDirectory
		}
		for i, chunk := range slices.Collect(slices.Chunk(f.Data, changes.ChunkSize)) {
			if chunk = zeros.Trim(chunk); len(chunk) > 0 {
				x[name] += fmt.Sprintf(" %d:%x", i, changes.HashOf(chunk))
			}
		}
	}
	return x
}

func readListing(listing io.Reader) (index, error) {
	x, paths := index{}, []string{changes.Root: "."}
	return x, changes.NewReader(listing).Each(func(r *changes.Record) error {
		switch r.Op {
		case changes.Make:
			name := path.Join(paths[r.Dir], r.Name)
			if paths, x[name] = append(paths, name), fmt.Sprint(r.Attrs.Size); isDir(r.Attrs.Mode) {
				x[name] = aDirectory
			}
		case changes.Sum:
			x[paths[r.File]] += fmt.Sprintf(" %d:%x", r.Index, r.Data)
		}
		return nil
	})
}

// differences returns the paths at which two trees differ, each directory before what it holds.
func differences(a, b index) []string {
	both := maps.Clone(a)
	maps.Copy(both, b)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(both)), func(name string) bool { return a[name] == b[name] })
}

func (m *Machine) awaitBridge() error {
	if m.Mirror == nil {
		return proto.UnknownCall(string(proto.OpBridgeWait))
	}
	return m.await(forever, func() bool { return !maps.Equal(m.Mirror.Index, m.bridgeIndex()) })
}

// learnBridge is a pipes.Task, like the two functions below.
func (m *Machine) learnBridge(_ context.Context, _ json.RawMessage, stream io.ReadWriter) (any, error) {
	listed, err := readListing(stream)
	if err != nil {
		return nil, err
	}
	return nil, m.onCPU(func() error {
		*m.Mirror = mirror{Index: listed}
		return nil
	})
}

func (m *Machine) compareBridge(_ context.Context, _ json.RawMessage, stream io.ReadWriter) (any, error) {
	listed, err := readListing(stream)
	if err != nil {
		return nil, err
	}
	var paths []string
	if err := m.onCPU(func() error {
		*m.Mirror, paths = mirror{}, differences(listed, m.bridgeIndex())
		return nil
	}); err != nil {
		return nil, err
	}
	out := changes.NewWriter(stream)
	for _, name := range paths {
		out.Add(changes.Record{Op: changes.Path, Data: []byte(name)})
	}
	return nil, out.Close()
}

func (m *Machine) sendBridge(_ context.Context, args json.RawMessage, stream io.ReadWriter) (any, error) {
	var output bytes.Buffer
	out := changes.NewWriter(&output)
	err := m.onCPU(func() error {
		m.Mirror.Pending, m.Disk.Mark.Point = m.bridgeIndex(), argsOf[proto.Send](args).Point
		m.writeChanges(out, m.Mirror.Index, m.Mirror.Pending)
		return m.syncDisk()
	})
	if err == nil {
		_ = out.Close() // a buffer does not fail
		_, err = output.WriteTo(stream)
	}
	return proto.Omissions{}, err
}

func (m *Machine) writeChanges(out *changes.Writer, before, after index) {
	var number func(dir string) uint64
	number = func(dir string) uint64 {
		if dir == "." {
			return changes.Root
		}
		return out.Add(changes.Record{Op: changes.Find, Dir: number(path.Dir(dir)), Name: path.Base(dir)})
	}
	for _, name := range differences(before, after) {
		dir := path.Dir(name)
		if dir != "." && after[dir] != aDirectory {
			continue // it has gone with that
		}
		r := changes.Record{Op: changes.Unlink, Dir: number(dir), Name: path.Base(name)}
		if before[name] != "" {
			out.Add(r)
		}
		if f := m.Disk.Files[path.Join(bridgeDir, name)]; f != nil {
			r.Op, r.Attrs = changes.Make, changes.Attrs{Mode: f.Mode, Size: uint64(len(f.Data)), Sec: f.ModTime}
			file := out.Add(r)
			for i, chunk := range slices.Collect(slices.Chunk(f.Data, changes.ChunkSize)) {
				out.Add(changes.Record{Op: changes.Chunk, File: file, Index: uint64(i), Data: chunk})
			}
		}
	}
}
