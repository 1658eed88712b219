package objstore_test

import (
	"crypto/sha1"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// These tests give S3's requests to a function, and name loopback mocks for all login services.

const (
	lab      = "http://127.0.0.1:1"
	aws      = "https://s3.amazonaws.com"
	role     = "role_arn = arn:aws:iam::123456789012:role/r\n"
	ssoRole  = "sso_account_id = 123456789012\nsso_role_name = r\n"
	ssoStart = "sso_start_url = https://sso.test\nsso_region = us-east-1\n"
)

func keys(name string) objstore.Keys {
	return objstore.Keys{AccessKey: name, SecretKey: "secret-of-" + name}
}

func keyLines(name string) string {
	return fmt.Sprintf("aws_access_key_id = %s\naws_secret_access_key = secret-of-%[1]s\n", name)
}

type user struct {
	*testenv.Logins
	t          *testing.T
	afterReply func() // of S3
}

// newUser has the config file and the variables. In both, $HOME and $URL are the mock's.
func newUser(t *testing.T, config string, vars ...string) *user {
	testenv.Dir(t).Setenv(t)
	u := &user{testenv.NewLogins(t, keys("given")), t, func() {}}
	for _, setting := range append(u.Vars(), vars...) {
		name, value, _ := strings.Cut(u.expand(setting), "=")
		t.Setenv(name, value)
	}
	u.write("config", config)
	u.write("my tools/helper", `#!/bin/sh
echo >>$HOME/runs
echo '{"Version": 1, "AccessKeyId": "helped", "SecretAccessKey": "secret-of-helped"}'`)
	for name, expires := range map[string]int{"https://sso.test": 2100, "work": 2000} {
		u.write(fmt.Sprintf(".aws/sso/cache/%x.json", sha1.Sum([]byte(name))), fmt.Sprintf(
			`{"accessToken": %q, "expiresAt": "%d-01-01T00:00:00Z", "refreshToken": "r", "clientId": "c", "clientSecret": "s"}`, testenv.LoginToken, expires))
	}
	return u
}

func (u *user) expand(text string) string {
	return strings.NewReplacer("$HOME", u.Home, "$URL", u.URL).Replace(text)
}

func (u *user) write(name, text string) {
	path := filepath.Join(u.Home, name)
	must(u.t, os.MkdirAll(filepath.Dir(path), 0o700))
	must(u.t, os.WriteFile(path, []byte(u.expand(text)), 0o700))
}

var accessKey = regexp.MustCompile(`Credential=([^/]*)|$`)

// connect returns a function that makes a request, and returns the access key that signed it.
// The server rejects the key "revoked".
func (u *user) connect(cfg objstore.Config) func() (string, error) {
	client, err := objstore.NewClient(cfg)
	if err != nil {
		return func() (string, error) { return "", err }
	}
	var signer string
	client.Intercept(func(r *http.Request) *http.Response {
		defer u.afterReply()
		if signer = accessKey.FindStringSubmatch(r.Header.Get("Authorization"))[1]; signer == "revoked" {
			return &http.Response{StatusCode: http.StatusForbidden, Body: io.NopCloser(strings.NewReader("<Error><Code>ExpiredToken</Code></Error>"))}
		}
		return &http.Response{StatusCode: http.StatusNoContent}
	})
	return func() (string, error) {
		signer = ""
		err := client.Touch(u.t.Context())
		return signer, err
	}
}

func (u *user) wantSigner(request func() (string, error), want string) {
	u.t.Helper()
	if got, err := request(); got != want || err != nil {
		u.t.Fatalf("signed by %q, with the error %v; want %q", got, err, want)
	}
}

var (
	webIdentity = []string{"AWS_WEB_IDENTITY_TOKEN_FILE=$HOME/token", "AWS_ROLE_ARN=arn:aws:iam::123456789012:role/r"}
	podRole     = []string{"AWS_CONTAINER_CREDENTIALS_FULL_URI=$URL/container", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=$HOME/token"}
	taskRole    = []string{"AWS_CONTAINER_CREDENTIALS_FULL_URI=$URL/container", "AWS_CONTAINER_AUTHORIZATION_TOKEN=" + testenv.LoginToken}
	ownKeys     = []string{"AWS_ACCESS_KEY_ID=own", "AWS_SECRET_ACCESS_KEY=secret-of-own"}
)

func TestEachLoginIsMadeOnceAndRenewed(t *testing.T) {
	for name, c := range map[string]struct {
		config, asked string
		vars          []string
	}{
		"role":             {"[default]\n" + role + "source_profile = base\n[profile base]\n" + keyLines("base"), "AssumeRole", nil},
		"role of a helper": {"[default]\n" + role + "source_profile = base\n[profile base]\ncredential_process = '$HOME/my tools/helper'", "AssumeRole", nil},
		"web identity":     {"", "AssumeRoleWithWebIdentity", webIdentity},
		"pod":              {"", "container", podRole},
		"task":             {"", "container", taskRole},
		"instance":         {"", "instance-token instance-role instance", nil},
		"sso":              {"[default]\n" + ssoRole + ssoStart, "sso", nil},
		"sso session":      {"[default]\nsso_session = work\n" + ssoRole + "[sso-session work]\n" + ssoStart, "sso-token sso", nil},
	} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t, c.config, c.vars...)
			for range 2 {
				request := u.connect(objstore.Config{Endpoint: aws})
				u.wantSigner(request, "given")
				u.wantSigner(request, "given")
			}
			if got := strings.Join(u.Asked(), " "); got != c.asked {
				t.Errorf("asked for %q, want %q", got, c.asked)
			}

			request := u.connect(objstore.Config{Endpoint: "s3.eu-west-3.amazonaws.com"})
			u.Give(keys("revoked"), time.Hour)
			u.afterReply = func() { u.Give(keys("renewed"), time.Hour) }
			u.wantSigner(request, "renewed")
		})
	}
}

func TestAFailedRenewalIsRetriedWhileTheOldKeysServe(t *testing.T) {
	u := newUser(t, "", webIdentity...)
	u.Give(keys("first"), 2*time.Second)
	request := u.connect(objstore.Config{Endpoint: lab})
	u.wantSigner(request, "first")
	u.Give(objstore.Keys{}, 0)
	var err error
	servedAfterAFailure := false
	testenv.Eventually(t, "the keys to expire", func() bool {
		failed := len(u.Asked()) > 1
		_, err = request()
		servedAfterAFailure = servedAfterAFailure || failed && err == nil
		return err != nil
	})
	if wantErr(t, err, objstore.ErrRenewal); !objstore.Transient(err) || !servedAfterAFailure || len(u.Asked()) > 4 {
		t.Errorf("got %v after %q; the old keys served meanwhile: %v", err, u.Asked(), servedAfterAFailure)
	}
	u.Give(keys("second"), time.Hour)
	testenv.Eventually(t, "new keys", func() bool {
		signer, _ := request()
		return signer == "second"
	})
}

func TestRejectedKeysAreReadAgain(t *testing.T) {
	u := newUser(t, "[default]\nendpoint_url = "+lab+"\n"+keyLines("revoked"))
	request, moved := u.connect(objstore.Config{}), u.connect(objstore.Config{})
	u.write("credentials", "[default]\n"+keyLines("rotated"))
	u.wantSigner(request, "rotated")

	u.write("config", "[default]\nendpoint_url = http://127.0.0.1:2\n")
	if signer, err := moved(); signer != "revoked" || err == nil {
		t.Errorf("the keys %q of another endpoint were used: %v", signer, err)
	}
}

func TestAHelperRunsOnce(t *testing.T) {
	for _, command := range []string{`"$HOME/my tools/helper"`, `"$HOME/my tools/helper" "an argument"`, `$HOME/my\ tools/helper get`} {
		u := newUser(t, "[default]\r\ncredential_process = "+command+"\r\n")
		for range 3 {
			u.wantSigner(u.connect(objstore.Config{Endpoint: lab}), "helped")
		}
		if runs, _ := os.ReadFile(filepath.Join(u.Home, "runs")); len(runs) != 1 {
			t.Errorf("%s ran %d times", command, len(runs))
		}
	}
}

func TestLoginsThatAreRefused(t *testing.T) {
	const mount = "[profile mount]\nregion = eu-west-3\n"
	for name, c := range map[string]struct {
		cfg          objstore.Config
		config, want string
		vars         []string
	}{
		"instance, other server":     {objstore.Config{Endpoint: lab}, "[default]\ndefaults_mode = auto\n", "only for AWS's own", nil},
		"its role, other server":     {objstore.Config{Endpoint: lab}, "[default]\n" + role + "credential_source = Ec2InstanceMetadata\n", "only for AWS's own", nil},
		"empty profile, instance":    {objstore.Config{Endpoint: aws, Profile: "mount"}, mount, `none in the AWS profile "mount"`, nil},
		"empty profile, pod":         {objstore.Config{Endpoint: lab, Profile: "mount"}, mount, `none in the AWS profile "mount"`, podRole},
		"empty profile, web":         {objstore.Config{Endpoint: lab, Profile: "mount"}, mount, `none in the AWS profile "mount"`, webIdentity},
		"empty profile, variables":   {objstore.Config{Endpoint: lab, Profile: "mount"}, mount + "[default]\n" + keyLines("own"), `none in the AWS profile "mount"`, ownKeys},
		"role without a source":      {objstore.Config{Endpoint: lab, Profile: "mount"}, mount + role, `none in the AWS profile "mount"`, podRole},
		"own keys to another STS":    {objstore.Config{Profile: "mount"}, mount + role + "credential_source = Environment\nendpoint_url = $URL\n", "own login", ownKeys},
		"missing profile":            {objstore.Config{Endpoint: lab, Profile: "mount"}, "", `no AWS profile "mount"`, ownKeys},
		"missing profile, endpoint":  {objstore.Config{}, "", `no AWS profile "typo"`, append(ownKeys, "AWS_PROFILE=typo")},
		"missing profile, keys":      {objstore.Config{Endpoint: aws}, "", `no AWS profile "typo"`, append(podRole, "AWS_PROFILE=typo")},
		"half of the variables":      {objstore.Config{Endpoint: lab}, "[default]\n" + keyLines("x"), "only one of", ownKeys[:1]},
		"half of a profile":          {objstore.Config{Endpoint: lab}, "[default]\naws_secret_access_key = secret-of-x\n", "partial credentials", nil},
		"unreadable file":            {objstore.Config{Endpoint: lab}, "", "is a directory", []string{"AWS_SHARED_CREDENTIALS_FILE=$HOME"}},
		"helper that fails":          {objstore.Config{Endpoint: lab}, "[default]\ncredential_process = echo secret-of-x; exit 3\n", "exit status 3", nil},
		"helper that prints prose":   {objstore.Config{Endpoint: lab}, "[default]\ncredential_process = echo secret-of-x\n", "printed no keys", nil},
		"missing token":              {objstore.Config{Endpoint: lab}, "", "token is missing", []string{"AWS_WEB_IDENTITY_TOKEN_FILE=$HOME/absent", webIdentity[1]}},
		"single sign-on, logged out": {objstore.Config{Endpoint: lab}, "[default]\nsso_session = other\n" + ssoRole + "[sso-session other]\n" + ssoStart, "aws sso login", nil},
	} {
		t.Run(name, func(t *testing.T) {
			u := newUser(t, c.config, c.vars...)
			signer, err := u.connect(c.cfg)()
			if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "secret-of") || objstore.Transient(err) {
				t.Errorf("got %v, want %q", err, c.want)
			}
			if asked := u.Asked(); signer != "" || len(asked) > 0 {
				t.Errorf("signed by %q, after asking for %q", signer, asked)
			}
		})
	}
}

func TestAServicesRefusalIsNamedButNotQuoted(t *testing.T) {
	u := newUser(t, "", webIdentity...)
	u.Give(objstore.Keys{}, 0)
	checks := objstore.Diagnose(t.Context(), objstore.Config{URL: "s3://bkt", Endpoint: u.URL})
	if last := checks[len(checks)-1]; last.Name != "keys" || !strings.Contains(last.Detail, "AccessDenied") || strings.Contains(last.Detail, testenv.LoginToken) {
		t.Errorf("got %+v", checks)
	}
}

func TestAnonymousSendsNoKeys(t *testing.T) {
	u := newUser(t, "", ownKeys...)
	u.wantSigner(u.connect(objstore.Config{Endpoint: aws, Anonymous: true}), "")
	u.wantSigner(u.connect(objstore.Config{Endpoint: aws}), "own")
}

func TestTheOwnProfileIsNotLent(t *testing.T) {
	u := newUser(t, "[default]\n"+keyLines("own")+"[profile other]\n"+keyLines("other"))
	own := objstore.Config{URL: "s3://bkt", Endpoint: lab}
	for _, c := range []struct {
		endpoint, profile string
		want              bool
	}{{aws, "default", true}, {lab, "default", false}, {"", "default", false}, {aws, "other", false}} {
		if got := own.LendsLogin(own.Beside("s3://data", c.endpoint, c.profile)); got != c.want {
			t.Errorf("%+v: got %v", c, got)
		}
	}
	t.Setenv("AWS_DEFAULT_PROFILE", "other")
	u.wantSigner(u.connect(own), "other")
	if !own.LendsLogin(own.Beside("s3://data", aws, "other")) {
		t.Error("the profile that AWS_DEFAULT_PROFILE names is lent")
	}
}

func TestAMissingProfileThatNothingIsNeededFrom(t *testing.T) {
	u := newUser(t, "", append(ownKeys, "AWS_PROFILE=elsewhere", "AWS_ENDPOINT_URL="+lab)...)
	u.wantSigner(u.connect(objstore.Config{}), "own")
	u.wantSigner(u.connect(objstore.Config{Anonymous: true}), "")
}

func TestAConfigSectionWithoutTheWordProfileKeepsItsEndpoint(t *testing.T) {
	const right, wrong = "\nendpoint_url = " + lab + "\n", "\nendpoint_url = http://127.0.0.1:2\n"
	for _, config := range []string{"[lab]" + right, "[default]" + wrong + " [ lab ] # ours" + right, "[profile lab]" + right + "[lab]" + wrong} {
		u := newUser(t, config)
		u.write("credentials", "[lab]\n"+keyLines("lab"))
		cfg := objstore.Config{URL: "s3://bkt", Profile: "lab"}
		if u.wantSigner(u.connect(cfg), "lab"); cfg.ID() != "s3://bkt@"+lab {
			t.Errorf("with %q the store is %s", config, cfg.ID())
		}
	}
}

func TestFilesAsEditorsSaveThem(t *testing.T) {
	text := strings.ReplaceAll("[default]\nendpoint_url = "+lab+"\n"+keyLines("saved"), "\n", "\r\n")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	must(t, err)
	for _, saved := range []string{text, "\ufeff" + text, utf16, strings.ReplaceAll(text, "\n", "")} {
		u := newUser(t, saved)
		u.wantSigner(u.connect(objstore.Config{}), "saved")
		if got := (objstore.Config{URL: "s3://bkt"}).ID(); got != "s3://bkt@"+lab {
			t.Errorf("the store is %s", got)
		}
	}
}
