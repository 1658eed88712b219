package model

import "time"

// PortSpec says how a guest's port is exposed. The zero value is private, with a token
// that lasts an hour.
type PortSpec struct {
	Public bool          // no token is needed
	TTL    time.Duration // of the token
}

// Port is a guest's port, and where a host serves it.
type Port struct {
	GuestPort int
	Host      string
	Port      int // on the host
	TLS       bool
	Public    bool
	URL       string // with the query, if there is one

	// These are set only in the result of exposing a private port.
	Token   string // for the header Snapd-Token
	Query   string // the token as a URL's query, without the question mark
	Expires time.Time
}
