package fakevm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"path"
	"syscall"

	"wsfs/internal/guest/proto"
)

func (m *Machine) homeOf(user string) string {
	if user != "" && user == m.Disk.AddedUser {
		return "/home/" + user
	}
	return "/root"
}

// rootOp runs an operation as root. It keeps metadata by their path, and moves only files.
func (m *Machine) rootOp(ctx context.Context, c proto.FileCall, input []byte, output io.Writer) (_ any, err error) {
	name := proto.FromHome(m.homeOf(c.User), string(c.Path))
	plain := func(op proto.FileOp, name string, input []byte) error {
		_, err := m.fileOp(ctx, proto.FileCall{Op: op, Path: []byte(name), Offset: c.Offset, Length: c.Length, Recursive: true}, input, output)
		return err
	}
	if m.Metadata == nil {
		m.Metadata = map[string]map[string]string{}
	}
	switch c.Op {
	case proto.RootRead:
		return nil, plain(proto.FileRead, name, nil)
	case proto.RootWalk:
		return nil, m.walkEntries(json.NewEncoder(output), name, c.Length)
	case proto.RootRemove:
		if err := m.remove(name, true); !errors.Is(err, syscall.ENOENT) {
			return nil, err
		}
		return nil, nil
	case proto.RootWrite:
		err, m.Metadata[name] = plain(proto.FileWrite, name, input), c.Metadata
	case proto.RootMkdir:
		err = cmp.Or(m.mkdirAll(path.Dir(name), 0o755), m.mkdir(name, 0o755))
	case proto.RootMove:
		from := name
		name = proto.FromHome(m.homeOf(c.User), string(c.Name))
		if input, err = m.readFile(from); err == nil {
			err, m.Metadata[name] = cmp.Or(plain(proto.FileWrite, name, input), m.remove(from, false)), m.Metadata[from]
		}
	}
	if err != nil {
		return nil, err
	}
	return m.entry(name)
}

func (m *Machine) entry(name string) (proto.Entry, error) {
	info, err := m.describe(name, false)
	return proto.Entry{FileInfo: info, Resolved: info.Path, Metadata: m.Metadata[name]}, err
}

func (m *Machine) walkEntries(lines *json.Encoder, dir string, depth int64) error {
	names, err := m.list(dir)
	for i := 0; i < len(names) && err == nil; i++ {
		var e proto.Entry
		if e, err = m.entry(path.Join(dir, names[i])); err == nil {
			err = lines.Encode(e)
		}
		if err == nil && depth > 1 && isDir(e.Mode) {
			err = m.walkEntries(lines, string(e.Path), depth-1)
		}
	}
	return err
}
