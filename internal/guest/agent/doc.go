// Package agent runs as process 1 inside a sandbox's VM. It assembles the root
// filesystem, runs jobs, and relays FUSE mounts to the host.
//
// Init is the entry point, and agent.call dispatches the host's calls, which package
// proto defines. The same program also runs as two kinds of child process: a relay for
// each FUSE mount (Relay), and a worker for each file call (package fileworker).
//
// It must link statically, so it imports neither net nor os/user.
package agent
