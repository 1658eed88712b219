package inject

import (
	"os"
	"path"
	"slices"

	"wsfs/internal/base/certbundle"
	"wsfs/internal/guest/proto"
)

var (
	// bundleVariables name a file that takes the place of a program's usual roots.
	bundleVariables = []string{
		"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE", "HTTPLIB2_CA_CERTS",
		"AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "NIX_SSL_CERT_FILE",
	}
	// extraVariables name one that adds to them.
	extraVariables = []string{"NODE_EXTRA_CA_CERTS", "DENO_CERT"}
)

// TrustVariables returns the variables with which a job's programs trust the authority. The job
// has env so far, and starts in dir. What env has them trust stays trusted. ask makes the call to the guest.
func (a *Authority) TrustVariables(env map[string]string, dir string, ask func(proto.Trust) (proto.Trusted, error)) (map[string]string, error) {
	names := slices.Concat(bundleVariables, extraVariables)
	fileOf := func(name string) string {
		if env[name] == "" || path.IsAbs(env[name]) {
			return env[name]
		}
		return path.Join(dir, env[name])
	}
	call := proto.Trust{Certificate: a.Certificate()}
	for _, name := range names {
		if file := fileOf(name); file != "" && !slices.Contains(call.Files, file) {
			call.Files = append(call.Files, file)
		}
	}
	trusted, err := ask(call)
	if err != nil {
		return nil, err
	}
	variables := map[string]string{}
	for _, name := range names {
		switch {
		case slices.Contains(trusted.Unread, fileOf(name)): // it may be a directory, or a file that the job is to make
		case slices.Contains(extraVariables, name):
			variables[name] = trusted.Extra
		default:
			variables[name] = trusted.Bundle
		}
	}
	return variables, nil
}

// HostRoots returns the roots that this host trusts, in PEM, for a guest whose image has none.
func HostRoots() []byte {
	return append(certbundle.System(), certbundle.Read(os.Getenv("SSL_CERT_FILE"))...)
}
