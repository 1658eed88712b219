package agent

import (
	"encoding/json"

	"wsfs/internal/guest/proto"
)

// callWatch serves the calls named "watch.*".
func (a *agent) callWatch(arrival uint64, op proto.Op, body json.RawMessage) (result any, out []byte, err error) {
	switch op {
	case proto.OpWatchOpen:
		err = with(body, func(w proto.Watch) error {
			user, err := lookupUser(w.User)
			if err != nil {
				return err
			}
			w.Path = []byte(proto.FromHome(user.home, string(w.Path)))
			return a.watches.Open(w)
		})
	case proto.OpWatchRead:
		err = with(body, func(r proto.WatchRead) (err error) {
			result, out, err = a.watches.Read(arrival, r)
			return err
		})
	case proto.OpWatchClose:
		err = with(body, func(r proto.WatchRead) error { return a.watches.Close(r.ID) })
	default:
		err = proto.UnknownCall(string(op))
	}
	return result, out, err
}

// watchingProcesses returns the /proc directories of all that may watch a mount.
func (a *agent) watchingProcesses() []string {
	if a.watches.Any() {
		return append(jobProcesses(), "/proc/self")
	}
	return jobProcesses()
}
