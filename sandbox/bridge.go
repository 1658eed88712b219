package sandbox

import (
	"context"

	"wsfs/client"
	"wsfs/internal/owner"
)

// bridge is a workspace that lives on the guest's own disk.
type bridge struct{ relayed }

var errNoBridge = failure(client.CodeIncompatible, "this snapd has no bridge mode")

func newBridge(v *vm, at site) *bridge { return &bridge{relayed{v: v, at: at}} }

func (b *bridge) attach(context.Context, *savedMount) error   { return errNoBridge }
func (b *bridge) catchUp(context.Context) error               { return errNoBridge }
func (b *bridge) detach(context.Context) (*savedMount, error) { return nil, errNoBridge }
func (b *bridge) finish(context.Context) error                { return errNoBridge }

func (b *bridge) aroundCommand(context.Context, owner.Op, func() error) error { return errNoBridge }
