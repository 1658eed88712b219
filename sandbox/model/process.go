package model

// SpawnOptions are what a process has besides its Command.
type SpawnOptions struct {
	Tag  string // a name to find it by, of up to 256 bytes
	Note []byte // up to 256 KiB, which only the guest keeps
}

// Process is a job that runs, with its tag if it has one.
type Process struct {
	Job
	Tag string
}
