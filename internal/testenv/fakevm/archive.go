package fakevm

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"path"
	"time"

	"wsfs/internal/guest/proto"
	"wsfs/tarutil"
)

// pack adds the tree at name to an archive, where it is called as.
func (m *Machine) pack(archive *tar.Writer, name, as string, summary *tarutil.Summary) error {
	info, err := m.stat(name)
	if err != nil {
		return err
	}
	header := &tar.Header{Name: as, Mode: int64(info.Mode & 0o7777), Uid: int(info.UID), Gid: int(info.GID), ModTime: time.Unix(info.ModTime[0], 0)}
	var data []byte
	var children []string
	if isDir(info.Mode) {
		header.Typeflag = tar.TypeDir
		children, err = m.list(name)
	} else {
		data, err = m.readFile(name)
		header.Size = int64(len(data))
	}
	if err == nil {
		err = archive.WriteHeader(header)
	}
	if err == nil {
		_, err = archive.Write(data)
	}
	summary.Members++
	summary.Bytes += header.Size
	for _, child := range children {
		if err == nil {
			err = m.pack(archive, path.Join(name, child), path.Join(as, child), summary)
		}
	}
	return err
}

// unpack writes the files and directories of a plain archive into dir, and omits all else.
func (m *Machine) unpack(archive []byte, dir string) (omitted proto.Omissions, _ error) {
	for entries := tar.NewReader(bytes.NewReader(archive)); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return omitted, nil
		} else if err != nil {
			return omitted, err
		}
		name, mode := path.Join(dir, header.Name), uint32(header.Mode)
		switch header.Typeflag {
		case tar.TypeDir:
			err = m.mkdirAll(name, mode)
		case tar.TypeReg:
			data, readErr := io.ReadAll(entries)
			err = errors.Join(readErr, m.mkdirAll(path.Dir(name), 0o755), m.writeFile(name, replacing, mode, data))
		default:
			omitted.Count++
			omitted.First = append(omitted.First, header.Name+": the disk has only files and directories")
		}
		if err != nil {
			return omitted, err
		}
	}
}
