package secrets

import (
	"context"
	"encoding/json"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/model"
	"wsfs/sandbox/policy"
)

const (
	// These bound all the rules of a sandbox together, since its record is written at every renewal.
	MaxHeaderParts, maxHeaderRules, maxHeaderBytes = 256, 64, 32 << 10

	headersPurpose = "headers" // followed by the rule's host
	headersPort    = 443

	// minCredential is the shortest text that counts as one. A shorter one occurs in replies by chance.
	minCredential = 8
)

var (
	headerName = regexp.MustCompile("^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")
	// proxyHeaders frame a request, or keep an echo in its reply from going unseen.
	proxyHeaders = []string{
		"Host", "Connection", "Keep-Alive", "Proxy-Connection", "Upgrade", "Content-Length", "Transfer-Encoding", "Te", "Trailer", "Expect",
		"Accept-Encoding", "Range", "If-Range", "Sec-Websocket-Extensions",
	}
	// These tell which words to take out of replies. A media type, a version or an ordinary word belongs there.
	plainHeader      = regexp.MustCompile(`(?i)^(accept.*|content-.*|user-agent|origin|referer|cache-control|.*-version)$`)
	ordinaryWord     = regexp.MustCompile(`^[A-Z]?[a-z]{1,15}$`)
	credentialHeader = regexp.MustCompile(`(?i)auth|key|token|secret|cookie|password|credential|signature`)
)

// headerPart is a model.HeaderPart. Its JSON is a stored format, in a map from the names of headers to lists of these.
type headerPart struct {
	Text   string `json:"text,omitempty"`
	Secret string `json:"secret,omitempty"`
}

// Headers is what a rule sets in a request.
type Headers struct {
	Header http.Header
	// Secrets are the parts of their values that must not get back to the guest.
	Secrets []Secret
}

// SealHeaders checks rules, and returns them as a record has them. Its errors quote no value.
func (s *Store) SealHeaders(ctx context.Context, rules []model.HeaderRule) (sealed []record.HeaderRule, _ error) {
	parts, size := 0, 0
	for _, rule := range rules {
		for name, value := range rule.Headers {
			parts, size = parts+max(1, len(value)), size+len(name)
			for _, part := range value {
				parts += max(0, len(credentialsIn(name, part.Text))-1)
				size += len(part.Text) + len(part.Secret)
			}
		}
	}
	if len(rules) > maxHeaderRules || parts > MaxHeaderParts || size > maxHeaderBytes {
		return nil, errcode.Errorf(errcode.Invalid, "a sandbox may have header rules for %d hosts, with %d values and %d bytes in all", maxHeaderRules, MaxHeaderParts, maxHeaderBytes)
	}
	for _, rule := range rules {
		next, err := s.sealRule(ctx, rule)
		if err != nil {
			return nil, err
		} else if slices.ContainsFunc(sealed, func(r record.HeaderRule) bool { return r.Host == next.Host }) {
			return nil, errcode.Errorf(errcode.Invalid, "two header rules are for %s; keep one", next.Host)
		}
		sealed = append(sealed, next)
	}
	return sealed, nil
}

func (s *Store) sealRule(ctx context.Context, rule model.HeaderRule) (sealed record.HeaderRule, _ error) {
	to, err := policy.ParseDestination(rule.Host)
	if _, isRange := policy.ParseRange(rule.Host); err != nil || isRange || to.Host == "*" || to.Port != 0 {
		return sealed, errcode.Errorf(errcode.Invalid, "write the host of a header rule as example.com or *.example.com")
	} else if sealed.Host = to.Host; len(rule.Headers) == 0 {
		return sealed, nil
	}
	headers := map[string][]headerPart{}
	for given, value := range rule.Headers {
		name := http.CanonicalHeaderKey(given)
		if !headerName.MatchString(name) {
			return sealed, errcode.Errorf(errcode.Invalid, "the rule for %s has a header whose name is not valid", to.Host)
		} else if slices.Contains(proxyHeaders, name) {
			return sealed, errcode.Errorf(errcode.Invalid, "a rule cannot set the header %s", name)
		} else if headers[name] != nil {
			return sealed, errcode.Errorf(errcode.Invalid, "the rule for %s has the header %.100s twice", to.Host, name)
		}
		headers[name] = []headerPart{}
		for _, part := range value {
			headers[name] = append(headers[name], headerPart(part))
		}
	}
	// For *.DOMAIN, some name beneath it stands for all. Each request is checked again.
	if _, err := s.fill(ctx, headers, to, strings.Replace(to.Host, "*", "_", 1), s.read); err != nil {
		return sealed, err
	}
	plain, err := json.Marshal(headers)
	if err == nil {
		sealed.Sealed, err = s.Keys.Seal(plain, headersPurpose, sealed.Host)
	}
	return sealed, err
}

// ResealHeaders returns rules under the present key, as far as they can be read.
func (s *Store) ResealHeaders(rules []record.HeaderRule) []record.HeaderRule {
	rules = slices.Clone(rules)
	for i, rule := range rules {
		if plain, err := s.Keys.Open(rule.Sealed, headersPurpose, rule.Host); err == nil {
			if sealed, err := s.Keys.Seal(plain, headersPurpose, rule.Host); err == nil {
				rules[i].Sealed = sealed
			}
		}
	}
	return rules
}

// ruleFor returns the rule with the name itself, or else with its longest suffix, or else zero.
func ruleFor(rules []record.HeaderRule, host string, port int) (best record.HeaderRule) {
	for _, rule := range rules {
		if !(policy.SecretHosts{{Host: rule.Host, Port: headersPort}}).Cover(host, port) {
			continue
		} else if !strings.HasPrefix(rule.Host, "*") {
			return rule
		} else if len(rule.Host) > len(best.Host) {
			best = rule
		}
	}
	return best
}

// HasHeaders reports whether rules set a header in the requests to a port of a host.
func HasHeaders(rules []record.HeaderRule, host string, port int) bool {
	return len(ruleFor(rules, host, port).Sealed) > 0
}

// OpenHeaders returns those headers, with the secrets as Recent has them. A guest may see its errors.
func (s *Store) OpenHeaders(ctx context.Context, rules []record.HeaderRule, host string, port int) (Headers, error) {
	rule := ruleFor(rules, host, port)
	if len(rule.Sealed) == 0 {
		return Headers{}, nil
	}
	var headers map[string][]headerPart
	plain, err := s.Keys.Open(rule.Sealed, headersPurpose, rule.Host)
	if err == nil && json.Unmarshal(plain, &headers) != nil {
		err = errAltered
	}
	if err != nil {
		return Headers{}, errcode.Errorf(errcode.Unavailable, "cannot read the header rule for %s: %v; set the rules again", rule.Host, err)
	}
	return s.fill(ctx, headers, policy.Destination{Host: rule.Host}, host, s.readRecent)
}

// fill puts the values of a rule's headers together, for a request to host.
func (s *Store) fill(ctx context.Context, headers map[string][]headerPart, rule policy.Destination, host string, read reader) (Headers, error) {
	filled := Headers{Header: http.Header{}}
	hide := func(name, value string) {
		filled.Secrets = append(filled.Secrets, Secret{Name: name, Value: value, Hosts: policy.SecretHosts{rule}})
	}
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		var value strings.Builder
		for _, part := range headers[name] {
			text := part.Text
			if part.Secret != "" {
				var err error
				if text, err = s.valueFor(ctx, part.Secret, host, read); err != nil {
					return Headers{}, err
				}
				hide(part.Secret, text)
			}
			for _, word := range credentialsIn(name, part.Text) {
				hide("header:"+name, word)
			}
			value.WriteString(text)
		}
		if strings.ContainsFunc(value.String(), unicode.IsControl) {
			return Headers{}, errcode.Errorf(errcode.Invalid, "the header %.100s for %s must be one line without control characters", name, rule.Host)
		}
		filled.Header.Set(name, strings.Trim(value.String(), " "))
	}
	return filled, nil
}

// credentialsIn returns the words of a header's text that may be credentials. Of NAME=VALUE, that is the value too.
func credentialsIn(header, text string) (found []string) {
	if plainHeader.MatchString(header) {
		return nil
	}
	words := strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(` ,;"`, r) })
	forCredentials := credentialHeader.MatchString(header)
	for i, word := range words {
		// In a header for credentials, any word may be one, but for a scheme such as Negotiate.
		certain := forCredentials && (i > 0 || !strings.HasPrefix(text, word+" "))
		_, value, _ := strings.Cut(word, "=")
		for _, word := range []string{word, value} {
			if len(word) >= minCredential && (certain || !ordinaryWord.MatchString(word)) {
				found = append(found, word)
			}
		}
	}
	return found
}

// valueFor returns a secret's value, if that may go to a host.
func (s *Store) valueFor(ctx context.Context, name, host string, read reader) (string, error) {
	if err := CheckName(name); err != nil {
		return "", err
	}
	rules := s.policy()
	secret := granted(rules, name)
	if rules.Secret(name) == nil {
		o, err := read(ctx, name)
		if err != nil {
			s.volumes.Log().Debug("cannot read a header's secret", "error", err)
			return "", errcode.Errorf(errcode.Unavailable, "the daemon cannot read the secret %s from the store", name)
		} else if o.etag != "" {
			secret = s.own(o)
		}
	}
	if secret.Err == nil && len(secret.Hosts) > 0 && !secret.Hosts.Cover(host, headersPort) {
		return "", errcode.Errorf(errcode.Forbidden, "the secret %s is bound to other hosts than those of the header rule that names it", name)
	}
	return secret.Value, secret.Err
}
