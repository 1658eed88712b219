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

// maxFault bounds how much of an error reply is read.
const maxFault = 16 << 10

type object = map[string]any

// api is the SDK's client for one Firecracker process. The SDK's Machine type is not used: it ties
// the process to a context, allows each call only half a second, and cannot restore in a jail.
type api struct {
	*ops.Client
	transport runtime.ClientTransport
}

// newAPI returns a client that makes each call on a new connection, with no time-out except its
// context's.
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

// put makes a request that the SDK does not support.
func (a *api) put(ctx context.Context, path string, body any) error {
	_, err := a.transport.Submit(&runtime.ClientOperation{
		Method: http.MethodPut, PathPattern: path, Context: ctx,
		Params: runtime.ClientRequestWriterFunc(func(r runtime.ClientRequest, _ strfmt.Registry) error { return r.SetBodyParam(body) }),
		Reader: runtime.ClientResponseReaderFunc(func(runtime.ClientResponse, runtime.Consumer) (any, error) { return nil, nil }),
	})
	return err
}

// errRefused marks an error reply from Firecracker, as opposed to a failure to reach it.
var errRefused = errors.New("refused")

// explainer reports a failure with Firecracker's own message, where the SDK would print its
// structs.
type explainer struct{ runtime.ClientTransport }

func (e explainer) Submit(op *runtime.ClientOperation) (any, error) {
	success := op.Reader
	op.Reader = runtime.ClientResponseReaderFunc(func(reply runtime.ClientResponse, decoder runtime.Consumer) (any, error) {
		if reply.Code()/100 == 2 {
			return success.ReadResponse(reply, decoder)
		}
		fault := models.Error{FaultMessage: reply.Message()}
		_ = decoder.Consume(io.LimitReader(reply.Body(), maxFault), &fault) // on failure, the HTTP status is used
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
