package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// A scope is a scratch directory, with the processes, mounts and buckets created in it, all
// released when the scope ends. The whole benchmark, each row and each run of a contender have one.
//
// As in a test, a failed step ends its scope at once: check, must and failf unwind to the nearest
// try. Only the goroutine that called try may call them.
type scope struct {
	*bench
	ctx    context.Context
	dir    string
	env    []string // of child processes; the last setting of a name wins
	result *result
	who    string // the contender that is running
	exits  []func() error
}

type failure struct{ error }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func failf(format string, args ...any) { check(fmt.Errorf(format, args...)) }

func expect[T comparable](what string, got, want T) {
	if got != want {
		failf("wrong result: %s is %.300q, and should be %.300q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

// try runs f in a new scope inside s, and releases that scope however f ends.
func (s *scope) try(f func(*scope)) (err error) {
	inner := *s
	inner.env, inner.exits = slices.Clone(s.env), nil
	// Short names, because socket paths beneath them are limited to 107 bytes.
	prefix := ""
	if s.dir == "" {
		prefix = "wsfs-bench-"
	}
	if inner.dir, err = os.MkdirTemp(s.dir, prefix); err != nil {
		return err
	}
	defer func() {
		cause := recover()
		failed, expected := cause.(failure)
		err = failed.error
		for _, exit := range slices.Backward(inner.exits) {
			err = errors.Join(err, exit())
		}
		err = errors.Join(err, os.RemoveAll(inner.dir))
		if cause != nil && !expected {
			panic(cause)
		}
	}()
	f(&inner)
	return nil
}

// onExit registers a clean-up. Clean-ups run in reverse order, and must not call check, must or
// failf.
func (s *scope) onExit(f func() error) { s.exits = append(s.exits, f) }

func (s *scope) setenv(settings ...string) { s.env = append(s.env, settings...) }

func (s *scope) path(name string) string { return filepath.Join(s.dir, name) }

// mkdir returns a new, empty directory.
func (s *scope) mkdir(prefix string) string { return must(os.MkdirTemp(s.dir, prefix)) }

func (s *scope) sleep(d time.Duration) {
	select {
	case <-time.After(d):
	case <-s.ctx.Done():
		check(context.Cause(s.ctx))
	}
}

// settle writes out the disk's dirty pages, so that the next measurement does not pay for earlier
// writes.
func (s *scope) settle() {
	dir := must(os.Open(s.dir))
	defer dir.Close()
	check(unix.Syncfs(int(dir.Fd())))
}

func (s *scope) record(metric string, u unit, value float64) {
	s.result.add(key{s.who, metric}, u, value)
}

// time records how long f takes, and returns that in seconds.
func (s *scope) time(metric string, f func()) float64 {
	took := timed(f)
	s.record(metric, seconds, took)
	return took
}

func timed(f func()) float64 {
	began := time.Now()
	f()
	return time.Since(began).Seconds()
}

// skipRule says when a contender may be left out.
type skipRule int

const (
	always skipRule = 0
	peer   skipRule = 1 // skipped with -skip-peers
	slow   skipRule = 2 // run only once, if all its runs would take over slowLimit

	slowPeer = peer | slow

	slowLimit = time.Minute
)

type contender struct {
	name string
	skip skipRule
	run  func(*scope)
}

// alternate runs the contenders in rounds, reversing their order each round, so that drift in the
// machine's speed favours none of them.
func (s *scope) alternate(contenders ...contender) {
	done := map[string]bool{}
	for round := range s.runs {
		for _, c := range contenders {
			if done[c.name] || s.skipPeers && c.skip&peer != 0 {
				continue
			}
			progress("%s: %s, run %d of %d", s.result.name, c.name, round+1, s.runs)
			began := time.Now()
			if err := s.try(func(s *scope) {
				s.who = c.name
				s.settle()
				c.run(s)
			}); err != nil {
				failf("%s: %w", c.name, err)
			}
			if round == 0 && s.runs > 1 && c.skip&slow != 0 && time.Since(began) > slowLimit/time.Duration(s.runs) {
				done[c.name] = true
				s.result.notef("%s ran once: %d runs would take over a minute.", c.name, s.runs)
			}
		}
		slices.Reverse(contenders)
	}
}
