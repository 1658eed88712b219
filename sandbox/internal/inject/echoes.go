package inject

import (
	"encoding/base64"
	"slices"
	"strings"
	"sync"

	"wsfs/sandbox/internal/secrets"
	"wsfs/sandbox/policy"
)

const (
	// maxOldValues bounds the values that are remembered after a rotation or a removal.
	maxOldValues = 64

	// These bound the Basic logins that are remembered, and the bytes of each as the guest gave it.
	// An echo of any other still loses the value, but does not decode to what the guest sent.
	maxLogins, maxLogin = 32, 512

	// minEncoded is the shortest piece of base64 that is looked for. A shorter one occurs by chance.
	minEncoded = 8
)

// echo is a text that some hosts may send back, and what the guest gets instead.
type echo struct {
	text, replacement string
	hosts             policy.SecretHosts
}

func (e echo) equal(other echo) bool {
	return e.text == other.text && e.replacement == other.replacement && slices.Equal(e.hosts, other.hosts)
}

// echoes is what a guest's servers may have been sent.
type echoes struct {
	mu                      sync.Mutex // guards the fields below
	values, logins, headers []echo     // the least recently used first
	version                 int        // changes with each new one
}

func (e *echoes) addValues(all []secrets.Secret) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, secret := range all {
		if len(secret.Hosts) > 0 {
			e.add(&e.values, echo{secret.Value, Placeholder(secret.Name), secret.Hosts}, len(all)+maxOldValues)
		}
	}
}

// addHeaders takes the secrets in the headers of a rule.
func (e *echoes) addHeaders(all []secrets.Secret) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, secret := range all {
		e.add(&e.headers, echo{secret.Value, Placeholder(secret.Name), secret.Hosts}, secrets.MaxHeaderParts+maxOldValues)
	}
}

// addLogin takes the base64 of a Basic login, as it is sent and as the guest gave it.
func (e *echoes) addLogin(to policy.Destination, sent, given string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(given) <= maxLogin {
		e.add(&e.logins, echo{sent, given, policy.SecretHosts{to}}, maxLogins)
	}
}

func (e *echoes) add(list *[]echo, used echo, limit int) {
	if i := slices.IndexFunc(*list, used.equal); i >= 0 {
		*list = append(slices.Delete(*list, i, i+1), used)
		return
	}
	*list = append(slices.Delete(*list, 0, max(0, len(*list)+1-limit)), used)
	e.version++
}

// scrubberFor returns last if that is up to date. It leaves out what is bound only to other hosts.
// Otherwise any host could test guesses at those secrets, by watching what the guest receives.
func (e *echoes) scrubberFor(to policy.Destination, last *scrubber) *scrubber {
	e.mu.Lock()
	defer e.mu.Unlock()
	if last != nil && last.version == e.version {
		return last
	}
	replacements := map[string]string{}
	for _, value := range slices.Concat(e.headers, e.values) {
		if value.hosts.Cover(to.Host, to.Port) {
			addForms(replacements, value.text, value.replacement)
		}
	}
	for _, login := range e.logins {
		if login.hosts.Cover(to.Host, to.Port) {
			replacements[login.text] = login.replacement
		}
	}
	return newScrubber(e.version, replacements)
}

// addForms adds the forms that a value takes in a server, before any escaping.
func addForms(replacements map[string]string, value, placeholder string) {
	trimmed := strings.Trim(value, " ") // as a header's value is
	var latin1 strings.Builder          // many servers read headers as that
	for _, b := range []byte(trimmed) {
		latin1.WriteRune(rune(b))
	}
	replacements[trimmed], replacements[latin1.String()] = placeholder, placeholder
	for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
		for offset := range 3 {
			if encoded := encodeAt(encoding, offset, trimmed); len(encoded) >= minEncoded {
				replacements[encoded] = encodeAt(encoding, offset, placeholder)
			}
		}
	}
}

// encodeAt returns the characters that depend only on text, in the base64 of anything that has
// it at an offset.
func encodeAt(encoding *base64.Encoding, offset int, text string) string {
	encoded := encoding.EncodeToString(append(make([]byte, offset), text...))
	start, end := (offset*8+5)/6, (offset+len(text))*8/6
	return encoded[start:max(start, end)]
}
