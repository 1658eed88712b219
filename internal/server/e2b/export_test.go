package e2b

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
)

// These are for fuzzing.
var (
	ReadMessage = readMessage
	ParseRange  = parseRange
)

// These routes show what every handler can rely on.
func init() {
	routes = append(routes, []route{
		{pattern: "POST /test/unary", action: "test", scope: guest, style: connectUnary, trafficToken: true, serve: func(c *call) error {
			return errcode.Errorf(errcode.NoFile, "no such file")
		}},
		{pattern: "POST /test/stream", action: "test", scope: guest, style: connectStream, body: slowUpload, serve: runScripts},
		{pattern: "/test/signed", action: "test", scope: guest, body: upload, signed: true, serve: func(c *call) error {
			data, err := io.ReadAll(c.upload)
			if err != nil {
				return err
			}
			return c.send(http.StatusOK, c.box.ID+" "+string(data))
		}},
		{pattern: "GET /test/page", action: "test", serve: func(c *call) error {
			query := c.r.URL.Query()
			return sendPage(c, strings.Split(query.Get("items"), ""), strings.Clone, query.Has("down"))
		}},
		{pattern: "POST /test/things/{thing}", action: "test", serve: func(c *call) error {
			token, err := c.token(c.r.PathValue("thing"), "test")
			return errors.Join(err, c.send(http.StatusOK, token))
		}},
		{pattern: "GET /test/things/{thing}", action: "test", serve: (*call).sendNoContent, token: func(r *http.Request) (_, _, _ string) {
			return r.PathValue("thing"), "test", r.URL.Query().Get("token")
		}},
	}...)
}

// runScripts reads scripts to the end of the request, and then streams their output.
func runScripts(c *call) error {
	var scripts []string
	for {
		var script string
		if err := readMessage(c.upload, &script); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		scripts = append(scripts, script)
	}
	return c.manager.Jobs(c.box.Name).Exec(c.ctx, model.Command{Script: strings.Join(scripts, ";"), Timeout: model.NoTimeout}, func(e model.Event) error {
		if len(e.Data) == 0 {
			return nil
		}
		return c.sendMessage(string(bytes.TrimSpace(e.Data)))
	})
}
