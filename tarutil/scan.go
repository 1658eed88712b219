package tarutil

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"
	"time"

	"wsfs/internal/base/acl"
)

// member is what the headers say, before the policy has checked it. Path and Link are exactly as in
// the archive.
type member struct {
	Entry
	extents     []Extent // of the data that follows the headers
	stored      int64    // bytes that follow the headers
	headerBytes int64    // of extension headers and the sparse map
	ownFile     bool     // marked as not being macOS metadata
	aclTexts    [len(aclKinds)]string
	hasNFSv4ACL bool
}

// scanner splits a tar stream into members. It replaces archive/tar, which hides where a file's
// holes are and accepts a truncated archive as complete.
type scanner struct {
	in                *input
	allowUnterminated bool

	block   block
	global  map[string]string
	names   ownerNames
	name    string // of the most recent member, for errors
	started bool
	unread  int64 // bytes up to the next header
	members int64
	ownRoot bool // the first member is a root as a Writer writes it
	ending  ending
}

// extensions is what the extension headers before a member say about it.
type extensions struct {
	name, link string
	records    map[string]string
	sparse     []int64 // offsets and lengths of PAX sparse 0.0
	bytes      int64
}

// next returns the next member, or io.EOF once the end marker and all that
// follows it have been checked.
func (s *scanner) next() (*member, error) {
	if err := s.in.skip(s.unread); err != nil {
		return nil, s.errorInMember(err)
	}
	s.unread = 0
	var ext extensions
	for count := range maxExtensions + 1 {
		n, err := s.readHeader()
		if err != nil {
			return nil, err
		}
		if allZero(s.block[:n]) {
			if ext.name != "" || ext.link != "" || ext.records != nil {
				return nil, refuse("", "the archive is truncated: it ends with an extension header that has no member")
			}
			return nil, s.readEnding(int64(n))
		}
		if !strings.ContainsRune("xXgLKV", rune(s.block[typeflagAt])) {
			return s.parseMember(&ext)
		}
		if count < maxExtensions {
			if err := s.readExtension(&ext); err != nil {
				return nil, err
			}
		}
	}
	return nil, refuse("", "more than %d extension headers follow one another %s", maxExtensions, s.where())
}

func (s *scanner) where() string {
	if s.name == "" {
		return "before the first member"
	}
	return "after member " + quote(s.name)
}

// errorInMember explains an error that occurred inside the current member.
func (s *scanner) errorInMember(err error) error {
	if errors.Is(err, errEndOfInput) {
		return refuse(s.name, "the archive is truncated inside this member; copy or make it again")
	}
	if bad, ok := errors.AsType[*Error](err); ok && bad.Member == "" {
		return &Error{Member: s.name, Reason: bad.Reason}
	}
	return err
}

// errorBetweenMembers explains an error that occurred between members.
func (s *scanner) errorBetweenMembers(err error) error {
	if errors.Is(err, errEndOfInput) {
		return refuse("", "the archive is truncated %s; copy or make it again", s.where())
	}
	return err
}

// readHeader reads a valid header or, at the end of the archive, up to one block of zeros. It
// returns the number of bytes read.
func (s *scanner) readHeader() (int, error) {
	n, err := s.in.readFull(s.block[:])
	switch {
	case err != nil && !errors.Is(err, errEndOfInput):
		return 0, err
	case err == nil && s.block.checksumOK(), (err == nil || s.started) && allZero(s.block[:n]):
		s.started = true
		return n, nil
	case !s.started:
		return 0, refuse("", "%s", describeForeign(s.block[:n]))
	case err != nil:
		return 0, s.errorBetweenMembers(err)
	}
	return 0, refuse("", "the header %s is damaged: its checksum is wrong", s.where())
}

func (s *scanner) readExtension(ext *extensions) error {
	size, ok := parseNumber(s.block.at(fieldSize))
	if !ok || size < 0 || size > maxHeaderBytes-ext.bytes {
		return refuse("", "the extension headers %s are invalid or larger than %d bytes", s.where(), maxHeaderBytes)
	}
	ext.bytes += size
	body := make([]byte, size+padding(size))
	if _, err := s.in.readFull(body); err != nil {
		return s.errorBetweenMembers(err)
	}
	body = body[:size]
	var err error
	switch s.block[typeflagAt] {
	case 'L':
		ext.name = cString(body)
	case 'K':
		ext.link = cString(body)
	case 'x', 'X':
		err = parsePAX(string(body), ext.addRecord)
	case 'g':
		err = parsePAX(string(body), s.addGlobal)
	}
	if err != nil {
		return refuse("", "%v, %s", err, s.where())
	}
	return nil
}

func (ext *extensions) addRecord(key, value string) error {
	if ext.records == nil {
		ext.records = map[string]string{}
	}
	ext.records[key] = value
	if isOffset := key == paxSparse+"offset"; isOffset || key == paxSparse+"numbytes" {
		n, ok := parseDecimal(value)
		if !ok || isOffset != (len(ext.sparse)%2 == 0) {
			return errSparseMap
		}
		ext.sparse = append(ext.sparse, n)
	}
	return nil
}

func (s *scanner) addGlobal(key, value string) error {
	switch {
	case key == "mtime" || key == "uid" || key == "gid":
		// These are parsed again for every member, so they must be short.
		if len(value) > 64 {
			return fmt.Errorf("a global PAX header has an invalid %s", key)
		}
		if s.global == nil {
			s.global = map[string]string{}
		}
		s.global[key] = value
	case key == "path" || key == "linkpath" || key == "size" || strings.HasPrefix(key, paxSparse) ||
		strings.HasPrefix(key, paxXattr) || strings.HasPrefix(key, paxLibarchiveXattr):
		return fmt.Errorf("a global PAX header sets %s, which tar programs read in different ways", quote(key))
	}
	return nil
}

func (s *scanner) parseMember(ext *extensions) (*member, error) {
	records := ext.records
	if s.global != nil {
		records = maps.Clone(s.global)
		maps.Copy(records, ext.records)
	}
	m := &member{headerBytes: ext.bytes, ownFile: records["comment"] == ownFileComment}
	// Clone the names, so that they do not keep the whole header in memory.
	m.Path = strings.Clone(cmp.Or(records[paxSparse+"name"], records["path"], ext.name, s.block.name()))
	s.name = m.Path
	if err := m.setAttributes(&s.block, records); err != nil {
		return nil, refuse(m.Path, "%v", err)
	}
	if err := m.setType(&s.block); err != nil {
		return nil, refuse(m.Path, "%v", err)
	}
	s.names.learn(ownerName{acl.User, cmp.Or(records["uname"], cString(s.block.at(fieldUser)))}, m.UID)
	s.names.learn(ownerName{acl.Group, cmp.Or(records["gname"], cString(s.block.at(fieldGroup)))}, m.GID)
	s.members++
	if s.members == 1 {
		s.ownRoot = m.Path == "./" && isOwnRoot(&s.block, m.Entry)
	}
	switch m.Type {
	case Dir:
		if m.Path == "" || m.Path == "/" {
			m.Path = "./" // Python's tarfile gives the root this name with arcname=""
		}
	case Symlink, HardLink:
		m.Link = strings.Clone(cmp.Or(records["linkpath"], ext.link, cString(s.block.at(fieldLink))))
	case File:
		if err := s.readExtents(m, ext); errors.Is(err, errSparseMap) {
			return nil, refuse(m.Path, "%v", err)
		} else if err != nil {
			return nil, s.errorInMember(err)
		}
	}
	s.unread = m.stored + padding(m.stored)
	return m, nil
}

func (m *member) setAttributes(b *block, records map[string]string) (err error) {
	number := func(key string, f field, limit int64) int64 {
		n, ok := parseNumber(b.at(f))
		if text := records[key]; text != "" {
			n, ok = parseDecimal(text)
		}
		if !ok || n < 0 || n > limit {
			err = fmt.Errorf("the header has an invalid %s", key)
		}
		return n
	}
	m.UID = uint32(number("uid", fieldUID, noID))
	m.GID = uint32(number("gid", fieldGID, noID))
	m.stored = number("size", fieldSize, maxInt64-blockSize)
	if err != nil {
		return err
	}
	mode, ok := parseNumber(b.at(fieldMode))
	if !ok {
		return errors.New("the header has an invalid mode")
	}
	m.Mode = uint32(mode & 0o7777)
	// As with tar, a member without an owner belongs to whoever extracts it. Clear its set-ID bit,
	// so that it does not get that user's rights.
	if m.UID == noID {
		m.UID, m.Mode = uint32(max(os.Geteuid(), 0)), m.Mode&^0o4000
	}
	if m.GID == noID {
		m.GID, m.Mode = uint32(max(os.Getegid(), 0)), m.Mode&^0o2000
	}
	sec, ok := parseNumber(b.at(fieldModTime))
	m.ModTime = time.Unix(sec, 0)
	if text := records["mtime"]; text != "" {
		m.ModTime, ok = parsePAXTime(text)
	}
	if !ok {
		return errors.New("the header has an invalid mtime")
	}
	m.Xattrs, err = xattrsOf(records)
	for i, kind := range aclKinds {
		m.aclTexts[i] = records[kind.record]
	}
	m.hasNFSv4ACL = records[paxNFSv4ACL] != ""
	return err
}

func (m *member) setType(b *block) error {
	switch flag := b[typeflagAt]; flag {
	case 0, '0', '7', 'S':
		m.Type = File
		if strings.HasSuffix(m.Path, "/") {
			m.Type = Dir // the oldest formats mark a directory only by a trailing slash
		}
	case '1':
		m.Type = HardLink
	case '2':
		m.Type = Symlink
	case '3', '4':
		m.Type = Device
		major, majorOK := parseNumber(b.at(fieldMajor))
		minor, minorOK := parseNumber(b.at(fieldMinor))
		if flag == '3' && majorOK && minorOK && major == 0 && minor == 0 {
			m.Type = Whiteout
		}
	case '5':
		m.Type = Dir
	case '6':
		m.Type = FIFO
	case 'D':
		m.Type = Dir // followed by the listing of an incremental backup
		return nil
	case 'M':
		return errors.New("it continues another volume; multi-volume archives are not supported")
	default:
		return fmt.Errorf("the member type %+q is not supported", flag)
	}
	if m.Type != File {
		m.stored = 0 // some writers give the size that stat reports, but no data follows
	}
	return nil
}

// take returns up to limit bytes of the current member's data.
func (s *scanner) take(limit int64) ([]byte, error) {
	p, err := s.in.take(limit)
	if err != nil {
		return nil, s.errorInMember(err)
	}
	s.unread -= int64(len(p))
	return p, nil
}
