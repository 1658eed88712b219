package model

import (
	"io"
	"net/http"
	"time"
)

// AllPorts stands for every port of a guest, in place of one's number.
const AllPorts = 0

// PortSpec says how a guest's port is exposed. The zero value is private, with a token
// that lasts an hour. The token of AllPorts lasts until they are closed.
type PortSpec struct {
	Public      bool          // no token is needed
	TTL         time.Duration // of the token
	TokenHeader string        // another header that may carry the token; its name ends with -Token
	OwnPort     bool          // serve it on a port of this host, even if the policy has a domain

	// TokenPurpose also lets in by the sandbox's lasting tokens for this purpose, written as ID.TOKEN.
	TokenPurpose string
}

// Port is a guest's port, and where it is served. For AllPorts, Host and URL have the word
// PORT in place of a number.
type Port struct {
	GuestPort   int
	Host        string
	Port        int // on the host
	TLS         bool
	Public      bool
	URL         string // with the query, if there is one
	TokenHeader string

	// These are set only in the result of exposing a private port.
	Token   string    // for the header Snapd-Token
	Query   string    // the token as a URL's query, without the question mark
	Expires time.Time // zero if it does not
}

// PortVisit is what one daemon tells another of a request that it has let in to a port.
type PortVisit struct {
	Sandbox, SandboxID string
	Port               int
	Exposure           string // the ID of what let it in
	Token              string // empty if the port is public
}

// PortRelay connects a request to a guest that another daemon holds. It returns that daemon's
// *PortRefusal, or any other error if it cannot be reached.
type PortRelay func(r *http.Request, holder *HeldElsewhereError, visit PortVisit) (io.ReadWriteCloser, error)

// PortRefusal is a reply that a daemon gives in a guest's place. Anyone may see it.
type PortRefusal struct {
	Status  int
	Message string

	// These are not passed between daemons.
	NotRunning   bool
	TokenPurpose string // of what exposes the port, if that is known
}

// PortRefuser words a refusal for another protocol's clients. It reports false, and writes nothing, for all others.
type PortRefuser func(http.ResponseWriter, PortRefusal) bool

func (e *PortRefusal) Error() string { return e.Message }

// SessionCookiePrefix begins the names of the console's cookies. An exposed port passes them on in neither direction.
const SessionCookiePrefix = "snapd_session_"
