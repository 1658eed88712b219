package objstore_test

import (
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

func TestEncryptedStoresKeepTheContract(t *testing.T) {
	for setting, want := range map[string]string{"s3": "AES256", "aws:kms": "aws:kms", "kms:" + testenv.KMSKey: "aws:kms"} {
		fresh := func(t *testing.T) *testenv.Env {
			env := testenv.KMS(t)
			env.Config.SSE = setting
			return env
		}
		for name, test := range map[string]func(*testing.T, objstore.Store){"round trip": testRoundTrip, "ranges": testRanges, "conditions": testConditions} {
			t.Run(setting+"/"+name, func(t *testing.T) { test(t, fresh(t).Open(t)) })
		}
		t.Run(setting+"/lost reply", func(t *testing.T) {
			p := fresh(t).Proxy(t)
			s := p.Env.Open(t)
			p.Set(testenv.Fault{Method: "PUT", Times: 1, LoseReply: true})
			_, err := s.Put(t.Context(), "k", []byte("mine"), objstore.Condition{Absent: true})
			wantErr(t, err, objstore.ErrConflict)
			listed, err := s.List(t.Context(), "k")
			must(t, err)
			_, err = s.Put(t.Context(), "k", []byte("again"), objstore.Condition{ETag: listed[0].ETag})
			must(t, err)
			for _, key := range []string{"k", objstore.MarkerKey} {
				info, err := p.Env.Client.StatObject(t.Context(), p.Env.Bucket, "store/"+key, minio.StatObjectOptions{})
				if got := info.Metadata.Get("X-Amz-Server-Side-Encryption"); err != nil || got != want {
					t.Errorf("%s is encrypted with %q: %v", key, got, err)
				}
			}
		})
	}
}

func TestEncryptionThatDoesNotWorkIsExplained(t *testing.T) {
	with := func(env *testenv.Env, setting string) objstore.Config {
		env.Config.SSE = setting
		return env.Config
	}
	deaf := testenv.KMS(t).Proxy(t)
	deaf.Set(testenv.Fault{IgnoreHeader: "X-Amz-Server-Side-Encryption"})
	wantRefusal(t, with(deaf.Env, "s3"), objstore.ErrEncryption, "encryption")
	wantRefusal(t, with(testenv.S3(t), "s3"), objstore.ErrEncryption, "encryption")
	wantRefusal(t, with(testenv.S3(t), "kms:any"), objstore.ErrEncryption, "encryption")
	wantRefusal(t, with(testenv.KMS(t), "kms:missing"), objstore.ErrEncryption, "encryption")
	wantRefusal(t, with(testenv.Dir(t), "s3"), objstore.ErrEncryption, "store")
	for _, setting := range []string{"yes", "kms:", "s3:key", "kms:a\nb", "aws:", "kms:" + strings.Repeat("k", 2049)} {
		wantErr(t, objstore.CheckSSE(setting), objstore.ErrConfig)
	}
}

func TestEncryptionIsAskedOnlyOfTheSameServer(t *testing.T) {
	own := objstore.Config{URL: "s3://bucket/store", Endpoint: "https://one.example", SSE: "kms:key"}
	for endpoint, want := range map[string]string{"": own.SSE, "ONE.example:443": own.SSE, "two.example": ""} {
		if got := own.Beside("s3://other", endpoint, "").SSE; got != want {
			t.Errorf("at %q: %q, want %q", endpoint, got, want)
		}
	}
}

func FuzzSSE(f *testing.F) {
	f.Add("aws:kms:arn:aws:kms:eu-west-1:1:key/a")
	f.Fuzz(func(t *testing.T, setting string) {
		if objstore.CheckSSE(setting) == nil && strings.ContainsAny(setting, "\r\n\x00") {
			t.Errorf("%q would break a header", setting)
		}
	})
}
