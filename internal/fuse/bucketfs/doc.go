// Package bucketfs shows the ordinary objects under a prefix as files, with keys as paths.
// It serves one kernel: this host's, or an untrusted guest's.
//
// # Terms
//
// A node is a directory, or one version of an object. Reads ask for that version's ETag.
// When someone else replaces the object, its name leads to a new node, unless the file is
// open and the new version only adds to it.
//
// A marker is the empty object NAME/, which has a directory's attributes.
//
// A spool file is the content of a file that is being written, on the local disk: all of it,
// or what is added to a large object. It is dirty until it is uploaded, and the upload is
// conditional on the version that it started from. If someone else has changed the object,
// the spool file is stored beside it as a conflict copy. If its writer was killed, it is
// stored beside it as a partial copy.
//
// A token is a random string in an object's metadata that says which write made it.
//
// An intent is a change of a name or of attributes that is under way in the bucket.
//
// The recovery log is a local file that records nodes, spool files, handles and intents.
// If this process dies, a successor adopts the mount from it.
//
// # Parts
//
// The tables hold what the mount knows. They never wait for the bucket, and their methods
// expect state.mu to be held:
//
//	nodeTable    the tree of nodes
//	handleTable  open files and directories
//	spool        the spool files, and the disk space that they take
//	intentTable  the intents
//	pathLocks    the path locks that are held or waited for
//	reporter     problems and copies, for Status and Rescue
//	invalidator  the names that the kernel is to forget
//	recoveryLog  the changes to the other tables
//
// The workers serve requests, and take the locks themselves:
//
//	resolver     looks names up, also ahead of the kernel
//	follower     moves open files on to longer versions
//	lister       reads directories
//	opener       opens, creates, resizes and releases files
//	reader       reads files, and reads ahead
//	editor       writes to spool files
//	uploader     turns spool files into objects
//	nameChanger  carries out intents; each rename is a move
//
// The adapter turns FUSE requests into calls of the workers, and bucket sends their S3
// requests. Conn puts the parts together.
//
// # Locks
//
// Locks are taken in this order:
//
//  1. A path lock, from state.lockPaths. Work on the bucket holds one on its paths.
//     Nobody takes a second while holding one.
//  2. state.mu, which guards every table, node, handle and spool file. It is never held
//     while waiting for the bucket.
//  3. Budget.mu, or the locks inside the dispatcher.
//
// Whatever the recovery log records is changed inside state.update, which writes the log.
// Code that only reads, or changes only unrecorded fields, locks state.mu directly.
package bucketfs
