package objstore

import (
	"cmp"
	"context"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
)

// Intercept gives a Client's signed requests to a function in place of the network.
func (c *Client) Intercept(serve func(*http.Request) *http.Response) {
	c.transport.next = intercepted(serve)
}

type intercepted func(*http.Request) *http.Response

func (f intercepted) RoundTrip(r *http.Request) (*http.Response, error) {
	resp := f(r)
	resp.Request, resp.Body = r, cmp.Or[io.ReadCloser](resp.Body, http.NoBody)
	return resp, nil
}

// Touch makes one request, without retries.
func (c *Client) Touch(ctx context.Context) error {
	return c.Explain(ctx, "bkt", c.RemoveObject(ctx, "bkt", "k", minio.RemoveObjectOptions{}))
}

func TestHostsAndRegionsOfAWS(t *testing.T) {
	t.Setenv("AWS_CONFIG_FILE", os.DevNull)
	t.Setenv("AWS_SHARED_CREDENTIALS_FILE", os.DevNull)
	const vpc = "bucket.vpce-1a-2b.s3.eu-west-3.vpce.amazonaws.com"
	for _, c := range []struct{ endpoint, bucketIn, want string }{
		{"s3.amazonaws.com", "us-west-2", "bkt.s3.us-west-2.amazonaws.com"},
		{"s3.amazonaws.com", "xx-new-1", "bkt.s3.us-west-2.amazonaws.com bkt.s3.xx-new-1.amazonaws.com"},
		{"s3.eu-west-3.amazonaws.com", "eu-west-3", "bkt.s3.eu-west-3.amazonaws.com"},
		{"s3.dualstack.eu-west-3.amazonaws.com", "sa-east-1", "bkt.s3.dualstack.eu-west-3.amazonaws.com bkt.s3.dualstack.sa-east-1.amazonaws.com"},
		{"s3.cn-north-1.amazonaws.com.cn", "cn-north-1", "bkt.s3.cn-north-1.amazonaws.com.cn"},
		{"s3-fips.us-east-2.amazonaws.com", "us-east-2", "bkt.s3-fips.us-east-2.amazonaws.com"},
		{vpc, "eu-west-3", "bkt." + vpc},
		{"minio.test", "lab", "minio.test minio.test"},
		{"s3.amazonaws.com", "elsewhere.test/", "bkt.s3.us-west-2.amazonaws.com"},
	} {
		client, err := NewClient(Config{Endpoint: c.endpoint, Region: "us-west-2", Keys: Keys{AccessKey: "a", SecretKey: "s"}})
		if err != nil {
			t.Fatal(err)
		}
		var hosts []string
		client.Intercept(func(r *http.Request) *http.Response {
			hosts = append(hosts, r.Host)
			if strings.Contains(r.Header.Get("Authorization"), "/"+c.bucketIn+"/s3/") {
				return &http.Response{StatusCode: http.StatusNoContent}
			}
			return &http.Response{StatusCode: http.StatusMovedPermanently, Header: http.Header{"X-Amz-Bucket-Region": {c.bucketIn}}}
		})
		err = client.Touch(t.Context())
		if got := strings.Join(hosts, " "); got != c.want || (err == nil) != regionName.MatchString(c.bucketIn) {
			t.Errorf("%+v: went to %s, with the error %v", c, got, err)
		}
	}
}

func TestOnlyAWSCountsAsAWS(t *testing.T) {
	for host, want := range map[string]bool{
		"s3.amazonaws.com": true, "s3.eu-west-3.amazonaws.com": true, "bucket.vpce-1.s3.eu-west-3.vpce.amazonaws.com": true,
		"s3.a.notamazonaws.com": false, "s3.amazonaws.com.test": false, "s3-1.eu-west-3.elb.amazonaws.com": false,
		"s3-x.execute-api.eu-west-3.amazonaws.com": false, "127.0.0.1:9000": false,
	} {
		if got := isAWS(&url.URL{Scheme: "https", Host: host}); got != want {
			t.Errorf("%s: got %v", host, got)
		}
	}
}
