package mount_test

import (
	"testing"

	"wsfs/internal/testenv"
)

// This file's name sorts first, so the server warms up during all the tests that are not parallel.
func TestRoundTripOnSeaweedFS(t *testing.T) {
	testenv.RequireMount(t)
	testenv.StartSeaweedFS(t)
	t.Parallel()
	env := testenv.SeaweedFS(t)
	workspaceTrip(t, env, env.URL("first.tar"))
	bucketTrip(t, env)
}
