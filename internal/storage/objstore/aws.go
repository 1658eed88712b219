package objstore

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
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
	texts    [2][sha256.Size]byte // digests of the shared files
	unread   error                // why a shared file was left out
}

func (c Config) profile() string {
	return cmp.Or(c.Profile, os.Getenv("AWS_PROFILE"), os.Getenv("AWS_DEFAULT_PROFILE"), "default")
}

// settings sends no request, and runs no helper.
func (c Config) settings() (s settings, err error) {
	endpoint, region := c.Endpoint, c.Region
	if endpoint == "" || region == "" || c.Keys == (Keys{}) {
		if err := s.load(c); err != nil {
			return s, err
		}
		endpoint = cmp.Or(s.givenEndpoint(c), awsEndpoint)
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
		text, err := readAWSFile(path)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			s.unread = err // the keys may be elsewhere
		}
		if len(text) == 0 {
			continue
		}
		if i == 0 {
			text = markProfiles(text)
		}
		file, err := inMemory(text)
		if err != nil {
			return fmt.Errorf("%w: copy %s: %w", ErrConfig, path, err)
		}
		defer file.Close()
		copies[i], s.texts[i] = []string{fmt.Sprint("/proc/self/fd/", file.Fd())}, sha256.Sum256(text)
	}
	sdk, err := config.LoadDefaultConfig(context.Background(),
		config.WithSharedConfigFiles(copies[0]), config.WithSharedCredentialsFiles(copies[1]), config.WithSharedConfigProfile(c.Profile),
		config.WithDefaultRegion(defaultRegion), config.WithLogger(logging.Nop{}),
		config.WithDefaultsMode(aws.DefaultsModeStandard), // the mode "auto" asks the instance's metadata service
		config.WithCredentialsCacheOptions(func(o *aws.CredentialsCacheOptions) { o.ExpiryWindow = 0 }))
	if _, missing := err.(config.SharedConfigProfileNotExistError); missing { //nolint:errorlint // wrapped, it is about a source_profile
		return s.loadWithoutProfile(c)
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

// loadWithoutProfile is for a profile that does not exist. That is harmless only if $AWS_PROFILE
// names it, and neither the keys nor the endpoint could have come from it.
func (s *settings) loadWithoutProfile(c Config) (err error) {
	s.env, err = config.NewEnvConfig()
	hasKeys := c.Anonymous || c.Keys != (Keys{}) || os.Getenv("AWS_ACCESS_KEY_ID") != ""
	if err == nil && c.Profile == "" && hasKeys && s.givenEndpoint(c) != "" {
		return nil
	}
	return &Error{ErrNoKeys, s.withUnread(fmt.Sprintf("there is no AWS profile %q", c.profile())), "add it to the files in ~/.aws, or name another"}
}

// givenEndpoint returns "" if nothing names one.
func (s *settings) givenEndpoint(c Config) string {
	ctx := context.Background()
	fromEnv, _, _ := s.env.GetServiceBaseEndpoint(ctx, "S3") // neither can fail
	fromProfile, _, _ := s.profile.GetServiceBaseEndpoint(ctx, "S3")
	return cmp.Or(c.Endpoint, fromEnv, s.env.BaseEndpoint, fromProfile, s.profile.BaseEndpoint)
}

var sectionLine = regexp.MustCompile(`(?m)^[ \t]*\[[ \t]*(profile[ \t]+)?([^\s\]]+)[ \t]*\]`)

// markProfiles turns [NAME] in a config file into [profile NAME], unless there is one. The SDK
// would skip the section and its endpoint_url, and so take that profile's keys to AWS.
func markProfiles(text []byte) []byte {
	marked := map[string]bool{"default": true}
	for _, section := range sectionLine.FindAllSubmatch(text, -1) {
		if section[1] != nil {
			marked[string(section[2])] = true
		}
	}
	return sectionLine.ReplaceAllFunc(text, func(line []byte) []byte {
		if name := sectionLine.FindSubmatch(line)[2]; !marked[string(name)] {
			return fmt.Appendf(nil, "[profile %s]", name)
		}
		return line
	})
}

var helperSetting = regexp.MustCompile(`(?im)^([ \t]*credential_process[ \t]*[=:][ \t]*)(\S)`)

// readAWSFile returns a shared file's text for the SDK. It has no byte order mark, for which the
// SDK would skip the first profile, and only line feeds end its lines. Its helpers get neither
// our standard input, which may be an archive, nor our standard error, which may be a log. That
// also keeps the SDK from taking the quotes off a helper's path.
func readAWSFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxAWSFile+1))
	if err != nil {
		return nil, err
	} else if len(text) > maxAWSFile {
		return nil, fmt.Errorf("%s is too large for an AWS file", path)
	}
	text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	return helperSetting.ReplaceAll(text, []byte("${1}exec </dev/null 2>/dev/null; ${2}")), nil
}

// inMemory returns a file that leaves no key on any disk.
func inMemory(text []byte) (*os.File, error) {
	fd, err := unix.MemfdCreate("aws", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "aws")
	if _, err := file.Write(text); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (s *settings) noKeys(detail string) error {
	return &Error{ErrNoKeys, s.withUnread(detail), "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"}
}

// withUnread adds to a complaint that a file could not be read, if so.
func (s *settings) withUnread(detail string) string {
	if s.unread == nil {
		return detail
	}
	return fmt.Sprintf("%s (%v)", detail, s.unread)
}
