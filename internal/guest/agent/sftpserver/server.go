// Package sftpserver serves version 3 of SFTP, with OpenSSH's extensions. The agent starts its own program
// as a job to run it, so it has that job's rights and needs nothing of the image. Requests are served in
// order, and each is the system call of the same name.
//
// It must link statically, which rules out github.com/pkg/sftp: that imports net and os/user.
package sftpserver

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
)

const (
	maxPacket  = 256 << 10
	maxData    = maxPacket - 1024 // in one read or write
	maxHandles = 512
)

// extensions has the name and version of each.
var extensions = [][2]string{
	{"posix-rename@openssh.com", "1"}, {"hardlink@openssh.com", "1"}, {"fsync@openssh.com", "1"}, {"lsetstat@openssh.com", "1"},
	{"statvfs@openssh.com", "2"}, {"fstatvfs@openssh.com", "2"}, {"limits@openssh.com", "1"},
}

type server struct {
	files      map[string]*file // by handle
	lastHandle uint64
	data       []byte // for the reply to a read
}

// Serve answers requests until they end. Relative paths start in the working directory.
func Serve(requests io.Reader, replies io.Writer) error {
	s := &server{files: map[string]*file{}, data: make([]byte, 4+maxData)}
	defer func() {
		for _, f := range s.files {
			_ = f.Close() // nobody is left to tell
		}
	}()
	in, buf := bufio.NewReader(requests), make([]byte, maxPacket)
	for out := []byte(nil); ; {
		packet, err := readPacket(in, buf)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		// Each packet has its type, and then an ID or the version.
		r := &request{rest: packet[1:]}
		id, answer := r.uint32(), reply{kind: typeVersion}
		if packet[0] == typeInit {
			id = 3
			for _, e := range extensions {
				answer.fields = appendString(appendString(answer.fields, e[0]), e[1])
			}
		} else {
			answer = s.answer(packet[0], r)
		}
		out = append(be.AppendUint32(out[:0], uint32(5+len(answer.fields))), answer.kind)
		out = append(be.AppendUint32(out, id), answer.fields...)
		if _, err := replies.Write(out); err != nil {
			return err
		}
	}
}

// readPacket returns io.EOF only between packets.
func readPacket(in io.Reader, buf []byte) ([]byte, error) {
	if _, err := io.ReadFull(in, buf[:4]); err != nil {
		return nil, err
	}
	size := be.Uint32(buf)
	if size < 5 || size > maxPacket {
		return nil, fmt.Errorf("an SFTP packet has 5 to %d bytes, not %d", maxPacket, size)
	}
	if _, err := io.ReadFull(in, buf[:size]); err != nil {
		return nil, errors.New("an SFTP packet is cut short")
	}
	return buf[:size], nil
}

// operation is a request that has been read, and has yet to be carried out.
type operation func() (reply, error)

// plain makes an operation that has no result.
func plain(do func() error) operation { return func() (reply, error) { return reply{}, do() } }

func (s *server) answer(kind byte, r *request) reply {
	do := s.parse(kind, r)
	if do == nil {
		return statusReply(errUnsupported)
	} else if r.short {
		return statusReply(errBadMessage)
	}
	answer, err := do()
	if err != nil || answer.kind == 0 {
		return statusReply(err)
	}
	return answer
}

// parse returns nil for a request that it does not know. All begin with a path, a handle or an extension's name.
func (s *server) parse(kind byte, r *request) operation {
	first := r.string()
	switch kind {
	case typeOpen:
		flags, a := r.uint32(), r.attributes()
		return func() (reply, error) { return s.open(first, openFlags(flags), a.modeOr(0o666)) }
	case typeOpendir:
		return func() (reply, error) { return s.open(first, openDirectory, 0) }
	case typeClose:
		return s.onFile(first, func(f *file) (reply, error) {
			delete(s.files, first)
			return reply{}, f.Close()
		})
	case typeRead:
		offset, length := r.uint64(), r.uint32()
		return s.onFile(first, func(f *file) (reply, error) { return f.read(s.data[:4+min(length, maxData)], int64(offset)) })
	case typeWrite:
		offset, data := r.uint64(), r.bytes()
		return s.onFile(first, func(f *file) (reply, error) { return reply{}, f.write(data, int64(offset)) })
	case typeReaddir:
		return s.onFile(first, (*file).list)
	case typeFstat:
		return s.onFile(first, (*file).stat)
	case typeFsetstat:
		a := r.attributes()
		return s.onFile(first, func(f *file) (reply, error) { return reply{}, f.setStat(a) })
	case typeStat, typeLstat:
		return func() (reply, error) { return stat(first, kind == typeStat) }
	case typeSetstat:
		a := r.attributes()
		return plain(func() error { return setStat(first, a, true) })
	case typeRemove, typeRmdir:
		return plain(func() error { return remove(first, kind == typeRmdir) })
	case typeMkdir:
		a := r.attributes()
		return plain(func() error { return makeDir(first, a.modeOr(0o777)) })
	case typeRealpath, typeReadlink:
		resolve := map[byte]func(string) (string, error){typeRealpath: realPath, typeReadlink: os.Readlink}[kind]
		return func() (reply, error) {
			name, err := resolve(first)
			return nameReply(name), err
		}
	case typeRename:
		return twoPaths(renameToNew, first, r.string())
	case typeSymlink:
		return twoPaths(os.Symlink, first, r.string()) // the target comes first, as OpenSSH has it
	case typeExtended:
		return s.parseExtension(first, r)
	}
	return nil
}

func (s *server) parseExtension(name string, r *request) operation {
	switch name {
	case "posix-rename@openssh.com":
		return twoPaths(rename, r.string(), r.string())
	case "hardlink@openssh.com":
		return twoPaths(os.Link, r.string(), r.string())
	case "fsync@openssh.com":
		return s.onFile(r.string(), func(f *file) (reply, error) { return reply{}, f.Sync() })
	case "lsetstat@openssh.com":
		path, a := r.string(), r.attributes()
		return plain(func() error { return setStat(path, a, false) })
	case "statvfs@openssh.com":
		path := r.string()
		return func() (reply, error) { return statFilesystem(path) }
	case "fstatvfs@openssh.com":
		return s.onFile(r.string(), func(f *file) (reply, error) { return statFilesystem(f.path()) })
	case "limits@openssh.com":
		return func() (reply, error) { return numbersReply(maxPacket, maxData, maxData, maxHandles), nil }
	}
	return nil
}

func twoPaths(do func(from, to string) error, from, to string) operation {
	return plain(func() error { return do(from, to) })
}
