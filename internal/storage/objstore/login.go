package objstore

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"slices"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials/processcreds"
	"github.com/aws/smithy-go"

	"wsfs/internal/base/lru"
)

const (
	maxSharedLogins = 64

	anonymous = "an anonymous login"
)

// sharedLogins spares each new Client a helper's run or a request to a login service. Its
// keys are digests of all that a login depends on.
var sharedLogins = lru.New[[sha256.Size]byte, *login](maxSharedLogins, nil)

// login says where a Client's keys come from. It sends no request, and runs no helper.
func (c Config) login(s settings) (*login, error) {
	if c.Anonymous {
		return &login{source: anonymous}, nil
	}
	keys, source := c.Keys, "the configuration"
	if keys == (Keys{}) && c.Profile == "" {
		// The SDK would pass over half of a pair, and log in as someone else.
		keys = Keys{os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_SECRET_ACCESS_KEY"), os.Getenv("AWS_SESSION_TOKEN")}
		source = "the environment"
	}
	if (keys.AccessKey == "") != (keys.SecretKey == "") {
		return nil, s.noKeys(source + " has only one of the access key and the secret key")
	} else if keys.AccessKey != "" {
		return &login{source: source, keys: keys}, keys.check(source)
	}

	if err := c.allowLogin(s); err != nil {
		return nil, err
	}
	l := &login{source: c.loginSource(s), find: func(ctx context.Context) (aws.Credentials, error) { return c.logIn(ctx, s.endpoint) }}
	if found := s.profile.Credentials; found.HasKeys() && s.profile.RoleARN == "" && s.uses(aws.CredentialSourceProfile) {
		l.keys = keysOf(found)
		return l, l.keys.check(l.source)
	}
	digest := sha256.Sum256(fmt.Appendf(nil, "%q %q %x %q", c.Profile, s.endpoint, s.texts, os.Environ()))
	if shared, ok := sharedLogins.Get(digest); ok {
		return shared, nil
	}
	sharedLogins.Add(digest, l, 1)
	return l, nil
}

func keysOf(c aws.Credentials) Keys { return Keys{c.AccessKeyID, c.SecretAccessKey, c.SessionToken} }

func (k Keys) check(source string) error {
	for _, key := range []string{k.AccessKey, k.SecretKey, k.SessionToken} {
		if err := checkWord("a key in "+source, key); err != nil {
			return err
		}
	}
	return nil
}

// uses reports whether the SDK's login has any of these steps.
func (s *settings) uses(steps ...aws.CredentialSource) bool {
	chain, ok := s.provider.(aws.CredentialProviderSource)
	return ok && slices.ContainsFunc(chain.ProviderSources(), func(step aws.CredentialSource) bool { return slices.Contains(steps, step) })
}

// allowLogin refuses the logins that would borrow this machine's identity unasked, or
// show it to a server that is not AWS's.
func (c Config) allowLogin(s settings) error {
	profile := fmt.Sprintf("the AWS profile %q", c.profile())
	instance, asked := s.uses(aws.CredentialSourceIMDS), s.uses(aws.CredentialSourceProfileNamedProvider)
	switch {
	case c.Profile != "" && !asked && (instance || s.uses(aws.CredentialSourceHTTP)):
		return s.noKeys("found none in " + profile)
	case c.Profile != "" && asked && s.profile.BaseEndpoint != "":
		return &Error{ErrConfig, profile + " has credential_source and endpoint_url, so this machine's own login would go to that server",
			"name the S3 server in a services section"}
	case instance && !isAWS(s.endpoint):
		return s.noKeys(fmt.Sprintf("found none in %s or the environment, and an instance's role is only for AWS's own endpoints", profile))
	}
	return nil
}

func (c Config) loginSource(s settings) string {
	switch {
	case s.uses(aws.CredentialSourceEnvVarsSTSWebIDToken):
		return "the web identity's role"
	case s.profile.RoleARN == "" && s.uses(aws.CredentialSourceHTTP):
		return "the container's role"
	case s.profile.RoleARN == "" && s.uses(aws.CredentialSourceIMDS):
		return "the instance's role"
	}
	return fmt.Sprintf("the AWS profile %q", c.profile())
}

// logIn gets keys for an endpoint. It reads the files anew, since other programs put new
// keys there.
func (c Config) logIn(ctx context.Context, endpoint *url.URL) (aws.Credentials, error) {
	s, err := c.settings()
	if err != nil {
		return aws.Credentials{}, err
	}
	if *s.endpoint != *endpoint {
		return aws.Credentials{}, &Error{ErrConfig, fmt.Sprintf("the AWS profile %q is now for another endpoint", c.profile()), "change it back, or start again"}
	}
	if err := c.allowLogin(s); err != nil {
		return aws.Credentials{}, err
	}
	found, err := s.provider.Retrieve(ctx)
	switch {
	case err == nil && found.HasKeys():
		return found, keysOf(found).check(c.loginSource(s))
	case s.profile.RoleARN == "" && s.uses(aws.CredentialSourceIMDS):
		return found, s.noKeys(fmt.Sprintf("found none in the AWS profile %q, the environment or an instance's role", c.profile()))
	}
	hint := "check that login with `aws sts get-caller-identity`"
	if s.uses(aws.CredentialSourceProcess) {
		hint = "run its credential_process yourself to see what it prints"
	} else if s.uses(aws.CredentialSourceSSO, aws.CredentialSourceSSOLegacy) {
		hint = "run `aws sso login`"
	}
	return found, &Error{ErrNoKeys, c.loginSource(s) + ": " + whyNoLogin(ctx, err), hint}
}

// whyNoLogin gives only the parts of an error that cannot hold a secret. The SDK's own
// text quotes what a helper printed, and what a service answered.
func whyNoLogin(ctx context.Context, err error) string {
	var (
		exit    *exec.ExitError
		helper  *processcreds.ProviderError
		refusal smithy.APIError
		request *url.Error
		file    *fs.PathError
	)
	switch {
	case ctx.Err() != nil:
		return fmt.Sprintf("no answer within %v", loginTimeout)
	case errors.As(err, &exit):
		return "the helper ended with " + exit.String()
	case errors.As(err, &helper):
		return "the helper printed no keys in AWS's JSON"
	case errors.As(err, &refusal):
		return fmt.Sprintf("the login service answered %.60q", refusal.ErrorCode())
	case errors.As(err, &request):
		return fmt.Sprintf("cannot reach the login service: %v", request.Err)
	case errors.As(err, &file):
		return file.Error()
	}
	return "its token is missing or has expired, or the login service gave no keys"
}

// LendsLogin reports whether other, which came from Beside, names the profile that c itself
// logs in with, and another endpoint.
func (c Config) LendsLogin(other Config) bool {
	if !c.IsS3() || other.Profile != c.profile() || c.Keys != (Keys{}) || c.Profile == "" && os.Getenv("AWS_ACCESS_KEY_ID") != "" {
		return false
	}
	return !c.sameEndpoint(other)
}

// sameEndpoint is also true if either has invalid settings, and so reaches nothing.
func (c Config) sameEndpoint(other Config) bool {
	own, ownErr := c.endpoint()
	there, err := other.endpoint()
	return ownErr != nil || err != nil || *own == *there
}
