package snapd_test

import (
	"testing"

	"wsfs/internal/testenv"
)

// The upload takes longer than a lease lasts, and than a silent store is waited for.
func TestAPauseSucceedsOverASlowLink(t *testing.T) {
	testenv.Long(t)
	t.Parallel()
	proxy := testenv.S3(t).Proxy(t)
	d := newDaemon(t, proxy.Env)
	d.create("box")
	sum := d.sh("box", "head -c 15000000 /dev/urandom > /noise; md5sum /noise")
	proxy.Set(testenv.Fault{Method: "PUT", BytesPerSecond: 400_000})
	d.snapd("pause", "box")
	proxy.Set()
	d.snapd("resume", "box")
	equal(t, "the file", d.sh("box", "md5sum /noise"), sum)
}
