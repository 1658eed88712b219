package fakevm

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"hash/crc32"
	"io"
	"maps"
	"path"
	"syscall"

	"wsfs/internal/guest/changes"
	"wsfs/internal/guest/proto"
	"wsfs/tarutil"
)

// bridgeDir is where a bridged workspace is on the root disk.
const bridgeDir = "/.bridge"

// bridgeMark records which of the host's trees the directory last matched.
type bridgeMark struct {
	Base        string
	Owners      proto.Owners
	Point       proto.Point
	Fingerprint uint32 // only for an agent that does not mirror
	Sealed      bool   // no job has run since; after a boot, only then is Fingerprint trusted
}

func (m *Machine) mountBridge(spec proto.Mount) error {
	if m.Bridge != nil {
		return nil
	}
	if !m.Disk.Mark.Sealed {
		m.Disk.Mark.Fingerprint = 0
	}
	err := errors.Join(m.mkdirAll(bridgeDir, 0o755), m.mkdirAll(spec.Path, 0o755))
	m.Bridge = &spec
	return err
}

func inBridge(name string, _ *diskFile) bool {
	_, inside := beneath(name, bridgeDir)
	return inside
}

func (m *Machine) bridgeFingerprint() uint32 {
	files := maps.Clone(m.Disk.Files)
	maps.DeleteFunc(files, func(name string, f *diskFile) bool { return !inBridge(name, f) })
	return crc32.ChecksumIEEE(encode(files))
}

func (m *Machine) sealBridge(base string, owners proto.Owners) error {
	m.Disk.Mark = bridgeMark{Base: base, Owners: owners, Point: m.Disk.Mark.Point, Fingerprint: m.bridgeFingerprint(), Sealed: true}
	return m.syncDisk()
}

func (m *Machine) markBridge(base proto.Base) error {
	if m.Mirror != nil && m.Mirror.Pending != nil {
		m.Mirror.Index, m.Mirror.Pending = m.Mirror.Pending, nil
	}
	if !base.Send.Running {
		return m.sealBridge(base.Name, m.Disk.Mark.Owners)
	}
	m.Disk.Mark.Base = base.Name
	return m.syncDisk()
}

func (m *Machine) unsealBridge() {
	if m.Bridge != nil && m.Disk.Mark.Sealed {
		m.Disk.Mark.Sealed = false
		_ = m.syncDisk() // the real agent only logs a failure
	}
}

// checkBridge is a pipes.Task, like the two functions below.
func (m *Machine) checkBridge(context.Context, json.RawMessage, io.ReadWriter) (any, error) {
	var state proto.BridgeState
	err := m.onCPU(func() error {
		mark := m.Disk.Mark
		if m.Mirror != nil {
			state = proto.BridgeState{
				Base: mark.Base, Owners: mark.Owners, Changed: mark.Base != "" && !mark.Sealed,
				Mirrors: true, Indexed: m.Mirror.Index != nil, Point: mark.Point, Pending: m.Mirror.Pending != nil,
			}
			return nil
		} else if mark.Base == "" {
			return nil
		}
		state = proto.BridgeState{Base: mark.Base, Owners: mark.Owners, Changed: mark.Fingerprint != m.bridgeFingerprint()}
		m.Disk.Mark.Sealed = !state.Changed
		return m.syncDisk()
	})
	return state, err
}

func (m *Machine) archiveBridge(_ context.Context, _ json.RawMessage, stream io.ReadWriter) (any, error) {
	var output bytes.Buffer
	archive := tar.NewWriter(&output)
	err := m.onCPU(func() error { return cmp.Or(m.pack(archive, bridgeDir, ".", new(tarutil.Summary)), archive.Close()) })
	if err == nil {
		_, err = output.WriteTo(stream)
	}
	return proto.Omissions{}, err
}

func (m *Machine) updateBridge(_ context.Context, args json.RawMessage, stream io.ReadWriter) (any, error) {
	base, src, removed := argsOf[proto.Base](args), io.Reader(stream), []string{"."}
	if base.Patch {
		paths := changes.NewReader(stream)
		src, removed = paths.Rest(), nil
		if err := paths.Each(func(r *changes.Record) error {
			removed = append(removed, string(r.Data))
			return nil
		}); err != nil {
			return nil, err
		}
	}
	archive, err := io.ReadAll(src)
	if err != nil {
		return nil, err
	}
	var omitted proto.Omissions
	err = m.onCPU(func() (err error) {
		var before map[string]*diskFile
		_ = json.Unmarshal(encode(m.Disk.Files), &before) // a deep copy
		for _, gone := range removed {
			maps.DeleteFunc(m.Disk.Files, func(name string, _ *diskFile) bool {
				_, inside := beneath(name, path.Join(bridgeDir, gone))
				return inside
			})
		}
		if err = m.mkdirAll(bridgeDir, 0o755); err == nil {
			omitted, err = m.unpack(archive, bridgeDir)
		}
		if err != nil {
			m.Disk.Files = before
			return err
		}
		m.host.Hydrated.Add(int64(len(archive)))
		if m.Mirror != nil && m.Mirror.Index != nil {
			m.Mirror.Index = m.bridgeIndex()
		}
		return m.sealBridge(base.Name, base.Owners)
	})
	if errors.Is(err, syscall.ENOSPC) {
		err = proto.Errorf(proto.CodeNoSpace, "%v", err)
	}
	return omitted, err
}
