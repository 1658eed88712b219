package proto

// OpTrust takes a Trust, with the host's roots in PEM as data if the last reply asked for them, and
// returns a Trusted. The released agent lacks it.
const OpTrust Op = "trust"

// Trust asks for files with which programs trust one more certificate authority. They are kept in
// memory, so they are gone after a boot.
type Trust struct {
	Certificate []byte   `json:"certificate"`     // in PEM
	Files       []string `json:"files,omitempty"` // bundles in the guest whose certificates are to be trusted too
}

// Trusted names those files.
type Trusted struct {
	Extra  string `json:"extra"`  // has the certificate, and those of Trust.Files
	Bundle string `json:"bundle"` // also has the image's roots, or else the host's

	// Unread lists those of Trust.Files that have no certificate.
	Unread []string `json:"unread,omitempty"`
	// NeedsRoots is set if the image has no roots, and the host has not sent its own yet.
	NeedsRoots bool `json:"needs_roots,omitempty"`
}
