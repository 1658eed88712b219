package e2b

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"wsfs/internal/base/errcode"
	"wsfs/internal/base/throttle"
	"wsfs/sandbox"
)

const (
	// maxSigned bounds the text that is hashed for each sandbox.
	maxSigned = 8 << 10

	// listInterval spaces the listings of a namespace's sandboxes, which any wrong signature asks for.
	listInterval = 2 * time.Second
	listTimeout  = time.Minute
)

// The SDKs' own tests match the first text.
var (
	errExpired      = errcode.New(errcode.Unauthorized, "signature is already expired")
	errBadSignature = errcode.New(errcode.Unauthorized, "the signature is wrong, or its sandbox is gone")
)

// signature is what an SDK has made of an access token, to allow the reading or writing of one path as one user.
type signature struct {
	given         string
	before, after string // the token's neighbours in the text that was hashed
}

func parseSignature(r *http.Request) (signature, error) {
	query, operation := r.URL.Query(), "read"
	if r.Method == http.MethodPost {
		operation = "write"
	}
	s := signature{given: query.Get("signature"), before: query.Get("path") + ":" + operation + ":" + query.Get("username") + ":"}
	if query.Has("signature_expiration") {
		expires, err := strconv.ParseInt(query.Get("signature_expiration"), 10, 64)
		if err != nil {
			return s, errBadSignature
		} else if expires < time.Now().Unix() {
			return s, errExpired
		}
		s.after = ":" + strconv.FormatInt(expires, 10)
	}
	// With a colon in the user, one text could stand for two paths.
	if len(s.before) > maxSigned || strings.Contains(query.Get("username"), ":") {
		return s, errBadSignature
	}
	return s, nil
}

func (s signature) isBy(caller Caller, id string) bool {
	token, err := caller.token(id, forAccess)
	sum := sha256.Sum256([]byte(s.before + token + s.after))
	return err == nil && equal(s.given, "v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
}

// bySignature finds the caller and the sandbox of a signed URL. Under E2B_SANDBOX_URL that names no
// sandbox, so if named is empty it tries them all.
func (d *Door) bySignature(r *http.Request, named string) (_ Caller, id string, _ error) {
	const maxID = 64
	s, err := parseSignature(r)
	if err != nil {
		return Caller{}, "", err
	}
	callers := d.daemon.Callers()
	if named != "" {
		for _, caller := range callers {
			if len(named) <= maxID && s.isBy(caller, named) {
				return caller, named, nil
			}
		}
		return Caller{}, "", errBadSignature
	}
	if caller, id := d.search(r.Context(), s, callers); id != "" {
		return caller, id, nil
	}
	refusal, refreshed := errBadSignature, map[*Namespace]bool{}
	for _, caller := range callers {
		if n := caller.Namespace; !refreshed[n] {
			refreshed[n] = true
			if n.known.refresh(r.Context()) != nil { // the store's error is not for strangers
				refusal = errcode.New(errcode.Unavailable, "the signature cannot be checked, since the sandboxes cannot be listed")
			}
		}
	}
	if caller, id := d.search(r.Context(), s, callers); id != "" {
		return caller, id, nil
	}
	return Caller{}, "", refusal
}

// search tries the sandboxes that are known. Strangers can ask for it, so all searches share one CPU.
func (d *Door) search(ctx context.Context, s signature, callers []Caller) (_ Caller, id string) {
	if d.searching.Acquire(ctx, 1) != nil {
		return Caller{}, ""
	}
	defer d.searching.Release(1)
	for _, caller := range callers {
		for _, id := range *caller.Namespace.known.ids.Load() {
			if s.isBy(caller, id) {
				return caller, id
			}
		}
	}
	return Caller{}, ""
}

// knownIDs is the IDs of a namespace's sandboxes, as last listed.
type knownIDs struct {
	manager  *sandbox.Manager
	listings *throttle.Throttle
	ids      atomic.Pointer[[]string]
}

func newKnownIDs(manager *sandbox.Manager) *knownIDs {
	k := &knownIDs{manager: manager, listings: throttle.New(listInterval)}
	k.ids.Store(new([]string))
	return k
}

func (k *knownIDs) refresh(ctx context.Context) error {
	return k.listings.Do(ctx, func() error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), listTimeout) // others share the listing
		defer cancel()
		all, err := k.manager.List(ctx)
		if err != nil {
			return err
		}
		ids := make([]string, len(all))
		for i, box := range all {
			ids[i] = box.ID
		}
		k.ids.Store(&ids)
		return nil
	})
}
