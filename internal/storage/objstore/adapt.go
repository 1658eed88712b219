package objstore

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/xml"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/minio/minio-go/v7/pkg/signer"
)

const (
	// maxAdaptations bounds how often one request is sent again at once.
	maxAdaptations = 4
	// maxRefusal is how much of a refusal is searched for its code and region.
	maxRefusal = 16 << 10
)

// errAdapted is for a request that can succeed now, but whose body or checksum only its caller
// can make anew.
var errAdapted = errors.New("the request must be sent again in the form that the server wants")

var badKeyCodes = []string{"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId", "ExpiredToken"}

var emptyPayload = hex.EncodeToString(sha256.New().Sum(nil))

// The forms of the ETag in a write's If-Match.
const (
	quotesUntried int32 = iota
	quotesWork
	bareUntried
	bareWorks
)

// traits is what a server's replies have shown of it.
type traits struct {
	region     atomic.Pointer[string]
	ifMatch    atomic.Int32
	noCRC      atomic.Bool // it refuses a CRC-32, or does not confirm one
	throttles  atomic.Bool // it has answered a write with 429
	cloudflare atomic.Bool
	minio      atomic.Bool
}

// s3Transport is beneath minio-go, which leaves its requests unsigned. It signs them with
// the login's current keys and for the bucket's region, in the form that the server wants.
// It learns that form from refusals, so a server like AWS's costs no further request.
type s3Transport struct {
	next  http.RoundTripper
	login *login
	traits
}

type ifMatchKey struct{}

// IfMatch makes the requests of a Client under ctx conditional on an ETag. It is
// for deleting, where minio-go has no such option. Some servers ignore it.
func IfMatch(ctx context.Context, etag string) context.Context {
	return context.WithValue(ctx, ifMatchKey{}, etag)
}

// exchange is one request as it was sent, and its reply.
type exchange struct {
	req    *http.Request
	resp   *http.Response
	keys   Keys
	region string
}

func (t *s3Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	x, err := t.send(req)
	for n := 0; err == nil && n < maxAdaptations && t.learn(x); n++ {
		_ = x.resp.Body.Close()
		if req.ContentLength != 0 || hasCRC(req) {
			return nil, errAdapted
		}
		x, err = t.send(req)
	}
	switch {
	case err != nil:
		return nil, err
	case ignoredEncryption(req, x.resp):
		_ = x.resp.Body.Close()
		return nil, errNotEncrypted
	case req.Method == http.MethodPut && x.resp.StatusCode == http.StatusPreconditionFailed:
		// MinIO hangs up after this reply without saying so, which would fail the
		// next request. Leaving the body unread keeps the connection from reuse.
		_ = x.resp.Body.Close()
		x.resp.Body = http.NoBody
	case mayBeDecompressed(req, x.resp):
		return t.asStored(req, x.resp)
	}
	return x.resp, nil
}

func isWrite(req *http.Request) bool {
	return req.Method != http.MethodGet && req.Method != http.MethodHead
}

// send leaves original as it is.
func (t *s3Transport) send(original *http.Request) (x exchange, err error) {
	ctx := original.Context()
	if x.keys, err = t.login.current(ctx); err != nil {
		if original.Body != nil {
			_ = original.Body.Close()
		}
		return x, ownError{err}
	}
	x.req, x.region = original.Clone(ctx), *t.region.Load()
	req := x.req
	req.URL.Host = hostIn(req.URL.Host, x.region)
	req.Host = req.URL.Host
	if etag, ok := ctx.Value(ifMatchKey{}).(string); ok && isWrite(req) {
		req.Header.Set("If-Match", `"`+etag+`"`)
	}
	if etag := req.Header.Get("If-Match"); etag != "" && isWrite(req) && t.ifMatch.Load() >= bareUntried {
		req.Header.Set("If-Match", strings.Trim(etag, `"`))
	}
	// minio-go itself signs with the session of a directory bucket.
	if x.keys != (Keys{}) && req.Header.Get("Authorization") == "" {
		sign(req, x.keys, x.region)
	}
	x.resp, err = t.next.RoundTrip(req) //nolint:bodyclose // the caller does
	return x, err
}

// sign leaves out the payload, which has a checksum instead, and cookies, which a load
// balancer may take off.
func sign(req *http.Request, keys Keys, region string) {
	payload := "UNSIGNED-PAYLOAD"
	if req.ContentLength == 0 {
		payload = emptyPayload
	}
	req.Header.Set("X-Amz-Content-Sha256", payload)
	cookies := req.Header["Cookie"]
	delete(req.Header, "Cookie")
	signV4 := signer.SignV4
	if strings.Contains(req.Host, ".s3express-") {
		signV4 = signer.SignV4Express
	} else if strings.Contains(req.Host, ".s3-outposts.") {
		signV4 = signer.SignV4Outposts
	}
	req.Header = signV4(*req, keys.AccessKey, keys.SecretKey, keys.SessionToken, region).Header
	if cookies != nil {
		req.Header["Cookie"] = cookies
	}
}

// learn notes what a reply shows of the server. It reports whether the request was refused
// for a reason that the next attempt avoids.
func (t *s3Transport) learn(x exchange) bool {
	status, header := x.resp.StatusCode, x.resp.Header
	switch header.Get("Server") {
	case "cloudflare":
		t.cloudflare.Store(true)
	case "MinIO":
		t.minio.Store(true)
	}
	if isWrite(x.req) && t.learnIfMatch(x) {
		return true
	}
	switch status {
	case http.StatusOK:
		if x.req.Header.Get(crcHeader) != "" && header.Get(crcHeader) == "" {
			t.noCRC.Store(true)
		}
	case http.StatusTooManyRequests:
		t.throttles.CompareAndSwap(false, isWrite(x.req))
	case http.StatusMovedPermanently, http.StatusTemporaryRedirect, http.StatusBadRequest, http.StatusForbidden, http.StatusNotImplemented:
		r := peekRefusal(x.resp)
		if status <= http.StatusBadRequest && r.Region != x.region && regionName.MatchString(r.Region) {
			t.region.Store(&r.Region)
			return true
		}
		if slices.Contains(badKeyCodes, r.Code) || x.req.Method == http.MethodHead && (status == http.StatusBadRequest || status == http.StatusForbidden) {
			return t.login.replace(x.req.Context(), x.keys) // the reply to a HEAD has no code
		}
		if hasCRC(x.req) && r.refusesCRC(status) {
			t.noCRC.Store(true)
			return true
		}
	}
	return false
}

type refusal struct{ Code, Message, Region string }

// peekRefusal leaves the reply's body to be read again.
func peekRefusal(resp *http.Response) (r refusal) {
	text, _ := io.ReadAll(io.LimitReader(resp.Body, maxRefusal)) // the next reader meets the error too
	resp.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(text), resp.Body), resp.Body}
	_ = xml.Unmarshal(text, &r) // it need not be XML
	if r.Region == "" {
		r.Region = resp.Header.Get("X-Amz-Bucket-Region")
	}
	return r
}

// refusesCRC is false for a checksum that the server has checked, and found wrong.
func (r refusal) refusesCRC(status int) bool {
	unknown := status == http.StatusNotImplemented || r.Code == "InvalidArgument" || r.Code == "InvalidRequest"
	return unknown && strings.Contains(strings.ToLower(r.Message), "checksum")
}

// learnIfMatch finds the servers that answer 412 to an ETag in quotes, as some releases of
// Ceph do. It drops the quotes only if a condition that holds was refused with them.
func (t *s3Transport) learnIfMatch(x exchange) bool {
	etag := x.req.Header.Get("If-Match")
	quoted, status := strings.HasPrefix(etag, `"`), x.resp.StatusCode
	switch {
	case etag == "":
	case status == http.StatusOK && !quoted:
		t.ifMatch.Store(bareWorks)
	case status == http.StatusOK && x.req.Method == http.MethodPut:
		t.ifMatch.CompareAndSwap(quotesUntried, quotesWork)
	case status != http.StatusPreconditionFailed && status != http.StatusBadRequest:
	case !quoted:
		t.ifMatch.CompareAndSwap(bareUntried, quotesUntried)
	case status == http.StatusPreconditionFailed && t.ifMatch.Load() != quotesWork && t.hasETag(x.req, etag):
		t.ifMatch.CompareAndSwap(quotesUntried, bareUntried)
		return true
	}
	return false
}

// hasETag reports whether the object of a request is known to have an ETag.
func (t *s3Transport) hasETag(write *http.Request, etag string) bool {
	object := *write.URL
	object.RawQuery = ""
	x, err := t.send((&http.Request{Method: http.MethodHead, URL: &object, Header: http.Header{}}).WithContext(write.Context()))
	if err != nil {
		return false
	}
	defer x.resp.Body.Close()
	return x.resp.StatusCode == http.StatusOK && strings.Trim(x.resp.Header.Get("ETag"), `"`) == strings.Trim(etag, `"`)
}

// mayBeDecompressed recognizes what R2 and GCS make of an object that is stored with
// Content-Encoding: gzip, unless the request accepts gzip. No request does so from the start,
// since other servers and proxies would then compress what is stored plain.
func mayBeDecompressed(req *http.Request, resp *http.Response) bool {
	return !isWrite(req) && req.URL.RawQuery == "" && resp.StatusCode == http.StatusOK && resp.Header.Get("Content-Encoding") == "" && recoded(resp)
}

// recoded reports whether a reply lacks the length or the exact ETag that stored bytes have.
func recoded(resp *http.Response) bool {
	return resp.ContentLength < 0 || strings.HasPrefix(resp.Header.Get("ETag"), "W/")
}

// asStored repeats a request, accepting gzip. It returns the first reply unless the second
// has an object that is stored so.
func (t *s3Transport) asStored(req *http.Request, first *http.Response) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Header.Set("Accept-Encoding", "gzip")
	x, err := t.send(req)
	if err == nil && x.resp.StatusCode < http.StatusMultipleChoices && (x.resp.Header.Get("Content-Encoding") == "" || recoded(x.resp)) {
		_ = x.resp.Body.Close()
		return first, nil
	}
	_ = first.Body.Close()
	return x.resp, err
}

// LikeR2 reports whether the server has answered as Cloudflare's R2 does. That wants all
// parts of an upload but the last to have one size, and has no conditions for copying a part.
func (c *Client) LikeR2() bool { return c.transport.cloudflare.Load() }
