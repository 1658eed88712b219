// Package acl has the rules of POSIX access control lists, as Linux applies them, and their two
// forms: the value of an extended attribute, and the text in an archive.
package acl

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
)

// The extended attributes that hold ACLs. A directory's default ACL is for what is made in it.
const (
	Access  = "system.posix_acl_access"
	Default = "system.posix_acl_default"
)

// IsName reports whether an extended attribute holds an ACL.
func IsName(name string) bool { return name == Access || name == Default }

// Tag says whom an Entry is for. An ACL has its entries in the order of their tags.
type Tag uint16

// The tags. Mask bounds what User, OwningGroup and Group grant.
const (
	Owner Tag = 1 << iota
	User
	OwningGroup
	Group
	Mask
	Other
)

// Entry grants some rights.
type Entry struct {
	Tag  Tag
	Perm uint16 // read, write and execute, as in a digit of a mode
	ID   uint32 // only of a User or a Group
}

func (e Entry) isNamed() bool { return e.Tag == User || e.Tag == Group }

// ACL is a valid list of entries. Like Linux, it allows IDs in any order, and more than once.
type ACL []Entry

const (
	version    = 2
	headerSize = 4
	entrySize  = 8
	noID       = math.MaxUint32

	// maxEntries is as many as the kernel reads from a FUSE server. ext4 holds a few less.
	maxEntries = (4096 - headerSize) / entrySize
)

var (
	order = binary.LittleEndian

	errTooLong = fmt.Errorf("it has more than %d entries", maxEntries)
)

// Parse reads the value of an extended attribute.
func Parse(value string) (ACL, error) {
	if len(value) > headerSize+maxEntries*entrySize {
		return nil, errTooLong
	}
	b := []byte(value)
	if len(b)%entrySize != headerSize || order.Uint32(b) != version {
		return nil, errors.New("it is not in the form that Linux uses")
	}
	a := make(ACL, 0, len(b)/entrySize)
	for raw := range slices.Chunk(b[headerSize:], entrySize) {
		e := Entry{Tag: Tag(order.Uint16(raw)), Perm: order.Uint16(raw[2:])}
		if e.isNamed() {
			e.ID = order.Uint32(raw[4:])
		}
		a = append(a, e)
	}
	if err := a.check(); err != nil {
		return nil, err
	}
	return a, nil
}

func (a ACL) check() error {
	var seen, last Tag
	for _, e := range a {
		switch {
		case tagNames[e.Tag] == "" || e.Perm > 7:
			return errors.New("an entry has an unknown tag or right")
		case e.ID == noID:
			return errors.New("an entry's ID is out of range")
		case e.Tag < last || e.Tag == last && !e.isNamed():
			return errors.New("an entry is repeated or out of order")
		}
		seen, last = seen|e.Tag, e.Tag
	}
	const required = Owner | OwningGroup | Other
	if seen&required != required {
		return errors.New("it lacks the entry for the owner, the group or others")
	} else if seen&(User|Group) != 0 && seen&Mask == 0 {
		return errors.New("it names a user or a group, and has no mask")
	}
	return nil
}

// Encode returns the value of the extended attribute.
func (a ACL) Encode() string {
	b := order.AppendUint32(make([]byte, 0, headerSize+len(a)*entrySize), version)
	for _, e := range a {
		if !e.isNamed() {
			e.ID = noID
		}
		b = order.AppendUint32(order.AppendUint16(order.AppendUint16(b, uint16(e.Tag)), e.Perm), e.ID)
	}
	return string(b)
}

// Extended reports whether a says more than a mode can. A file keeps no other access ACL.
func (a ACL) Extended() bool { return len(a) > 3 }

// inMode returns the entries that the three digits of a mode stand for. The middle one is the
// mask if there is one, and otherwise the owning group.
func (a ACL) inMode() (owner, group, other *Entry) { return &a[0], &a[len(a)-2], &a[len(a)-1] }

// Mode returns mode with the nine permission bits that a stands for.
func (a ACL) Mode(mode uint32) uint32 {
	owner, group, other := a.inMode()
	return mode&^0o777 | uint32(owner.Perm<<6|group.Perm<<3|other.Perm)
}

// Chmod returns the ACL that chmod(2) makes of a.
func (a ACL) Chmod(mode uint32) ACL {
	a = slices.Clone(a)
	owner, group, other := a.inMode()
	owner.Perm, group.Perm, other.Perm = uint16(mode>>6&7), uint16(mode>>3&7), uint16(mode&7)
	return a
}

// Map returns a with other IDs for the users and groups that it names.
func (a ACL) Map(user, group func(id uint32) uint32) ACL {
	a = slices.Clone(a)
	for i, e := range a {
		switch e.Tag {
		case User:
			a[i].ID = user(e.ID)
		case Group:
			a[i].ID = group(e.ID)
		}
	}
	return a
}

// Allows reports whether a grants all the rights in want to a user who does not own the file. gid is
// the file's group, and inGroup says which groups the user is in.
func (a ACL) Allows(want, uid, gid uint32, inGroup func(gid uint32) bool) bool {
	_, mask, other := a.inMode()
	grants := func(perm uint16) bool { return uint32(perm)&want == want }
	inSomeGroup := false
	for _, e := range a {
		switch {
		case e.Tag == User && e.ID == uid:
			return grants(e.Perm & mask.Perm)
		case e.Tag == OwningGroup && inGroup(gid), e.Tag == Group && inGroup(e.ID):
			if grants(e.Perm & mask.Perm) {
				return true
			}
			inSomeGroup = true
		}
	}
	return !inSomeGroup && grants(other.Perm)
}
