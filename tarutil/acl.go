package tarutil

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"strconv"
	"strings"

	"wsfs/internal/base/acl"
)

// An Entry has its ACLs as extended attributes. An archive may also have them as text, which is
// what GNU tar and bsdtar take for ACLs. A Writer writes both forms, and a Reader takes either.

// aclKinds has the attribute, the PAX record of the text, and a word for messages.
var aclKinds = [...]struct{ xattr, record, word string }{
	{acl.Access, "SCHILY.acl.access", "ACL"},
	{acl.Default, "SCHILY.acl.default", "default ACL"},
}

const paxNFSv4ACL = "SCHILY.acl.ace"

// parseACL reads an ACL's attribute, and checks that a file of some type can have it.
func parseACL(t Type, name, value string) (acl.ACL, error) {
	if t == Symlink || name == acl.Default && t != Dir {
		return nil, errors.New("a " + t.String() + " cannot have one")
	}
	return acl.Parse(value)
}

// settleACLs leaves e with only valid ACLs that agree with its mode, and reports what that loses. It
// does not change the map that e came with.
func settleACLs(e *Entry, changed *Report) {
	for _, kind := range aclKinds {
		value, ok := e.Xattrs[kind.xattr]
		if !ok {
			continue
		}
		e.Xattrs = maps.Clone(e.Xattrs)
		delete(e.Xattrs, kind.xattr)
		switch list, err := parseACL(e.Type, kind.xattr, value); {
		case err != nil:
			changed.add(e.Path, 0, fmt.Sprintf("its %s was dropped: %v", kind.word, err))
		case kind.xattr == acl.Default:
			e.Xattrs[kind.xattr] = list.Encode()
		case list.Extended():
			e.Xattrs[kind.xattr] = list.Chmod(e.Mode).Encode()
		}
	}
}

// addACLTexts adds the records for the ACLs of an entry that settleACLs has seen.
func (h *headerEncoder) addACLTexts(e *Entry) {
	for _, kind := range aclKinds {
		if list, err := acl.Parse(e.Xattrs[kind.xattr]); err == nil {
			h.add(kind.record, list.String())
		}
	}
}

// readACLs turns a member's texts into attributes. An attribute that it has already wins, since that
// has numbers where the text may have names.
func (r *Reader) readACLs(m *member) {
	if m.Type == HardLink {
		for _, kind := range aclKinds {
			delete(m.Xattrs, kind.xattr)
		}
		return
	}
	note := func(format string, args ...any) { r.summary.Changed.add(m.Path, 0, fmt.Sprintf(format, args...)) }
	if m.hasNFSv4ACL {
		note("its NFSv4 ACL was dropped: only POSIX ACLs are kept")
	}
	for i, kind := range aclKinds {
		if _, has := m.Xattrs[kind.xattr]; has || m.aclTexts[i] == "" {
			continue
		}
		list, err := acl.ParseText(m.aclTexts[i], func(tag acl.Tag, name string) (uint32, bool) {
			id, known := r.scan.names.find(ownerName{tag, name}, r.opts.LocalNames)
			if !known {
				note("its %s lost the entry for %s, whose number is unknown; make the archive with --xattrs too", kind.word, quote(name))
			}
			return id, known
		})
		if err != nil {
			note("its %s was dropped: %v", kind.word, err)
			continue
		}
		if kind.xattr == acl.Access {
			if !list.Extended() {
				continue
			}
			m.Mode = list.Mode(m.Mode) // bsdtar's mode has the owning group's rights in place of the mask
		}
		if m.Xattrs == nil {
			m.Xattrs = map[string]string{}
		}
		m.Xattrs[kind.xattr] = list.Encode()
	}
	settleACLs(&m.Entry, &r.summary.Changed)
}

// ownerName is the name of an acl.User or an acl.Group.
type ownerName struct {
	tag  acl.Tag
	name string
}

const (
	maxOwnerNames = 4096
	maxOwnerName  = 256 // bytes
)

// ownerNames has the numbers of the names that an archive has used so far. A name that this machine
// was asked for in vain has noID.
type ownerNames map[ownerName]uint32

func (n *ownerNames) learn(name ownerName, id uint32) {
	if old, known := (*n)[name]; known && old == id || name.name == "" || len(name.name) > maxOwnerName {
		return
	}
	if *n == nil || len(*n) > maxOwnerNames {
		*n = ownerNames{}
	}
	name.name = strings.Clone(name.name) // so that it does not keep a whole header in memory
	(*n)[name] = id
}

func (n *ownerNames) find(name ownerName, askMachine bool) (id uint32, known bool) {
	if id, known = (*n)[name]; !known && askMachine {
		id, known = localID(name), true
		n.learn(name, id)
	}
	return id, known && id != noID
}

// localID returns noID for a name that this machine lacks. Package os/user would bring cgo into the agent.
func localID(name ownerName) uint32 {
	table := "/etc/passwd"
	if name.tag == acl.Group {
		table = "/etc/group"
	}
	text, _ := os.ReadFile(table) // without it, no name is known
	for line := range strings.Lines(string(text)) {
		if fields := strings.Split(line, ":"); len(fields) > 2 && fields[0] == name.name {
			if id, err := strconv.ParseUint(fields[2], 10, 32); err == nil {
				return uint32(id)
			}
		}
	}
	return noID
}
