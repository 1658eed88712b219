package objstore_test

import (
	"strings"
	"testing"
	"time"

	"wsfs/internal/storage/objstore"
	"wsfs/internal/testenv"
)

// In these tests a request takes several times its time-out, and must succeed.

func impatient(t *testing.T, timeout, retryFor time.Duration) (*testenv.Proxy, objstore.Store) {
	t.Parallel()
	p := testenv.S3(t).Proxy(t)
	p.Env.Open(t)
	p.Env.Config.Timeout, p.Env.Config.RetryFor = timeout, retryFor
	return p, p.Env.Open(t)
}

func TestSlowUploadOutlastsTheSocketBuffer(t *testing.T) {
	p, s := impatient(t, 1500*time.Millisecond, -1)
	p.Set(testenv.Fault{BytesPerSecond: 1 << 20})
	put(t, s, "k", strings.Repeat("x", 3<<20))
}

func TestTrickleOfADownloadIsProgress(t *testing.T) {
	p, s := impatient(t, 1500*time.Millisecond, -1)
	text := strings.Repeat("x", 60<<10)
	put(t, s, "k", text)
	p.Set(testenv.Fault{BytesPerSecond: 25 << 10})
	if get(t, s, "k") != text {
		t.Error("wrong bytes")
	}
}

func TestSlowUploadThroughABufferingProxy(t *testing.T) {
	p, s := impatient(t, 500*time.Millisecond, 100*time.Millisecond)
	p.Set(testenv.Fault{Buffer: true, Latency: 1200 * time.Millisecond})
	put(t, s, "k", strings.Repeat("x", 2<<20))
}

func TestLongAttemptsDoNotUseUpTheRetries(t *testing.T) {
	p, s := impatient(t, 0, 200*time.Millisecond)
	p.Set(testenv.Fault{BytesPerSecond: 2 << 20, Status: 503, Times: 2})
	put(t, s, "k", strings.Repeat("x", 1<<20))
}
