package e2b

import (
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

var networkRoutes = []route{{pattern: "PUT /sandboxes/{id}/network", action: "update-network", scope: atHolder, serve: updateNetwork}}

// maxHeaderParts bounds the secrets that one request makes the daemon look up.
const maxHeaderParts = 256

// allTraffic is the SDKs' word for everything, IPv6 and names included.
var allTraffic = netip.MustParsePrefix("0.0.0.0/0")

// egressRules lacks egressProxy, which is thus refused.
type egressRules struct {
	AllowOut   []string              `json:"allowOut,omitzero"`
	DenyOut    []string              `json:"denyOut,omitzero"`
	Rules      map[string][]hostRule `json:"rules,omitempty"`
	DNSServers []string              `json:"dnsServers,omitempty"`
}

type hostRule struct {
	Transform struct {
		Headers map[string]string `json:"headers"`
	} `json:"transform,omitzero"`
}

func updateNetwork(c *call) error {
	var in struct {
		egressRules
		AllowInternet *bool `json:"allow_internet_access"`
	}
	if err := c.decode(&in); err != nil {
		return err
	}
	egress, headers, err := c.egressOf(in.egressRules, in.AllowInternet)
	if err != nil {
		return err
	} else if err := c.update(model.Update{Egress: model.ListChange{Replace: egress}, Headers: headers}); err != nil {
		return err
	}
	return c.sendNoContent()
}

// egressOf returns an egress list and header rules, of which neither is nil.
func (c *call) egressOf(in egressRules, internet *bool) (list []string, headers []model.HeaderRule, err error) {
	if len(in.DNSServers) > 0 {
		return nil, nil, errcode.Errorf(errcode.Invalid, "snapd does not support dnsServers: the daemon resolves a guest's names")
	} else if isOff(internet) {
		in.DenyOut = append(slices.Clone(in.DenyOut), allTraffic.String())
	}
	if list, err = egressList(c.manager.Policy(), in.AllowOut, in.DenyOut); err == nil {
		headers, err = c.headerRules(in.Rules)
	}
	return list, headers, err
}

// egressList says E2B's two lists as one. There, allow comes before deny, and the rest is open. An allow
// list with no deny list would thus mean nothing, so here it closes the rest.
func egressList(rules *policy.Namespace, allow, deny []string) ([]string, error) {
	if max(len(allow), len(deny)) > policy.MaxEgress {
		return nil, errcode.Errorf(errcode.Invalid, "allowOut and denyOut have at most %d entries", policy.MaxEgress)
	}
	var denied []netip.Prefix
	for i, text := range deny {
		prefix, ok := policy.ParseRange(text)
		if !ok {
			return nil, errcode.Errorf(errcode.Invalid, "entry %d of denyOut is not an address or a range", i+1)
		}
		denied = append(denied, prefix)
	}
	list, open := []string{}, !slices.Contains(denied, allTraffic) && (allow == nil || len(deny) > 0)
	if open {
		list = rules.Internet()
	} else {
		denied = nil
	}
	for i, text := range allow {
		prefix, isRange := policy.ParseRange(text)
		to, err := policy.ParseDestination(text)
		switch {
		case err != nil || to.Port != 0 || to.Host == "*":
			return nil, errcode.Errorf(errcode.Invalid, "entry %d of allowOut is not an address, a range, a name or *.DOMAIN", i+1)
		case prefix == allTraffic:
			list = append(list, rules.Internet()...)
		case isRange:
			list = append(list, widest(rules, to.Host, policy.AnyPort, 0, 443))
		case open:
			return nil, errcode.Errorf(errcode.Invalid, "allowOut has a name, so denyOut must have %s", allTraffic)
		default: // E2B knows names only on the web's ports
			list = append(list, widest(rules, to.Host, 0, 443))
		}
		if denied = without(denied, prefix); len(denied) > policy.MaxEgress {
			return nil, errcode.Errorf(errcode.Invalid, "allowOut cuts denyOut into more than %d ranges", policy.MaxEgress)
		}
	}
	for _, prefix := range denied {
		list = append(list, policy.Deny+prefix.String())
	}
	return list, nil
}

// widest returns an entry for a host with the first of the ports that the policy grants. Without
// one it takes the first, which the engine then refuses by name.
func widest(rules *policy.Namespace, host string, ports ...int) string {
	for _, port := range ports {
		entry := policy.Destination{Host: host, Port: port}.String()
		if _, err := rules.EgressOf([]string{entry}); err == nil {
			return entry
		}
	}
	return policy.Destination{Host: host, Port: ports[0]}.String()
}

// without returns ranges that have all the addresses of others, except those of a hole.
func without(ranges []netip.Prefix, hole netip.Prefix) (rest []netip.Prefix) {
	for _, r := range ranges {
		if !r.Overlaps(hole) {
			rest = append(rest, r)
			continue
		}
		// Each step from r down to the hole leaves the other half.
		for bit := r.Bits(); bit < hole.Bits(); bit++ {
			bytes := hole.Addr().AsSlice()
			bytes[bit/8] ^= 0x80 >> (bit % 8)
			half, _ := netip.AddrFromSlice(bytes)
			rest = append(rest, netip.PrefixFrom(half, bit+1).Masked())
		}
	}
	return rest
}

// headerRules merges the rules of each host, of which the later win.
func (c *call) headerRules(rules map[string][]hostRule) ([]model.HeaderRule, error) {
	all, count := []model.HeaderRule{}, 0
	for _, host := range slices.Sorted(maps.Keys(rules)) {
		headers := map[string][]model.HeaderPart{}
		for _, rule := range rules[host] {
			for _, name := range slices.Sorted(maps.Keys(rule.Transform.Headers)) {
				parts, err := headerParts(rule.Transform.Headers[name])
				if count += len(parts); count > maxHeaderParts {
					return nil, errcode.Errorf(errcode.Invalid, "the headers of rules have at most %d values", maxHeaderParts)
				} else if err == nil {
					err = c.spellSecrets(parts)
				}
				if err != nil {
					return nil, err
				}
				headers[http.CanonicalHeaderKey(name)] = parts
			}
		}
		all = append(all, model.HeaderRule{Host: host, Headers: headers})
	}
	return all, nil
}

// spellSecrets gives the secrets in a header the names that the engine has for them.
func (c *call) spellSecrets(parts []model.HeaderPart) error {
	for i, part := range parts {
		if part.Secret != strings.ToLower(part.Secret) {
			secret, err := c.secretCalled(part.Secret)
			if errcode.Of(err) == errcode.NotFound { // the SDKs would take a 404 to be about the sandbox
				return c.manager.Policy().NoSecret(part.Secret)
			} else if err != nil {
				return err
			}
			parts[i].Secret = secret.Name
		}
	}
	return nil
}

// headerParts finds the placeholders of secrets in a header's value.
func headerParts(value string) (parts []model.HeaderPart, _ error) {
	for value != "" {
		text, _, found := strings.Cut(value, "${e2b.")
		if text != "" {
			parts = append(parts, model.HeaderPart{Text: text})
		}
		if !found {
			break
		}
		rest, isSecret := strings.CutPrefix(value[len(text):], placeholderStart)
		name, rest, closed := strings.Cut(rest, "}")
		if !isSecret || !closed || name == "" {
			return nil, errcode.Errorf(errcode.Invalid, "in the headers of rules, snapd supports only the placeholder %sNAME}, and no iam tokens", placeholderStart)
		}
		parts, value = append(parts, model.HeaderPart{Secret: name}), rest
	}
	return parts, nil
}

type networkInfo struct {
	egressRules
	AllowPublicTraffic bool `json:"allowPublicTraffic"`
}

// networkOf says what is in force, which the policy may have made less than was asked. It leaves out ports and headers.
func networkOf(box model.Sandbox) networkInfo {
	info := networkInfo{AllowPublicTraffic: box.PublicPorts, egressRules: egressRules{Rules: map[string][]hostRule{}}}
	open := false
	for _, entry := range box.Egress {
		if denied, ok := strings.CutPrefix(entry, policy.Deny); ok {
			info.DenyOut = append(info.DenyOut, denied)
		} else if host, _, err := net.SplitHostPort(entry); host == "*" || entry == "*" {
			open = true
		} else if err == nil {
			info.AllowOut = append(info.AllowOut, host)
		} else {
			info.AllowOut = append(info.AllowOut, entry)
		}
	}
	if open {
		info.AllowOut = nil
	} else {
		info.DenyOut = append(info.DenyOut, allTraffic.String())
	}
	for _, host := range box.HeaderHosts {
		info.Rules[host] = []hostRule{{}}
	}
	return info
}
