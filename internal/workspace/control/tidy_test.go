package control

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"testing"

	"wsfs/internal/storage/volume"
	"wsfs/internal/testenv"
)

func TestOnlyDeadHoldersOfRemovedWorkspacesAreCleared(t *testing.T) {
	s, err := volume.NewStore(testenv.NewMemory(), "id", volume.Config{StateDir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	stateDir := s.Config().StateDir
	for name, c := range map[string]struct {
		state          volume.State
		running, stays bool
	}{"dead": {volume.Deleted, false, false}, "made-again": {volume.Deleted, true, true}, "live": {volume.Live, false, true}} {
		prefix := socketPrefix(s, name)
		socket, path := filepath.Join(socketDir(stateDir), prefix+"0"+socketSuffix), presencePath(stateDir, prefix)
		lock, err := writePresence(path, socket, 0)
		if err := errors.Join(err, os.MkdirAll(socketDir(stateDir), 0o700), inDir(socket, func(short string) error {
			listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: short})
			if err != nil {
				return err
			}
			listener.SetUnlinkOnClose(false)
			return listener.Close()
		})); err != nil {
			t.Fatal(err)
		}
		defer lock.Close()
		if !c.running {
			_ = lock.Close()
		}
		ClearRemoved(t.Context(), s, &volume.Head{Name: name, State: c.state})
		_, presenceErr := os.Stat(path)
		_, socketErr := os.Stat(socket)
		if (presenceErr == nil) != c.stays || !c.stays && socketErr == nil {
			t.Errorf("%s: its presence: %v; its socket: %v", name, presenceErr, socketErr)
		}
	}
}
