package sandbox

import "context"

type network struct{}

// startNetwork serves a guest that has booted or been restored, until v.life
// ends. None of its jobs runs yet.
func (v *vm) startNetwork(context.Context) error { return nil }
