package fakevm

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"path"
	"slices"
	"syscall"

	"wsfs/internal/guest/agent/pipes"
	"wsfs/internal/guest/proto"
	"wsfs/tarutil"
)

// runFileCall is a pipes.Task. It takes all its input, acts in one step, and then gives all
// its output.
func (m *Machine) runFileCall(ctx context.Context, args json.RawMessage, stream io.ReadWriter) (result any, err error) {
	c := argsOf[proto.FileCall](args)
	if _, err := m.lookupUser(c.User); err != nil {
		return nil, err
	}
	var input []byte
	if c.Op.HasInput() {
		if input, err = io.ReadAll(stream); err != nil {
			return nil, pipes.ErrAbandoned
		}
	}
	var output bytes.Buffer
	err = m.onCPU(func() error {
		return m.step(func() (err error) {
			if ctx.Err() == nil {
				result, err = m.fileOp(ctx, c, input, &output)
			}
			return err
		})
	})
	if err == nil {
		_, err = output.WriteTo(stream)
	}
	if ctx.Err() != nil {
		return nil, pipes.ErrAbandoned
	}
	if _, ok := errors.AsType[syscall.Errno](err); ok {
		err = c.Failure(err)
	}
	return result, err
}

func (m *Machine) fileOp(ctx context.Context, c proto.FileCall, input []byte, output io.Writer) (any, error) {
	if c.Op.AsRoot() {
		return m.rootOp(ctx, c, input, output)
	}
	name := path.Clean(string(c.Path))
	modeOr := func(usual uint32) uint32 { return *cmp.Or(c.Mode, &usual) }
	switch c.Op {
	case proto.FileRead:
		data, err := m.readFile(name)
		if err == nil {
			_, err = io.Copy(output, io.NewSectionReader(bytes.NewReader(data), c.Offset, cmp.Or(c.Length, int64(len(data)))))
		}
		return nil, err
	case proto.FileWrite:
		if c.Recursive {
			_ = m.mkdirAll(path.Dir(name), 0o755) // the write reports a failure
		}
		if err := m.writeFile(name, replacing, modeOr(0o644), input); err != nil {
			return nil, err
		}
		return m.describe(name, false)
	case proto.FileStat:
		return m.describe(name, c.MissingOK)
	case proto.FileList:
		return nil, m.listPage(output, name, string(c.Name), int(c.Length))
	case proto.FileMkdir:
		if c.Recursive {
			return nil, m.mkdirAll(name, modeOr(0o755))
		}
		return nil, m.mkdir(name, modeOr(0o755))
	case proto.FileRemove:
		return nil, m.remove(name, c.Recursive)
	case proto.FileOwn:
		return nil, nil // there are no permissions
	case proto.FileLocate:
		return m.locate(name, c), nil
	case proto.FilePack:
		var summary tarutil.Summary
		archive := tar.NewWriter(output)
		err := m.pack(archive, name, cmp.Or(string(c.Name), path.Base(name)), &summary)
		return summary, cmp.Or(err, archive.Close())
	case proto.FileUnpack:
		summary, err := tarutil.Validate(ctx, bytes.NewReader(input), tarutil.ReadOptions{})
		if err != nil {
			return nil, proto.Errorf(proto.CodeBadArchive, "%v", err)
		}
		_, err = m.unpack(input, name)
		return summary, err
	}
	return nil, proto.UnknownCall("file." + string(c.Op))
}

func (m *Machine) locate(dir string, c proto.FileCall) (found proto.Location) {
	at := m.resolve(dir)
	mount, ok := at.filesystem.(*fuseMount)
	if !ok || mount.Stream != c.Stream || at.readOnly && c.ToWrite {
		return found
	}
	for _, other := range m.Mounts {
		if _, nested := beneath(other.Path, dir); nested && other != mount {
			return found
		}
	}
	if entry, err := mount.lookup(at.name); err == nil && isDir(entry.Mode) {
		found = proto.Location{Node: entry.NodeId, Umask: 0o022} // as root, since there are no permissions
	}
	return found
}

func (m *Machine) describe(name string, missingOK bool) (proto.FileInfo, error) {
	info, err := m.stat(name)
	if missingOK && errors.Is(err, syscall.ENOENT) {
		info, err = proto.FileInfo{}, nil
	}
	info.Path = []byte(name)
	return info, err
}

func (m *Machine) listPage(output io.Writer, dir, after string, limit int) error {
	names, err := m.list(dir)
	if err != nil {
		return err
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name <= after })
	listing := proto.Listing{Dir: []byte(dir)}
	if len(names) > limit {
		names, listing.Next = names[:limit], []byte(names[limit-1])
	}
	for _, name := range names {
		info, err := m.stat(path.Join(dir, name))
		if err != nil {
			return err
		}
		info.Path = []byte(name)
		listing.Entries = append(listing.Entries, info)
	}
	return json.NewEncoder(output).Encode(listing)
}
