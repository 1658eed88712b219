package e2b

import (
	"cmp"
	"encoding/json"
	"io"
	"io/fs"
	"net/http"
	"time"

	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

const filesService = "POST /filesystem.Filesystem/"

var filesRoutes = []route{
	{pattern: filesService + "Stat", action: "stat-file", scope: guest, style: connectUnary, serve: statFile},
	{pattern: filesService + "MakeDir", action: "make-directory", scope: guest, style: connectUnary, serve: makeDirectory},
	{pattern: filesService + "Move", action: "move-file", scope: guest, style: connectUnary, serve: moveFile},
	{pattern: filesService + "Remove", action: "remove-file", scope: guest, style: connectUnary, serve: removeFile},
	{pattern: filesService + "ListDir", action: "list-directory", scope: guest, style: connectUnary, serve: listDirectory},
}

type entryInfo struct {
	Name          string            `json:"name"`
	Type          string            `json:"type,omitempty"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	IsSymlink     bool              `json:"isSymlink,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

var (
	// E2B has no word for the other types.
	entryTypes = map[model.FileType]string{
		model.TypeFile: "FILE_TYPE_FILE", model.TypeDirectory: "FILE_TYPE_DIRECTORY", model.TypeSymlink: "FILE_TYPE_SYMLINK",
	}
	typeModes = map[model.FileType]fs.FileMode{
		model.TypeDirectory: fs.ModeDir, model.TypeSymlink: fs.ModeSymlink, model.TypeFIFO: fs.ModeNamedPipe,
		model.TypeSocket: fs.ModeSocket, model.TypeDevice: fs.ModeDevice,
	}
	specialModes = map[uint32]fs.FileMode{0o4000: fs.ModeSetuid, 0o2000: fs.ModeSetgid, 0o1000: fs.ModeSticky}
)

// entryInfoOf gives a link the type and the mode of its target, if it has one.
func entryInfoOf(e model.FileEntry) entryInfo {
	mode := typeModes[e.Type] | fs.FileMode(e.Mode).Perm()
	for bit, special := range specialModes {
		if e.Mode&bit != 0 {
			mode |= special
		}
	}
	info := entryInfo{
		Name: e.Name, Type: entryTypes[e.Type], Path: e.Path, Size: e.Size, Mode: uint32(mode.Perm()), Permissions: mode.String(),
		Owner: e.Owner, Group: e.Group, ModifiedTime: e.ModTime, Metadata: e.Metadata,
		SymlinkTarget: e.Target, IsSymlink: e.Type == model.TypeSymlink,
	}
	if e.TargetType != model.TypeMissing {
		info.Type, info.Mode = cmp.Or(entryTypes[e.TargetType], info.Type), uint32(fs.FileMode(e.TargetMode).Perm())
	}
	return info
}

// filesFor returns the sandbox's files for a call about a path.
func (c *call) filesFor(user, name string) sandbox.RootFiles {
	c.entry.Target = name
	return c.manager.Files(c.box.Name, user).AsRoot()
}

// decodeForFiles decodes the request of a unary call, in which name points to the path.
func (c *call) decodeForFiles(into any, name *string) (sandbox.RootFiles, error) {
	user, err := c.user()
	err = cmp.Or(err, c.decode(into))
	return c.filesFor(user, *name), err
}

type pathRequest struct {
	Path string `json:"path"`
}

// orHome is the path for a call that changes nothing. The others refuse an empty one.
func (p pathRequest) orHome() string { return cmp.Or(p.Path, "~") }

func (c *call) sendEntry(e model.FileEntry, err error) error {
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, object{"entry": entryInfoOf(e)})
}

func statFile(c *call) error {
	var in pathRequest
	files, err := c.decodeForFiles(&in, &in.Path)
	if err != nil {
		return err
	}
	return c.sendEntry(files.Stat(c.ctx, in.orHome()))
}

func makeDirectory(c *call) error {
	var in pathRequest
	files, err := c.decodeForFiles(&in, &in.Path)
	if err != nil {
		return err
	}
	return c.sendEntry(files.Mkdir(c.ctx, in.Path))
}

func moveFile(c *call) error {
	var in struct {
		Source      string `json:"source"`
		Destination string `json:"destination"`
	}
	files, err := c.decodeForFiles(&in, &in.Source)
	if err != nil {
		return err
	}
	c.entry.Target += " -> " + in.Destination
	return c.sendEntry(files.Move(c.ctx, in.Source, in.Destination))
}

func removeFile(c *call) error {
	var in pathRequest
	files, err := c.decodeForFiles(&in, &in.Path)
	if err != nil {
		return err
	}
	return c.sendEmpty(files.Remove(c.ctx, in.Path))
}

func listDirectory(c *call) error {
	var in struct {
		pathRequest
		Depth uint32 `json:"depth"`
	}
	files, err := c.decodeForFiles(&in, &in.Path)
	if err != nil {
		return err
	}
	return c.sendList("entries", func(add func(any) error) error {
		return files.Walk(c.ctx, in.orHome(), int64(max(1, in.Depth)), func(e model.FileEntry) error { return add(entryInfoOf(e)) })
	})
}

// sendList ends a unary call whose result has one field, a list. It sends each item as it comes, so that a
// list of any length takes no memory.
func (c *call) sendList(field string, produce func(add func(item any) error) error) error {
	c.w.Header().Set("Content-Type", "application/json")
	before := `{"` + field + `":[`
	err := produce(func(item any) error {
		text, err := json.Marshal(item)
		if err == nil {
			_, err = c.w.Write(append([]byte(before), text...))
		}
		before = ","
		return err
	})
	if err != nil {
		return err
	} else if !c.w.begun {
		return c.send(http.StatusOK, object{field: []any{}})
	}
	_, err = io.WriteString(c.w, "]}")
	return err
}
