// Package mcp gives a model tools for sandboxes, by the Model Context Protocol.
//
// The tools call the REST API through package client, on stdio and in the daemon alike, so that its
// keys, policy, audit log and forwarding apply to them. They keep nothing from one call to the next.
package mcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/sync/semaphore"

	"wsfs/client"
	"wsfs/internal/base/version"
)

const (
	// maxCalls bounds the tool calls that one server has under way.
	maxCalls = 256

	// progressEvery is how often a long call shows a host that it is alive, if the host asks for that.
	progressEvery = 10 * time.Second
)

// Caller is whom the tools act for.
type Caller struct {
	Client *client.Client
	// Sandbox, if set, is the only one that the tools can reach. They then have no argument that
	// names a sandbox, a workspace or a checkpoint.
	Sandbox string
}

func (c Caller) confined() bool { return c.Sandbox != "" }

// Serve speaks the protocol on a pair of streams, until in or ctx ends. Calls under way are then cancelled.
func Serve(ctx context.Context, caller Caller, in io.ReadCloser, out io.Writer) error {
	err := newServer(caller.confined()).Run(withCaller(ctx, caller), &sdk.IOTransport{Reader: in, Writer: keptOpen{out}})
	if ctx.Err() != nil || errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

type keptOpen struct{ io.Writer }

func (keptOpen) Close() error { return nil }

// Handler speaks the protocol over HTTP, without sessions.
type Handler struct{ http http.Handler }

// NewHandler returns a Handler, which prepares its tools at the first request.
func NewHandler() Handler {
	servers := map[bool]func() *sdk.Server{}
	for _, confined := range []bool{false, true} {
		servers[confined] = sync.OnceValue(func() *sdk.Server { return newServer(confined) })
	}
	serverFor := func(r *http.Request) *sdk.Server { return servers[originOf(r.Context()).confined()]() }
	// The SDK's own check of the Host would refuse a proxy on the same machine, even with a key.
	return Handler{sdk.NewStreamableHTTPHandler(serverFor, &sdk.StreamableHTTPOptions{Stateless: true, DisableLocalhostProtection: true})}
}

// Serve answers a request that has been authenticated, and is known not to come from a stranger's web
// page. Hanging up cancels the call.
func (h Handler) Serve(w http.ResponseWriter, r *http.Request, caller Caller) {
	h.http.ServeHTTP(w, r.WithContext(withCaller(r.Context(), caller)))
}

// origin is where a message came from. The SDK hands on the values of a context, but not always its end.
type origin struct {
	Caller
	connected context.Context
}

type originKey struct{}

func withCaller(ctx context.Context, caller Caller) context.Context {
	return context.WithValue(ctx, originKey{}, origin{caller, ctx})
}

func originOf(ctx context.Context) origin { return ctx.Value(originKey{}).(origin) }

const (
	aboutSandboxes = "A sandbox is a Linux virtual machine, apart from the user's own computer. Keep your work in its workspace, " +
		"which is /workspace unless list says otherwise: only the files there have snapshots, diffs and undo. " +
		"A sandbox that pauses loses nothing, and the next call wakes it."
	instructions = aboutSandboxes + " Begin with create, or with list to find one that exists. " +
		"To try several approaches, fork the sandbox for each, and merge the best one back."
	confinedInstructions = aboutSandboxes + " You have one sandbox, which exists already, and every tool acts on it."
)

func newServer(confined bool) *sdk.Server {
	opts := &sdk.ServerOptions{Instructions: instructions, Capabilities: &sdk.ServerCapabilities{Tools: &sdk.ToolCapabilities{}}}
	if confined {
		opts.Instructions = confinedInstructions
	}
	server := sdk.NewServer(&sdk.Implementation{Name: "snapd", Version: version.Of("snapd", nil).Version}, opts)
	server.AddReceivingMiddleware(supervise)
	box := toolbox{server, confined}
	box.addSandboxTools()
	box.addJobTools()
	box.addFileTools()
	box.addHistoryTools()
	return server
}

// supervise bounds the tool calls, reports their progress, and cancels them when their caller has gone.
func supervise(next sdk.MethodHandler) sdk.MethodHandler {
	slots := semaphore.NewWeighted(maxCalls)
	return func(ctx context.Context, method string, request sdk.Request) (result sdk.Result, err error) {
		call, ok := request.(*sdk.CallToolRequest)
		if !ok {
			return next(ctx, method, request)
		} else if !slots.TryAcquire(1) {
			return failure(fmt.Sprintf("%d calls are under way. Try again when some have ended.", maxCalls)), nil
		}
		defer slots.Release(1)
		defer func() { // net/http would, but the SDK runs this in a goroutine of its own
			if fault := recover(); fault != nil {
				result, err = failure(fmt.Sprintf("snapd has a fault: %v. Tell the user.", fault)), nil
			}
		}()
		var reporting sync.WaitGroup
		defer reporting.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(originOf(ctx).connected, cancel)()
		if token := call.Params.GetProgressToken(); token != nil {
			reporting.Go(func() { reportProgress(ctx, call.Session, token) })
		}
		result, err = next(ctx, method, request)
		if refused, ok := result.(*sdk.CallToolResult); ok && refused != nil && refused.GetError() != nil { // by the SDK
			result = failure(refused.GetError().Error() + "\nCall the tool again, with the arguments that its schema has.")
		}
		return result, err
	}
}

func reportProgress(ctx context.Context, session *sdk.ServerSession, token any) {
	for start, ticks := time.Now(), time.Tick(progressEvery); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			// A caller that has gone cancels ctx.
			_ = session.NotifyProgress(ctx, &sdk.ProgressNotificationParams{ProgressToken: token, Progress: time.Since(start).Seconds()})
		}
	}
}
