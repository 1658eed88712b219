package testenv

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
)

// LoginToken is what Logins wants as a web identity, a container's authorization and an SSO token.
const LoginToken = "token-that-no-log-may-show"

// Logins is one loopback server that stands for all of AWS's login services: STS, SSO, the
// container's endpoint and the instance's metadata.
type Logins struct {
	URL  string
	Home string // has the file "token" with LoginToken

	mu       sync.Mutex // guards the fields below
	keys     objstore.Keys
	lifetime time.Duration
	asked    []string
}

// NewLogins returns services that give out keys for an hour, until the test ends.
func NewLogins(t testing.TB, keys objstore.Keys) *Logins {
	l := &Logins{Home: t.TempDir(), keys: keys, lifetime: time.Hour}
	if err := os.WriteFile(filepath.Join(l.Home, "token"), []byte(LoginToken), 0o600); err != nil {
		t.Fatal(err)
	}
	server := httptest.NewServer(http.HandlerFunc(l.serve))
	t.Cleanup(server.Close)
	l.URL = server.URL
	return l
}

// Vars follow those of an Env. They take away its keys, lead to these services in place of
// every real one, and name the files "config" and "credentials" in Home.
func (l *Logins) Vars() []string {
	vars := []string{
		"HOME=" + l.Home, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_SESSION_TOKEN=",
		"AWS_CONFIG_FILE=" + filepath.Join(l.Home, "config"), "AWS_SHARED_CREDENTIALS_FILE=" + filepath.Join(l.Home, "credentials"),
		"AWS_EC2_METADATA_SERVICE_ENDPOINT=" + l.URL, "AWS_EC2_METADATA_DISABLED=false", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS=false",
	}
	for _, service := range []string{"STS", "SSO", "SSO_OIDC", "SIGNIN"} {
		vars = append(vars, "AWS_ENDPOINT_URL_"+service+"="+l.URL)
	}
	return vars
}

// Give changes the keys that the services give out. With none, they refuse everyone.
func (l *Logins) Give(keys objstore.Keys, lifetime time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.keys, l.lifetime = keys, lifetime
}

// Asked returns the kinds of the requests so far, in order.
func (l *Logins) Asked() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return append([]string(nil), l.asked...)
}

func (l *Logins) serve(w http.ResponseWriter, r *http.Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	k, expires := l.keys, time.Now().Add(l.lifetime).UTC()
	kind, allowed := r.FormValue("Action"), true
	var reply any = map[string]any{"Code": "Success", "AccessKeyId": k.AccessKey, "SecretAccessKey": k.SecretKey, "Token": k.SessionToken, "Expiration": expires}
	switch path := r.URL.Path; {
	case kind != "":
		allowed = r.FormValue("WebIdentityToken") == LoginToken || r.Header.Get("Authorization") != ""
		reply = fmt.Sprintf("<%[1]sResponse><%[1]sResult><Credentials><AccessKeyId>%s</AccessKeyId><SecretAccessKey>%s</SecretAccessKey>"+
			"<SessionToken>%s</SessionToken><Expiration>%s</Expiration></Credentials></%[1]sResult></%[1]sResponse>",
			kind, k.AccessKey, k.SecretKey, k.SessionToken, expires.Format(time.RFC3339Nano))
	case path == "/container":
		kind, allowed = "container", r.Header.Get("Authorization") == LoginToken
	case path == "/federation/credentials":
		kind, allowed = "sso", r.Header.Get("X-Amz-Sso_bearer_token") == LoginToken
		reply = map[string]any{"roleCredentials": map[string]any{
			"accessKeyId": k.AccessKey, "secretAccessKey": k.SecretKey, "sessionToken": k.SessionToken, "expiration": expires.UnixMilli(),
		}}
	case path == "/token":
		kind, reply = "sso-token", map[string]any{"accessToken": LoginToken, "expiresIn": 3600}
	case path == "/latest/api/token":
		w.Header().Set("X-Aws-Ec2-Metadata-Token-Ttl-Seconds", "60")
		kind, reply = "instance-token", "session"
	case strings.HasSuffix(path, "/security-credentials/"):
		kind, reply = "instance-role", "role"
	default:
		kind, allowed = "instance", strings.HasSuffix(path, "/security-credentials/role")
	}
	l.asked = append(l.asked, kind)
	if text, isText := reply.(string); !allowed || k == (objstore.Keys{}) {
		w.WriteHeader(http.StatusForbidden)
		fmt.Fprintf(w, "<ErrorResponse><Error><Code>AccessDenied</Code><Message>%s</Message></Error></ErrorResponse>", LoginToken)
	} else if isText {
		fmt.Fprint(w, text)
	} else {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(reply) // the client may have gone
	}
}
