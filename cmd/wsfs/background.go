package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"sync"
	"syscall"

	"wsfs/internal/cli"
	"wsfs/internal/volume"
)

// A mount in the background is this program run again with the same arguments
// and this variable. It reports once, on descriptor 3.
const backgroundVariable = "_WSFS_BACKGROUND"

type report struct {
	Mounted mounted      `json:"mounted"`
	Failure *cli.Failure `json:"failure"`
}

func isBackground() bool { return os.Getenv(backgroundVariable) != "" }

// startBackground returns once the new process has mounted or failed.
func startBackground(ctx context.Context) (mounted, error) {
	self, err := os.Executable()
	if err != nil {
		return mounted{}, err
	}
	reports, theirs, err := os.Pipe()
	if err != nil {
		return mounted{}, err
	}
	defer reports.Close()
	child := exec.Command(self, os.Args[1:]...)
	child.Env, child.ExtraFiles = append(os.Environ(), backgroundVariable+"=1"), []*os.File{theirs}
	child.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := errors.Join(child.Start(), theirs.Close()); err != nil {
		return mounted{}, fmt.Errorf("start the serving process: %w", err)
	}
	stop := context.AfterFunc(ctx, func() { _ = child.Process.Signal(syscall.SIGTERM) })
	var r report
	err = json.NewDecoder(reports).Decode(&r)
	if stop() && err == nil && r.Failure == nil {
		return r.Mounted, nil
	}
	exit := child.Wait()
	switch {
	case ctx.Err() != nil:
		return mounted{}, ctx.Err()
	case r.Failure != nil:
		return mounted{}, r.Failure
	}
	return mounted{}, fmt.Errorf("the serving process ended without a word (--foreground shows why): %w", errors.Join(exit, err))
}

// inBackground runs serve in the process that startBackground began.
func inBackground(cfg volume.Config, logName string, serve func(volume.Config, func(mounted) error) error) error {
	syscall.CloseOnExec(3)
	pipe := os.NewFile(3, "report")
	send := func(r report) error { return errors.Join(json.NewEncoder(pipe).Encode(r), pipe.Close()) }
	log, err := openLog(filepath.Join(cfg.StateDir, "logs", logName+".log"))
	if err == nil {
		cfg.Log = slog.New(slog.NewTextHandler(log, nil))
		err = serve(cfg, func(m mounted) error {
			m.Log = log.path
			return send(report{Mounted: m})
		})
	}
	if err != nil && send(report{Failure: cli.FailureOf(err)}) != nil {
		cfg.Log.Error("the mount ended", "error", err)
	}
	return err
}

// logFile keeps the last few MiB: when it is full, it replaces the one before.
type logFile struct {
	path string

	mu   sync.Mutex
	file *os.File
}

const maxLogBytes = 4 << 20

func openLog(path string) (*logFile, error) {
	l := &logFile{path: path}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, fmt.Errorf("make the state directory: %w (choose another with --state-dir)", err)
	}
	return l, l.open()
}

func (l *logFile) open() (err error) {
	if l.file, err = os.OpenFile(l.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
		return err
	}
	return debug.SetCrashOutput(l.file, debug.CrashOptions{})
}

func (l *logFile) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if info, err := l.file.Stat(); err != nil || info.Size() > maxLogBytes {
		_, _ = l.file.Close(), os.Rename(l.path, l.path+".old") // a log is not worth failing for
		if err := l.open(); err != nil {
			return 0, err
		}
	}
	return l.file.Write(line)
}
