package agent

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"wsfs/internal/guest/proto"
)

func TestAnAuthorityIsTrustedBesideTheUsualRoots(t *testing.T) {
	pem := func(names ...string) (text []byte) {
		for _, name := range names {
			text = append(text, "-----BEGIN CERTIFICATE-----\n"+name+"\n-----END CERTIFICATE-----\n"...)
		}
		return text
	}
	dir, store := t.TempDir(), new(trustStore)
	check := func(call proto.Trust, system, host, extra, bundle []byte) proto.Trusted {
		t.Helper()
		trusted, err := store.trust(filepath.Join(dir, "ca"), call, system, host)
		gotExtra, _ := os.ReadFile(trusted.Extra)
		gotBundle, _ := os.ReadFile(trusted.Bundle)
		if err != nil || !slices.Equal(gotExtra, extra) || !slices.Equal(gotBundle, bundle) {
			t.Fatalf("got %q and %q: %v", gotExtra, gotBundle, err)
		}
		return trusted
	}
	call := proto.Trust{Certificate: pem("ours")}
	if !check(call, nil, nil, pem("ours"), pem("ours")).NeedsRoots {
		t.Fatal("an image without roots does not ask for the host's")
	}
	check(call, nil, pem("host"), pem("ours"), pem("ours", "host"))
	if check(call, nil, nil, pem("ours"), pem("ours", "host")).NeedsRoots {
		t.Fatal("it asks again")
	}
	usual := check(call, pem("installed"), nil, pem("ours"), pem("ours", "installed"))

	call.Files = []string{filepath.Join(dir, "company"), filepath.Join(dir, "missing")}
	if err := os.WriteFile(call.Files[0], pem("company"), 0o600); err != nil {
		t.Fatal(err)
	}
	own := check(call, pem("installed"), nil, pem("ours", "company"), pem("ours", "company", "installed"))
	if own.Bundle == usual.Bundle || !slices.Equal(own.Unread, call.Files[1:]) {
		t.Fatalf("a job with its own bundle got %+v", own)
	}
}
