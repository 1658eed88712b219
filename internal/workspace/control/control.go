// Package control runs an operation of package ops wherever its workspace is open.
// A workspace has one writer at a time, so a call goes one of three ways:
//
//   - If this process holds the workspace, the operation runs here, through the Server
//     that was registered with the same volume.Store.
//   - If another process with the same state directory holds it, the call crosses that
//     process's Unix socket.
//   - If nobody on this host holds it, the call takes the lease, runs the operation, and
//     releases the lease.
//
// calls.go has the callers' functions, and route.go chooses the way. server.go is the
// holder's side. protocol.go, client.go and listen.go are the socket.
package control

// Op names an operation. The values cross the socket between programs of different
// releases, so they cannot change.
type Op string

// The operations.
const (
	OpSync            Op = "sync"
	OpCommit          Op = "commit"
	OpUnmount         Op = "unmount"
	OpSnapshot        Op = "snapshot"
	OpRemoveSnapshot  Op = "remove-snapshot"
	OpPrune           Op = "prune"
	OpRestore         Op = "restore"
	OpRestorePaths    Op = "restore-paths"
	OpMerge           Op = "merge"
	OpForgetAncestors Op = "forget-ancestors"
	OpHydrate         Op = "hydrate"
	OpImport          Op = "import"
	OpChangePath      Op = "change-path"
)

// Streams reports whether the operation reads data from its caller, and so lasts for
// as long as the caller takes to send that.
func (op Op) Streams() bool { return op == OpHydrate || op == OpImport || op == OpChangePath }

// ReplacesTree reports whether the operation changes the workspace's files.
func (op Op) ReplacesTree() bool {
	return op.Streams() || op == OpRestore || op == OpRestorePaths || op == OpMerge
}

// usesTree reports whether the operation commits or replaces the workspace's files.
func (op Op) usesTree() bool {
	return op != OpPrune && op != OpRemoveSnapshot && op != OpForgetAncestors
}
