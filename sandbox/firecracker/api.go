package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	ops "github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"github.com/go-openapi/runtime"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"
)

// maxFault bounds what is read of a refusal.
const maxFault = 16 << 10

type object = map[string]any

// api is the SDK's client of one Firecracker. The SDK's Machine is not used: it
// ties the process to a context, gives each call half a second, and cannot
// restore in a jail.
type api struct {
	*ops.Client
	transport runtime.ClientTransport
}

// newAPI makes each call on a connection of its own, bounded by its context alone.
func newAPI(dial func(context.Context) (net.Conn, error)) *api {
	t := openapi.New("localhost", "/", []string{"http"})
	t.Debug = false // the default comes from the variable DEBUG
	t.Transport = &http.Transport{
		DialContext:        func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		DisableKeepAlives:  true,
		DisableCompression: true,
	}
	return &api{ops.New(explainer{t}, strfmt.Default), explainer{t}}
}

// put makes a request that is newer than the SDK.
func (a *api) put(ctx context.Context, path string, body any) error {
	_, err := a.transport.Submit(&runtime.ClientOperation{
		Method: http.MethodPut, PathPattern: path, Context: ctx,
		Params: runtime.ClientRequestWriterFunc(func(r runtime.ClientRequest, _ strfmt.Registry) error { return r.SetBodyParam(body) }),
		Reader: runtime.ClientResponseReaderFunc(func(runtime.ClientResponse, runtime.Consumer) (any, error) { return nil, nil }),
	})
	return err
}

// errRefused marks Firecracker's own answer that a request has failed.
var errRefused = errors.New("refused")

// explainer words a failure in Firecracker's terms, where the SDK prints its structs.
type explainer struct{ runtime.ClientTransport }

func (e explainer) Submit(op *runtime.ClientOperation) (any, error) {
	success := op.Reader
	op.Reader = runtime.ClientResponseReaderFunc(func(reply runtime.ClientResponse, decoder runtime.Consumer) (any, error) {
		if reply.Code()/100 == 2 {
			return success.ReadResponse(reply, decoder)
		}
		fault := models.Error{FaultMessage: reply.Message()}
		_ = decoder.Consume(io.LimitReader(reply.Body(), maxFault), &fault) // else the status must do
		return nil, fmt.Errorf("%w: %q", errRefused, fault.FaultMessage)
	})
	result, err := e.ClientTransport.Submit(op)
	if err != nil && op.Context.Err() != nil {
		err = context.Cause(op.Context)
	}
	if err != nil {
		return nil, fmt.Errorf("%s %s to Firecracker: %w", op.Method, op.PathPattern, err)
	}
	return result, nil
}
