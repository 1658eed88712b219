package objstore

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// Removing a marker that has a version beneath it would bring the deleted object back.
func TestPurgeOnAServerThatListsMarkersApart(t *testing.T) {
	const pages, keys = 5, 450 // for each page, and each with a marker and a version
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		page := len(r.URL.Query().Get("key-marker"))
		fmt.Fprintf(w, "<ListVersionsResult><IsTruncated>%t</IsTruncated><NextKeyMarker>%s</NextKeyMarker>", page+1 < pages, strings.Repeat("k", page+1))
		for _, kind := range []string{"Version", "DeleteMarker"} {
			for i := range keys {
				fmt.Fprintf(w, "<%s><Key>store/%d%03d</Key><VersionId>%[1]s</VersionId><IsLatest>%[4]t</IsLatest></%[1]s>", kind, page, i, kind != "Version")
			}
		}
		fmt.Fprint(w, "</ListVersionsResult>")
	}))
	defer server.Close()
	t.Setenv("AWS_ACCESS_KEY_ID", "id")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "secret")
	b, err := newBackend(Config{URL: "s3://bucket/store", Endpoint: server.URL, Region: "us-east-1"})
	if err != nil {
		t.Fatal(err)
	}
	v := &Versions{State: VersioningEnabled, s3: b.(*s3Store)}
	found, _, err := v.removable(t.Context(), "", func(string) Ownership { return Rewritten })
	for _, version := range found {
		if version.id != "Version" {
			t.Fatalf("%+v would go", version)
		}
	}
	if err != nil || len(found) != pages*keys {
		t.Errorf("%d versions would go: %v", len(found), err)
	}
}
