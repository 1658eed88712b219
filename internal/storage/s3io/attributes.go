package s3io

import (
	"fmt"
	"math"
	"net/http"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	modeHeader  = metadataPrefix + "Mode"
	mtimeHeader = metadataPrefix + "Mtime"
	uidHeader   = metadataPrefix + "Uid"
	gidHeader   = metadataPrefix + "Gid"
)

// Attributes are what an object's metadata says about it as a file, in the headers that
// rclone and s3fs use.
type Attributes struct {
	// Type is syscall.S_IFREG, S_IFDIR or S_IFLNK.
	Type uint32
	// Perm has only the nine bits of permissions.
	Perm, UID, GID          uint32
	HasPerm, HasUID, HasGID bool
	// Mtime is zero if it is not known.
	Mtime time.Time
}

// ParseAttributes leaves out what it cannot read. Anybody may have written the metadata, so
// a device, a FIFO or a socket is a regular file, and the set-ID and sticky bits are dropped.
func ParseAttributes(header http.Header) Attributes {
	a := Attributes{Type: syscall.S_IFREG, Mtime: parseMtime(header.Get(mtimeHeader))}
	a.UID, a.HasUID = parseID(header.Get(uidHeader))
	a.GID, a.HasGID = parseID(header.Get(gidHeader))
	mode, hasMode := parseMode(header.Get(modeHeader))
	a.Perm, a.HasPerm = mode&0o777, hasMode
	contentType, _, _ := strings.Cut(header.Get("Content-Type"), ";")
	switch kind := mode & syscall.S_IFMT; {
	case kind == syscall.S_IFDIR || kind == syscall.S_IFLNK:
		a.Type = kind
	case kind == 0 && (contentType == DirectoryType || contentType == "httpd/unix-directory"):
		a.Type = syscall.S_IFDIR
	}
	return a
}

// DirectoryType is the Content-Type of an object that stands for a directory.
const DirectoryType = "application/x-directory"

// AddTo sets the headers of the attributes that are known.
func (a Attributes) AddTo(header map[string]string) {
	if a.HasPerm {
		// rclone reads any mode as octal, and s3fs one that starts with a zero.
		header[modeHeader] = fmt.Sprintf("0%o", a.Type|a.Perm)
	}
	if a.HasUID {
		header[uidHeader] = fmt.Sprint(a.UID)
	}
	if a.HasGID {
		header[gidHeader] = fmt.Sprint(a.GID)
	}
	if a.Mtime.IsZero() {
		return
	}
	if sec, nsec := a.Mtime.Unix(), a.Mtime.Nanosecond(); sec < 0 && nsec > 0 {
		header[mtimeHeader] = fmt.Sprintf("-%d.%09d", -(sec + 1), 1e9-nsec)
	} else {
		header[mtimeHeader] = fmt.Sprintf("%d.%09d", sec, nsec)
	}
}

// parseMode tells s3fs's decimal modes from rclone's octal ones by the only reading that
// is a likely mode.
func parseMode(text string) (uint32, bool) {
	decimal, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return 0, false
	}
	octal, err := strconv.ParseUint(text, 8, 16)
	isOctal := text[0] == '0' ||
		decimal >= 600 && decimal <= 777 || decimal > 0o1777 && decimal <= 7777 || // with no type
		decimal >= 40000 && decimal != syscall.S_IFLNK|0o777
	if isOctal && err == nil {
		return uint32(octal), true
	}
	if decimal > math.MaxUint16 {
		return 0, false
	}
	return uint32(decimal), true
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	if err != nil || id == math.MaxUint32 {
		return 0, false
	}
	return uint32(id), true
}

// parseMtime reads seconds with an optional fraction, or RFC 3339.
func parseMtime(text string) time.Time {
	if t, err := time.Parse(time.RFC3339Nano, text); err == nil {
		return time.Unix(t.Unix(), int64(t.Nanosecond()))
	}
	digits, negative := strings.CutPrefix(text, "-")
	whole, fraction, _ := strings.Cut(digits, ".")
	sec, err := strconv.ParseUint(whole, 10, 62)
	if err != nil || strings.Trim(fraction, "0123456789") != "" {
		return time.Time{}
	}
	nsec, _ := strconv.ParseInt((fraction + "000000000")[:9], 10, 64) // they are digits
	if negative {
		return time.Unix(-int64(sec), -nsec)
	}
	return time.Unix(int64(sec), nsec)
}
