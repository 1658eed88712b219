package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"wsfs/client"
	"wsfs/internal/guestlink"
	"wsfs/internal/guestproto"
)

// transition runs a change of state, and describes the sandbox afterwards. The
// change gets the record, and the vm if the sandbox runs here.
func (m *Manager) transition(ctx context.Context, name string, do func(context.Context, record, *vm) error) (client.Sandbox, error) {
	err := m.change(ctx, name, func(ctx context.Context) error {
		if v := m.vm(name); v != nil {
			return do(ctx, v.claim.record(), v)
		}
		r, err := m.existing(ctx, name)
		if err != nil {
			return err
		}
		return do(ctx, r, nil)
	})
	if err != nil {
		return client.Sandbox{}, err
	}
	return m.Get(ctx, name)
}

// Create makes a sandbox and boots it. If that fails, nothing of it remains.
func (m *Manager) Create(ctx context.Context, spec client.Spec) (client.Sandbox, error) {
	fresh, err := newRecord(spec)
	if err != nil {
		return client.Sandbox{}, err
	}
	err = m.change(ctx, spec.Name, func(ctx context.Context) error {
		r, err := m.current(ctx, spec.Name)
		if err != nil {
			return err
		}
		var c *claim
		if r.State == removed {
			c, err = m.claim(ctx, r, func(r *record) { *r = fresh })
		}
		if r.State != removed || errors.Is(err, errTakenOver) {
			return failure(client.CodeExists, "sandbox %s exists; choose another name, or run `snapd rm %[1]s`", spec.Name)
		} else if err != nil {
			return err
		}
		if err := m.newVM(c).boot(ctx); err != nil {
			return errors.Join(err, m.erase(ctx, c))
		}
		return nil
	})
	if err != nil {
		return client.Sandbox{}, err
	}
	return m.Get(ctx, spec.Name)
}

// Start boots a stopped or lost sandbox.
func (m *Manager) Start(ctx context.Context, name string) (client.Sandbox, error) {
	return m.transition(ctx, name, func(ctx context.Context, before record, v *vm) error {
		if v != nil {
			return nil
		}
		if before.State != client.Stopped && before.State != client.Lost {
			return refusal(before)
		}
		c, err := m.claim(ctx, before, func(r *record) { r.enter(client.Starting) })
		if err != nil {
			return err
		}
		if err := m.newVM(c).boot(ctx); err != nil {
			return errors.Join(err, m.revert(ctx, c, before))
		}
		return nil
	})
}

// revert ends a claim under which a sandbox did not come up.
func (m *Manager) revert(ctx context.Context, c *claim, before record) error {
	if m.local.hasNewestDisks(before) {
		m.keepOnlyDisks(before.ID)
	} else {
		m.dropFiles(before.ID)
	}
	return c.release(ctx, func(r *record) {
		r.State, r.Reason, r.Changed, r.Run = before.State, before.Reason, before.Changed, before.Run
	})
}

// boot brings a claimed sandbox up from its disks. After a failure the caller
// has only the claim and the directory to deal with.
func (v *vm) boot(ctx context.Context) (err error) {
	began, r := time.Now(), v.claim.record()
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("start sandbox %s: %w", v.name, v.explain(err)), v.end(ctx, err))
		}
	}()
	if err := v.openMounts(ctx, r); err != nil {
		return err
	}
	run, err := v.placeDisks(ctx, r)
	if err != nil {
		return err
	}
	if err := v.m.host.placeKernel(v.dir); err != nil {
		return err
	}
	booting, cancel := context.WithTimeoutCause(ctx, bootTimeout, errGuestSilent)
	defer cancel()
	machine, err := v.m.host.driver.Boot(booting, v.dir, r.Shape)
	if err != nil {
		return err
	}
	v.platform = v.m.host.driver.Platform()
	if err := v.connect(booting, machine); err != nil {
		return err
	}
	if err := v.steps(ctx, v.configure); err != nil {
		return err
	}
	for _, mt := range v.mounts {
		if err := mt.attach(ctx, nil); err != nil {
			return err
		}
		spec := guestproto.Mount{Stream: mt.stream, Path: mt.path, ReadOnly: r.ReadOnly}
		if err := v.steps(ctx, func(ctx context.Context) error { return v.guest.Mount(ctx, spec) }); err != nil {
			return err
		}
	}
	if err := v.recordRunning(ctx, run); err != nil {
		return err
	}
	v.dropPins(ctx)
	v.serve()
	v.log.Info("started a sandbox", "took", time.Since(began).Round(time.Millisecond))
	return nil
}

// placeDisks puts the newest disks that this host can get into the VM's
// directory, and returns their run.
func (v *vm) placeDisks(ctx context.Context, r record) (run string, err error) {
	if v.m.local.hasNewestDisks(r) {
		v.m.keepOnlyDisks(r.ID)
		return r.Run, nil
	}
	if err := v.emptyDir(); err != nil {
		return "", err
	}
	if r.Saved == "" {
		return newID(), makeDisks(ctx, v.dir, r.Image, r.DiskBytes)
	}
	// Disks that a later pause stored and never recorded are as good, and newer.
	_, err = v.fetchFiles(ctx, diskFiles, func(savedVM) error { return nil })
	return newID(), err
}

func (v *vm) emptyDir() error {
	if err := os.RemoveAll(v.dir); err != nil {
		return err
	}
	return os.Mkdir(v.dir, 0o700)
}

func (v *vm) configure(ctx context.Context) error {
	const maxHostname = 63
	return v.guest.Configure(ctx, v.name[:min(len(v.name), maxHostname)])
}

func (v *vm) recordRunning(ctx context.Context, run string) error {
	if err := v.m.local.markRun(v.claim.record(), run); err != nil {
		return err
	}
	return v.claim.update(ctx, func(r *record) {
		r.enter(client.Running)
		r.Run = run
	})
}

// explain replaces the error of a call that failed because the VM has ended.
func (v *vm) explain(err error) error {
	if errors.Is(err, guestlink.ErrClosed) {
		return errors.New("the VM ended" + lastWords(v.machine))
	}
	return err
}
