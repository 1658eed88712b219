package snapshot

import (
	"context"

	"wsfs/fs"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/transfer"
	"wsfs/tarutil"
)

// TransferOptions configures Import and Export. The zero value is ready to use.
type TransferOptions struct {
	// Path is the directory of the workspace that stands for the prefix; by
	// default its root.
	Path string
	// Delete removes from the destination what the source lacks. It spares files and
	// keys that could never be copied, such as symlinks.
	Delete bool
	// Force lets the source win where only the destination has changed, and in
	// every conflict but a change that is made during an Export.
	Force bool
	// DryRun changes nothing, and reports what would be done.
	DryRun bool
	// Endpoint, Profile and Region say how to reach the objects. Each defaults to
	// the store's.
	Endpoint, Profile, Region string
	// Progress, if set, is told how many bytes have been copied, of those that have
	// so far been found to need it.
	Progress func(done, total int64)
}

// Transferred is the result of Import or Export. Each Report counts all its entries, and
// names the first 1,000 by their keys beneath the prefix.
type Transferred struct {
	Copied  tarutil.Report `json:"copied"`
	Removed tarutil.Report `json:"removed"`
	// Newer were changed only at the destination, and stay as they are there.
	Newer tarutil.Report `json:"newer"`
	// Overwritten were copied over or removed, though the source never had their
	// content. After an Import they are in the snapshot Kept.
	Overwritten tarutil.Report `json:"overwritten"`
	// Conflicts were left as they are, and make the error ErrConflict.
	Conflicts tarutil.Report `json:"conflicts"`
	// LeftOut are files that cannot be objects, and keys that cannot be paths.
	LeftOut tarutil.Report `json:"left_out"`
	// Changed were copied in another form: hard links as separate objects, and
	// objects without the headers that described their old content.
	Changed tarutil.Report `json:"changed"`

	// Unchanged counts the files that were equal to their objects.
	Unchanged int64 `json:"unchanged"`
	// Created is set if the workspace was new.
	Created bool `json:"created"`
	// Kept names the snapshot of what an Import replaced, if it changed a workspace
	// that was not new.
	Kept string `json:"kept,omitempty"`
}

// ErrConflict reports that a transfer did everything except its Conflicts. It comes with
// a complete Transferred.
var ErrConflict = transfer.ErrConflict

// Import copies the objects beneath s3://BUCKET/PREFIX that have changed into a
// workspace, and makes the workspace if there is none. It makes all its changes
// at once, and returns when the store has them; after any error but ErrConflict
// there are none. Where a file has changed too, the object wins.
//
// An object that is deleted before it is read is left out, and one with a Content-Encoding is
// not decoded. A prefix that contains the store is allowed only without Delete, and the store is
// skipped.
func Import(ctx context.Context, s *fs.Store, workspace, url string, opts TransferOptions) (Transferred, error) {
	if err := volume.CheckName("workspace", workspace); err != nil {
		return Transferred{}, err
	}
	result, err := transfer.Import(ctx, inner(s), workspace, url, transfer.Options(opts))
	return Transferred(result), err
}

// Export copies the files of spec that have changed, as of one point in time, to
// objects beneath s3://BUCKET/PREFIX. Each object is replaced whole, and one that
// someone else has changed is left alone. After an error, the result has what
// was done until then.
func Export(ctx context.Context, s *fs.Store, spec, url string, opts TransferOptions) (Transferred, error) {
	parsed, err := volume.ParseSpec(spec)
	if err != nil {
		return Transferred{}, err
	}
	result, err := transfer.Export(ctx, inner(s), parsed, url, transfer.Options(opts))
	return Transferred(result), err
}
