package sftpserver

import (
	"encoding/binary"
	"errors"
	"io"
	"io/fs"

	"golang.org/x/sys/unix"
)

var be = binary.BigEndian

// The types of packets.
const (
	typeInit = iota + 1
	typeVersion
	typeOpen
	typeClose
	typeRead
	typeWrite
	typeLstat
	typeFstat
	typeSetstat
	typeFsetstat
	typeOpendir
	typeReaddir
	typeRemove
	typeMkdir
	typeRmdir
	typeRealpath
	typeStat
	typeRename
	typeReadlink
	typeSymlink

	typeStatus, typeHandle, typeData, typeName, typeAttrs = 101, 102, 103, 104, 105
	typeExtended, typeExtendedReply                       = 200, 201
)

// The codes of a status.
const (
	statusOK = iota
	statusEOF
	statusNoFile
	statusDenied
	statusFailure
	statusBadMessage

	statusUnsupported = 8
)

// The flags that say which attributes are present.
const (
	hasSize = 1 << iota
	hasOwner
	hasMode
	hasTimes
)

var (
	errBadMessage  = errors.New("the request is malformed")
	errUnsupported = errors.New("the request is not supported")
)

// request is the fields of a packet that have yet to be read. Those that it lacks read as zero, and set short.
type request struct {
	rest  []byte
	short bool
}

func (r *request) take(n uint32) []byte {
	if uint64(n) > uint64(len(r.rest)) {
		r.rest, r.short = nil, true
		return nil
	}
	field := r.rest[:n]
	r.rest = r.rest[n:]
	return field
}

func (r *request) uint32() uint32 {
	if field := r.take(4); field != nil {
		return be.Uint32(field)
	}
	return 0
}

func (r *request) uint64() uint64 { return uint64(r.uint32())<<32 | uint64(r.uint32()) }
func (r *request) bytes() []byte  { return r.take(r.uint32()) }
func (r *request) string() string { return string(r.bytes()) }

// attributes is what a client sets of a file.
type attributes struct {
	flags                        uint32
	size                         uint64
	uid, gid, mode, atime, mtime uint32
}

// attributes is always a request's last field, so the extensions at its end need not be read.
func (r *request) attributes() (a attributes) {
	a.flags = r.uint32()
	if a.flags&hasSize != 0 {
		a.size = r.uint64()
	}
	if a.flags&hasOwner != 0 {
		a.uid, a.gid = r.uint32(), r.uint32()
	}
	if a.flags&hasMode != 0 {
		a.mode = r.uint32() & 0o7777
	}
	if a.flags&hasTimes != 0 {
		a.atime, a.mtime = r.uint32(), r.uint32()
	}
	return a
}

func (a attributes) modeOr(usual uint32) uint32 {
	if a.flags&hasMode != 0 {
		return a.mode
	}
	return usual
}

// reply is a packet's type and its fields after the ID. The zero value stands for the status of success.
type reply struct {
	kind   byte
	fields []byte
}

func appendString(b []byte, s string) []byte { return append(be.AppendUint32(b, uint32(len(s))), s...) }

func appendAttributes(b []byte, st *unix.Stat_t) []byte {
	b = be.AppendUint64(be.AppendUint32(b, hasSize|hasOwner|hasMode|hasTimes), uint64(st.Size))
	for _, field := range []uint32{st.Uid, st.Gid, st.Mode, seconds(st.Atim), seconds(st.Mtim)} {
		b = be.AppendUint32(b, field)
	}
	return b
}

// seconds returns the nearest time that the protocol can express.
func seconds(t unix.Timespec) uint32 { return uint32(min(max(t.Sec, 0), 1<<32-1)) }

func nameReply(name string) reply {
	return reply{typeName, be.AppendUint32(appendString(appendString(be.AppendUint32(nil, 1), name), name), 0)}
}

func numbersReply(numbers ...uint64) reply {
	r := reply{kind: typeExtendedReply}
	for _, n := range numbers {
		r.fields = be.AppendUint64(r.fields, n)
	}
	return r
}

func statusReply(err error) reply {
	code, message := uint32(statusFailure), "success"
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		message = errno.Error()
	} else if err != nil {
		message = err.Error()
	}
	switch {
	case err == nil:
		code = statusOK
	case errors.Is(err, io.EOF):
		code = statusEOF
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR):
		code = statusNoFile
	case errors.Is(err, fs.ErrPermission), errors.Is(err, unix.EROFS):
		code = statusDenied
	case errors.Is(err, errBadMessage):
		code = statusBadMessage
	case errors.Is(err, errUnsupported):
		code = statusUnsupported
	}
	return reply{typeStatus, appendString(appendString(be.AppendUint32(nil, code), message), "")}
}
