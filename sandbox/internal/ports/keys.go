package ports

import (
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"wsfs/sandbox/internal/record"
	"wsfs/sandbox/policy"
)

// never is the expiry of a lasting token. With one key and subject, such a token is always the same.
var never = time.Unix(0, math.MaxInt64)

// keys signs and checks tokens. Each token has a subject: the ID of an exposure, or a sandbox and a purpose.
//
// A token is signed with the API key that asked for it, so it is good on every daemon that has
// that key, and ends when the key is withdrawn. Without an API key it is signed with the daemon's
// own. The store has neither.
type keys struct {
	own     string
	storeID string
	policy  *policy.Live
}

func sum(key []byte, text string) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write([]byte(text))
	return mac.Sum(nil)
}

func (k *keys) derive(key policy.TokenKey, subject string) []byte {
	if key == (policy.TokenKey{}) {
		return sum([]byte(k.own), subject)
	}
	// A token's holder lacks the store's ID, and so cannot test guesses at the API key.
	return sum(sum(key[:], k.storeID), subject)
}

func (k *keys) sign(key policy.TokenKey, subject string, expires time.Time) string {
	return makeToken(k.derive(key, subject), expires)
}

func (k *keys) all() []policy.TokenKey { return append(k.policy.Now().TokenKeys(), policy.TokenKey{}) }

func (k *keys) check(subject, token string) (expires time.Time, err error) {
	for _, key := range k.all() {
		if expires, err = checkToken(k.derive(key, subject), token); !errors.Is(err, errBadToken) {
			break
		}
	}
	return expires, err
}

func purposeSubject(id, purpose string) string { return fmt.Sprintf("sandbox %q for %q", id, purpose) }

// exchange returns the exposure's own token for one of its TokenPurpose, and any other as it is.
func (k *keys) exchange(id string, e record.Exposure, token string) string {
	if lasting, ok := strings.CutPrefix(token, id+"."); ok && e.TokenPurpose != "" {
		for _, key := range k.all() {
			if _, err := checkToken(k.derive(key, purposeSubject(id, e.TokenPurpose)), lasting); err == nil {
				return k.sign(key, e.ID, never)
			}
		}
	}
	return token
}

// LastingToken returns the token that a key gets for a sandbox and a purpose.
func (t *Table) LastingToken(key policy.TokenKey, id, purpose string) (string, error) {
	if err := t.PrepareToSign(key); err != nil {
		return "", err
	}
	return t.keys.sign(key, purposeSubject(id, purpose), never), nil
}
