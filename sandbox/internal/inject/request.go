package inject

import (
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"slices"
	"strings"
	"sync/atomic"

	"wsfs/internal/base/errcode"
	"wsfs/sandbox/internal/secrets"
)

// maxPlaceholders bounds those that are replaced in one request, and so how much it can grow.
const maxPlaceholders = 16

// refusal is a reply that the proxy gives in the server's place. Its text holds no secret.
type refusal struct {
	status int
	error
}

func (r refusal) Unwrap() error { return r.error }

func refuse(status int, code errcode.Code, format string, args ...any) error {
	return refusal{status, errcode.Errorf(code, format, args...)}
}

// ServeHTTP forwards one request.
func (s *session) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !s.requests.TryAcquire(1) {
		s.fail(w, r, refuse(http.StatusServiceUnavailable, errcode.Limit, "the sandbox has %d requests under way to hosts with secrets", maxRequests))
		return
	}
	defer s.requests.Release(1)
	header, used, err := s.prepare(r)
	var ruled secrets.Headers
	if err == nil {
		ruled, err = s.ruledHeaders(r.Context())
	}
	if err != nil {
		s.fail(w, r, err)
		return
	}
	for _, secret := range ruled.Secrets {
		used = append(used, secret.Name)
	}
	// This runs once the server is verified, and before anything is sent to it.
	audit := func(httptrace.GotConnInfo) {
		for _, name := range used {
			s.cfg.Audit(name+" "+s.to.String(), nil)
		}
	}
	r = r.WithContext(httptrace.WithClientTrace(r.Context(), &httptrace.ClientTrace{GotConn: audit}))
	body := &requestBody{ReadCloser: r.Body}
	r.Header, r.Body = header, body
	_ = http.NewResponseController(w).EnableFullDuplex() // both versions of HTTP can

	reply := replyWriter{w, s}
	defer reply.scrubHeader() // by then it has the trailers
	reverse := httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			maps.Copy(r.Out.Header, ruled.Header) // only now, or the guest could have one dropped by naming it in Connection
			s.route(r)
		},
		Transport: s.transport, ErrorLog: quiet, ErrorHandler: s.fail,
		ModifyResponse: func(res *http.Response) error {
			if r.ProtoMajor == 1 && r.ContentLength != 0 && !body.ended.Load() {
				res.Header.Set("Connection", "close") // the rest of this request may never be read
			}
			return s.scrubReply(res)
		},
	}
	reverse.ServeHTTP(reply, r)
}

// requestBody notes when it has been read to its end.
type requestBody struct {
	io.ReadCloser
	ended atomic.Bool
}

func (b *requestBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if errors.Is(err, io.EOF) {
		b.ended.Store(true)
	}
	return n, err
}

// prepare checks a request, and returns the header to send with the names of the secrets in it.
func (s *session) prepare(r *http.Request) (_ http.Header, used []string, _ error) {
	upgrade := r.Header.Get("Upgrade")
	switch {
	case r.Host != "" && !s.isNamedBy(r.Host):
		return nil, nil, refuse(http.StatusMisdirectedRequest, errcode.Forbidden, "the connection is to %s, but the request names %.100q", s.to, r.Host)
	case r.Method == http.MethodConnect || r.URL.Opaque != "": // an opaque target would be sent as it is, and may name a host
		return nil, nil, refuse(http.StatusBadRequest, errcode.Forbidden, "a request to a host with a secret must be for a path on that host")
	case upgrade != "" && !strings.EqualFold(upgrade, "websocket"):
		return nil, nil, refuse(http.StatusNotImplemented, errcode.Forbidden, "a connection to a host with a secret can be upgraded only to a WebSocket")
	}
	all, err := s.read(r.Context(), readLimit)
	if err != nil {
		return nil, nil, refuse(http.StatusServiceUnavailable, errcode.Unavailable, "the daemon cannot read the sandbox's secrets from the store")
	}
	filler, header := filler{session: s, secrets: all}, r.Header.Clone()
	for _, values := range header {
		for i := range values {
			if values[i], err = filler.fillHeader(values[i]); err != nil {
				return nil, nil, err
			}
		}
	}
	return header, filler.used, nil
}

// ruledHeaders returns those that a rule sets. Their secrets are scrubbed from replies before it returns.
func (s *session) ruledHeaders(ctx context.Context) (secrets.Headers, error) {
	if s.cfg.Headers == nil {
		return secrets.Headers{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, readLimit)
	defer cancel()
	ruled, err := s.cfg.Headers(ctx, s.to.Host, s.to.Port)
	if err != nil {
		return ruled, refusal{http.StatusServiceUnavailable, err}
	}
	s.echoes.addHeaders(ruled.Secrets)
	return ruled, nil
}

// filler replaces the placeholders of one request.
type filler struct {
	*session
	secrets []secrets.Secret
	used    []string
	count   int
}

// fillHeader is fill that also looks into Basic authentication.
func (f *filler) fillHeader(text string) (string, error) {
	scheme, given, _ := strings.Cut(text, " ")
	if !strings.EqualFold(scheme, "Basic") {
		return f.fill(text)
	}
	given = strings.TrimSpace(given)
	login, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(given, "="))
	if err != nil {
		return f.fill(text) // the secret itself may be an encoded login
	}
	filled, err := f.fill(string(login))
	if err != nil || filled == string(login) {
		return text, err
	}
	sent := base64.StdEncoding.EncodeToString([]byte(filled))
	f.echoes.addLogin(f.to, sent, given)
	return scheme + " " + sent, nil
}

// fill replaces the placeholders of the secrets that are bound to the session's host, and leaves all others.
func (f *filler) fill(text string) (string, error) {
	if !strings.Contains(text, placeholderPrefix) {
		return text, nil
	}
	var pairs []string
	for _, secret := range f.secrets {
		placeholder := Placeholder(secret.Name)
		switch count := strings.Count(text, placeholder); {
		case count > 0 && secret.Err != nil:
			return "", refusal{http.StatusServiceUnavailable, secret.Err}
		case count > 0 && secret.Hosts.Cover(f.to.Host, f.to.Port):
			pairs, f.count = append(pairs, placeholder, secret.Value), f.count+count
			if !slices.Contains(f.used, secret.Name) {
				f.used = append(f.used, secret.Name)
			}
		}
	}
	if f.count > maxPlaceholders {
		return "", refuse(http.StatusRequestHeaderFieldsTooLarge, errcode.Limit, "a request may have %d placeholders", maxPlaceholders)
	}
	return strings.NewReplacer(pairs...).Replace(text), nil
}

// route addresses a request to the session's server, and asks for a reply in which an echo can be found.
func (s *session) route(r *httputil.ProxyRequest) {
	out := r.Out
	out.URL.Scheme, out.URL.User, out.URL.Host, out.URL.RawQuery = "https", nil, s.address(), r.In.URL.RawQuery
	out.Host = strings.TrimSuffix(s.address(), ":443")
	out.Header.Set("Accept-Encoding", "identity")
	out.Header.Del("Sec-WebSocket-Extensions")
	// Ranges of bytes would fetch an echo in pieces. Some APIs count their results in other units.
	if slices.ContainsFunc(out.Header["Range"], mentionsBytes) {
		out.Header.Del("Range")
		out.Header.Del("If-Range")
	}
}

func mentionsBytes(text string) bool { return strings.Contains(strings.ToLower(text), "byte") }

// fail answers a request that has no reply from the server.
func (s *session) fail(w http.ResponseWriter, r *http.Request, err error) {
	known, isRefusal := errors.AsType[refusal](err)
	unverified, isUnverified := errors.AsType[*tls.CertificateVerificationError](err)
	unreached, isUnreached := errors.AsType[dialError](err)
	switch {
	case r.Context().Err() != nil:
		panic(http.ErrAbortHandler) // the guest has gone
	case isRefusal:
	case isUnverified:
		known = refusal{http.StatusBadGateway, fmt.Errorf("the daemon cannot verify %s: %w", s.to, unverified.Err)}
	case isUnreached:
		known = refusal{http.StatusBadGateway, fmt.Errorf("the daemon cannot connect to %s: %w", s.to, unreached.error)}
	default: // any other error may quote a part of the request or of the reply
		known = refusal{http.StatusBadGateway, fmt.Errorf("%s broke the connection off, or did not answer in HTTPS", s.to)}
	}
	s.cfg.Audit(s.to.String(), known.error)
	if r.ProtoMajor == 1 {
		w.Header().Set("Connection", "close")
	}
	http.Error(w, "snapd: "+known.Error(), known.status)
}
