package proto

// OpNetStart takes a NetStart. A repeat changes nothing that is already on.
const OpNetStart Op = "net.start"

// NetStart makes the agent carry connections on a stream, as package netmux says.
type NetStart struct {
	Stream int `json:"stream"`

	// Intercept also leads the guest's look-ups and connections to the host.
	Intercept bool `json:"intercept,omitempty"`
}
