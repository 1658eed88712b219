package model

import "time"

// Image is an OCI image whose disk is in the store.
type Image struct {
	Name      string    // after the policy's aliases, and with its tag
	Digest    string    // of its configuration, which Docker calls the image's ID
	DiskBytes int64     // the size of its disk, before compression
	Loaded    bool      // it came from an archive, not from a registry
	Added     time.Time // when it was last pulled or loaded
}
