package qemu

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
)

const (
	firmwareFile = "firmware"
	maxFirmware  = 16 << 20
)

// placeFirmware returns the arguments that give a restored VM firmware of the size that it was
// saved with. QEMU refuses the state otherwise, and its default firmware differs between
// distributions and releases. The file can be blank, because the firmware's content is part of the
// saved state.
func placeFirmware(dir string, state []byte) ([]string, error) {
	if !isMigration(state) {
		return nil, nil // the state has no firmware
	}
	size := firmwareSize(state)
	if size == 0 {
		return nil, nil // QEMU says what is wrong with the state
	}
	return []string{"-bios", "./" + firmwareFile}, os.WriteFile(filepath.Join(dir, firmwareFile), make([]byte, size), 0o600)
}

// firmwareSize returns the size of the firmware in a saved state, or zero. The state begins with a
// list of memory blocks, each a length-prefixed name followed by a size.
func firmwareSize(state []byte) int64 {
	_, rest, _ := bytes.Cut(state, []byte("\x07pc.bios"))
	if len(rest) < 8 || binary.BigEndian.Uint64(rest) > maxFirmware {
		return 0
	}
	return int64(binary.BigEndian.Uint64(rest))
}
