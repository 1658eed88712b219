//go:build !amd64

package qemu

// readTSC is never reached: New refuses these hosts.
func readTSC() uint64 { return 0 }
