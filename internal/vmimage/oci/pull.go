package oci

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"

	"wsfs/internal/base/errcode"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
)

// AddressCheck returns an error if a pull may not connect to addr, which host resolved to.
type AddressCheck func(host string, addr netip.Addr) error

// repository is a repository in a registry. It can be used until ctx ends.
type repository struct {
	ctx    context.Context
	repo   name.Repository
	puller *remote.Puller
}

// Pull reads an image's manifest from its registry, using Docker's credentials. The image can be
// built until ctx ends, and the caller must end ctx to release its connections. Every other server
// that the registry refers to must pass check.
func Pull(ctx context.Context, n Name, check AddressCheck) (*Image, error) {
	r := &repository{ctx: ctx, repo: n.ref.Context()}
	auth, err := r.credentials()
	if err != nil {
		return nil, err
	}
	checked := newCheckedTransport(r.repo.RegistryStr(), check)
	context.AfterFunc(ctx, checked.close)
	if r.puller, err = remote.NewPuller(remote.WithAuth(auth), remote.WithTransport(checked), remote.WithUserAgent("snapd")); err != nil {
		return nil, err
	}
	text, err := r.get(n.ref)
	if err != nil {
		return nil, err
	}
	return resolve(r, text)
}

// credentials looks up the registry's credentials, with a time-out in case a helper program hangs.
func (r *repository) credentials() (authn.Authenticator, error) {
	ctx, cancel := context.WithTimeout(r.ctx, stallLimit)
	defer cancel()
	found := make(chan authn.Authenticator, 1)
	go func() {
		auth, _ := authn.Resolve(ctx, authn.DefaultKeychain, r.repo) // the error is dropped, since it may quote secrets
		found <- auth
	}()
	select {
	case auth := <-found:
		if auth != nil {
			return auth, nil
		}
	case <-ctx.Done():
	}
	return nil, r.failure(errcode.Failed, "has credentials that the daemon cannot read; check its Docker config.json, and that the helper named there is on its PATH and works")
}

func (r *repository) get(ref name.Reference) ([]byte, error) {
	got, err := r.puller.Get(r.ctx, ref)
	if err != nil {
		return nil, r.explain(err)
	} else if len(got.Manifest) > maxDocument {
		return nil, invalid("a manifest may have at most %d MiB", maxDocument>>20)
	}
	return got.Manifest, nil
}

func (r *repository) manifest(digest v1.Hash) ([]byte, error) {
	return r.get(r.repo.Digest(digest.String()))
}

// blob fetches by digest only, so the URLs of a foreign layer are never used.
func (r *repository) blob(digest v1.Hash) blob {
	return blob{digest, func() (io.ReadCloser, error) {
		layer, err := r.puller.Layer(r.ctx, r.repo.Digest(digest.String()))
		if err != nil {
			return nil, r.explain(err)
		}
		body, err := layer.Compressed()
		if err != nil {
			return nil, r.explain(err)
		}
		return download{body, r}, nil
	}}
}

type download struct {
	io.ReadCloser
	from *repository
}

func (d download) Read(p []byte) (int, error) {
	n, err := d.ReadCloser.Read(p)
	if _, broken := errors.AsType[*net.OpError](err); broken || errors.Is(err, io.ErrUnexpectedEOF) {
		err = d.from.failure(errcode.Unavailable, "broke off a download; try again")
	}
	return n, err
}

func (r *repository) failure(code errcode.Code, format string, args ...any) error {
	return errcode.Errorf(code, "the registry %s %s", r.repo.RegistryStr(), fmt.Sprintf(format, args...))
}

// explain turns an error into a message that quotes no reply and no URL. Either may contain
// credentials, and a reply may come from a server that the caller has no access to.
func (r *repository) explain(err error) error {
	if r.ctx.Err() != nil {
		return context.Cause(r.ctx)
	}
	if refusal, ok := errors.AsType[errcode.Error](err); ok {
		return refusal
	}
	if reply, ok := errors.AsType[*transport.Error](err); ok {
		switch status := reply.StatusCode; status {
		case http.StatusUnauthorized, http.StatusForbidden:
			return r.failure(errcode.Forbidden, "denies access (HTTP %d); check the name, and the credentials in the daemon's Docker config.json", status)
		case http.StatusNotFound:
			return r.failure(errcode.NotFound, "does not have it; check the name and the tag")
		default:
			return r.failure(errcode.Unavailable, "answered %d %s; try again later", status, http.StatusText(status))
		}
	}
	if cause, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return r.failure(errcode.Unavailable, "has a certificate that the daemon does not trust: %.200q; SSL_CERT_FILE names other authorities", cause.Err.Error())
	}
	if cause, ok := errors.AsType[*net.OpError](err); ok {
		return r.failure(errcode.Unavailable, "cannot be reached: %v; `snapd image load` and the image busybox:host need no registry", cause)
	}
	return r.failure(errcode.Unavailable, "did not answer as a registry should: it speaks no HTTPS, sent something damaged, or referred to a private address")
}
