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
	"syscall"

	"wsfs/internal/guest/proto"
	"wsfs/tarutil"
)

// bridgeDir is where a bridged workspace is on the root disk.
const bridgeDir = "/.bridge"

// bridgeMark records which of the host's trees the directory last matched.
type bridgeMark struct {
	Base        string
	Owners      proto.Owners
	Fingerprint uint32
	Sealed      bool // no job has run since; after a boot, only then is Fingerprint trusted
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
	m.Disk.Mark = bridgeMark{Base: base, Owners: owners, Fingerprint: m.bridgeFingerprint(), Sealed: true}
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
		if mark.Base == "" {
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
	archive, err := io.ReadAll(stream)
	if err != nil {
		return nil, err
	}
	var omitted proto.Omissions
	err = m.onCPU(func() (err error) {
		before := maps.Clone(m.Disk.Files)
		maps.DeleteFunc(m.Disk.Files, inBridge)
		if err = m.mkdirAll(bridgeDir, 0o755); err == nil {
			omitted, err = m.unpack(archive, bridgeDir)
		}
		if err != nil {
			m.Disk.Files = before
			return err
		}
		base := argsOf[proto.Base](args)
		return m.sealBridge(base.Name, base.Owners)
	})
	if errors.Is(err, syscall.ENOSPC) {
		err = proto.Errorf(proto.CodeNoSpace, "%v", err)
	}
	return omitted, err
}
