package sandbox

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strings"

	"wsfs/sandbox/internal/inject"
	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/internal/secrets"
)

// jobEnv is what a job gets of its sandbox's variables and secrets.
type jobEnv struct {
	variables map[string]string
	given     []string         // the values among them that are secrets
	bound     []secrets.Secret // those with hosts, whose values must stay on the host
}

// jobEnv reads the secrets anew. It fails rather than leave out a variable or a secret, unless the
// job's own variables replace it.
func (v *vm) jobEnv(ctx context.Context, r record.Record, own map[string]string) (env jobEnv, _ error) {
	all, err := v.secrets.Resolve(ctx, r)
	if err != nil {
		return env, err
	}
	ofSecrets := map[string]string{}
	for _, secret := range all {
		switch _, replaced := own[secret.Variable]; {
		case secret.Err != nil && (!replaced || secret.Variable == ""):
			return env, secret.Err
		case secret.Err != nil:
		case len(secret.Hosts) > 0:
			ofSecrets[secret.Variable], env.bound = inject.Placeholder(secret.Name), append(env.bound, secret)
		default:
			ofSecrets[secret.Variable], env.given = secret.Value, append(env.given, secret.Value)
		}
	}
	if env.variables, err = v.records.OpenEnv(r, own); err != nil {
		return env, err
	}
	maps.Copy(env.variables, ofSecrets)
	return env, nil
}

// values returns those of all its secrets.
func (e jobEnv) values() []string {
	values := slices.Clone(e.given)
	for _, secret := range e.bound {
		values = append(values, secret.Value)
	}
	return values
}

// secretsIn returns what must be hidden in a text that comes from the guest, without asking the store.
// The list's prints find all that the guest was given, by any daemon and before any rotation. The
// last release kept no prints, so the operator's present values count too. It reports false if it has neither.
func (k *jobKeeper) secretsIn(text []byte) (values []string, known bool) {
	var prints secrets.Prints
	if list := k.listed.Load(); list != nil {
		prints = list.Prints()
	} else {
		prints = k.storedPrints()
	}
	known = true
	for _, secret := range k.secrets.Granted(k.claim.Record()) {
		values = append(values, secret.Value)
		known = known && (secret.Err == nil || len(prints) > 0)
	}
	return append(secrets.Spellings(values), prints.Find(text)...), known
}

// storedPrints is for a guest that is being adopted, whose jobs run before the list is open.
func (k *jobKeeper) storedPrints() secrets.Prints {
	list, _ := k.readFile() // openAndWatch tells of a list that is lost
	return list.Prints
}

// conceal replaces the secrets in a text, and also any of more.
func (k *jobKeeper) conceal(text string, more ...string) string {
	if text == "" {
		return ""
	}
	values, _ := k.secretsIn([]byte(text))
	values = append(values, secrets.Spellings(more)...)
	slices.SortFunc(values, func(a, b string) int { return len(b) - len(a) })
	for _, value := range values {
		text = strings.ReplaceAll(text, value, "***")
	}
	return text
}

// mask returns a copy of output with an asterisk for each byte of a value, so that offsets stay true.
func mask(output []byte, values []string) []byte {
	masked := bytes.Clone(output)
	for _, value := range values {
		for at, done := 0, 0; value != ""; at++ {
			next := bytes.Index(output[at:], []byte(value))
			if next < 0 {
				break
			}
			at += next
			for done = max(done, at); done < at+len(value); done++ {
				masked[done] = '*'
			}
		}
	}
	return masked
}
