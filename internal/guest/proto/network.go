package proto

// OpNetStart takes a NetStart. Repeating it does not disturb what is already running.
const OpNetStart Op = "net.start"

// OpNetAwait waits for as long as a guest that had a Lazy start needs nothing of the host's network.
// A later call ends an earlier one.
const OpNetAwait Op = "net.await"

// NetStart makes the agent carry connections on a stream, using package netmux.
type NetStart struct {
	Stream int `json:"stream"`

	// Intercept also forwards the guest's DNS look-ups and outgoing connections to the host.
	Intercept bool `json:"intercept,omitempty"`

	// Lazy leaves the stream closed until a start without it. The guest's requests wait meanwhile.
	Lazy bool `json:"lazy,omitempty"`
}
