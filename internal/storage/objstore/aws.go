package objstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"regexp"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/smithy-go/logging"
	"golang.org/x/sys/unix"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxAWSFile bounds each of AWS's shared files.
const maxAWSFile = 16 << 20

// settings is a Config, completed from AWS's variables and shared files.
type settings struct {
	endpoint  *url.URL
	region    string // a first guess, which the server may correct
	dualStack bool
	caBundle  string

	env      config.EnvConfig
	profile  config.SharedConfig
	provider aws.CredentialsProvider
	unread   error // why a shared file was left out
}

func (c Config) profile() string {
	return cmp.Or(c.Profile, os.Getenv("AWS_PROFILE"), "default")
}

// settings sends no request, and runs no helper.
func (c Config) settings() (s settings, err error) {
	endpoint, region := c.Endpoint, c.Region
	if endpoint == "" || region == "" || c.Keys == (Keys{}) {
		if err := s.load(c); err != nil {
			return s, err
		}
		ctx := context.Background()
		fromEnv, _, _ := s.env.GetServiceBaseEndpoint(ctx, "S3") // neither can fail
		fromProfile, _, _ := s.profile.GetServiceBaseEndpoint(ctx, "S3")
		endpoint = cmp.Or(endpoint, fromEnv, s.env.BaseEndpoint, fromProfile, s.profile.BaseEndpoint, awsEndpoint)
		region = cmp.Or(region, s.env.Region, s.profile.Region, defaultRegion)
	}
	if s.endpoint, err = parseEndpoint(endpoint); err != nil {
		return s, err
	}
	s.region = cmp.Or(regionIn(s.endpoint), region)
	s.dualStack = strings.Contains(s.endpoint.Host, ".dualstack.") ||
		cmp.Or(s.env.UseDualStackEndpoint, s.profile.UseDualStackEndpoint) == aws.DualStackEndpointStateEnabled
	s.caBundle = cmp.Or(os.Getenv("AWS_CA_BUNDLE"), s.profile.CustomCABundle)
	return s, CheckRegion(region)
}

// load has the SDK read the variables and the files.
func (s *settings) load(c Config) error {
	var copies [2][]string
	for i, path := range []string{
		cmp.Or(os.Getenv("AWS_CONFIG_FILE"), config.DefaultSharedConfigFilename()),
		cmp.Or(os.Getenv("AWS_SHARED_CREDENTIALS_FILE"), config.DefaultSharedCredentialsFilename()),
	} {
		copies[i] = []string{os.DevNull}
		file, err := copyForSDK(path)
		switch {
		case err == nil:
			defer file.Close()
			copies[i] = []string{fmt.Sprint("/proc/self/fd/", file.Fd())}
		case errors.Is(err, ErrConfig):
			return err
		case !errors.Is(err, fs.ErrNotExist):
			s.unread = err // the keys may be elsewhere
		}
	}
	sdk, err := config.LoadDefaultConfig(context.Background(),
		config.WithSharedConfigFiles(copies[0]), config.WithSharedCredentialsFiles(copies[1]), config.WithSharedConfigProfile(c.Profile),
		config.WithDefaultRegion(defaultRegion), config.WithLogger(logging.Nop{}),
		config.WithDefaultsMode(aws.DefaultsModeStandard), // the mode "auto" asks the instance's metadata service
		config.WithCredentialsCacheOptions(func(o *aws.CredentialsCacheOptions) { o.ExpiryWindow = 0 }))
	if _, missing := err.(config.SharedConfigProfileNotExistError); missing { //nolint:errorlint // wrapped, it is about a source_profile
		return s.noKeys(fmt.Sprintf("there is no AWS profile %q, as [profile NAME] in the config file or [NAME] in the credentials file", c.profile()))
	} else if err != nil {
		return &Error{ErrConfig, strings.Join(strings.Fields(err.Error()), " "), "correct the AWS variables or files"}
	}
	s.provider = sdk.Credentials
	for _, source := range sdk.ConfigSources {
		switch source := source.(type) {
		case config.EnvConfig:
			s.env = source
		case config.SharedConfig:
			s.profile = source
		}
	}
	return nil
}

var helperSetting = regexp.MustCompile(`(?im)^([ \t]*credential_process[ \t]*[=:][ \t]*)(\S)`)

// copyForSDK returns a shared file's copy in memory, with two changes. It has no byte order
// mark, for which the SDK would skip the first profile. And its helpers get neither our
// standard input, which may be an archive, nor our standard error, which may be a log. That
// also keeps the SDK from taking the quotes off a helper's path.
func copyForSDK(path string) (*os.File, error) {
	original, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer original.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(original, unicode.BOMOverride(transform.Nop)), maxAWSFile+1))
	if err != nil {
		return nil, err
	} else if len(text) > maxAWSFile {
		return nil, &Error{ErrConfig, path + " is too large for an AWS file", "correct AWS_CONFIG_FILE or AWS_SHARED_CREDENTIALS_FILE"}
	}
	fd, err := unix.MemfdCreate("aws", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("%w: copy %s: %w", ErrConfig, path, err)
	}
	file := os.NewFile(uintptr(fd), path)
	if _, err := file.Write(helperSetting.ReplaceAll(text, []byte("${1}exec </dev/null 2>/dev/null; ${2}"))); err != nil {
		return nil, fmt.Errorf("%w: copy %s: %w", ErrConfig, path, errors.Join(err, file.Close()))
	}
	return file, nil
}

func (s *settings) noKeys(detail string) error {
	if s.unread != nil {
		detail += fmt.Sprintf(" (%v)", s.unread)
	}
	return &Error{ErrNoKeys, detail, "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"}
}
