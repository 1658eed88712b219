package objstore

import (
	"cmp"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"github.com/minio/minio-go/v7/pkg/credentials"
	"gopkg.in/ini.v1"
)

const (
	awsEndpoint   = "https://s3.amazonaws.com"
	defaultRegion = "us-east-1"
)

func (c Config) profile() string {
	return cmp.Or(c.Profile, os.Getenv("AWS_PROFILE"), "default")
}

// profileSettings returns the profile's section of the AWS config file. A file
// that is missing or unreadable has no settings; if the keys are to come from
// it, credentials reports why.
func (c Config) profileSettings() map[string]string {
	path := os.Getenv("AWS_CONFIG_FILE")
	if path == "" {
		home, err := os.UserHomeDir()
		if err != nil {
			return nil
		}
		path = filepath.Join(home, ".aws", "config")
	}
	file, err := ini.LoadSources(ini.LoadOptions{AllowNestedValues: true}, path)
	if err != nil {
		return nil
	}
	for _, name := range []string{"profile " + c.profile(), c.profile()} {
		if section, err := file.GetSection(name); err == nil {
			return section.KeysHash()
		}
	}
	return nil
}

// endpoint returns the server and the region to sign for.
func (c Config) endpoint() (*url.URL, string, error) {
	settings := c.profileSettings()
	u, err := parseEndpoint(cmp.Or(c.Endpoint, os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"),
		settings["endpoint_url"], awsEndpoint))
	region := cmp.Or(c.Region, os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION"), settings["region"], defaultRegion)
	return u, region, cmp.Or(err, checkWord("the region", region))
}

// parseEndpoint returns the scheme and host in canonical form. Its error does
// not quote the text, which may hold a password.
func parseEndpoint(text string) (*url.URL, error) {
	if err := checkWord("the endpoint", text); err != nil {
		return nil, err
	} else if strings.ContainsAny(text, quotes) {
		return nil, &Error{ErrConfig, "the endpoint has a quote in it", "remove it"}
	}
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	u, err := url.Parse(text)
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" ||
		u.User != nil || strings.Trim(u.Path, "/") != "" || u.RawQuery != "" ||
		strings.Contains(u.Hostname(), ":") != strings.HasPrefix(u.Host, "[") {
		return nil, &Error{ErrConfig, "the endpoint is not of the form http[s]://HOST[:PORT]",
			"correct --endpoint or AWS_ENDPOINT_URL; the bucket belongs in the s3:// URL"}
	}
	host := strings.ToLower(u.Host)
	if port := u.Port(); port == "" || (u.Scheme == "http" && port == "80") || (u.Scheme == "https" && port == "443") {
		host = strings.TrimSuffix(host, ":"+port)
	}
	return &url.URL{Scheme: u.Scheme, Host: host}, nil
}

// credentials returns the keys and where they came from. It never falls back
// to anonymous access or to a cloud's instance metadata service.
func (c Config) credentials() (creds *credentials.Credentials, source string, err error) {
	const hint = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
	keys, source := c.Keys, "the configuration"
	if keys == (Keys{}) && c.Profile == "" {
		keys = Keys{os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_SECRET_ACCESS_KEY"), os.Getenv("AWS_SESSION_TOKEN")}
		source = "the environment"
	}
	if keys.AccessKey != "" && keys.SecretKey != "" {
		for _, key := range []string{keys.AccessKey, keys.SecretKey, keys.SessionToken} {
			if err := checkWord("a key in "+source, key); err != nil {
				return nil, "", err
			}
		}
		return credentials.NewStaticV4(keys.AccessKey, keys.SecretKey, keys.SessionToken), source, nil
	}
	if keys.AccessKey != "" || keys.SecretKey != "" {
		return nil, "", &Error{ErrNoKeys, source + " has only one of the access key and the secret key", hint}
	}

	source = fmt.Sprintf("the AWS profile %q", c.profile())
	creds = credentials.NewFileAWSCredentials("", c.profile())
	value, err := creds.GetWithContext(nil)
	if err != nil || value.AccessKeyID == "" {
		detail := "found none in " + source
		if c.Profile == "" {
			detail += " or the environment"
		}
		// A parse error quotes its line, which may be the secret key's, so only
		// the errors of single sign-on are passed on.
		if settings := c.profileSettings(); err != nil && settings["sso_role_name"] != "" && !ini.IsErrDelimiterNotFound(err) {
			detail += ": " + err.Error()
		}
		return nil, "", &Error{ErrNoKeys, detail, hint}
	}
	return creds, source, nil
}
