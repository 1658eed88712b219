package errcode

import "cmp"

// The wsfs command and the API each publish fewer codes than there are, and their names
// cannot change.

var inCommand = map[Code]Code{
	NoBucket:         NotFound,
	NoHostFile:       NotFound,
	StoreUnavailable: Failed,
	StoreDenied:      Failed,
}

// InCommand returns the code's name in the output of wsfs --json, and on a workspace's
// control socket.
func (c Code) InCommand() Code { return cmp.Or(inCommand[c], c) }

var inAPI = map[Code]Code{
	WorkspaceBusy:    Busy,
	InUse:            Busy,
	LeaseLost:        Busy,
	Closed:           Busy,
	ReadOnly:         Forbidden,
	NoSpace:          Limit,
	GuestNoSpace:     "no_space",
	NewerFormat:      Incompatible,
	NoBucket:         NotFound,
	NotDurable:       Unavailable,
	Interrupted:      Unavailable,
	StoreUnavailable: Unavailable,
	StoreDenied:      Failed,
	NoHostFile:       Failed,
	Conflict:         Failed,
	Damaged:          Failed,
	MountBusy:        Failed,
}

// InAPI returns the code's name in the API's replies and in the audit log.
func (c Code) InAPI() Code { return cmp.Or(inAPI[c], c) }
