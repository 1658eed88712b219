// Package sandbox runs microVMs on workspaces, and pauses them into the store so that any
// host can resume them. It is the engine of snapd, and needs no daemon: a program opens a
// [Manager] on a store and a host, as the example shows. Here, "daemon" means any process
// with a Manager.
//
// # Parts
//
// A sandbox is a record in the store. The daemon that runs it holds a claim, which is a
// lease on that record. Its disks and, while it is paused, its memory are the files of an
// internal workspace, its VM workspace.
//
// In this package, Manager checks calls and hands them to the other types:
//
//	lifecycle  changes the state of sandboxes, whether or not they run here
//	vm         is one sandbox while it runs here: boot, pause, resume, stop, adopt
//	jobKeeper  learns of each start and end of a vm's jobs, and keeps their list
//	boundSecrets  keeps the certificate authority under which a vm uses secrets with hosts
//	registry   has the VMs that run here, and a lock for each sandbox
//	recovery   adopts or salvages what a dead daemon or VM has left on this host
//	scheduler  expires and picks up paused sandboxes, recovers lost ones, takes snapshots, collects garbage
//	cleaner    removes from the store what crashes have left, and unused caches
//	checkpointKeeper  makes and removes checkpoints
//	reporter   turns what happens here into events
//	Jobs, Files, Ports, Images, Checkpoints, History, Secrets  are what callers reach through the Manager
//
// They are built on the packages under internal:
//
//	record      records, claims, and the table of states (state.go)
//	guest       calls to a running VM, with their deadlines
//	mounts      the guest's workspace and bucket mounts
//	machine     a running VM's disks and memory, served from the store or copied whole
//	saved       a VM's disks and memory in the store
//	joblist     the records and last output of jobs
//	secrets     the namespace's own secrets, the keys, and the values for jobs
//	workspaces  whole workspaces, and the snapshots that sandboxes need
//	images      OCI images as disks
//	statedir    the VMs' directories on this host
//	events      the namespace's log of events
//	watch       a workspace's changes, as a stream
//	inject      the proxy that puts secrets into a guest's requests
//	network, egress, ports  connections out of a guest, and into it
//
// # Locks
//
// A goroutine takes these in this order, and may hold them across calls to the store or a
// guest:
//
//  1. the sandbox's lock, from registry.withLock; two are taken in the order of their names
//  2. lifecycle.counting, or a checkpoint's lock
//  3. the guest's NewCalls barrier
//  4. jobKeeper.ending, or boundSecrets.renewing
//  5. a bridge's copying lock
//  6. the guest's freezing lock, or vm.applyingEgress
//  7. the claim's writing lock
//
// They are channels and semaphores, so that the simulation's fake clock can advance while
// a goroutine waits for one. Every sync.Mutex guards only memory, and is taken last.
package sandbox
