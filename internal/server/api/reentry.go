package api

import (
	"context"
	"io"
	"net/http"
	"runtime/debug"
	"time"
)

// reentry is a transport that hands requests to this daemon's own front door, as if the sender of
// another request had made them. It needs no address at which the daemon can reach itself.
type reentry struct {
	door   *frontDoor
	sender *http.Request
}

func (t reentry) RoundTrip(out *http.Request) (*http.Response, error) {
	ctx, hangUp := context.WithCancel(out.Context())
	r := out.Clone(ctx)
	r.Host, r.RemoteAddr, r.TLS, r.RequestURI = t.sender.Host, t.sender.RemoteAddr, t.sender.TLS, r.URL.RequestURI()
	r.Header.Set("Authorization", t.sender.Header.Get("Authorization"))
	if r.Body == nil {
		r.Body = http.NoBody
	} else if r.ContentLength == 0 {
		r.ContentLength = -1 // as a server says "unknown"
	}
	body, pipe := io.Pipe()
	w := &pipedReply{PipeWriter: pipe, header: http.Header{}, begun: make(chan *http.Response, 1)}
	context.AfterFunc(ctx, func() { pipe.CloseWithError(context.Cause(ctx)) })
	go func() {
		defer hangUp()
		defer func() {
			if fault := recover(); fault != nil {
				if fault != http.ErrAbortHandler { //nolint:errorlint // it is the very value
					t.door.Log.Error("a request panicked", "fault", fault, "stack", string(debug.Stack()))
				}
				w.WriteHeader(http.StatusInternalServerError)
				pipe.CloseWithError(io.ErrUnexpectedEOF)
			}
		}()
		t.door.ServeHTTP(w, r)
		w.WriteHeader(http.StatusOK)
		_ = pipe.Close() // never fails
	}()
	select {
	case reply := <-w.begun:
		reply.Request, reply.Body = out, pipedBody{body, hangUp}
		return reply, nil
	case <-out.Context().Done():
		return nil, context.Cause(out.Context())
	}
}

// pipedReply is the http.ResponseWriter of a reentry. It needs no deadlines, since both ends are ours.
type pipedReply struct {
	*io.PipeWriter
	header http.Header
	status int
	begun  chan *http.Response
}

func (w *pipedReply) Header() http.Header { return w.header }

func (w *pipedReply) WriteHeader(status int) {
	if w.status == 0 {
		w.status = status
		w.begun <- &http.Response{StatusCode: status, Status: http.StatusText(status), Header: w.header.Clone(), ContentLength: -1}
	}
}

func (w *pipedReply) Write(b []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	if len(b) == 0 {
		return 0, nil
	}
	return w.PipeWriter.Write(b)
}

func (w *pipedReply) Flush()                         { w.WriteHeader(http.StatusOK) }
func (*pipedReply) SetReadDeadline(time.Time) error  { return nil }
func (*pipedReply) SetWriteDeadline(time.Time) error { return nil }

// pipedBody ends its request when it is closed, as hanging up would.
type pipedBody struct {
	io.Reader
	hangUp func()
}

func (b pipedBody) Close() error {
	b.hangUp()
	return nil
}
