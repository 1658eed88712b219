package objstore

import (
	"net/url"
	"regexp"
	"strings"

	"github.com/minio/minio-go/v7/pkg/s3utils"
)

const (
	awsEndpoint   = "https://s3.amazonaws.com"
	defaultRegion = "us-east-1"
)

var (
	regionName = regexp.MustCompile(`^[\w-]{1,63}$`)

	// regionalHost matches the names of which AWS has one in each region. Those of VPC and
	// FIPS endpoints are the user's choice, and stay as they are.
	regionalHost = regexp.MustCompile(`^((?:.+\.)?s3\.(?:dualstack\.)?)[a-z0-9-]+(\.amazonaws\.com(?:\.cn)?)$`)
)

// endpoint returns the server.
func (c Config) endpoint() (*url.URL, error) {
	if c.Endpoint != "" {
		return parseEndpoint(c.Endpoint)
	}
	s, err := c.settings()
	return s.endpoint, err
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

// isAWS reports whether an endpoint is AWS's own S3. minio-go's test alone would also
// pass names in other domains.
func isAWS(endpoint *url.URL) bool {
	host := strings.TrimSuffix(endpoint.Hostname(), ".cn")
	region := s3utils.GetRegionFromURL(*endpoint)
	return strings.HasSuffix(host, ".amazonaws.com") && s3utils.IsAmazonEndpoint(*endpoint) && (region == "" || regionName.MatchString(region))
}

// regionIn returns the region that is part of an AWS endpoint's name, if any.
func regionIn(endpoint *url.URL) string {
	if !isAWS(endpoint) {
		return ""
	}
	return s3utils.GetRegionFromURL(*endpoint)
}

// hostIn returns the name that a host has in a region.
func hostIn(host, region string) string {
	if !strings.Contains(host, ".amazonaws.com") {
		return host
	}
	return regionalHost.ReplaceAllString(host, "${1}"+region+"${2}")
}

// CheckRegion returns what is wrong with the form of a Config.Region.
func CheckRegion(region string) error {
	if err := checkWord("the region", region); err != nil || region == "" || regionName.MatchString(region) {
		return err
	}
	return &Error{ErrConfig, "the region is not one short word", "write it like eu-west-1"}
}
