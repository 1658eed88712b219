package e2b

import (
	"context"
	"errors"
	"net/http"
	"path"
	"strings"

	"wsfs/fs"
	"wsfs/internal/base/errcode"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/vfs"
	"wsfs/sandbox/model"
	"wsfs/snapshot"
)

// A volume is a named workspace. Its ID is NAME.HEAD-ID, so that a token is of no use for a later
// workspace of the same name.

// forVolume is the purpose of a token for a volume's contents.
const forVolume = "e2b volume"

var volumeRoutes = []route{
	{pattern: "POST /volumes", action: "create-volume", serve: createVolume},
	{pattern: "GET /volumes", action: "list-volumes", serve: listVolumes},
	{pattern: "GET /volumes/{volume}", action: "get-volume", serve: getVolume},
	{pattern: "DELETE /volumes/{volume}", action: "delete-volume", serve: deleteVolume},
}

type volumeInfo struct {
	ID    string `json:"volumeID"`
	Name  string `json:"name"`
	Token string `json:"token,omitempty"`
}

func volumeOf(h *volume.Head) volumeInfo {
	return volumeInfo{ID: h.Name + "." + h.ID.String(), Name: h.Name}
}

// findVolume returns the volume that the request's path names.
func (c *call) findVolume() (volumeInfo, error) {
	id := c.r.PathValue("volume")
	if name := id[:max(0, strings.LastIndex(id, "."))]; volume.CheckName("workspace", name) == nil {
		c.entry.Workspace = name
		if h, err := c.store.LiveHead(c.ctx, name); err == nil && volumeOf(h).ID == id {
			return volumeOf(h), nil
		} else if err != nil && !errors.Is(err, volume.ErrNotFound) {
			return volumeInfo{}, err
		}
	}
	return volumeInfo{}, errcode.Errorf(errcode.NotFound, "no volume has the ID %.150q", id)
}

func (c *call) sendVolume(status int, v volumeInfo) (err error) {
	if v.Token, err = c.token(v.ID, forVolume); err != nil {
		return err
	}
	return c.send(status, v)
}

func createVolume(c *call) error {
	var in struct {
		Name string `json:"name"`
	}
	if err := c.decode(&in); err != nil {
		return err
	} else if err := volume.CheckName("volume", in.Name); err != nil {
		return err
	}
	c.entry.Workspace = in.Name
	exists := errcode.Errorf(errcode.Exists, "the volume or workspace %s exists", in.Name)
	if _, err := c.store.LiveHead(c.ctx, in.Name); err == nil {
		return exists // and its holder keeps its lease
	} else if !errors.Is(err, volume.ErrNotFound) {
		return err
	}
	files, err := vfs.Open(c.ctx, c.store, in.Name, vfs.Options{Options: volume.Options{Create: true, Purpose: "create"}})
	if err != nil {
		return err
	}
	created := files.Writer().Created()
	if err := files.Close(context.WithoutCancel(c.ctx)); err != nil {
		return err
	} else if !created {
		return exists
	}
	h, err := c.store.LiveHead(c.ctx, in.Name)
	if err != nil {
		return err
	}
	return c.sendVolume(http.StatusCreated, volumeOf(h))
}

func listVolumes(c *call) error {
	heads, err := c.store.Heads(c.ctx, nil)
	if err != nil {
		return err
	}
	all := []volumeInfo{}
	for _, h := range heads {
		if h.State == volume.Live && !volume.IsInternal(h.Name) {
			all = append(all, volumeOf(h))
		}
	}
	return c.send(http.StatusOK, all)
}

func getVolume(c *call) error {
	v, err := c.findVolume()
	if err != nil {
		return err
	}
	return c.sendVolume(http.StatusOK, v)
}

func deleteVolume(c *call) error {
	v, err := c.findVolume()
	if err == nil {
		err = snapshot.Remove(c.ctx, (*fs.Store)(c.store), v.Name)
	}
	if err != nil {
		return err
	}
	return c.sendNoContent()
}

type volumeMount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

// useVolumes makes a volume the workspace of a spec that templateStore.use has completed.
func (c *call) useVolumes(spec *model.Spec, mounts []volumeMount) error {
	if len(mounts) == 0 {
		return nil
	} else if len(mounts) > 1 {
		return errcode.Errorf(errcode.Invalid, "volumeMounts: %.100q cannot be mounted too: a sandbox takes one volume, which becomes its workspace; "+
			"use directories of one volume", mounts[1].Name)
	}
	name, at := mounts[0].Name, path.Clean(mounts[0].Path)
	if err := volume.CheckName("volume", name); err != nil {
		return err
	} else if _, err := c.store.LiveHead(c.ctx, name); errors.Is(err, volume.ErrNotFound) {
		return errcode.Errorf(errcode.Invalid, "volumeMounts: there is no volume %s", name)
	} else if err != nil {
		return err
	}
	spec.Workspace, c.entry.Workspace = name, name
	if spec.From == "" {
		spec.WorkspacePath, spec.WorkDir = at, home
		return nil
	}
	checkpoint, err := c.manager.Checkpoints().Get(c.ctx, spec.From)
	if err == nil && at != checkpoint.WorkspacePath {
		err = errcode.Errorf(errcode.Invalid, "volumeMounts: a volume becomes the sandbox's workspace, which this template has at %q; "+
			"mount it there, or give an image as the template", checkpoint.WorkspacePath)
	}
	return err
}

// volumeMountsOf is the reverse of useVolumes.
func volumeMountsOf(box model.Sandbox) []volumeMount {
	if volume.CheckName("volume", box.Workspace) != nil {
		return []volumeMount{}
	}
	return []volumeMount{{box.Workspace, box.WorkspacePath}}
}
