package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"sync"
	"syscall"

	"wsfs/internal/cli"
	"wsfs/internal/fuse/keeper"
	"wsfs/internal/storage/volume"
	"wsfs/internal/workspace/control"
)

// To mount in the background, this program runs itself again with the same arguments and
// this variable. The new process is the keeper. It passes its descriptor 3 to its first
// server, and exactly one report is written there.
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
	if err != nil {
		_ = child.Process.Signal(syscall.SIGTERM) // another server may be taking over
	}
	exit := child.Wait()
	switch {
	case ctx.Err() != nil:
		return mounted{}, ctx.Err()
	case r.Failure != nil:
		return mounted{}, r.Failure
	}
	return mounted{}, fmt.Errorf("the serving process ended without giving a reason (--foreground shows why): %w", errors.Join(exit, err))
}

func reportsOn(fd int) *os.File {
	syscall.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), "report")
}

func (r report) send(reports *os.File) error {
	return errors.Join(json.NewEncoder(reports).Encode(r), reports.Close())
}

// withLogFile runs do with the mount's log file, and gives its error to whoever waits
// for a report, or else to that log.
func withLogFile(cfg volume.Config, logName string, reports *os.File, do func(cfg volume.Config, logPath string) error) error {
	log, err := openLog(control.LogPath(cfg.StateDir, logName))
	if err == nil {
		cfg.Log = cli.LogTo(log)
		err = do(cfg, log.path)
	}
	if _, said := errors.AsType[cli.ExitError](err); err != nil && !said && (report{Failure: cli.FailureOf(err)}).send(reports) != nil {
		cfg.Log.Error("the mount ended", "error", err)
	}
	return err
}

// keepInBackground runs keep in the process that startBackground began.
func keepInBackground(cfg volume.Config, logName string, keep func(cfg volume.Config, reports *os.File) error) error {
	reports := reportsOn(3)
	return withLogFile(cfg, logName, reports, func(cfg volume.Config, _ string) error { return keep(cfg, reports) })
}

// serveInBackground runs serve in a child of that process.
func serveInBackground(cfg volume.Config, logName string, successor bool, serve func(volume.Config, func(mounted) error) error) error {
	var reports *os.File
	if !successor {
		reports = reportsOn(keeper.NextFD)
	}
	return withLogFile(cfg, logName, reports, func(cfg volume.Config, logPath string) error {
		return serve(cfg, func(m mounted) error {
			m.Log = logPath
			return report{Mounted: m}.send(reports)
		})
	})
}

// logFile keeps the last few MiB: when it is full, it is renamed to NAME.old, and a new
// file starts.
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
	_ = syscall.Flock(int(l.file.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) // see control.LogPath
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
