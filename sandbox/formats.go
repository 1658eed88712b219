package sandbox

import "wsfs/internal/guest/proto"

// Formats returns the newest version of each format that daemons share through
// the store, by the name that --version shows.
func Formats() map[string]int {
	return map[string]int{"sandbox_record": recordFormat, "saved_vm": savedFormat, "image": imageFormat, "guest_protocol": proto.Version}
}
