package proto

// OpNetStart takes a NetStart. Repeating it does not disturb what is already running.
const OpNetStart Op = "net.start"

// NetStart makes the agent carry connections on a stream, using package netmux.
type NetStart struct {
	Stream int `json:"stream"`

	// Intercept also forwards the guest's DNS look-ups and outgoing connections to the host.
	Intercept bool `json:"intercept,omitempty"`
}
