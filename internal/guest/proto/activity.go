package proto

import "time"

// OpActivity returns an Activity. The released agent lacks it.
const OpActivity Op = "activity"

// Activity is what a guest's processes have done, apart from the agent's own. Only the difference
// between two replies has a meaning, except for Processes.
type Activity struct {
	// These leave out the services, and all that those have started.
	Processes int           `json:"processes,omitempty"` // how many there are now
	CPU       time.Duration `json:"cpu,omitempty"`
	Writes    uint64        `json:"writes,omitempty"` // grows if one has written, whether to a file, a pipe or a socket

	ServiceWrites uint64 `json:"service_writes,omitempty"`
}
