package policy

import (
	"net/netip"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// maxRemedyAddresses bounds the addresses in a Remedy, since whoever owns a name chooses them.
const maxRemedyAddresses = 8

// Remedy is what would allow a connection or a look-up. If both fields are set, it takes both. If
// neither is, nothing that can be added would.
//
// A name is resolved only once the list has it, so a later refusal may ask for more.
type Remedy struct {
	Egress  string // an entry to add to the sandbox's list
	Setting string // what to add to the config file, as a line of YAML
}

// EgressError is the refusal of a connection or a look-up.
type EgressError struct {
	Remedy
	cause error
}

func (e *EgressError) Error() string { return e.cause.Error() }
func (e *EgressError) Unwrap() error { return e.cause }

// ExplainLookup is Explain for an error from Name. The port is not known yet, so it takes the usual
// ones, unless the namespace may ask only for another.
func (e Egress) ExplainLookup(err error, host string) error {
	if err == nil {
		return nil
	}
	want := Destination{canonical(host), 0}
	allowed := slices.Concat(e.n.Egress, e.n.Defaults.Egress)
	if i := slices.IndexFunc(allowed, func(a Destination) bool { return a.coversHost(want.Host) }); i >= 0 && !e.n.mayAskFor(want) {
		want.Port = allowed[i].Port
	}
	return &EgressError{e.remedy(want, nil), err}
}

// Explain makes an *EgressError of an error from Connect or Socket. addrs are what the host resolved
// to, if it came to that.
func (e Egress) Explain(err error, host string, port int, addrs []netip.Addr) error {
	if err == nil || port < 1 || port > 65535 {
		return err
	}
	return &EgressError{e.remedy(Destination{canonical(host), port}, addrs), err}
}

func (e Egress) remedy(want Destination, addrs []netip.Addr) (r Remedy) {
	if want.Host == "" {
		return Remedy{}
	} else if known, _ := e.Locate(want.Host); known.IsValid() && (isAddress(want.Host) || e.n.mayAskFor(want)) {
		addrs = []netip.Addr{known} // the operator's hosts stay hidden from a namespace that may not ask for them
	}
	var private, settings []string
	for _, addr := range addrs {
		addr = addr.Unmap().WithZone("")
		if _, denied := e.denialOf(addr); denied || want.Port != 0 && e.n.config.isAPI(netip.AddrPortFrom(addr, uint16(want.Port))) {
			return Remedy{}
		} else if !e.n.config.admits(addr) && len(private) < maxRemedyAddresses {
			private = append(private, addr.String())
		}
	}
	if len(private) > 0 {
		settings = append(settings, "private_networks: "+inOneLine(private))
	}
	if !slices.ContainsFunc(e.list, func(d Destination) bool { return d.covers(want) }) {
		usual := Destination{want.Host, 0}
		if usual.covers(want) && (e.n.mayAskFor(usual) || !e.n.mayAskFor(want)) {
			want = usual
		}
		if r.Egress = want.String(); !e.n.mayAskFor(want) {
			settings = append(settings, "namespaces: "+inOneLine(map[string]map[string][]string{e.n.name: {"egress": {r.Egress}}}))
		}
	}
	if r.Setting = strings.Join(settings, ", "); len(settings) > 1 {
		r.Setting = "{" + r.Setting + "}"
	}
	return r
}

// inOneLine writes lists and maps of strings as YAML.
func inOneLine(value any) string {
	var node yaml.Node
	_ = node.Encode(value) // these always encode
	node.Style = yaml.FlowStyle
	text, _ := yaml.Marshal(&node)
	return strings.TrimSpace(string(text))
}
