package qemu

import (
	"bytes"
	"encoding/binary"
	"slices"
)

// A VM's saved state is one of two kinds of stream. A VM on whole files is migrated, with its
// shared memory left out. QEMU will not leave out private memory, so a VM on served files saves its
// devices alone. That stream lacks the firmware, which a guest needs only to boot.

const (
	streamHeaderSize     = 8 // a magic number and a version
	descriptionSection   = 6
	configurationSection = 7

	// ignoreShared is the capability that leaves out shared memory. A stream that was made with it
	// names it in its configuration, within configurationLimit bytes, and loads only with it.
	ignoreShared       = "x-ignore-shared"
	configurationLimit = 128
)

func isMigration(state []byte) bool {
	return bytes.Contains(state[:min(len(state), configurationLimit)], []byte(ignoreShared))
}

// asMigration gives a stream of devices alone the first and last sections that an incoming
// migration expects. QEMU has options to do without them, but those would change its next save too.
func asMigration(state []byte) []byte {
	if len(state) <= streamHeaderSize || state[streamHeaderSize] == configurationSection {
		return state
	}
	section := func(kind byte, text string) []byte {
		return append(binary.BigEndian.AppendUint32([]byte{kind}, uint32(len(text))), text...)
	}
	return slices.Concat(state[:streamHeaderSize], section(configurationSection, machineType), state[streamHeaderSize:], section(descriptionSection, "{}"))
}
