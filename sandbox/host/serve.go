package host

import (
	"errors"
	"log/slog"

	"wsfs/sandbox/vmm"
)

// ServeFiles implements vmm.Host.
func (h *Host) ServeFiles(string, *slog.Logger) (vmm.FileServer, error) { return noServer{}, nil }

type noServer struct{ vmm.FileServer }

func (noServer) Unavailable() error { return errors.New("it cannot serve files") }
func (noServer) Close()             {}
