package oci

import (
	"archive/tar"
	"encoding/binary"
	"strings"
)

const (
	xattrRecord = "SCHILY.xattr."

	// xattrBlock is the room that ext4 has for a file's attributes, each of which
	// takes up to xattrOverhead bytes besides its name and value.
	xattrBlock, xattrOverhead = 4060, 22

	// maxXattrs is the most that tar2ext4 reliably sorts into the order that the kernel expects.
	maxXattrs = 12
)

// xattrsOf returns the PAX records of a member's attributes, in the form that ext4 stores. It drops
// those that Linux does not know, and those that control the guest's overlayfs.
func xattrsOf(h *tar.Header) (records map[string]string, err error) {
	size := 0
	for key, value := range h.PAXRecords {
		name, ok := strings.CutPrefix(key, xattrRecord)
		space, rest, _ := strings.Cut(name, ".")
		switch {
		case !ok || rest == "" || strings.HasPrefix(name, "trusted.overlay."):
			continue
		case name == "system.posix_acl_access" || name == "system.posix_acl_default":
			if value, ok = storedACL([]byte(value)); !ok {
				return nil, invalid("its attribute %s is not an ACL", name)
			}
		case space != "user" && space != "security" && space != "trusted":
			continue
		}
		size += len(name) + len(value) + xattrOverhead
		if size > xattrBlock || len(name) > maxComponent || len(records) == maxXattrs {
			return nil, invalid("a file may have at most %d extended attributes, which must fit in 4 KiB, and each name in %d bytes", maxXattrs, maxComponent)
		}
		if records == nil {
			records = map[string]string{}
		}
		records[strings.Clone(key)] = strings.Clone(value)
	}
	return records, nil
}

// storedACL converts an ACL from the form of getxattr(2) to that of ext4, in
// which only the entries for a named user or group have an ID.
func storedACL(acl []byte) (string, bool) {
	const header, entry, short, namedUser, namedGroup = 4, 8, 4, 0x02, 0x08
	if len(acl)%entry != header || binary.LittleEndian.Uint32(acl) != 2 {
		return "", false
	}
	stored := binary.LittleEndian.AppendUint32(nil, 1)
	for acl = acl[header:]; len(acl) > 0; acl = acl[entry:] {
		if tag := binary.LittleEndian.Uint16(acl); tag == namedUser || tag == namedGroup {
			stored = append(stored, acl[:entry]...)
		} else {
			stored = append(stored, acl[:short]...)
		}
	}
	return string(stored), true
}
