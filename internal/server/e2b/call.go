package e2b

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/base/errcode"
	"wsfs/sandbox"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

// stallLimit ends a download that the caller has stopped reading.
const stallLimit = 2 * time.Minute

// call is one request that has been let in. A handler replies through w, or returns an error.
type call struct {
	*Namespace
	route route
	key   policy.Caller
	ctx   context.Context
	r     *http.Request
	w     *reply
	entry *audit.Entry // a handler adds to it before it replies

	// box is the sandbox as it was when the call came, unless the route's scope is the namespace.
	box model.Sandbox

	body   []byte
	upload *uploadBody
}

// token returns one that stands for the call's API key. See Caller.token.
func (c *call) token(subject, purpose string) (string, error) {
	return Caller{c.key, c.Namespace}.token(subject, purpose)
}

func (c *call) run(id string) {
	var err error
	if c.route.body == small {
		c.body, err = c.host.ReadBody(c.w, c.r)
	} else {
		body, finish := c.host.Upload(c.w, c.r, c.route.body == slowUpload)
		defer finish()
		c.upload = &uploadBody{body: body}
	}
	answered := false
	if err == nil {
		answered, err = c.dispatch(id)
	}
	switch {
	case answered:
	case err != nil:
		c.fail(err)
	case c.route.style == connectStream:
		c.endStream(nil)
	}
}

// dispatch runs the handler, unless another daemon has answered the call.
func (c *call) dispatch(id string) (answered bool, err error) {
	if c.route.scope == namespace {
		return false, c.route.serve(c)
	}
	if port := c.r.Header.Get(portHeader); c.route.scope == guest && port != "" && !isOwnPort(port) {
		return false, badGateway(errcode.Errorf(errcode.Invalid, "the port is not open at this address; use the name that get_host returns"))
	}
	if c.box, err = c.find(id); err != nil {
		return false, c.asGone(id, err)
	}
	c.entry.Sandbox, c.entry.Labels = c.box.Name, c.box.Labels
	locate := func() error { return c.manager.Locate(c.ctx, c.box.Name) }
	switch c.route.scope {
	case preferHolder:
		f := c.forwardable()
		f.Optional = true
		if answered, err = c.host.AtHolder(f, locate); answered || err != nil {
			return answered, err
		}
		return false, c.route.serve(c)
	case guest:
		c.r.Header.Set(sandboxHeader, id) // the holder sees another Host, and need not search
		locate = func() error { return c.manager.Wake(c.ctx, c.box.Name) }
	}
	return c.atHolder(func() error {
		err := locate()
		if err == nil {
			err = c.route.serve(c)
		}
		return c.asGone(id, err)
	})
}

// find returns the sandbox with an ID.
func (c *call) find(id string) (model.Sandbox, error) {
	if id == "" {
		return model.Sandbox{}, errcode.Errorf(errcode.Invalid, "the request names no sandbox; send the header %s", sandboxHeader)
	}
	return c.manager.Find(c.ctx, id)
}

// atHolder runs do, which may find that another daemon holds the sandbox or workspace of the call.
// That daemon then answers the whole request, unless do has begun to read or to reply.
func (c *call) atHolder(do func() error) (answered bool, err error) {
	return c.host.AtHolder(c.forwardable(), func() error {
		err := do()
		_, elsewhere := errors.AsType[*model.HeldElsewhereError](err)
		if (elsewhere || errors.Is(err, sandbox.ErrDraining)) && (c.w.begun || c.upload != nil && c.upload.used.Load()) {
			return errcode.Opaque(err)
		}
		return err
	})
}

func (c *call) forwardable() Forwardable {
	return Forwardable{Request: c.r, Sandbox: c.box.Name, Body: c.body, Upload: c.route.body != small, Slow: c.route.body == slowUpload}
}

// decode reads a JSON body, which may be empty. It refuses a field that into lacks, so that none is ignored.
func (c *call) decode(into any) error { return decode(c.body, into) }

func decode(text []byte, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(into)
	if err == nil {
		if _, err = decoder.Token(); err == nil {
			err = errors.New("more follows its value")
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	} else if field, unknown := strings.CutPrefix(err.Error(), "json: unknown field "); unknown {
		return errcode.Errorf(errcode.Invalid, "snapd does not support the field %.200s", field)
	} else if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok && wrong.Field != "" {
		return errcode.Errorf(errcode.Invalid, "the field %.200q has the wrong type, or is out of range", wrong.Field)
	}
	return errcode.Errorf(errcode.Invalid, "the request's JSON cannot be read: %.200v", err.Error())
}

// send replies with JSON.
func (c *call) send(status int, body any) error {
	sendJSON(c.w, status, body)
	return nil
}

// sendNoContent replies with 204.
func (c *call) sendNoContent() error {
	c.w.WriteHeader(http.StatusNoContent)
	return nil
}

func sendJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(body) // the caller may have gone
}

// uploadBody notes whether a body has been touched.
type uploadBody struct {
	body io.Reader
	used atomic.Bool
}

func (u *uploadBody) Read(b []byte) (int, error) {
	u.used.Store(true)
	return u.body.Read(b)
}

// reply notes whether a reply has begun. One goroutine at a time may use it.
type reply struct {
	http.ResponseWriter
	begun bool
}

// Unwrap is for http.ResponseController.
func (w *reply) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *reply) WriteHeader(status int) {
	w.begun = true
	w.ResponseWriter.WriteHeader(status)
}

func (w *reply) Write(b []byte) (int, error) {
	w.begun = true
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(stallLimit))
	return w.ResponseWriter.Write(b)
}

// writeEvent sends part of a stream at once, and waits for as long as its reader stalls.
func (w *reply) writeEvent(contentType string, b []byte) error {
	if !w.begun {
		w.Header().Set("Content-Type", contentType)
		w.WriteHeader(http.StatusOK)
	}
	if _, err := w.ResponseWriter.Write(b); err != nil {
		return err
	}
	return http.NewResponseController(w).Flush()
}
