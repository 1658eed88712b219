package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"wsfs/internal/fuse/machinefs"
	"wsfs/sandbox/vmm"
)

// ServeFiles implements vmm.Host.
func (h *Host) ServeFiles(dir string, log *slog.Logger) (vmm.FileServer, error) {
	files, err := machinefs.Open(dir, h.opts.Agent, log)
	if err != nil {
		return nil, err
	}
	return &fileServer{h, files}, nil
}

// WholeFiles returns why VMs on this host cannot run on served files, and what to do about it, or nil.
func (h *Host) WholeFiles() error {
	h.serving.Do(func() { h.serving.userNamespace, h.serving.obstacle = h.probeServing() })
	return h.serving.obstacle
}

func (h *Host) probeServing() (userNamespace bool, _ error) {
	if h.opts.WholeFiles {
		return false, errors.New("--whole-files asks for that")
	}
	driver, ok := h.Driver.(vmm.ServedDriver)
	if !ok {
		return false, fmt.Errorf("the driver %s cannot run on served files", h.Platform().Driver)
	}
	h.serving.driver = driver
	if err := driver.CanServe(); err != nil {
		return false, err
	}
	if err := machinefs.Check(h.opts.Agent); err != nil {
		return false, err
	}
	return probeMemoryAccess(h.opts.Agent)
}

// fileServer is the vmm.FileServer of this machine.
type fileServer struct {
	host  *Host
	files *machinefs.Server
}

func (s *fileServer) Unavailable() error { return s.host.WholeFiles() }
func (s *fileServer) Close()             { s.files.Close() }

func (s *fileServer) Offer(name string, file vmm.File) func() { return s.files.Offer(name, file) }

func (s *fileServer) Boot(ctx context.Context, dir string, shape vmm.Shape, files vmm.Served) (vmm.Machine, error) {
	files.Memory = ""
	return s.start(shape, files, func(d vmm.Driver) (vmm.Machine, error) { return d.Boot(ctx, dir, shape) })
}

func (s *fileServer) Restore(ctx context.Context, dir string, shape vmm.Shape, saved vmm.Platform, files vmm.Served) (vmm.Machine, error) {
	if files.Memory == "" {
		return nil, errors.New("a VM cannot be restored without its memory")
	}
	return s.start(shape, files, func(d vmm.Driver) (vmm.Machine, error) { return d.Restore(ctx, dir, shape, saved) })
}

func (s *fileServer) start(shape vmm.Shape, files vmm.Served, run func(vmm.Driver) (vmm.Machine, error)) (vmm.Machine, error) {
	if err := s.Unavailable(); err != nil {
		return nil, fmt.Errorf("this host needs whole files: %w", err)
	}
	root, err := s.files.Root()
	if err != nil {
		return nil, fmt.Errorf("mount a VM's files: %w", err)
	}
	launch := vmm.Launch{Mount: root, UserNamespace: s.host.serving.userNamespace}
	if files.Memory != "" {
		launch.MappedBytes = memoryBytes(shape)
	}
	machine, err := run(s.host.serving.driver.On(files, launch))
	if err != nil || writtenMemory(machine) != "" {
		return machine, err
	}
	// A VM that could never be saved had better fail before it has done any work.
	memory, err := s.OpenRAM(machine, shape)
	if err != nil {
		machine.Kill()
		return nil, err
	}
	_ = memory.Close() // it was only read
	return machine, nil
}

func (s *fileServer) OpenRAM(machine vmm.Machine, shape vmm.Shape) (memory vmm.RAM, err error) {
	if path := writtenMemory(machine); path != "" {
		memory, err = openWrittenRAM(path, memoryBytes(shape))
	} else {
		memory, err = openRAM(machine.PID(), memoryBytes(shape), s.files.Read)
	}
	if err != nil {
		return nil, fmt.Errorf("open a VM's memory: %w", err)
	}
	return memory, nil
}

// writtenMemory returns the file to which a VM's Save writes all its memory, or "".
func writtenMemory(machine vmm.Machine) string {
	if writer, ok := machine.(vmm.MemoryWriter); ok {
		return writer.MemoryFile()
	}
	return ""
}

func memoryBytes(shape vmm.Shape) int64 { return int64(shape.MemoryMiB) << 20 }
