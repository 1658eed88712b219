package volume

import (
	"fmt"
	"regexp"
	"strings"
)

const (
	maxName        = 100
	nameRule       = "1 to 100 letters, digits, '.', '_' or '-', starting with a letter or digit"
	internalPrefix = "_"
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]*$`)

// CheckName returns ErrInvalid unless a user may give this name to a thing of
// the given kind, such as "workspace".
func CheckName(kind, name string) error {
	if len(name) > maxName || !namePattern.MatchString(name) {
		return fmt.Errorf("%w: %s name %.120q: a name is %s", ErrInvalid, kind, name, nameRule)
	}
	return nil
}

// InternalName returns the name of a workspace that users can neither form nor
// list. Its purpose is a short word, and name has passed CheckName.
func InternalName(purpose, name string) string { return internalPrefix + purpose + "." + name }

// IsInternal reports whether InternalName made name.
func IsInternal(name string) bool { return strings.HasPrefix(name, internalPrefix) }

// PrivatePurpose is that of the only internal workspaces that have users' own files.
const PrivatePurpose = "private"

// HasUsersFiles reports false for a workspace that only this program can make sense of.
func HasUsersFiles(name string) bool {
	return !IsInternal(name) || strings.HasPrefix(name, InternalName(PrivatePurpose, ""))
}

// checkStoredName accepts the names of users and of InternalName.
func checkStoredName(kind, name string) error {
	if rest, ok := strings.CutPrefix(name, internalPrefix); ok && len(rest) <= 2*maxName && namePattern.MatchString(rest) {
		return nil
	}
	return CheckName(kind, name)
}

// Spec names a workspace as it is now, or one of its snapshots.
type Spec struct {
	Workspace string
	Snapshot  string // empty for the workspace itself
}

// ParseSpec reads a user's WORKSPACE or WORKSPACE@SNAPSHOT.
func ParseSpec(text string) (Spec, error) {
	workspace, snapshot, found := strings.Cut(text, "@")
	err := CheckName("workspace", workspace)
	if err == nil && found {
		err = CheckName("snapshot", snapshot)
	}
	return Spec{workspace, snapshot}, err
}

func (s Spec) String() string {
	if s.Snapshot == "" {
		return s.Workspace
	}
	return s.Workspace + "@" + s.Snapshot
}
