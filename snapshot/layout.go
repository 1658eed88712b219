package snapshot

import (
	"strings"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/storage/pack"
)

// The folders of a namespace, as docs/formats.md lists them.
const (
	headsFolder     = "heads"
	packsFolder     = "packs"
	collectorFolder = "gc"
)

// recordFolders has the other folders, each with the depth of its keys.
var recordFolders = map[string]int{
	"sandboxes": 1, "checkpoints": 1, "images": 1, "secrets": 1, "due": 1, "ids": 1, "used": 1, "events": 1, "pins": 1, "uploads": 1, collectorFolder: 1, "transfers": 2, "csi": 2,
	"stash": 1, "e2b": 2,
}

// folderOf returns the folder of an object that these programs have written, given its path
// within a namespace. For any other object it returns "".
func folderOf(path string) string {
	folder, name, inFolder := strings.Cut(path, "/")
	depth := strings.Count(path, "/")
	_, isPack := pack.ParseID(name)
	switch {
	case !inFolder && objstore.IsProbe(path):
		return "probes"
	case name == "" || strings.HasSuffix(name, "/"):
		return ""
	case folder == packsFolder && (isPack || name == pack.ForwardingName), folder == headsFolder && depth == 1, recordFolders[folder] == depth:
		return folder
	}
	return ""
}
