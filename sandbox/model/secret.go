package model

import "time"

// SecretSpec sets one of a namespace's own secrets. A setting that is nil or empty stays as it was;
// a list or map with no entries clears it.
type SecretSpec struct {
	Name  string
	Value string
	// Variable is what jobs find it in. For a new secret the default is its name.
	Variable string
	// Hosts binds the secret to these hosts. Its value then never enters a guest.
	Hosts  []string
	Labels map[string]string

	// IfAbsent fails if the secret exists, and IfExists fails if it does not.
	IfAbsent, IfExists bool
}

// Secret describes a secret that a namespace's sandboxes may ask for. It never has the value.
type Secret struct {
	Name     string
	Variable string
	Hosts    []string
	// Operator is set if the policy defines it. It then has none of the fields below but Problem.
	Operator bool

	ID               string // differs between two secrets that had the same name
	Version          int64  // 1 at first, and one more after each change
	Created, Updated time.Time
	Labels           map[string]string
	KeyID            string // of the key that it is encrypted under

	// Problem says why this daemon cannot give it to jobs.
	Problem string
	// Notices are set only in the result of a change.
	Notices []string
}

// HeaderRule sets headers in a guest's requests to port 443 of a host. The guest never gets their values,
// and no call returns them. Of the rules that match a host, only the most specific applies.
type HeaderRule struct {
	Host    string // a name, or *.DOMAIN
	Headers map[string][]HeaderPart
}

// HeaderPart is a piece of a header's value: a text, or else the present value of the secret with a name.
type HeaderPart struct{ Text, Secret string }
