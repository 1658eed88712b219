package e2b

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
)

var watchRoutes = []route{
	{pattern: filesService + "WatchDir", action: "watch-directory", scope: guest, style: connectStream, serve: watchDirectory},
	{pattern: filesService + "CreateWatcher", action: "start-watch", scope: guest, style: connectUnary, serve: startWatch},
	{pattern: filesService + "GetWatcherEvents", action: "poll-watch", scope: guest, style: connectUnary, serve: pollWatch},
	{pattern: filesService + "RemoveWatcher", action: "stop-watch", scope: guest, style: connectUnary, serve: stopWatch},
}

type watchRequest struct {
	pathRequest
	Recursive    bool `json:"recursive"`
	IncludeEntry bool `json:"includeEntry"`
	// AllowNetworkMounts always holds, since the home directory is one.
	AllowNetworkMounts bool `json:"allowNetworkMounts"`
}

func (w watchRequest) options() model.DirWatchOptions {
	return model.DirWatchOptions{Recursive: w.Recursive, Entries: w.IncludeEntry}
}

func fileEventOf(e model.DirEvent) object {
	event := object{"name": e.Name, "type": "EVENT_TYPE_" + strings.ToUpper(e.Kind)}
	if e.Entry != nil {
		event["entry"] = entryInfoOf(*e.Entry)
	}
	return event
}

func watchDirectory(c *call) error {
	var in watchRequest
	user, err := c.user()
	if err := cmp.Or(err, c.readRequest(&in)); err != nil {
		return err
	}
	files := c.filesFor(user, in.Path)
	return c.untilTimeout(func(ctx context.Context) error {
		return c.keepAlive(object{"keepalive": object{}}, func(send func(any) error) error {
			ready := func() error { return send(object{"start": object{}}) }
			return files.Watch(ctx, in.orHome(), in.options(), ready, func(e model.DirEvent) error { return send(object{"filesystem": fileEventOf(e)}) })
		})
	})
}

func startWatch(c *call) error {
	var in watchRequest
	files, err := c.decodeForFiles(&in, &in.Path)
	if err != nil {
		return err
	}
	id, err := files.StartWatch(c.ctx, in.orHome(), in.options())
	if err != nil {
		return err
	}
	return c.send(http.StatusOK, object{"watcherId": id})
}

// namedWatch decodes a request that has only a watch's ID.
func (c *call) namedWatch() (_ sandbox.RootFiles, id string, _ error) {
	const maxID = 64
	var in struct {
		ID string `json:"watcherId"`
	}
	files, err := c.decodeForFiles(&in, &in.ID)
	if err == nil && len(in.ID) > maxID {
		err = errcode.Errorf(errcode.Invalid, "watcherId is not one that CreateWatcher gave")
	}
	return files, in.ID, err
}

func pollWatch(c *call) error {
	files, id, err := c.namedWatch()
	if err != nil {
		return err
	}
	return c.sendList("events", func(add func(any) error) error {
		return files.PollWatch(c.ctx, id, func(e model.DirEvent) error { return add(fileEventOf(e)) })
	})
}

func stopWatch(c *call) error {
	files, id, err := c.namedWatch()
	if err != nil {
		return err
	}
	return c.sendEmpty(files.StopWatch(c.ctx, id))
}
