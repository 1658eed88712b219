package objstore

import (
	"path"
	"path/filepath"
	"testing"
)

func FuzzParseS3URL(f *testing.F) {
	for _, seed := range []string{"s3://bucket", "S3://bucket/a/b/", "s3://bucket/../x", "s3://a:b@c"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		bucket, key, err := ParseS3URL(text)
		if err != nil {
			return
		}
		if key != "" && (!filepath.IsLocal(key) || path.Clean(key) != key) {
			t.Errorf("accepted the key %q", key)
		}
		if b, k, err := ParseS3URL("s3://" + bucket + "/" + key); b != bucket || k != key || err != nil {
			t.Errorf("%q, %q came back as %q, %q, %v", bucket, key, b, k, err)
		}
	})
}

func FuzzParseEndpoint(f *testing.F) {
	for _, seed := range []string{"localhost:9000", "http://[::1]:80/", "https://a:b@localhost"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		u, err := parseEndpoint(text)
		if err != nil {
			return
		}
		if again, err := parseEndpoint(u.String()); err != nil || again.String() != u.String() {
			t.Errorf("%q gave %q, and that %v, %v", text, u, again, err)
		}
	})
}

func FuzzParseContentRange(f *testing.F) {
	for _, seed := range []string{"bytes 0-9/10", "bytes 0--1/0", "bytes */10", "bytes 5-9/-1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if first, size, err := ParseContentRange(text); err == nil && (first < 0 || first > size) {
			t.Errorf("%q gave %d of %d", text, first, size)
		}
	})
}

func FuzzParseMarker(f *testing.F) {
	f.Add([]byte(`{"format":"wsfs","version":1,"id":"000102030405060708090a0b0c0d0e0f"}`))
	f.Add([]byte(`{"format":"wsfs","version":1,"id":"../x"}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		if m, err := parseMarker(data); err == nil && (m.Version != Version || CheckKey(m.ID) != nil || path.Base(m.ID) != m.ID) {
			t.Errorf("accepted %+v", m)
		}
	})
}

func FuzzResolveURL(f *testing.F) {
	for _, seed := range []string{"s3://b/p /", "./s3:/b", "~/x", "x /", "/a\r/b/", "'x'", "a # b/."} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		resolved, err := ResolveURL(text)
		if err != nil {
			if _, err := ResolveURL("./" + text + "/"); err != nil {
				t.Errorf("there is no way to name %q: %v", text, err)
			}
		} else if again, err := ResolveURL(resolved); again != resolved || err != nil {
			t.Errorf("%q gave %q, and that %q, %v", text, resolved, again, err)
		}
	})
}
