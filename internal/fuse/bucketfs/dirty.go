package bucketfs

import (
	"crypto/rand"
	"os"
)

// markDirty records that a node has new content to upload. Call it before the spool file
// changes. written is false if the change is only that of an open; see spoolRecord.Written.
func (t *nodeTable) markDirty(n *node, written bool) {
	f := n.spool
	if !f.Dirty && n.parent != nil {
		f.Dirty, t.local[n] = true, true
		n.content = lastContentID.Add(1)
		t.writeURLFile(n)
		t.log.nodeChanged(n)
	}
	written = f.Dirty && (written || f.Written)
	if written != f.Written || f.Token != "" {
		f.Written, f.Token = written, ""
		t.log.nodeChanged(n)
	}
}

// markChanged records that a file's bytes from an offset on are about to change.
func (t *nodeTable) markChanged(n *node, from int64) {
	if f := n.spool; from < f.Stored {
		f.Stored, f.Rewritten = from, f.Dirty
		t.log.nodeChanged(n)
	}
}

// uploadToken returns the token for an upload of a dirty node.
func (t *nodeTable) uploadToken(n *node) string {
	f := n.spool
	if f.Token == "" {
		f.Token = rand.Text()
		excess := max(len(f.Unconfirmed)+1-maxUnconfirmed, 0)
		f.Unconfirmed = append(f.Unconfirmed[excess:], f.Token)
		t.log.nodeChanged(n)
	}
	return f.Token
}

// markClean records that a node's spool file has nothing to upload.
func (t *nodeTable) markClean(n *node) {
	n.spool.pendingUpload, n.spool.Stored = pendingUpload{}, n.Size
	t.log.nodeChanged(n)
	delete(t.local, n)
	t.reports.solved(n.spool.File)
	_ = os.Remove(n.spool.file.Name() + urlSuffix) // tried again when the spool file goes
}

// writeURLFile writes the URL of a dirty node's object beside its spool file.
func (t *nodeTable) writeURLFile(n *node) {
	if key, err := t.keyOf(n); err == nil {
		_ = os.WriteFile(n.spool.file.Name()+urlSuffix, []byte(urlFile{t.bucket.url(key), n.spool.Base}.String()), 0o600) // serving does not need it
	}
}
