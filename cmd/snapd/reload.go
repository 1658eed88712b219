package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"wsfs/internal/base/audit"
	"wsfs/internal/server/api"
	"wsfs/sandbox/vmm"
)

// reloadRetry is how often a config file that could not be put in force is tried again unchanged.
// The cause may lie elsewhere, as with a key's file that is missing.
const reloadRetry = 10 * time.Second

// reloader keeps a daemon in line with its config file.
type reloader struct {
	daemon  *service
	opts    serveOptions
	host    vmm.Host
	problem atomic.Pointer[string] // why the file is not in force, or not all of it

	cancel  context.CancelFunc
	running sync.WaitGroup

	closing     sync.WaitGroup // the namespaces that the file has dropped
	stopClosing context.CancelFunc
	closeUntil  context.Context
}

func (r *reloader) start(ctx context.Context) {
	r.closeUntil, r.stopClosing = context.WithCancel(context.WithoutCancel(ctx))
	ctx, r.cancel = context.WithCancel(ctx)
	r.running.Go(func() { r.run(ctx) })
}

// stop returns once nothing changes the daemon's namespaces any more. It may be repeated, and r may be nil.
func (r *reloader) stop() {
	if r != nil {
		r.cancel()
		r.running.Wait()
	}
}

// awaitClosed follows stop. It waits for the pauses of dropped namespaces, and ends them with ctx.
func (r *reloader) awaitClosed(ctx context.Context) {
	if r != nil {
		defer r.stopClosing()
		defer context.AfterFunc(ctx, r.stopClosing)()
		r.closing.Wait()
	}
}

// Problem returns "" if all of the file is in force.
func (r *reloader) Problem() string {
	if problem := r.problem.Load(); problem != nil {
		return *problem
	}
	return ""
}

func (r *reloader) run(ctx context.Context) {
	var failed time.Time
	for ticks := time.Tick(configLook); ; {
		retry := false
		select {
		case <-ctx.Done():
			return
		case <-r.opts.hangups:
		case <-ticks:
			if !r.opts.configFile.changed() {
				if retry = !failed.IsZero() && time.Since(failed) >= reloadRetry && r.opts.configFile.isAtRest(); !retry {
					continue
				}
			}
		}
		needRestart, err := r.reload(ctx)
		failed = time.Time{}
		if err != nil {
			failed = time.Now()
		}
		if ctx.Err() == nil {
			r.report(needRestart, err, retry)
		}
	}
}

// report tells the log, the audit log and the health route. A retry that fails as before is no news.
func (r *reloader) report(needRestart []string, err error, retry bool) {
	log, problem := r.opts.store.Log, ""
	entry := audit.Entry{Actor: "daemon", Action: "reload", Target: r.opts.configFile.path, Outcome: audit.OK}
	switch {
	case err != nil:
		if problem = "the config file is not in force, and the earlier one stays: " + err.Error(); retry && problem == r.Problem() {
			return
		}
		entry.Outcome = audit.Failed
		log.Error("the config file is not in force, and the earlier one stays", "error", err)
	case len(needRestart) > 0:
		problem = "these settings of the config file need a restart: " + strings.Join(needRestart, ", ")
		log.Warn("the config file is in force, except for settings that need a restart", "settings", needRestart)
	default:
		log.Info("the config file is in force")
	}
	entry.Reason = problem
	r.opts.manager.Audit.Record(entry)
	r.problem.Store(&problem)
}

// reload puts the file in force. After an error the earlier one still is.
func (r *reloader) reload(ctx context.Context) (needRestart []string, err error) {
	d, o := r.daemon, r.opts
	if o.config, err = o.configFile.loadAgain(); err != nil {
		return nil, err
	}
	if needRestart, err = o.config.Replace(d.config.Load(), slices.Collect(maps.Keys(d.namespaces))); err != nil {
		return nil, err
	}
	cfg, names, err := o.access()
	if err != nil {
		return nil, err
	} else if d.hasKeys && len(cfg.Keys) == 0 {
		return nil, errors.New("it has no keys, so anyone could call; keep one, or restart the daemon if that is meant")
	}
	next, err := r.openAdded(ctx, o, names)
	if err != nil {
		return nil, err
	}

	for name, n := range d.namespaces {
		if _, stays := next[name]; stays {
			n.Manager.SetPolicy(o.config.Namespace(name))
		}
	}
	d.config.Store(o.config)
	d.handler().SetAccess(cfg.Keys, next)
	r.closeMissing(d.namespaces, next)
	d.namespaces, d.hasKeys = next, len(cfg.Keys) > 0
	return needRestart, nil
}

// openAdded returns the namespaces that are to be served. It opens all the new ones, or none.
func (r *reloader) openAdded(ctx context.Context, o serveOptions, names []string) (map[string]api.Namespace, error) {
	served, next := r.daemon.namespaces, map[string]api.Namespace{}
	drained := slices.ContainsFunc(slices.Collect(maps.Values(served)), func(n api.Namespace) bool { return n.Manager.Draining() })
	for _, name := range names {
		n, stays := served[name]
		if !stays {
			var err error
			if n, err = o.openNamespace(ctx, r.host, o.config.Namespace(name)); err != nil {
				r.closeMissing(next, served)
				return nil, fmt.Errorf("open the namespace %s: %w", name, err)
			}
			if drained {
				if _, err := n.Manager.Drain(); err != nil {
					o.store.Log.Warn("a new namespace is not fully drained", "namespace", name, "error", err)
				}
			}
			n.Manager.StartScheduler()
		}
		next[name] = n
	}
	return next, nil
}

// closeMissing pauses, in the background, the sandboxes of the namespaces that kept lacks.
func (r *reloader) closeMissing(namespaces, kept map[string]api.Namespace) {
	for name, n := range namespaces {
		if _, stays := kept[name]; stays {
			continue
		}
		r.closing.Go(func() {
			if err := n.Manager.Close(r.closeUntil); err != nil {
				// Its store stays open, since this process still serves the mounts of what runs on.
				r.opts.store.Log.Error("a namespace is no longer served, but not all its sandboxes are paused", "namespace", name, "error", err)
				return
			}
			n.Store.Close()
		})
	}
}
