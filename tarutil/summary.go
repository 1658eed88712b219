package tarutil

import (
	"encoding/json"
	"unicode/utf8"
)

// Summary describes a whole archive, once it has been written or validated.
type Summary struct {
	// SHA256 and ArchiveBytes cover the archive as stored, after compression.
	SHA256       string      `json:"sha256"`
	ArchiveBytes int64       `json:"archive_bytes"`
	Compression  Compression `json:"compression"`

	// Members is the number of entries, which the next six break down by type.
	Members   int64 `json:"members"`
	Files     int64 `json:"files"`
	Dirs      int64 `json:"dirs"`
	Symlinks  int64 `json:"symlinks"`
	HardLinks int64 `json:"hard_links"`
	FIFOs     int64 `json:"fifos"`
	Whiteouts int64 `json:"whiteouts,omitempty"`
	// Bytes is the data of all files, without holes.
	Bytes int64 `json:"bytes"`

	// Excluded is what Exclude, Skip or StripComponents removed on request. An excluded directory
	// is listed once, but everything in it is counted. Bytes adds up the file size for each name,
	// holes included.
	Excluded Report `json:"excluded,omitzero"`
	// LeftOut is what could not be carried over, such as sockets.
	LeftOut Report `json:"left_out,omitzero"`
	// Changed is what was carried over, but not exactly.
	Changed Report `json:"changed,omitzero"`
	// Unmatched lists the patterns of Exclude and the paths of Skip that matched nothing in the
	// tree. Each is in the Path of a Note.
	Unmatched Report `json:"unmatched,omitzero"`
}

// Report counts all its entries, and lists the first 100.
type Report struct {
	Count int64  `json:"count"`
	Bytes int64  `json:"bytes"`
	First []Note `json:"first,omitempty"`
}

// Note says why a path is in a Report. Path is raw; Reason is safe to print.
type Note struct {
	Path   string `json:"path"`
	Reason string `json:"reason"`
}

// noteJSON adds the bytes of a path that is not UTF-8, which JSON alters.
type noteJSON struct {
	Path   string `json:"path"`
	Raw    []byte `json:"path_base64,omitempty"`
	Reason string `json:"reason"`
}

// MarshalJSON adds "path_base64" if Path is not UTF-8.
func (n Note) MarshalJSON() ([]byte, error) {
	out := noteJSON{Path: n.Path, Reason: n.Reason}
	if !utf8.ValidString(n.Path) {
		out.Raw = []byte(n.Path)
	}
	return json.Marshal(out)
}

// UnmarshalJSON is the inverse of MarshalJSON.
func (n *Note) UnmarshalJSON(data []byte) error {
	var in noteJSON
	err := json.Unmarshal(data, &in)
	*n = Note{in.Path, in.Reason}
	if in.Raw != nil {
		n.Path = string(in.Raw)
	}
	return err
}

const maxNotes = 100

func (r *Report) count(bytes int64) {
	r.Count++
	r.Bytes += min(bytes, maxInt64-r.Bytes)
}

func (r *Report) add(path string, bytes int64, reason string) {
	r.count(bytes)
	if len(r.First) < maxNotes {
		r.First = append(r.First, Note{Path: path, Reason: reason})
	}
}

func (s *Summary) count(t Type, data int64) {
	s.Members++
	s.Bytes += data
	switch t {
	case File:
		s.Files++
	case Dir:
		s.Dirs++
	case Symlink:
		s.Symlinks++
	case HardLink:
		s.HardLinks++
	case FIFO:
		s.FIFOs++
	case Whiteout:
		s.Whiteouts++
	}
}
