package api

import (
	"crypto/sha256"
	"crypto/subtle"
	"net"
	"net/http"
	"net/netip"
	"strings"

	"wsfs/client"
)

// IsLoopback reports whether a host, with or without a port, certainly means
// this machine. No name but localhost does: DNS is not ours to trust.
func IsLoopback(address string) bool {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		host = strings.Trim(address, "[]")
	}
	ip, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && ip.IsLoopback()
}

// guard admits the requests that carry the key. Without a key it keeps out web
// pages, which can reach loopback directly or by rebinding their own name.
func guard(key string, next http.Handler) http.Handler {
	want := sha256.Sum256([]byte("Bearer " + key))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Content-Type-Options", "nosniff")
		got, site := sha256.Sum256([]byte(r.Header.Get("Authorization"))), r.Header.Get("Sec-Fetch-Site")
		switch {
		case key != "" && subtle.ConstantTimeCompare(got[:], want[:]) != 1:
			w.Header().Set("WWW-Authenticate", "Bearer")
			refuse(w, client.CodeUnauthorized, "this daemon needs its API key: set SNAPD_API_KEY, or send it as a bearer token")
		case key == "" && (r.Header.Get("Origin") != "" || site != "" && site != "none"):
			refuse(w, client.CodeForbidden, "without an API key, this daemon refuses requests from web pages; start it with SNAPD_API_KEY")
		case key == "" && !IsLoopback(r.Host):
			refuse(w, client.CodeForbidden, "without an API key, this daemon answers only as localhost or a loopback address; start it with SNAPD_API_KEY")
		default:
			next.ServeHTTP(w, r)
		}
	})
}
