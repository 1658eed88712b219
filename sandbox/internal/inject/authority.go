package inject

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"time"
)

const (
	day = 24 * time.Hour

	// An authority must outlast every checkpoint of the processes that trust it.
	authorityLife, certificateLife = 30 * 365 * day, 30 * day
)

// Authority is the certificate authority that a sandbox trusts. It is safe for concurrent use.
type Authority struct {
	pair    tls.Certificate
	private []byte
}

// NewAuthority returns a new one.
func NewAuthority() (*Authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"snapd"}, CommonName: "snapd sandbox " + rand.Text()},
		NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(authorityLife),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return ParseAuthority(append(encodePEM("CERTIFICATE", certificate), encodePEM("PRIVATE KEY", private)...))
}

func encodePEM(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

// ParseAuthority reads what Private has returned.
func ParseAuthority(text []byte) (*Authority, error) {
	pair, err := tls.X509KeyPair(text, text)
	if err == nil {
		pair.Leaf, err = x509.ParseCertificate(pair.Certificate[0])
	}
	if err != nil {
		return nil, err
	}
	return &Authority{pair, text}, nil
}

// Private returns its certificate and its private key, in PEM.
func (a *Authority) Private() []byte { return a.private }

// Certificate returns its certificate in PEM.
func (a *Authority) Certificate() []byte { return encodePEM("CERTIFICATE", a.pair.Leaf.Raw) }

// issue returns a certificate for one name or address. That costs less than the handshake which
// needs it, so none is kept.
func (a *Authority) issue(host string) (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"snapd"}},
		NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(certificateLife), BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if ip := net.ParseIP(host); ip != nil {
		template.IPAddresses = []net.IP{ip}
	} else {
		template.DNSNames = []string{host}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.pair.Leaf, key.Public(), a.pair.PrivateKey)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, nil
}
