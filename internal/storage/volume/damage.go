package volume

import (
	"os"
	"path/filepath"

	"wsfs/internal/storage/pack"
)

func (s *Store) damageDir() string { return filepath.Join(s.cfg.StateDir, "damaged", s.id) }

// NoteDamage records on this host that a pack has failed to give a chunk, so
// that no new tree reuses its chunks in place of good bytes.
func (s *Store) NoteDamage(id pack.ID) {
	err := os.MkdirAll(s.damageDir(), 0o700)
	if err == nil {
		err = os.WriteFile(filepath.Join(s.damageDir(), id.String()), nil, 0o600)
	}
	if err != nil {
		s.Log().Warn("cannot note a damaged pack, so a hydrate may not repair it", "pack", id.String(), "error", err)
	}
}

// DamagedPacks returns the packs that NoteDamage was given.
func (s *Store) DamagedPacks() map[pack.ID]bool {
	damaged := map[pack.ID]bool{}
	entries, _ := os.ReadDir(s.damageDir()) // usually there is no such directory
	for _, e := range entries {
		if id, ok := pack.ParseID(e.Name()); ok {
			damaged[id] = true
		}
	}
	return damaged
}
