package record

// Authority is the certificate authority under which a daemon ends TLS for a sandbox. Running
// processes cannot be made to trust another, so it goes with the memory to forks and checkpoints.
// It is never changed in place.
type Authority struct {
	MadeFor string `json:"made_for"` // a sandbox's ID
	Sealed  []byte `json:"sealed"`   // its certificate and private key, under the daemons' key
}

// DropBorrowedAuthority follows a boot, which ends the need for an authority that came with another
// sandbox's memory.
func (r *Record) DropBorrowedAuthority() {
	if r.Authority != nil && r.Authority.MadeFor != r.ID {
		r.Authority = nil
	}
}
