package main

import (
	"strings"
	"testing"
)

func FuzzParseMount(f *testing.F) {
	f.Add("s3://bucket/a:b:/mnt/x:ro,endpoint=http://host:9000,profile=p,region=r,anonymous")
	f.Add("S3://b:/")
	f.Fuzz(func(t *testing.T, text string) {
		if m, err := parseMount(text); err == nil && (!strings.HasPrefix(text, m.Source+":"+m.Path) || m.Path[0] != '/') {
			t.Fatalf("%q became %+v", text, m)
		}
	})
}
