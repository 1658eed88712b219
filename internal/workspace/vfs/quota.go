package vfs

import (
	"errors"

	"wsfs/internal/storage/volume"
)

// entryCost is the bytes of quota that a name and its inode count for.
const entryCost = 1024

// errOverQuota lets an update tell the quota from other causes of ENOSPC. The update
// returns ENOSPC in its place.
var errOverQuota = errors.New("over the quota")

// inodeQuota keeps empty files from getting round a quota of bytes.
func inodeQuota(quota int64) int64 { return max(quota/entryCost, 1024) }

// exceeds reports whether a change grows a tree past a quota. Zero is none.
func exceeds(quota int64, before, after volume.Usage) bool {
	return quota > 0 && (after.Bytes > max(quota, before.Bytes) || after.Inodes > max(inodeQuota(quota), before.Inodes))
}

// charged returns the bytes that n counts for in the usage. They include what the count
// of inodes does not bound: further hard links, and a long target.
func (n *Inode) charged() int64 {
	bytes := n.Allocated()
	if n.Nlink > 1 && !n.IsDir() {
		bytes += int64(n.Nlink-1) * entryCost
	}
	if len(n.Target) > MaxName {
		bytes += int64(len(n.Target))
	}
	return bytes
}
